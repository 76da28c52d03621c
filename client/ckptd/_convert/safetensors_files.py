"""safetensors files, alone or sharded with an index as Hugging Face lays them out.

They are written here and not by the library, which needs all of a file's tensors in memory at once.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from .._exceptions import UnsupportedValue
from .._pieces import Box
from .._state import casting
from .._state.saved import Read, Stored
from .._state.values import dtype_name
from .source import Source

SUFFIX = ".safetensors"
INDEX = "model.safetensors.index.json"
_MODEL_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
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


class _Entry(NamedTuple):
    stored: Stored
    # As it is written.
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


def _shards(tensors: Mapping[str, _Entry], limit: float) -> list[dict[str, _Entry]]:
    shards: list[dict[str, _Entry]] = [{}]
    size = 0
    for name, entry in tensors.items():
        if size and size + entry.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = entry
        size += entry.nbytes
    # The format allows no gaps, so the widest numbers go first to keep all aligned.
    return [dict(sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize)) for shard in shards]


def _header(shard: Mapping[str, _Entry], ties: Mapping[str, str]) -> bytes:
    # The library's save_model notes tied names in the same way.
    header: dict[str, object] = {
        "__metadata__": {alias: name for alias, name in ties.items() if name in shard} | {"format": "pt"}
    }
    offset = 0
    for name, entry in shard.items():
        if (dtype := dtype_name(entry.dtype)) not in _DTYPES:
            raise UnsupportedValue(f"{name} is {dtype}, which safetensors lacks. Use --format torch.")
        span = [offset, offset := offset + entry.nbytes]
        header[name] = {"dtype": _DTYPES[dtype], "shape": entry.stored.shape, "data_offsets": span}
    data = json.dumps(header, separators=(",", ":")).encode()
    data += b" " * (-len(data) % 8)
    return len(data).to_bytes(8, "little") + data


def _batches(shard: Mapping[str, _Entry], buffer: torch.Tensor) -> Iterator[list[tuple[str, Read]]]:
    """The reads that fill the buffer, time after time, however large a tensor is."""
    batch: list[tuple[str, Read]] = []
    used = 0
    for name, (stored, _) in shard.items():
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
                yield batch
                batch, used = [], 0
    yield batch


def write(source: Source, tensors: Mapping[str, Stored], out: Path, shard_size: int, dtype: torch.dtype | None) -> None:
    """`out` is one file or a folder. Floating tensors are cast to `dtype`, if there is one."""
    create = source.outputs.add
    first_names: dict[Stored, str] = {}
    ties = {name: first for name, stored in tensors.items() if (first := first_names.setdefault(stored, name)) != name}
    unique = {name: _Entry(stored, casting.target(stored.dtype, dtype)) for stored, name in first_names.items()}
    single = out.suffix == SUFFIX
    shards = _shards(unique, float("inf") if single else shard_size)
    names = [f"model-{number:05d}-of-{len(shards):05d}{SUFFIX}" for number in range(1, len(shards) + 1)]
    paths = [out] if single else [out / name for name in (names if len(shards) > 1 else ["model" + SUFFIX])]
    headers = [_header(shard, ties) for shard in shards]
    files = [create(path) for path in paths]

    total, done = sum(entry.nbytes for entry in unique.values()), 0
    buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8)
    for shard, header, file in zip(shards, headers, files, strict=True):
        with open(file, "wb") as stream:
            stream.write(header)
            for batch in _batches(shard, buffer):
                source.reader.read([read for _, read in batch])
                for name, read in batch:
                    values = casting.cast(read.tensor, dtype, name)
                    done += stream.write(values.reshape(-1).view(torch.uint8).numpy().data)
                source.on_progress(done, total)
    if len(shards) > 1:
        places = {name: path.name for shard, path in zip(shards, paths, strict=True) for name in shard}
        create(out / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))


def model_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("model*") if _MODEL_FILE.fullmatch(path.name))


def is_one(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and start[5:8] == bytes(3)


def read(path: Path) -> dict[str, torch.Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        notes = file.metadata() or {}
    return tensors | {alias: tensors[name] for alias, name in notes.items() if name in tensors and alias != "format"}
