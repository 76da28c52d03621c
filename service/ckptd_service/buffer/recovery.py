"""Rebuilds the slots from what an earlier sidecar left in the buffer's folders."""

import errno
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..core import records
from ..core.records import SealRecord
from ..errors import Corrupt, NewerFormat
from . import budget, cache, files
from .slot import COPY, DATA, DURABLE, SEALED, Slot

_OURS = re.compile(r"[0-9a-f]{16}")


@dataclass
class Recovered:
    slots: list[Slot] = field(default_factory=list)
    # Shards that were buffered and can't be read, each with its seal record if that can, and what is wrong.
    damaged: list[tuple[SealRecord | None, str]] = field(default_factory=list)


def recover(folder: Path, store: str, spill: Path | None = None) -> Recovered:
    """Raises `ValueError` if the buffer holds unflushed work that this sidecar must not touch."""
    found, committed = Recovered(), set[tuple[str, str]]()
    cache.remove_windows(folder)
    for flag, place in (("--buffer-dir", folder), ("--spill-dir", spill)):
        try:
            committed |= _read_folder(place, store, found, is_spill=place is spill) if place else set()
        except ValueError as error:
            raise ValueError(f"{flag}: {error}") from None
    for slot in found.slots:
        # The sidecar may have died between marking one shard and the next.
        if slot.seal and (slot.seal.run, slot.seal.shard.checkpoint) in committed:
            slot.mark_durable()
    return found


def _read_folder(folder: Path, store: str, found: Recovered, *, is_spill: bool) -> set[tuple[str, str]]:
    """Add to `found`. Returns the run and the id of each checkpoint that is marked as durable."""
    committed = set()
    stems = {path.stem for suffix in (DATA, SEALED, COPY, DURABLE) for path in folder.glob(f"*{suffix}")}
    for stem in sorted(filter(_OURS.fullmatch, stems)):
        path = folder / (stem + DATA)
        slot = Slot(path, path.lstat().st_size if path.exists() else 0, owner=("", 0), is_spilled=is_spill)
        durable, seal = path.with_suffix(DURABLE).exists(), None
        try:
            if seal := _read_seal([path.with_suffix(s) for s in ([DURABLE] if durable else [SEALED, COPY])]):
                _adopt(slot, seal, store, durable)
        except Corrupt as error:
            found.damaged += [] if durable else [(seal, str(error))]
        if slot.seal and durable:
            committed.add((slot.seal.run, slot.seal.shard.checkpoint))
        # An unsealed slot is never reused: a client that was handed it may still come to write.
        # If one is writing now, the slot stays, so that its save can be sealed. A client that has streamed its shard
        # to the spill folder has no lock and no other copy, so there an unsealed slot stays for a while in any case.
        if slot.seal or (is_spill and seal is None and slot.capacity) or not slot.remove():
            found.slots.append(slot)
    return committed


def _read_seal(copies: list[Path]) -> SealRecord | None:
    damage = None
    for record in filter(Path.exists, copies):
        try:
            return records.decode(SealRecord, files.read(record), str(record))
        except Corrupt as error:
            damage = damage or error
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise ValueError(f"can't read {record}: {error.strerror}.") from None
            damage = damage or Corrupt(f"{record} is a link.")
        except NewerFormat as error:
            raise ValueError(str(error)) from None
    if damage:
        raise damage
    return None


def _adopt(slot: Slot, seal: SealRecord, store: str, durable: bool) -> None:
    if seal.store != store:
        if durable:
            return
        raise ValueError(
            f"{slot.path.parent} holds checkpoints that are not yet flushed to {seal.store}. "
            "Serve that store until they are, or choose another folder."
        )
    if sum(chunk.size for chunk in seal.chunks) > slot.capacity:
        raise Corrupt(
            f"{slot.path}, of run {seal.run!r} and checkpoint {seal.shard.checkpoint}, is missing or too short."
        )
    slot.set_seal(seal)
    slot.extra = budget.extra_for(slot.offsets[-1], seal.shard.label_bytes)
    slot.owner = seal.run, seal.shard.rank
