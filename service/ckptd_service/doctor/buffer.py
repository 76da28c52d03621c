"""Compares a buffer's budgets with what its volumes and its cgroup can really give, and with a checkpoint's size."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptd_common import text

from .. import host
from ..buffer import budget, tiers
from ..config import Settings, room_for_slots
from ..core.models import BufferStatus, Finding, SidecarStatus
from . import stall


class Folder(NamedTuple):
    """The buffer's folder, or the spill folder."""

    path: Path
    budget: int
    # What the volume has free, and what the slots have of it already.
    room: int
    in_memory: bool
    # Why no slot can be made there.
    error: str = ""

    @classmethod
    def of_running(cls, status: BufferStatus) -> "Folder":
        return cls(
            Path(status.folder), status.budget_bytes, status.volume_free_bytes + status.used_bytes, status.in_memory
        )

    @classmethod
    def planned(cls, path: Path, size: int) -> "Folder":
        try:
            with tempfile.TemporaryFile(dir=host.nearest(path)) as file:
                os.posix_fallocate(file.fileno(), 0, budget.PAGE)
        except OSError as error:
            return cls(path, size, 0, False, f"can't make a slot in {path}: {error.strerror}.")
        return cls(path, size, room_for_slots(path), host.is_memory(path))

    def __str__(self) -> str:
        return f"{text.size(self.budget)} in {self.path}, whose volume has room for {text.size(self.room)}"


class Capacity(NamedTuple):
    buffer: Folder
    spill: Folder | None
    memory_limit: int

    @classmethod
    def of_running(cls, status: SidecarStatus) -> "Capacity":
        spill = Folder.of_running(status.spill) if status.spill else None
        return cls(Folder.of_running(status.buffer), spill, status.buffer.memory_limit_bytes)

    @classmethod
    def planned(cls, settings: Settings) -> "Capacity":
        spill = Folder.planned(settings.spill_dir, settings.spill_size) if settings.spill_dir else None
        return cls(Folder.planned(settings.buffer_dir, settings.buffer_size), spill, host.memory_limit())

    @property
    def memory_needed(self) -> int:
        return sum(folder.budget for folder in (self.buffer, self.spill) if folder and folder.in_memory)

    @property
    def real(self) -> tiers.Room:
        """The budgets, as far as they can be had."""
        memory = min(self.buffer.budget, self.buffer.room)
        memory = min(memory, self.memory_limit - host.OWN_MEMORY) if self.buffer.in_memory else memory
        return tiers.Room(max(0, memory), min(self.spill.budget, self.spill.room) if self.spill else 0)

    def window_for(self, size: int) -> int | None:
        """That of a checkpoint that would be written through."""
        real = self.real
        return tiers.window(size, real.memory, real.memory) if budget.cost(size) > max(real) else None


def judge(capacity: Capacity, checkpoint_size: int | None) -> Iterator[Finding]:
    yield _buffer(capacity.buffer)
    if capacity.spill:
        yield _spill(capacity.spill)
    if capacity.memory_needed:
        yield _memory(capacity)
    if checkpoint_size and not capacity.buffer.error:
        yield from _fit(capacity, checkpoint_size)


def _buffer(folder: Folder) -> Finding:
    if folder.error:
        remedy = "Mount a memory volume there that this user may write to, or change --buffer-dir."
        return Finding.of("buffer", "failed", folder.error, remedy)
    if folder.room < folder.budget:
        remedy = "Enlarge the volume (sizeLimit, --shm-size), clear it, or lower --buffer-size."
        return Finding.of("buffer", "failed", f"{folder}.", remedy)
    if not folder.in_memory:
        remedy = "Put --buffer-dir on a memory volume: /dev/shm, or an emptyDir with `medium: Memory`."
        return Finding.of("buffer", "warning", f"{folder} and is a disk, which is slower.", remedy)
    return Finding.of("buffer", "ok", f"{folder}.")


def _spill(folder: Folder) -> Finding:
    if folder.error:
        return Finding.of("spill", "failed", folder.error, "Choose a --spill-dir that this user may write to.")
    if folder.room < folder.budget:
        remedy = "Clear the disk, or lower --spill-size. A save that finds it full waits for the store."
        return Finding.of("spill", "warning", f"{folder}.", remedy)
    return Finding.of("spill", "ok", f"{folder}.")


def _memory(capacity: Capacity) -> Finding:
    needed = capacity.memory_needed + host.OWN_MEMORY
    said = f"the sidecar may use {text.size(capacity.memory_limit)}, and needs {text.size(needed)} with a full buffer."
    if needed > capacity.memory_limit:
        remedy = "Raise its memory limit, or lower --buffer-size. Otherwise the kernel will kill it."
        return Finding.of("memory", "failed", said, remedy)
    return Finding.of("memory", "ok", said)


def _fit(capacity: Capacity, size: int) -> Iterator[Finding]:
    """The stall of a save that is written through comes with the store's speed."""
    in_memory, spilled = (total // budget.cost(size) for total in capacity.real)
    said = f"the buffer holds {text.count(in_memory, 'checkpoint')} of {text.size(size)}"
    said += f", and the spill folder {spilled}" * bool(capacity.spill)
    one = budget.needed(size)
    remedy = (
        f"Set --buffer-size to {text.size(2 * one)} for two, or {text.size(3 * one)} for three. "
        f"Or {'raise --spill-size to that' if capacity.spill else 'give --spill-dir that much of a local disk'}."
    )
    if in_memory + spilled:
        said += f". A save goes to {'memory' if in_memory else 'the spill folder'}"
        if in_memory + spilled == 1:
            yield Finding.of("fit", "warning", f"{said}, and waits for the last flush.", remedy)
        else:
            yield Finding.of("fit", "ok", f"{said}.")
        yield stall.spilled(size, capacity.spill.path) if capacity.spill and not in_memory else stall.in_memory(size)
    elif capacity.window_for(size):
        yield Finding.of("fit", "warning", f"{said}. A save is written through, and waits for the store.", remedy)
    else:
        yield Finding.of("fit", "failed", f"{said}, and is too small even to write it through.", remedy)
