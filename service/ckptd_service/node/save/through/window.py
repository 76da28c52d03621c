"""The window of one shard: it gives each chunk a place, checksums it there, and frees the place again."""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ckptd_common.chunks import offsets, touched

from ....buffer.chunk_file import Span
from ....buffer.slot import Slot
from ....buffer.spaces import Spaces
from ....core import trees
from ....core.floats import Floats, Hit, Scanner
from ....core.records import Chunk
from ...context import NodeContext
from ...runtime.signal import Signal

# So much is handed over in one call, at most. The client copies no further ahead of the uploads' start.
_BATCH_BYTES = 32 << 20
_BATCHES_IN_A_WINDOW = 8


@dataclass(frozen=True)
class Contents:
    """sidecar.proto says what each field means."""

    chunks: Sequence[Chunk]
    tree: tuple[int, int]
    pieces: tuple[int, int]
    floats: Sequence[Floats] | None


class SaveWindow:
    """Owns what is known of the shard's chunks, which go by their positions. Only the event loop may touch it."""

    def __init__(self, context: NodeContext, slot: Slot, contents: Contents, changed: Signal) -> None:
        self.slot = slot
        self.contents = contents
        # They get their digests and CRCs as they come.
        self.chunks = list(contents.chunks)
        self.crcs = [0] * len(self.chunks)
        # Where each chunk lies that has a place just now.
        self.places: dict[int, int] = {}
        # How many chunks the client has been given places for, how many it has filled, and how many have digests.
        self.granted = self.filled = self.summed = 0
        # Those with a digest that the uploader has yet to look at.
        self.fresh: deque[int] = deque()
        # Whether the client is waiting for a place.
        self.is_full = False
        self.hits: list[Hit] = []
        self._context, self._changed = context, changed
        self._starts = offsets(chunk.size for chunk in self.chunks)
        self._spaces = Spaces(slot.capacity)
        self._batch_bytes = min(_BATCH_BYTES, slot.capacity // _BATCHES_IN_A_WINDOW)
        # The seal needs the list of pieces, and the tree to name tensors. So those chunks are copied as they pass.
        needed = [contents.pieces, *[contents.tree] * (contents.tree[1] <= trees.LARGEST_FOR_A_SIDECAR)]
        self._kept = {position: b"" for place in needed for position in touched(self._starts, *place)}

    @property
    def size(self) -> int:
        """The whole shard's."""
        return self._starts[-1]

    @property
    def bytes_passed(self) -> int:
        """How much has come into the window and left it again."""
        return self._starts[self.granted] - (self.slot.capacity - self._spaces.free)

    @property
    def has_room_for_a_batch(self) -> bool:
        return self._spaces.free >= min(self._batch_bytes, self.size - self._starts[self.granted])

    def grant(self) -> list[int]:
        """The places of the next chunks, as far as there is room. Until they are filled, the answer stays the same."""
        if self.granted == self.filled:
            stop = self._starts[self.filled] + self._batch_bytes
            while self.granted < len(self.chunks) and self._starts[self.granted] < stop:
                if (place := self._spaces.take(self.chunks[self.granted].size)) is None:
                    break
                self.places[self.granted] = place
                self.granted += 1
        return [self.places[position] for position in range(self.filled, self.granted)]

    def take_filled(self) -> range:
        """The chunks that the client has just put in their places."""
        positions, self.filled = range(self.filled, self.granted), self.granted
        return positions

    async def checksum(self, positions: range, expected: Sequence[str] = ()) -> bool:
        """Pass these chunks on to the uploader, unless they differ from the digests that are `expected`."""
        scanner, ranges = (
            Scanner(self.contents.floats or ()),
            [(self.places[at], self.chunks[at].size) for at in positions],
        )
        sums, kept = await self._context.pools.cpu.run(functools.partial(self._read, positions, ranges, scanner))
        if expected and list(expected) != [digest for digest, _ in sums]:
            return False
        for position, (digest, crc) in zip(positions, sums, strict=True):
            self.chunks[position], self.crcs[position] = self.chunks[position]._replace(digest=digest), crc
        self._kept |= kept
        self.hits += scanner.hits
        self.fresh += positions
        self.summed += len(positions)
        self._changed.fire()
        return True

    def _read(
        self, positions: range, ranges: list[tuple[int, int]], scanner: Scanner
    ) -> tuple[list[tuple[str, int]], dict[int, bytes]]:
        starts, with_crc = self._starts[positions.start : positions.stop], self._context.store.wants_crc32
        with self.slot.reading() as file:
            sums = file.sums(ranges, scanner, with_crc=with_crc, starts=starts)
            found = zip(positions, ranges, sums, strict=True)
            return sums, {at: file.copy(Span(*place, digest)) for at, place, (digest, _) in found if at in self._kept}

    def release(self, position: int) -> None:
        """The store has this chunk's bytes, or will get them from an equal chunk."""
        self._spaces.give_back(self.places.pop(position), self.chunks[position].size)
        self._changed.fire()

    def read(self, offset: int, size: int) -> bytes:
        """The list of pieces, or the tree unless that is too large for a sidecar."""
        positions = touched(self._starts, offset, size)
        return b"".join(self._kept[at] for at in positions)[offset - self._starts[positions.start] :][:size]
