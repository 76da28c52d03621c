"""What is particular to DeepSpeed's folders: its scripts, and the aliases of format 2's adapter."""

import os
from pathlib import Path

from ckptd.adapter import NoSuchPlace, TaggedFolders, as_name


class Tags(TaggedFolders):
    not_beside = ("zero_to_",)

    def earlier_tag(self, folder: Path, tag: object, named: str | None) -> tuple[str | None, str | None]:
        """Format 2's adapter stored no paths, but an alias with the folder's last part, and the rest in the state."""
        alias, listed, moved = as_name(f"{folder.name}/{'' if tag is None else tag}"), self.listed(), []
        whole, *below = self.connector.from_rank_0(lambda: self.names_of(folder))
        for one in listed:
            if alias in one.aliases and not one.paths and (about := self.connector.peek(one.id, "deepspeed")):
                if os.path.realpath(about["folder"]) == whole:
                    return f"{one.id}~0", about["tag"]
                if below and about["folder"].endswith(below[0].removeprefix(".")):
                    moved.append((f"{one.id}~0", about["tag"]))
        is_first_load = listed and not listed[0].paths and not self.has_gone_on
        if not is_first_load or self.connector.from_rank_0(lambda: named and self.has_files(folder / named)):
            return None, None
        if not moved and tag is None:
            raise NoSuchPlace(
                f"an earlier ckptd saved run {self.connector.run!r} to another folder than {folder}. To go on from it "
                'here, load "ckptd:latest". To start afresh, choose another run name.'
            )
        return moved[0] if moved else (None, None)
