"""Compares a buffer's budget with what its volume and its cgroup can really give."""

import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from ckptd_common import text

from .. import host
from ..buffer import budget
from ..config import Settings
from ..core.models import BufferStatus, Finding


class Capacity(NamedTuple):
    folder: str
    budget: int
    # What the volume has free, and what the buffer has of it already.
    room: int
    in_memory: bool
    memory_limit: int

    @classmethod
    def of_running(cls, status: BufferStatus) -> "Capacity":
        room = status.volume_free_bytes + status.used_bytes
        return cls(status.folder, status.budget_bytes, room, status.in_memory, status.memory_limit_bytes)


def judge_planned(settings: Settings, checkpoint_size: int | None) -> Iterator[Finding]:
    folder = settings.buffer_dir
    try:
        with tempfile.TemporaryFile(dir=host.nearest(folder)) as file:
            os.posix_fallocate(file.fileno(), 0, budget.PAGE)
    except OSError as error:
        yield Finding.of(
            "buffer",
            "failed",
            f"can't make a slot in {folder}: {error.strerror}.",
            "Mount a memory volume there that this user may write to, or change --buffer-dir.",
        )
        return
    room = host.volume(folder).free + sum(slot.stat().st_size for slot in folder.glob("*.slot"))
    capacity = Capacity(str(folder), settings.buffer_size, room, host.is_memory(folder), host.memory_limit())
    yield from judge(capacity, checkpoint_size)


def judge(capacity: Capacity, checkpoint_size: int | None) -> Iterator[Finding]:
    yield _volume(capacity)
    real = min(capacity.budget, capacity.room)
    if capacity.in_memory:
        yield _memory(capacity)
        real = min(real, capacity.memory_limit - host.OWN_MEMORY)
    if checkpoint_size:
        yield _fit(max(0, real), checkpoint_size)


def _volume(capacity: Capacity) -> Finding:
    said = f"{text.size(capacity.budget)} in {capacity.folder}, whose volume has room for {text.size(capacity.room)}"
    if capacity.room < capacity.budget:
        remedy = "Enlarge the volume (sizeLimit, --shm-size), clear it, or lower --buffer-size."
        return Finding.of("buffer", "failed", f"{said}.", remedy)
    if not capacity.in_memory:
        remedy = "Put --buffer-dir on a memory volume: /dev/shm, or an emptyDir with `medium: Memory`."
        return Finding.of("buffer", "warning", f"{said} and is a disk, which is slower.", remedy)
    return Finding.of("buffer", "ok", f"{said}.")


def _memory(capacity: Capacity) -> Finding:
    needed = capacity.budget + host.OWN_MEMORY
    said = f"the sidecar may use {text.size(capacity.memory_limit)}, and needs {text.size(needed)} with a full buffer."
    if needed > capacity.memory_limit:
        remedy = "Raise its memory limit, or lower --buffer-size. Otherwise the kernel will kill it."
        return Finding.of("memory", "failed", said, remedy)
    return Finding.of("memory", "ok", said)


def _fit(real: int, size: int) -> Finding:
    count = real // budget.cost(size)
    said = f"the buffer holds {text.count(count, 'checkpoint')} of {text.size(size)}"
    one = budget.needed(size)
    remedy = f"Set --buffer-size to {text.size(2 * one)} for two, or {text.size(3 * one)} for three."
    if count == 0:
        return Finding.of("fit", "failed", f"{said}.", remedy)
    if count == 1:
        return Finding.of("fit", "warning", f"{said}, so each save waits for the last flush.", remedy)
    return Finding.of("fit", "ok", f"{said}.")
