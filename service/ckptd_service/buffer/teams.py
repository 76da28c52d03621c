"""Keeps, beside the slots, who else takes part in each attempt that spans nodes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..core import records
from ..core.records import TeamRecord
from ..errors import Corrupt, NewerFormat
from . import files

_SUFFIX = ".team"


class TeamFile:
    """One attempt's team. It is on disk while there is work left, so that a restarted sidecar can find the others."""

    def __init__(self, folder: Path, record: TeamRecord | None) -> None:
        self.record = record
        self._folder = folder
        self._is_written = record is not None

    def _path(self, team: TeamRecord) -> Path:
        return self._folder / (records.digest(f"{team.run}/{team.attempt.id}".encode())[:16] + _SUFFIX)

    def write(self, team: TeamRecord) -> None:
        if team != self.record or not self._is_written:
            path = self._path(team)
            try:
                files.replace(path, path.with_suffix(".partial"), records.encode(team))
            except OSError:
                # It only serves a restart, and `put_back` tries again.
                self.record, self._is_written = team, False
                return
        self.record, self._is_written = team, True

    def put_back(self) -> None:
        """Write it again after `remove`, as the attempt has gone on after all."""
        if self.record and not self._is_written:
            self.write(self.record)

    def remove(self) -> None:
        if self.record and self._is_written:
            self._path(self.record).unlink(missing_ok=True)
            self._is_written = False


def read_all(folder: Path) -> Iterator[TeamRecord]:
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        # Without it the node only has to wait for the leader, or for the next restore, to find it.
        with contextlib.suppress(Corrupt, NewerFormat, OSError):
            yield records.decode(TeamRecord, files.read(path), str(path))
