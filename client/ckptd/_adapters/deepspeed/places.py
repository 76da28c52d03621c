"""What the folder and tag of one of DeepSpeed's calls mean for a run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ckptd import NotFound
from ckptd.adapter import as_name

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def spells_step(tag: str, step: int) -> bool:
    """Whether the tag ends in that number, as `global_step500` does."""
    return re.search(rf"(?<![0-9])0*{step}$", tag) is not None


def _without_numbers(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)


@dataclass(frozen=True)
class Place:
    folder: str
    tag: str | None

    @classmethod
    def of(cls, folder: Any, tag: object) -> "Place":
        return cls(os.fspath(folder or ""), None if tag is None else str(tag))

    def __str__(self) -> str:
        return str(Path(self.folder, self.tag or ""))

    @property
    def path(self) -> str:
        return os.path.abspath(self.folder)

    @property
    def alias(self) -> str:
        """Tells a script's folders apart by their last part, which is the same on every node and at every launch."""
        return as_name(f"{os.path.basename(self.path)}/{self.tag or ''}")

    @property
    def is_for_best(self) -> bool:
        """Whether it is a folder such as `out/best_f1`, for which no other can stand in. `best_3` is one of many."""
        name = os.path.basename(self.path).lower()
        return "best" in name and not re.search(r"[0-9]", re.sub(r"f1|top[0-9]", "", name))

    def is_another(self, saved: Mapping[str, Any]) -> bool:
        """Whether it plainly names another checkpoint than the one with this description, which has another folder.

        If not, it is taken for the job's own folder under this launch's name.
        """
        ours, theirs = os.path.basename(self.path), os.path.basename(saved["folder"])
        if ours == theirs or (self.tag is not None and spells_step(self.tag, saved["step"])):
            return False
        # Accelerate gives each checkpoint a folder of its own, and always the same tag.
        if self.tag == "pytorch_model" or (self.tag is not None and saved.get("several_folders")):
            return True
        is_sibling = _without_numbers(ours) == _without_numbers(theirs)
        return is_sibling and bool(saved.get("several_folders") or spells_step(theirs, saved["step"]))

    def tag_in_files(self) -> str | None:
        pointer = Path(self.folder, "latest")
        return pointer.read_text().strip() if self.tag is None and self.folder and pointer.is_file() else self.tag

    def has_files(self) -> bool:
        """Whether DeepSpeed's own files are there. Every rank calls it."""
        names = ["latest", "latest_universal"] if self.tag is None else [self.tag]
        answers = from_all_ranks(bool(self.folder) and any(Path(self.folder, name).exists() for name in names))
        if any(answers) and not all(answers):
            raise NotFound(
                f"rank {answers.index(True)} has DeepSpeed's files in {self}, and rank {answers.index(False)} has "
                "none. Copy them to every node, or remove them."
            )
        return all(answers)
