"""The slots of one folder, kept within its budget."""

import asyncio
import contextlib
import errno
import fcntl
import io
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from ckptd_common import text

from .. import host
from ..config import Settings
from ..errors import BufferFull
from ..waits import Waits
from . import budget, files
from .budget import Allocate, Candidate, Reuse, Use
from .cache import Cache, Window
from .slot import BEING_WRITTEN, DATA, Slot

log = logging.getLogger(__name__)

_LOOK_AGAIN = 0.02
# The cache does not fill the buffer to the brim beside slots, as their flush is when a sidecar needs most memory.
_LEFT_FREE = 64 << 20

# A run and a rank.
Owner = tuple[str, int]
InThread = Callable[[Callable[[], object]], Awaitable[object]]


class Pool:
    def __init__(
        self, folder: Path, settings: Settings, slots: Iterable[Slot], in_thread: InThread, *, is_spill: bool = False
    ) -> None:
        self.folder = folder
        self.is_spill = is_spill
        self.size = settings.spill_size if is_spill else settings.buffer_size
        self.slots = {slot.id: slot for slot in slots if slot.is_spilled == is_spill}
        self.in_memory = host.is_memory(folder)
        # Slots are chosen as if it were not there, and it then makes way for them.
        self.cache = Cache(folder, lambda path: self._free_later(in_thread(lambda: path.unlink(missing_ok=True))))
        self._group = settings.group
        self._volume_free, self._measured_at = 0, -math.inf
        self._in_thread = in_thread
        self._unpin_wait = settings.waits.unpin
        self._absent_since: dict[Owner, float] = {}
        # Files that have been removed, and whose memory is not free yet.
        self._freeing: set[asyncio.Future[object]] = set()
        for slot in self.slots.values():
            # The last sidecar may have had another --group, or none.
            with contextlib.suppress(OSError), open(slot.path, "rb", opener=files.opener) as file:
                files.share(file.fileno(), self._group)

    @property
    def flag(self) -> str:
        return "--spill-dir" if self.is_spill else "--buffer-dir"

    @property
    def used(self) -> int:
        return sum(slot.cost for slot in self.slots.values())

    @property
    def volume_free(self) -> int:
        """As of the last second. Each system call on the event loop may cost it a wait for the GIL."""
        if time.monotonic() - self._measured_at > 1:
            self._volume_free, self._measured_at = host.volume(self.folder).free, time.monotonic()
        return self._volume_free

    async def take(
        self, owner: Owner, size: int, extra: int, share: int, use: Callable[[Slot], Use], numa_node: int | None = None
    ) -> Slot | None:
        """An empty slot, or `None` if there is no room now. The caller pins or claims it before it next awaits."""
        choice = self._choose(owner, size, extra, share, use)
        if isinstance(choice, Reuse):
            slot = self.slots[choice.id]
            slot.remove_seal()
            slot.set_seal(None)
            slot.idle_since, slot.is_window = None, False
            return slot
        if choice is None:
            return None
        try:
            return await self._allocate(owner, choice, extra, numa_node)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
                raise
            # The volume is shared, and has less room than the budget. Make do with the slots there are.
            idle = [slot for slot in self.slots.values() if use(slot) is not Use.BUSY]
            cached = self.cache.size
            self.cache.shrink(0)
            if self.cache.size < cached or any(map(self.remove, sorted(idle, key=use))):
                return await self.take(owner, size, extra, share, use, numa_node)
            # A shard that can't be spilled has another way to go.
            if not self.is_spill and (self.cache.size or any(slot.seal for slot in self.slots.values())):
                return None
            raise BufferFull(
                f"a shard of {text.size(size)} does not fit in {self.folder}, whose volume has only "
                f"{text.size(host.volume(self.folder).free)} free. Enlarge it, or change {self.flag}."
            ) from None

    def _choose(
        self, owner: Owner, size: int, extra: int, share: int, use: Callable[[Slot], Use]
    ) -> Reuse | Allocate | None:
        """It looks only at the files of the slots that it would take, as a backlog may have left hundreds."""
        written, room = set[str](), self.size - self.cache.pinned_size
        while True:
            candidates = [
                Candidate(id, s.capacity, s.extra, Use.BUSY if id in written else use(s), s.owner == owner)
                for id, s in self.slots.items()
            ]
            if (choice := budget.choose(candidates, size, extra, room, share)) is None:
                return None
            taken = [choice.id] if isinstance(choice, Reuse) else choice.evict
            if in_use := {id for id in taken if self.slots[id].has_writer()}:
                written |= in_use
            elif isinstance(choice, Allocate) or self.slots[choice.id].is_usable():
                return choice
            elif not self.remove(self.slots[choice.id]):
                written.add(choice.id)

    def give_back(self, use: Callable[[Slot], Use], is_present: Callable[[Owner], bool], waits: Waits) -> None:
        """Remove the slots that have long been idle. A rank keeps a few for as long as it is present."""
        now, idle = time.monotonic(), defaultdict(list)
        for slot in self.slots.values():
            if (state := use(slot)) is Use.BUSY:
                slot.idle_since = None
            else:
                slot.idle_since = slot.idle_since or now
                idle[slot.owner].append((state, slot.idle_since, slot.id))
        # Counted from when its rank was last here, as a job that saves rarely has old slots.
        self._absent_since = {owner: self._absent_since.get(owner, now) for owner in idle if not is_present(owner)}
        for owner, slots in idle.items():
            for position, (state, since, id) in enumerate(sorted(slots, reverse=True)):
                is_extra = state is Use.SPARE and position >= budget.IDLE_SLOTS_KEPT and now - since >= waits.spare
                absence = now - max(since, self._absent_since.get(owner, now))
                if is_extra or absence > (waits.deserted if state is Use.SPARE else waits.cache):
                    self.remove(self.slots[id])

    async def _allocate(self, owner: Owner, plan: Allocate, extra: int, numa_node: int | None) -> Slot:
        slot = Slot(self.folder / (secrets.token_hex(8) + DATA), plan.capacity, owner, extra, self.is_spill)
        for id in plan.evict:
            self.remove(self.slots[id])
        self.slots[slot.id] = slot
        self.cache.shrink(self.size - self.used - min(_LEFT_FREE, self.size // 16))
        try:
            with slot.pinned():
                await self._freed()
                await self._in_thread(lambda: slot.allocate(self._group, self.in_memory, numa_node))
        except BaseException:
            self.remove(slot)
            raise
        return slot

    async def allocate_window(self, window: Window) -> None:
        await self._freed()
        await self._in_thread(lambda: window.allocate(self._group, self.in_memory))

    async def _freed(self) -> None:
        """The budget counts that memory as free already."""
        if self._freeing:
            await asyncio.wait(self._freeing)

    def _free_later(self, work: Awaitable[object]) -> None:
        self._freeing.add(freeing := asyncio.ensure_future(work))
        freeing.add_done_callback(self._freeing.discard)

    def remove(self, slot: Slot) -> bool:
        """Returns false, and keeps the slot, while a client is writing to it."""
        try:
            file = slot.begin_removal()
        except BEING_WRITTEN:
            return False
        del self.slots[slot.id]
        if file:
            self._free_later(self._free(file))
        return True

    async def _free(self, file: io.FileIO) -> None:
        with file:
            await self._in_thread(lambda: file.truncate(0))
            deadline = time.monotonic() + self._unpin_wait
            # Pages that a device has pinned stay even now. The client has a BSD lock on the file until it lets them go.
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return
                if time.monotonic() > deadline:
                    log.warning(
                        "a trainer has kept a removed slot pinned for %g s, and may be frozen. "
                        "Until it lets go, the buffer takes more memory than --buffer-size.",
                        self._unpin_wait,
                    )
                    return
                await asyncio.sleep(_LOOK_AGAIN)
