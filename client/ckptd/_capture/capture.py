"""One shard, ready to be copied: which tensor goes where. A steady save takes nearly all of it over from the last."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ckptd_common import text
from ckptd_common.limits import MAX_TREE_BYTES

from .._exceptions import UnsupportedValue
from .._state.objects.memo import to_json
from .._state.tree.flat import Flat
from .._state.tree.paths import Path, show
from .._transports.area import Area
from . import copy
from .arrangement import Arrangement, Blob
from .roles import roles_of

_LARGE_TENSOR = 1 << 20


class CopyPlan:
    """Where each tensor goes in a shard. It holds while kinds and shapes stay, and its lists go by blob."""

    def __init__(self, flat: Flat) -> None:
        self.own, self.shared = flat.own, flat.shared
        parts = [(shared, part) for shared in flat.shared for part in shared.parts]
        self.sources = [part.source for _, part in parts] + [own.source for own in flat.own]
        self.cuts = {blob: part.cut for blob, (_, part) in enumerate(parts) if part.cut}
        self.paths: list[Path] = [shared.path for shared, _ in parts] + [own.path for own in flat.own]
        blobs: list[Blob] = [(s.dtype, part.box.size) for s, part in parts] + [(o.dtype, o.shape) for o in flat.own]
        self.arrangement = Arrangement(blobs, flat.shared)
        self.own_offsets = self.arrangement.offsets[self.arrangement.first_own :]
        # By source, unlike the other lists.
        self.roles = roles_of(flat)
        self.has_copies = any(shared.copies for shared in flat.shared)
        self._table: tuple[list[list[object]], str] | None = None

    def fits(self, flat: Flat) -> bool:
        return self.own == flat.own and self.shared == flat.shared

    def table(self, flat: Flat) -> str:
        table = flat.table
        for own, offset in zip(flat.own, self.own_offsets, strict=True):
            table[own.number][2] = offset
        if self._table is None or self._table[0] != table:
            self._table = table, to_json(table)
        return self._table[1]

    @functools.cached_property
    def large(self) -> dict[int, str]:
        """The key path of each large tensor of this rank's own, by offset."""
        sized = zip(self.own, self.own_offsets, self.arrangement.sizes[self.arrangement.first_own :], strict=True)
        return {at: show(own.path) for own, at, size in sized if size >= _LARGE_TENSOR}

    def views(self, area: Area) -> list[torch.Tensor]:
        """A place in `area` for each blob. They are kept with it, so a steady save makes none.

        It writes nothing, as `prepare` calls it on slots that are not reserved.
        """
        if not (isinstance(area.views, tuple) and area.views[0] is self):
            arrangement = self.arrangement
            with torch.inference_mode():
                memory = torch.from_numpy(area.bytes[: arrangement.end])
                typed = {
                    dtype: memory.view(dtype) for dtype in {dtype for dtype, _ in arrangement.blobs} if len(memory)
                }
                made = [
                    typed[dtype].narrow(0, offset // dtype.itemsize, count).view(shape)
                    if (count := torch.Size(shape).numel())
                    else torch.empty(shape, dtype=dtype, device="cpu")
                    for (dtype, shape), offset in zip(arrangement.blobs, arrangement.offsets, strict=True)
                ]
            area.views = self, made
        views: list[torch.Tensor] = area.views[1]
        return views


class Capture:
    def __init__(self, flat: Flat, previous: CopyPlan | None) -> None:
        self.flat = flat
        self.lanes = copy.lanes(flat.tensors)
        self.plan = previous if previous and previous.fits(flat) else CopyPlan(flat)
        table, state = self.plan.table(flat), to_json(flat.tree)
        self.tree = f'{{"tensors":{table},"state":{state},"job":{to_json(flat.job)}}}'.encode()
        if (largest := max(len(self.tree), len(self.plan.arrangement.piece_list))) > MAX_TREE_BYTES:
            raise UnsupportedValue(
                f"the state's keys and plain values take {text.size(largest)}, and the limit is "
                f"{text.size(MAX_TREE_BYTES)}. Put long lists in tensors, and long strings in bytes."
            )
        self.size = self.plan.arrangement.end + len(self.tree)

    def pairs(self, area: Area, blobs: Sequence[int] | None = None) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The targets and the sources for copying these blobs, or all."""
        plan, tensors = self.plan, self.flat.tensors
        views = plan.views(area)
        if blobs is None and not plan.cuts:
            return views, list(map(tensors.__getitem__, plan.sources))
        blobs = range(len(views)) if blobs is None else blobs
        return [views[blob] for blob in blobs], list(map(self.source, blobs))

    def source(self, blob: int) -> torch.Tensor:
        tensor, cut = self.flat.tensors[self.plan.sources[blob]], self.plan.cuts.get(blob)
        return tensor.detach()[cut] if cut else tensor

    @property
    def rest(self) -> tuple[tuple[int, bytes], ...]:
        """What the shard has beside tensors and padding, by offset."""
        arrangement = self.plan.arrangement
        return (arrangement.piece_list_at, arrangement.piece_list), (arrangement.end, self.tree)

    def write_rest(self, area: Area) -> None:
        """Everything but the tensors."""
        area.bytes[self.plan.arrangement.padding] = 0
        for offset, data in self.rest:
            area.bytes[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
