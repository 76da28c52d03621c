"""A small slot through which a restore passes chunks to a client, at the cost of no copy in the sidecar."""

import contextlib
import mmap
import secrets

from ckptd_proto.wire import STAGE_BYTES

from ..errors import BufferFull
from . import files
from .budget import Use
from .pool import Buffer
from .slot import Slot


class Window:
    """The only kind of slot that the sidecar maps. It lasts for seconds, and holds nothing that could be lost."""

    def __init__(self, buffer: Buffer, slot: Slot) -> None:
        self.name = slot.path.name
        self.busy = False
        self._buffer = buffer
        self._slot = slot
        with open(slot.path, "r+b", opener=files.opener) as file:
            self.memory = memoryview(mmap.mmap(file.fileno(), STAGE_BYTES))
        slot.pins += 1

    @classmethod
    async def open(cls, buffer: Buffer) -> "Window | None":
        """It counts against the budget, and takes only room that is free."""
        with contextlib.suppress(BufferFull, OSError, ValueError):
            if slot := await buffer.take(("", -secrets.randbits(32)), STAGE_BYTES, 0, buffer.size, lambda _: Use.BUSY):
                return cls(buffer, slot)
        return None

    def close(self) -> None:
        self._slot.pins -= 1
        self._buffer.remove(self._slot)
