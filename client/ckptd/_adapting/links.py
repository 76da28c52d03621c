"""Links that a script keeps beside a checkpoint's folder or beside its parent, such as `latest -> step_100`.

A checkpoint has each as a further path: "link:../NAME" for one to its folder, and "link:../../NAME" for the parent.
"""

import contextlib
import os
import re
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from ckptd_common.names import LINK

from .._models import Checkpoint
from .additions import Additions
from .folder_files import holds_the_job
from .notes import Note

_NAME = re.compile(re.escape(LINK) + r"(\.\./)?([^/]+)")


def _links_in(parent: Path) -> dict[Path, Path]:
    """Each with where it leads."""
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        return {Path(one): Path(os.path.realpath(one)) for one in entries if one.is_symlink()}
    return {}


def _name(link: Path, folder: Path) -> str:
    return LINK + os.path.relpath(link, folder.parent)


def _of(folder: Path, checkpoint: Checkpoint) -> dict[Path, Path]:
    """The links that it has, each with its target."""
    targets = ((folder.parent if it[1] else folder, it[2]) for it in map(_NAME.fullmatch, checkpoint.paths) if it)
    return {target.parent / name: target for target, name in targets if name.strip(".")}


def stale(
    places: Mapping[Path, Checkpoint],
    note_at: Callable[[Path], Note | None],
    notes_in: Callable[[Path, Container[Path]], Mapping[Path, Note]],
) -> dict[Path, Path]:
    """The links that are missing or behind the run, each with its target. One that somebody has turned is neither."""
    oldest_first = sorted(places.items(), key=lambda item: item[1].id)
    wanted = {link: (target, at) for at, one in oldest_first for link, target in _of(at, one).items()}
    found = {}
    for link, (target, at) in wanted.items():
        ids = [note.id for note in (note_at(link), *notes_in(link, ()).values()) if note] if link.is_symlink() else []
        is_behind = ids and (not note_at(at) or max(ids) > oldest_first[-1][1].id)
        if is_behind or not (link.exists() if target == at else os.path.lexists(link)):
            found[link] = target
    return found


def mend(links: Mapping[Path, Path]) -> None:
    for link, target in links.items():
        # Another node may be doing the same, and a job that only reads may not be allowed to.
        with contextlib.suppress(OSError):
            (partial := link.with_name(f".{os.urandom(4).hex()}.partial")).symlink_to(target.name)
            partial.replace(link)


class Links:
    """Tells the run which checkpoint each link leads to."""

    def __init__(self, additions: Additions) -> None:
        self._additions = additions
        # By a link and the id of a checkpoint that has it: its name there.
        self._told: dict[tuple[Path, str], str] = {}
        self._targets: dict[Path, Path] = {}

    def resume(self, places: Mapping[Path, Checkpoint]) -> None:
        self._told |= {(link, one.id): _name(link, at) for at, one in places.items() for link in _of(at, one)}
        self._targets |= {link: target for at, one in places.items() for link, target in _of(at, one).items()}

    def look(self, places: Mapping[Path, str]) -> None:
        """`places` has the id of each."""
        # For a parent, its newest checkpoint stands. Beside the job's own folder are those of other launches.
        by_target = {at.parent: at for at in sorted(places, key=places.__getitem__)}
        by_target = {target: at for target, at in by_target.items() if not holds_the_job(target)}
        by_target |= {at: at for at in places}
        for parent in {target.parent for target in by_target}:
            for link, target in _links_in(parent).items():
                if target in by_target and target.parent == parent and target.is_dir():
                    self._tell(link, target, places[by_target[target]], _name(link, by_target[target]))

    def _tell(self, link: Path, target: Path, id: str, name: str) -> None:
        # One that stays on a parent leads to whichever checkpoints there are kept.
        is_turned, self._targets[link] = self._targets.get(link) != target, target
        if (link, id) not in self._told:
            self._told[link, id] = name
            self._additions.paths(id, [name], keeps=is_turned)
        # A link is the newest checkpoint's that has it, and this one may have been turned back.
        for newer in [other for its, other in self._told if its == link and other > id]:
            self._additions.paths(newer, gone=[self._told.pop((link, newer))])
