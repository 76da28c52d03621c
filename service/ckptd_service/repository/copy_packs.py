"""Copies packs from one store to another. Each is verified as it is read, and again where it has landed."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from ..core.records import Pack, StoredChunk
from ..errors import Corrupt, NotFound
from ..stores import Body
from . import download
from .run import StoredRun
from .upload import PACK_BYTES


def _damage(run: StoredRun, pack: str, chunks: Collection[StoredChunk]) -> Corrupt | None:
    return next((damage for _, damage in download.check_pack(run, pack, chunks) if damage), None)


class PackCopier:
    """Thread-safe, for different packs. `advance` is told of each pack's bytes once."""

    def __init__(self, source: StoredRun, target: StoredRun, advance: Callable[[int], None]) -> None:
        self.written_bytes = 0
        self._source = source
        self._target = target
        self._advance = advance
        self._lock = threading.Lock()
        # By the pack's name in the target: the offsets of the chunks that have been read back from there.
        self._verified: dict[str, set[int]] = defaultdict(set)

    def copy(self, pack: Pack, name: str, chunks: Collection[StoredChunk]) -> None:
        """See that the target has these chunks of `pack`, under `name`. What an earlier copy has left is kept."""
        is_new = name not in self._verified
        unverified = [chunk for chunk in chunks if chunk.offset not in self._verified[name]]
        is_lacking = is_new and download.lacking(self._target, [Pack(name, pack.size)])
        if is_lacking or _damage(self._target, name, unverified):
            self._write(pack, name, chunks)
            if damage := _damage(self._target, name, chunks):
                raise Corrupt(f"{damage} It was sound when it was written, so check that store.")
        self._verified[name].update(chunk.offset for chunk in chunks)
        if is_new:
            self._advance(pack.size)

    def _write(self, pack: Pack, name: str, chunks: Collection[StoredChunk]) -> None:
        source, key = self._source, self._source.pack_key(pack.name)
        if pack.size > PACK_BYTES:
            raise Corrupt(f"{source.store.name(key)} is said to have {pack.size} bytes, which no pack has.")
        data = memoryview(bytearray(pack.size))
        try:
            if source.store.read_into(key, 0, data) < pack.size:
                raise Corrupt(f"{source.store.name(key)} is damaged: it is too short.")
        except NotFound as error:
            raise Corrupt(str(error)) from None
        for chunk in chunks:
            result = download.decode(source.store.name(key), chunk, data[chunk.offset :][: chunk.stored_size])
            if isinstance(result, Corrupt):
                raise result

        def parts() -> Iterator[memoryview]:
            return (data[at : at + download.RANGE_BYTES] for at in range(0, pack.size, download.RANGE_BYTES))

        self._target.store.put(self._target.pack_key(name), Body(pack.size, parts))
        with self._lock:
            self.written_bytes += pack.size
