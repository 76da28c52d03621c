"""Lets another process of this host make one save on a rank's behalf."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._ranks.discovery import PeerDiscovery
from .._ranks.group import Group
from .._ranks.rendezvous import Rendezvous
from .._rpc.connection import Sidecar
from .._settings import Settings
from .arguments import Added
from .attempt import Attempt
from .checks import Checks
from .handle import Save
from .saver import Saver

# The other process lives on between saves, and so do its mappings. The key is `Writer.client`.
_savers: dict[str, Saver] = {}


@dataclass(frozen=True)
class SubprocessSaver:
    """Made by `Connector.in_subprocess`, to be pickled. The rank has counted the save, and tracks it as its own."""

    _settings: Settings
    _writer: pb.Writer
    _members: tuple[int, ...]
    _checkpoint: str
    # Of the checkpoint that the run goes on from.
    _baseline: pb.Baseline | None
    _added: Added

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
        settings, writer = self._settings, self._writer
        if writer.client not in _savers:
            while _savers:
                _savers.popitem()[1].attempt.close()
            sidecar = Sidecar(settings.address, settings.store, settings.timeout)
            alone = PeerDiscovery(sidecar, Rendezvous(Group(writer.rank, self._members), "", 0))
            attempt = Attempt(sidecar, writer, settings.transport, alone, {})
            checks = Checks()
            checks.go_on_from(self._baseline)
            _savers[writer.client] = Saver(attempt, settings.allow_pickle, checks)
        saver = _savers[writer.client]
        labels = {"metrics": metrics, "tags": tags, "aliases": (), "persist": persist, "metadata": metadata}
        save = saver.save(self._checkpoint, state, **labels, added=self._added)
        saver.attempt.await_handover(settings.timeout)
        return save
