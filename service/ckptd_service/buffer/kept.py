"""Small records that lie beside the slots, so that a restarted sidecar can go on: attempts' teams, and jobs."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from ..core import records
from ..errors import Corrupt, NewerFormat
from . import files

R = TypeVar("R", bound=records.Record)
# A run, and the id of an attempt or a job.
Key = tuple[str, str]


class KeptRecords(Generic[R]):
    """The files of one kind. They only serve a restart, so one that can't be read or written is no error."""

    def __init__(self, folder: Path, suffix: str, kind: type[R], key_of: Callable[[R], Key]) -> None:
        self._folder = folder
        self._suffix = suffix
        self.written: dict[Key, R] = {}
        for path in sorted(folder.glob(f"*{suffix}")):
            with contextlib.suppress(Corrupt, NewerFormat, OSError):
                record = records.decode(kind, files.read(path), str(path))
                self.written[key_of(record)] = record

    def keep(self, key: Key, record: R | None) -> None:
        """Have the key's file hold this record, or remove it. After a failure, the next call tries again."""
        if record == self.written.get(key):
            return
        path = self._folder / (records.digest("/".join(key).encode())[:16] + self._suffix)
        with contextlib.suppress(OSError):
            if record:
                files.replace(path, path.with_suffix(".partial"), records.encode(record))
                self.written[key] = record
            else:
                path.unlink(missing_ok=True)
                del self.written[key]
