"""Writes a torch.distributed.checkpoint folder from one process, holding one saved piece in memory at a time."""

import dataclasses
import io
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from .._exceptions import UnsupportedValue
from .._pieces import Box
from .._state.restore.build import ABSENT, StateAllocator
from .._state.restore.merged import MergedTreeBuilder
from .._state.tree.paths import show
from .._state.tree.saved import Cursor, Read, Stored
from .source import Source


class Skeleton(MergedTreeBuilder):
    """Makes trees with a meta tensor in the place of each saved one."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.saved)
        self._source = source
        self.stored: dict[int, tuple[torch.Tensor, Stored]] = {}

    def bare_value(self, cursor: Cursor, like: Any = ABSENT, allocate: StateAllocator | None = None) -> Any:
        if cursor.sample.is_made_of_parts:
            raise UnsupportedValue(
                f"{show(cursor.path)} is of a tensor subclass, such as a quantized one. Use --format torch."
            )
        if cursor.sample.kind not in ("tensor", "parameter") or not (stored := cursor.agreed().stored):
            return super().bare_value(cursor, like, allocate)
        made = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        self.stored[id(made)] = made, stored
        return made

    def write(self, folder: Path, tree: dict[str, Any], *, is_flat: bool = False) -> None:
        """Unless it `is_flat`, nested keys are joined by dots, and any other value is pickled."""
        source = self._source
        source.reader.read(self.reads)
        self.reads = []
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            writer = dcp.FileSystemWriter(scratch, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
            try:
                dcp.save(tree, storage_writer=writer, planner=_PiecewisePlanner(source, self, is_flat), no_dist=True)  # type: ignore[attr-defined]
            except CheckpointException as error:
                raise next(iter(error.failures.values()))[0] from None
            for file in sorted(Path(scratch).iterdir()):
                file.replace(source.outputs.add(folder / file.name))


class _PiecewisePlanner(dcp.DefaultSavePlanner):  # type: ignore[name-defined, misc]
    def __init__(self, source: Source, skeleton: Skeleton, is_flat: bool) -> None:
        super().__init__(flatten_state_dict=not is_flat)
        self._source, self._skeleton, self._is_flat = source, skeleton, is_flat
        for _, stored in skeleton.stored.values():
            source.saved.vouch_for(stored)
        sizes = (p.box.volume * stored.dtype.itemsize for _, stored in skeleton.stored.values() for p in stored.pieces)
        # The writer holds on to every tensor until its file is closed, so all are made of this memory.
        self._buffer = np.empty(max(sizes, default=0), np.uint8)
        self._done = self._total = 0

    def _stored(self, name: str) -> Stored | None:
        found = self._skeleton.stored.get(id(self.state_dict[name]))
        return found and found[1]

    def _pieces(self, item: WriteItem) -> list[WriteItem]:
        if (stored := self._stored(item.index.fqn)) is None:
            return [item]
        self._total += stored.nbytes
        items = []
        for box in [piece.box for piece in stored.pieces if piece.box.volume] or [Box.whole(stored.shape)]:
            chunk = ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.size))
            data = TensorWriteData(chunk, TensorProperties(dtype=stored.dtype), torch.Size(stored.shape))
            items.append(WriteItem(MetadataIndex(item.index.fqn, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return items

    def create_local_plan(self) -> SavePlan:
        plan: SavePlan = super().create_local_plan()
        return dataclasses.replace(plan, items=[piece for item in plan.items for piece in self._pieces(item)])

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        if (stored := self._stored(write_item.index.fqn)) is None or write_item.tensor_data is None:
            value = self.state_dict[write_item.index.fqn]
            made: io.BytesIO = (
                value if self._is_flat and isinstance(value, io.BytesIO) else super().resolve_data(write_item)
            )
            return made
        chunk = write_item.tensor_data.chunk
        data = torch.from_numpy(self._buffer[: chunk.sizes.numel() * stored.dtype.itemsize])
        piece = data.view(stored.dtype).view(chunk.sizes) if len(data) else torch.empty(chunk.sizes, dtype=stored.dtype)
        self._source.reader.read([Read(stored, Box(tuple(chunk.offsets), tuple(chunk.sizes)), piece)])
        self._done += piece.nbytes
        self._source.on_progress(self._done, self._total)
        return piece
