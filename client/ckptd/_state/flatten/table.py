"""Enters a state's tensors in its table, and works out which parts of each this rank saves."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._exceptions import UnsupportedValue
from ..._pieces import Box
from ..tree import layout, values
from ..tree.flat import BoxToSave, Flat, Own, ReplicaCopy, Shared, identity
from ..tree.layout import Ranks, ReplicaRanks
from ..tree.paths import Path, show, unique
from ..tree.sharded import Sharded, boxes_of
from ..tree.values import Json

# Local tensors, each with the boxes of the whole that it has, and their places in it.
_Held = Sequence[tuple[torch.Tensor, Sequence[tuple[Box, Box]]]]


def check_has_values(tensor: torch.Tensor, path: Path) -> None:
    if tensor.is_meta:
        raise UnsupportedValue(f"{show(path)} is on the meta device, so it has no values. Materialize it first.")


class Table:
    def __init__(self, flat: Flat, ranks: Ranks) -> None:
        self._flat = flat
        self._ranks = ranks
        # By id: each `Sharded`, which keeps that id its own, and its place in the table.
        self._sharded: dict[int, tuple[Sharded, int]] = {}

    def tensor(self, tensor: torch.Tensor, path: Path, replicas: ReplicaRanks | None) -> Json:
        check_has_values(tensor, path)
        kind = "parameter" if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter) else "tensor"
        node = {"t": kind, "i": self.entry(tensor, path, replicas)}
        return node | {"grad": True} if tensor.requires_grad else node

    def sharded(
        self,
        sharded: Sharded,
        path: Path,
        replicas: ReplicaRanks | None,
        *,
        distributed: bool,
        among: tuple[int, ...] = (),
    ) -> Json:
        """`among` are the ranks whose pieces make up the tensor, if other ranks may have one of their own."""
        table, key = self._flat.table, unique(path) + (self._ranks.label(among) if among else "")
        if (number := self._sharded.setdefault(id(sharded), (sharded, len(table)))[1]) < len(table):
            return {"t": "tensor", "i": number}
        for _, tensor in sharded.pieces:
            check_has_values(tensor, path)
        table.append([values.dtype_name(sharded.dtype), sharded.global_shape, None, "cpu", distributed])
        pieces = [(tensor, [(box, Box.whole(box.size))]) for box, tensor in boxes_of(sharded) if not sharded.replica]
        self._share(key, sharded.dtype, path, replicas, pieces)
        return {"t": "tensor", "i": number}

    def entry(self, tensor: torch.Tensor, path: Path, replicas: ReplicaRanks | None) -> int:
        """Add a tensor to the table, unless it is tied to one that is there."""
        table = self._flat.table
        distributed = type(tensor) is not torch.Tensor and layout.is_dtensor(tensor)
        number = self._flat.numbers.setdefault(identity(tensor), len(table))
        if number < len(table):
            return number
        device, shape = "cpu" if tensor.is_cpu else tensor.device.type, tuple(tensor.shape)
        table.append([values.dtype_name(tensor.dtype), shape, None, device, distributed])
        if distributed:
            spread = self.spread(tensor, path)
            key, local = unique(path) + self._ranks.label(spread.mesh_ranks), layout.local_of(tensor)
            self._share(key, local.dtype, path, spread.replicas, [(local, spread.boxes)])
        elif replicas and tensor.numel():
            key, whole = unique(path) + self._ranks.label(replicas.ranks), Box.whole(shape)
            self._share(key, tensor.dtype, path, replicas, [(tensor, [(whole, whole)])])
        else:
            self._flat.own.append(Own(self._keep(tensor), number, tensor.dtype, shape, path))
        return number

    def spread(self, tensor: Any, path: Path) -> layout.Spread:
        """How a DTensor lies across the ranks, having checked that all of it will be saved."""
        spread = layout.spread(tensor, path)
        saving = len(self._ranks.within(spread.mesh_ranks))
        if spread.boxes and saving * len(spread.replicas.ranks) < len(spread.mesh_ranks):
            raise UnsupportedValue(
                f"{show(path)} is sharded over ranks that are not all saving. Give the Checkpointer a "
                "process_group that has its whole mesh."
            )
        return spread

    def _keep(self, tensor: torch.Tensor) -> int:
        self._flat.tensors.append(tensor)
        return len(self._flat.tensors) - 1

    def _share(self, key: str, dtype: torch.dtype, path: Path, replicas: ReplicaRanks | None, held: _Held) -> None:
        """Work out which parts of the table's last tensor this rank saves, from what it holds of that."""
        entry, ranks, parts, copies = self._flat.table[-1], self._ranks, [], []
        entry[2] = key
        for local, boxes in held:
            source, whole = self._keep(local), Box.whole(local.shape)
            for box, place in boxes:
                for part in ranks.my_parts(key, box, dtype.itemsize, replicas) if replicas else [box]:
                    inside = part.moved(box, place)
                    parts.append(BoxToSave(part, source, None if inside == whole else inside.slices_in(whole)))
            if boxes and replicas and ranks.should_be_equal(replicas):
                is_split = ranks.is_split(max(box.volume for box, _ in boxes) * dtype.itemsize, replicas)
                copies.append(ReplicaCopy(source, boxes[0][0].start, is_split))
        prevails = replicas is not None and ranks.prevails(replicas)
        self._flat.shared.append(Shared(key, dtype, entry[1], parts, path, tuple(copies), prevails))
