"""Lossless compression that knows how floating-point numbers are laid out.

Only the byte with the sign and the exponent is predictable, and only when it is seen beside its like. So
a chunk is split into planes, one for each byte of a number, and each is kept compressed if that helps.
"""

import re
import struct
import threading

import numpy as np
import zstandard

from ..core.records import RAW

_PLANES = re.compile(r"planes-([1248])")
_LENGTH = struct.Struct("<I")
_SAMPLE_BYTES = 16 << 10
# Less of a gain is not worth the time that a restore spends on it.
_WORTHWHILE = 0.97

_local = threading.local()


def _zstd() -> tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor]:
    if not hasattr(_local, "zstd"):
        # Planes have hardly any true repeats, and coding the chance ones costs more than it saves.
        parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
        _local.zstd = zstandard.ZstdCompressor(compression_params=parameters), zstandard.ZstdDecompressor()
    pair: tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor] = _local.zstd
    return pair


def _squeeze(plane: memoryview) -> bytes | memoryview:
    compress = _zstd()[0].compress
    # Noise is told from a few samples, at a fraction of the cost.
    starts = range(0, len(plane), max(_SAMPLE_BYTES, len(plane) // 4))
    samples = [plane[start : start + _SAMPLE_BYTES] for start in starts]
    if all(len(compress(sample)) > _WORTHWHILE * len(sample) for sample in samples):
        return plane
    packed = compress(plane)
    return packed if len(packed) < len(plane) else plane


def encode(chunk: memoryview, float_size: int) -> tuple[str, bytes]:
    """The codec's name, and the bytes to store."""
    width = float_size if float_size in (2, 4, 8) and len(chunk) % float_size == 0 else 1
    numbers = np.frombuffer(chunk, np.uint8).reshape(-1, width)
    planes = [_squeeze(np.ascontiguousarray(numbers[:, byte]).data) for byte in range(width)]
    if sum(_LENGTH.size + len(plane) for plane in planes) > _WORTHWHILE * len(chunk):
        return RAW, bytes(chunk)
    return f"planes-{width}", b"".join(part for plane in planes for part in (_LENGTH.pack(len(plane)), plane))


def is_known(codec: str) -> bool:
    return codec == RAW or _PLANES.fullmatch(codec) is not None


def decode(codec: str, stored: memoryview, size: int) -> memoryview:
    """Raises `ValueError` if `stored` is malformed. It never makes more than `size` bytes."""
    if codec == RAW:
        return stored
    width = int(codec.removeprefix("planes-"))
    numbers = np.empty(size, np.uint8).reshape(-1, width)
    try:
        for byte in range(width):
            (length,) = _LENGTH.unpack_from(stored)
            plane: bytes | memoryview = stored[_LENGTH.size : _LENGTH.size + length]
            stored = stored[_LENGTH.size + length :]
            if length != len(numbers):
                if zstandard.frame_content_size(plane) != len(numbers):
                    raise ValueError("a plane has the wrong size")
                plane = _zstd()[1].decompress(plane)
            numbers[:, byte] = np.frombuffer(plane, np.uint8)
    except (struct.error, zstandard.ZstdError) as error:
        raise ValueError(str(error)) from None
    return numbers.reshape(-1).data
