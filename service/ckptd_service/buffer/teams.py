"""Keeps, beside the slots, who else takes part in each attempt that spans nodes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..core import records
from ..core.records import TeamRecord
from ..errors import Corrupt, NewerFormat
from . import files

_SUFFIX = ".team"


def _path(folder: Path, team: TeamRecord) -> Path:
    return folder / (records.digest(f"{team.run}/{team.attempt.id}".encode())[:16] + _SUFFIX)


def write(folder: Path, team: TeamRecord) -> None:
    path = _path(folder, team)
    files.replace(path, path.with_suffix(".partial"), records.encode(team))


def remove(folder: Path, team: TeamRecord) -> None:
    _path(folder, team).unlink(missing_ok=True)


def read_all(folder: Path) -> Iterator[TeamRecord]:
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        # Without it the node only has to wait for the leader, or for the next restore, to find it.
        with contextlib.suppress(Corrupt, NewerFormat, OSError):
            yield records.decode(TeamRecord, files.read(path), str(path))
