"""Says for how long a save would hold training up, by the tier that it goes to."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from ckptd_common import text
from ckptd_common.limits import MAX_CHUNK

from .. import host
from ..core.models import Finding

# A copy of less would stay in the CPU's cache.
_COPY_BYTES = 128 << 20
# A disk is tried with this much, or for this long.
_WRITE_BYTES, _WRITE_SECONDS = 1 << 30, 2.0


def seconds(value: float) -> str:
    return f"{value:.{0 if value >= 10 else 1 if value >= 1 else 2}f} s"


def in_memory(size: int) -> Finding:
    source, target = np.ones((2, min(size, _COPY_BYTES)), np.uint8)
    began = time.perf_counter()
    np.copyto(target, source)
    rate = len(source) / (time.perf_counter() - began)
    said = (
        f"about {seconds(size / rate)} or less, as one core copies {text.size(rate)}/s. A GPU's link sets its own pace."
    )
    return Finding.of("stall", "ok", said)


def spilled(size: int, folder: Path) -> Finding:
    block, written = os.urandom(min(size, MAX_CHUNK)), 0
    try:
        most = min(size, _WRITE_BYTES, host.volume(folder).free // 2)
        with tempfile.TemporaryFile(dir=host.nearest(folder), buffering=0) as file:
            began = time.perf_counter()
            while not written or (written < most and time.perf_counter() - began < _WRITE_SECONDS):
                written += file.write(block)
            cached = written / (time.perf_counter() - began)
            os.fdatasync(file.fileno())
            synced = written / (time.perf_counter() - began)
    except OSError as error:
        return Finding.of("stall", "skipped", f"it was not measured, as {folder} can't be written: {error.strerror}.")
    said = (
        f"about {seconds(size / cached)} while the kernel has memory to cache the writes, and {seconds(size / synced)} "
        f"at the disk's own {text.size(synced)}/s."
    )
    return Finding.of("stall", "ok", said)


def written_through(size: int, window: int, upload_rate: float) -> Finding:
    said = f"about {seconds(max(0, size - window) / upload_rate)}, until the store has all but {text.size(window)}."
    return Finding.of("stall", "ok", said)
