"""Gives a shard's bytes a few megabytes at a time, for a shard that is never whole in memory."""

import bisect
import ctypes
from collections.abc import Iterator

import numpy as np
import torch

from ckptd_common.limits import MAX_CHUNK
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._pieces import Box
from .._state.tree.flat import PLAIN_TENSORS
from .._state.tree.values import dtype_name
from .._transports.area import Area
from . import copy
from .arrangement import LARGE, Arrangement, aligned
from .capture import Capture

# Beyond it a request would be too large, so the shard goes unchecked.
MOST_STRETCHES = 400_000


def contents_of(arrangement: Arrangement, tree_size: int, chunk_bytes: int = MAX_CHUNK) -> pb.Contents:
    """How a shard is cut, and where its tree and its list of pieces lie."""
    return pb.Contents(
        chunks=[pb.Chunk(size=size, float_size=width) for size, width in arrangement.chunks(tree_size, chunk_bytes)],
        tree=pb.Range(offset=arrangement.end, size=tree_size),
        pieces=pb.Range(offset=arrangement.piece_list_at, size=len(arrangement.piece_list)),
    )


class ChunkReader:
    """Reads the live tensors, as they are once `after` has passed. They must not change while it is in use."""

    def __init__(self, capture: Capture, after: copy.Events, *, in_background: bool = False) -> None:
        self._capture, self._after, self._in_background = capture, after, in_background
        self._arrangement = arrangement = capture.plan.arrangement
        self._blobs = sorted(
            (b for b, size in enumerate(arrangement.sizes) if size), key=arrangement.offsets.__getitem__
        )
        self._ends = [arrangement.offsets[blob] + arrangement.sizes[blob] for blob in self._blobs]
        self._staging: Area | None = None

    def contents(self, chunk_bytes: int) -> pb.Contents:
        arrangement, plan = self._arrangement, self._capture.plan
        contents = contents_of(arrangement, len(self._capture.tree), chunk_bytes)
        floats = [
            pb.Floats(offset=arrangement.offsets[blob], size=arrangement.sizes[blob], dtype=dtype_name(dtype))
            for blob in self._blobs
            if ((dtype := arrangement.blobs[blob][0]).is_floating_point or dtype.is_complex)
            and plan.roles[plan.sources[blob]]
        ]
        if len(floats) <= MOST_STRETCHES:
            contents.checks.CopyFrom(pb.Checks(floats=floats))
        return contents

    def read(self, start: int, most: int) -> memoryview:
        """The next bytes from `start`, which last until the next call. It reads a tensor in place where it can."""
        offsets, first = self._arrangement.offsets, bisect.bisect_right(self._ends, start)
        if first < len(self._blobs) and offsets[blob := self._blobs[first]] <= start:
            source = self._capture.source(blob)
            if source.nbytes >= LARGE and type(source) in PLAIN_TENSORS and copy.lies_as_saved(source):
                memory = ctypes.c_ubyte * min(most, self._ends[first] - start)
                return memoryview(memory.from_address(source.data_ptr() + start - offsets[blob])).cast("B")
        # The padding behind such a tensor comes alone, so that what follows is aligned again.
        stop = start + min(most, aligned(start) - start or MAX_CHUNK)
        blobs = self._blobs[first : bisect.bisect_left(self._blobs, stop, key=offsets.__getitem__)]
        return self._stage(blobs, start, stop)

    def _stage(self, blobs: list[int], start: int, stop: int) -> memoryview:
        area = self._staging = self._staging or Area(MAX_CHUNK)
        arrangement, data = self._arrangement, area.bytes[: stop - start]
        padding = arrangement.padding
        data[padding[np.searchsorted(padding, start) : np.searchsorted(padding, stop)] - start] = 0
        for offset, plain in self._capture.rest:
            if (low := max(start, offset)) < (high := min(stop, offset + len(plain))):
                data[low - start : high - start] = np.frombuffer(plain, np.uint8)[low - offset : high - offset]
        try:
            with torch.inference_mode():
                memory = torch.from_numpy(area.bytes)
                pairs = [pair for blob in blobs for pair in self._pairs(memory, blob, start, stop)]
            targets, sources = [target for target, _ in pairs], [source for _, source in pairs]
            copy.finish(copy.start(area, targets, sources, self._after, in_background=self._in_background))
        except BaseException:
            if self._capture.lanes:
                # A device may yet write to it.
                area.spoil()
            raise
        return data.data

    def _pairs(
        self, memory: torch.Tensor, blob: int, start: int, stop: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The targets and the sources for the part of a blob that lies in this chunk."""
        (dtype, shape), offset = self._arrangement.blobs[blob], self._arrangement.offsets[blob]
        whole, source, width = Box.whole(shape), self._capture.source(blob), dtype.itemsize
        span = range(max(0, start - offset) // width, min(whole.volume, (stop - offset) // width))
        at = offset + span.start * width - start
        for box in whole.cover(span):
            target = memory[at : (at := at + box.volume * width)].view(dtype).view(box.size)
            yield target, source if box == whole else source.detach()[box.slices_in(whole)]
