"""The trainer writes straight into the sidecar's slot, through a mapping that it keeps."""

import contextlib
import fcntl
import os
import threading
from pathlib import Path
from typing import cast

import numpy as np

from ckptd_proto.v1 import sidecar_pb2 as pb

from .. import _threads
from .._exceptions import Corrupt, Unavailable
from .._rpc.connection import Sidecar
from .area import Area
from .base import SLOT_TRIES, Transport
from .chunkwise import Source
from .reservation import Reservation

_LOOK_AGAIN = 0.1


class SharedMemory(Transport):
    def __init__(self, sidecar: Sidecar, writer: pb.Writer) -> None:
        super().__init__(sidecar, writer)
        self._areas: dict[str, Area] = {}
        # The files of the areas that a device may have pinned, and what ends the thread that watches them.
        self._pinned: dict[str, Path] = {}
        self._unwatch: threading.Event | None = None

    def _drop_removed(self, stop: threading.Event) -> None:
        """The sidecar can't free pinned memory, and waits for this before it allocates more."""
        while not stop.wait(_LOOK_AGAIN):
            for id, path in list(self._pinned.items()):
                if not os.path.exists(path):
                    self._drop(id)

    def _drop(self, id: str) -> None:
        self._pinned.pop(id, None)
        self._areas.pop(id, None)

    def _map_for_pinning(self, slot: pb.Slot, path: Path, fd: int) -> None:
        # This lock belongs to the open file, which the mapping keeps open. So the two end together.
        fcntl.flock(fd, fcntl.LOCK_SH)
        self._areas[slot.id], self._pinned[slot.id] = Area(slot.capacity, fd), path
        if self._unwatch is None:
            self._unwatch = stop = threading.Event()
            _threads.start_daemon("unpin", lambda: self._drop_removed(stop))

    def _open(self, slot: pb.Slot) -> tuple[int, Area | None] | None:
        """Lock a slot, and map it if it is to hold a shard in memory. `None` if the sidecar has taken it back."""
        folder = self._sidecar.spill_dir if slot.tier == pb.TIER_SPILL else self._sidecar.buffer_dir
        if folder is None:
            raise Unavailable(
                "the sidecar came back with a buffer that this process can't open. Restore it, or restart."
            )
        try:
            fd = os.open(folder / slot.file, os.O_RDWR)
        except FileNotFoundError:
            return None
        try:
            # A POSIX lock, as forked children don't inherit it. While it is held the sidecar neither
            # reuses the file nor shrinks it, which would be a SIGBUS here.
            fcntl.lockf(fd, fcntl.LOCK_SH)
            info = os.fstat(fd)
            is_whole = info.st_nlink and info.st_size == slot.capacity
            if is_whole and slot.tier != pb.TIER_MEMORY:
                self._drop(slot.id)
                return fd, None
            if is_whole and self.filler.pins and slot.id not in self._pinned:
                self._map_for_pinning(slot, folder / slot.file, fd)
            elif is_whole:
                area = self._areas[slot.id] = self._areas.get(slot.id) or Area(slot.capacity, fd)
                return fd, area
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)
        # The save gets a descriptor of its own, or a DataLoader worker that is forked during it would keep that lock.
        return self._open(slot) if is_whole else None

    def warm(self, size: int, growth: int) -> list[Area]:
        areas: list[Area] = []
        for slot in self._prepare(size, growth).slots:
            if opened := self._open(slot):
                os.close(opened[0])
                areas += filter(None, opened[1:])
        return areas

    def reserve(self, request: pb.ReserveRequest) -> Reservation:
        for _ in range(SLOT_TRIES):
            reply = self._ask_for_slot(request)
            for gone in set(self._areas).difference(reply.kept):
                self._drop(gone)
            reservation = Reservation.of(request, reply)
            if reservation.tier == pb.TIER_SPILL:
                # The sidecar writes it for a process that can't, and says what is wrong with the disk.
                with contextlib.suppress(OSError, Unavailable):
                    reservation.fd, _ = self._open(reply.slot) or (None, None)
                return reservation
            if opened := self._open(reply.slot):
                reservation.fd, reservation.area = opened
                return reservation
        raise self.slots_keep_vanishing()

    def send(self, reservation: Reservation, source: Source) -> None:
        super().send(reservation, source)
        if reservation.tier == pb.TIER_THROUGH:
            # The next save can then have the window as soon as it is empty.
            self.release(reservation)

    def release(self, reservation: Reservation) -> None:
        if reservation.fd is not None:
            fd, reservation.fd = reservation.fd, None
            try:
                if reservation.area and reservation.area.is_spoilt:
                    # The sidecar never hands out a slot that has been cut short.
                    os.ftruncate(fd, 0)
            finally:
                os.close(fd)

    def close(self) -> None:
        if stop := self._unwatch:
            stop.set()
        self._unwatch = None
        self._pinned.clear()
        self._areas.clear()

    def _fill(self, reservation: Reservation, area: Area, seal: pb.SealRequest) -> None:
        """The area is the slot."""

    def _renew(self, reservation: Reservation, area: Area) -> None:
        size = reservation.request.size
        if reservation.fd is None or os.fstat(reservation.fd).st_size < size:
            raise Corrupt("its slot in the buffer was cut short before it was sealed.")
        # The old file is unlinked, but the mapping still has its pages.
        new = self.reserve(reservation.request)
        np.copyto(cast(Area, new.area).bytes[:size], area.bytes[:size])
        self.release(reservation)
        reservation.slot, reservation.area, reservation.fd = new.slot, new.area, new.fd
