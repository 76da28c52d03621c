"""safetensors files, alone or sharded with an index as Hugging Face lays them out.

They are written here and not by the library, which needs all of a file's tensors in memory at once.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from .._exceptions import UnsupportedValue
from .._pieces import Box
from .._state.tree import casting
from .._state.tree.saved import Read, Stored
from .._state.tree.values import dtype_name
from .source import Source

SUFFIX = ".safetensors"
_BUFFER_BYTES = 64 << 20
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class FileTensor(NamedTuple):
    """A tensor that is to be written."""

    # A saved tensor is streamed. Any other is made whole, when its turn comes.
    values: Stored | Callable[[], torch.Tensor]
    shape: tuple[int, ...]
    # As it is written.
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self, source: Source, name: str) -> torch.Tensor:
        made = source.whole(self.values) if isinstance(self.values, Stored) else self.values().clone()
        return casting.cast(made, self.dtype, name)


class Contents(NamedTuple):
    tensors: dict[str, FileTensor]
    metadata: dict[str, str]
    # The names that are left out, each with the name under which its tensor is written.
    ties: dict[str, str]


def _shards(tensors: Mapping[str, FileTensor], limit: int | None) -> list[dict[str, FileTensor]]:
    shards: list[dict[str, FileTensor]] = [{}]
    size = 0
    for name, entry in tensors.items():
        if size and limit is not None and size + entry.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = entry
        size += entry.nbytes
    # The format allows no gaps, so the widest numbers go first to keep all aligned.
    return [dict(sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize)) for shard in shards]


def _header(shard: Mapping[str, FileTensor], contents: Contents) -> bytes:
    # The library's save_model notes tied names in the same way.
    metadata = {alias: name for alias, name in contents.ties.items() if name in shard} | contents.metadata
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, entry in shard.items():
        if (dtype := dtype_name(entry.dtype)) not in _DTYPES:
            raise UnsupportedValue(f"{name} is {dtype}, which safetensors lacks. Use --format torch.")
        span = [offset, offset := offset + entry.nbytes]
        header[name] = {"dtype": _DTYPES[dtype], "shape": entry.shape, "data_offsets": span}
    data = json.dumps(header, separators=(",", ":")).encode()
    data += b" " * (-len(data) % 8)
    return len(data).to_bytes(8, "little") + data


def _parts(source: Source, shard: Mapping[str, FileTensor], buffer: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The values in order. Saved ones come through the buffer, time after time, however large a tensor is."""
    batch: list[tuple[str, Read]] = []
    used = 0

    def read() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal used
        source.reader.read([one for _, one in batch])
        yield from ((name, one.tensor) for name, one in batch)
        batch.clear()
        used = 0

    for name, (stored, _, _) in shard.items():
        if not isinstance(stored, Stored):
            yield from read() if batch else ()
            yield name, stored()
            continue
        whole, width, done = Box.whole(stored.shape), stored.dtype.itemsize, 0
        while done < whole.volume:
            used += -used % width
            span = range(done, min(whole.volume, done + (len(buffer) - used) // width))
            for box in whole.cover(span):
                place = buffer[used : used + box.volume * width].view(stored.dtype).view(box.size)
                batch.append((name, Read(stored, box, place)))
                used += box.volume * width
            done = span.stop
            if used == len(buffer):
                yield from read()
    yield from read()


def write(source: Source, contents: Contents, out: Path, shard_size: int | None = None) -> None:
    """If they take several files, those and their index are named after `out`."""
    shards = _shards(contents.tensors, shard_size)
    numbered = [out.with_stem(f"{out.stem}-{n:05d}-of-{len(shards):05d}") for n in range(1, len(shards) + 1)]
    paths = numbered if len(shards) > 1 else [out]
    headers = [_header(shard, contents) for shard in shards]
    files = [source.outputs.add(path) for path in paths]

    total, done = sum(entry.nbytes for entry in contents.tensors.values()), 0
    buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8)
    for shard, header, file in zip(shards, headers, files, strict=True):
        with open(file, "wb") as stream:
            stream.write(header)
            for name, part in _parts(source, shard, buffer):
                values = casting.cast(part, shard[name].dtype, name).contiguous()
                # A tensor of one element counts as contiguous with any stride.
                done += stream.write(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data)
                source.on_progress(done, total)
    if len(shards) > 1:
        places = {name: path.name for shard, path in zip(shards, paths, strict=True) for name in shard}
        # diffusers looks here for what torchao has noted.
        metadata = {key: value for key, value in contents.metadata.items() if key != "format"} | {"total_size": total}
        index = json.dumps({"metadata": metadata, "weight_map": places}, indent=2)
        source.outputs.add(out.with_name(out.name + ".index.json")).write_text(index)


def is_one(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and start[5:8] == bytes(3)


def read(path: Path) -> dict[str, torch.Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        notes = file.metadata() or {}
    return tensors | {alias: tensors[name] for alias, name in notes.items() if name in tensors and alias != "format"}
