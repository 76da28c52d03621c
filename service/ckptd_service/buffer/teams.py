"""Keeps, beside the slots, who else takes part in each attempt that spans nodes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..core import records
from ..core.records import TeamRecord
from ..errors import Corrupt, NewerFormat

_SUFFIX = ".team"


def _path(folder: Path, team: TeamRecord) -> Path:
    return folder / (records.digest(f"{team.run}/{team.attempt.id}".encode())[:16] + _SUFFIX)


def write(folder: Path, team: TeamRecord) -> None:
    path = _path(folder, team)
    partial = path.with_suffix(".partial")
    # It holds the peers' keys.
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(records.encode(team))
    partial.replace(path)


def remove(folder: Path, team: TeamRecord) -> None:
    _path(folder, team).unlink(missing_ok=True)


def read_all(folder: Path) -> Iterator[TeamRecord]:
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        # Without it the node only has to wait for the leader, or for the next restore, to find it.
        with contextlib.suppress(Corrupt, NewerFormat):
            yield records.decode(TeamRecord, path.read_bytes(), str(path))
