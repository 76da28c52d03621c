"""The trainer writes straight into the sidecar's slot, through a mapping that it keeps."""

import fcntl
import os

import numpy as np

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Corrupt, Unavailable
from .._rpc.connection import Sidecar
from .area import Area
from .base import SLOT_TRIES, Reservation, Transport


class SharedMemory(Transport):
    def __init__(self, sidecar: Sidecar, writer: pb.Writer) -> None:
        super().__init__(sidecar, writer)
        self._areas: dict[str, Area] = {}

    def _open(self, slot: pb.Slot) -> tuple[int, Area] | None:
        """Lock and map a slot, or return `None` if the sidecar has taken it back."""
        folder = self._sidecar.buffer_dir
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
            if info.st_nlink and info.st_size == slot.capacity:
                area = self._areas[slot.id] = self._areas.get(slot.id) or Area(slot.capacity, fd)
                return fd, area
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)
        return None

    def warm(self, size: int, growth: int) -> list[Area]:
        areas = []
        for slot in self._prepare(size, growth).slots:
            if opened := self._open(slot):
                os.close(opened[0])
                areas.append(opened[1])
        return areas

    def reserve(self, checkpoint: str, size: int, label_bytes: int) -> Reservation:
        for _ in range(SLOT_TRIES):
            reply = self._ask_for_slot(checkpoint, size, label_bytes)
            for gone in set(self._areas).difference(reply.kept):
                self._areas.pop(gone, None)
            if opened := self._open(reply.slot):
                return Reservation(checkpoint, size, label_bytes, reply.slot.id, opened[1], opened[0])
        raise self._slots_keep_vanishing()

    def release(self, reservation: Reservation) -> None:
        if reservation.fd is not None:
            fd, reservation.fd = reservation.fd, None
            os.close(fd)

    def close(self) -> None:
        self._areas.clear()

    def _fill(self, reservation: Reservation, seal: pb.SealRequest) -> None:
        """The area is the slot."""

    def _renew(self, reservation: Reservation) -> None:
        if reservation.fd is None or os.fstat(reservation.fd).st_size < reservation.size:
            raise Corrupt("its slot in the buffer was cut short before it was sealed.")
        # The old file is unlinked, but the mapping still has its pages.
        new = self.reserve(reservation.checkpoint, reservation.size, reservation.label_bytes)
        np.copyto(new.area.bytes[: reservation.size], reservation.area.bytes[: reservation.size])
        self.release(reservation)
        reservation.slot, reservation.area, reservation.fd = new.slot, new.area, new.fd
