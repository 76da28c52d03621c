"""Lets another process of this host make one save on a rank's behalf."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptd_proto.v1 import sidecar_pb2 as pb

from ._attempt import Attempt
from ._group import Group
from ._handle import Save
from ._save import Saver
from ._sidecar import Sidecar

# The other process lives on between saves, and so do its mappings.
_savers: dict[bytes, Saver] = {}


@dataclass(frozen=True)
class Delegate:
    """Picklable. The rank has already counted the save, and follows it like one of its own."""

    address: str | None
    store: str | None
    timeout: float
    transport: str
    allow_pickle: bool
    # A serialized Writer.
    writer: bytes
    members: tuple[int, ...]
    checkpoint: str

    def save(
        self, step: int, state: Mapping[Any, Any], *, metrics: Mapping[str, Any], tags: Iterable[str], persist: bool
    ) -> Save:
        if self.writer not in _savers:
            while _savers:
                _savers.popitem()[1].attempt.close()
            writer = pb.Writer.FromString(self.writer)
            sidecar = Sidecar(self.address, self.store, self.timeout)
            attempt = Attempt(sidecar, writer, Group(writer.rank, self.members), self.transport)
            _savers[self.writer] = Saver(attempt, None, self.allow_pickle)
        saver = _savers[self.writer]
        save = saver.save(self.checkpoint, state, metrics, tags, persist)
        saver.attempt.await_handover(self.timeout)
        return save
