"""Lets another process of this host make one save on a rank's behalf."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._ranks.group import Group
from .._rpc.connection import Sidecar
from .attempt import Attempt
from .checks import Checks
from .handle import Save
from .saver import Saver

# The other process lives on between saves, and so do its mappings.
_savers: dict[bytes, Saver] = {}


@dataclass(frozen=True)
class SubprocessSaver:
    """Made by `Connector.in_subprocess`, to be pickled. The rank has counted the save, and follows it as its own."""

    _address: str | None
    _store: str | None
    _timeout: float
    _transport: str
    _allow_pickle: bool
    # A serialized Writer.
    _writer: bytes
    _members: tuple[int, ...]
    _checkpoint: str
    # Of the checkpoint that the run goes on from, serialized.
    _baseline: bytes | None = None

    def save(
        self,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        persist: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> Save:
        """As `Checkpointer.save`, but it returns only once the sidecar has the shard."""
        if self._writer not in _savers:
            while _savers:
                _savers.popitem()[1].attempt.close()
            writer = pb.Writer.FromString(self._writer)
            sidecar = Sidecar(self._address, self._store, self._timeout)
            attempt = Attempt(sidecar, writer, Group(writer.rank, self._members), self._transport)
            checks = Checks()
            checks.go_on_from(None if self._baseline is None else pb.Baseline.FromString(self._baseline))
            _savers[self._writer] = Saver(attempt, 0, self._allow_pickle, checks)
        saver = _savers[self._writer]
        save = saver.save(self._checkpoint, state, metrics, tags, persist, metadata=metadata)
        saver.attempt.await_handover(self._timeout)
        return save
