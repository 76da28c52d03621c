"""Samples the tensors that several ranks have, so that the sidecar can tell whether those have drifted apart.

Each rank saves only a part of a large one, so drift would be stored as a model that no rank had.
"""

import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
import xxhash

from ckptd_common import text

from .._pieces import Box
from .._state.tree.paths import show
from .._transports.area import Area
from . import copy
from .capture import Capture, CopyPlan

_SAMPLE_BYTES = 16 << 10
# A larger model has more tensors to get through, and a longer copy in which to hide the cost.
_FEWEST, _MOST, _BYTES_FOR_EACH = 32, 128, 64 << 20
# At most so many that have differed before come on top.
_REPEATED = 8
_LONGEST_PATH = 160
# About what one takes in a record.
_LABEL_BYTES = 128


class _Copy(NamedTuple):
    """A tensor of this rank's. `name` is the same on the ranks that should have equal values."""

    name: str
    source: int
    path: str
    # Whether the checkpoint has one rank's copy of it, so that drift makes no mixture.
    is_whole: bool


class _Rota:
    """Whose turn it is. Ranks with the same tensors work out the same turns, each alone."""

    def __init__(self, capture: Capture) -> None:
        plan = capture.plan
        # The memory of earlier samples.
        self.spare: list[Area] = []
        self.by_name: dict[str, _Copy] = {}
        # Drift in an optimizer's state soon shows in the weights, so the weights that are split get most of the turns.
        self._weights: list[_Copy] = []
        self._others: list[_Copy] = []
        nbytes = 0
        for shared in plan.shared:
            path = text.printable(show(shared.path), _LONGEST_PATH)[:_LONGEST_PATH]
            for source, start, is_split in shared.copies:
                # Of those that the first rank saves, only the trained ones are worth a note if they differ.
                is_trained = (role := plan.roles[source]) and role.is_trained and shared.dtype.is_floating_point
                if (size := capture.flat.tensors[source].nbytes) and (is_split or is_trained):
                    name = xxhash.xxh3_64_hexdigest(f"{shared.key} {start}".encode())
                    self.by_name[name] = one = _Copy(name, source, path, shared.prevails or not is_split)
                    (self._weights if is_split and "state" not in shared.path[1:-1] else self._others).append(one)
                    nbytes += size
        self.count = min(len(self.by_name), _MOST, max(_FEWEST, nbytes // _BYTES_FOR_EACH))

    def at(self, turn: int) -> Iterator[_Copy]:
        others = min(len(self._others), max(self.count // 4, self.count - len(self._weights)))
        for some, count in ((self._weights, self.count - others), (self._others, others)):
            yield from (some[(turn * count + number) % len(some)] for number in range(count))


def _stretch(tensor: torch.Tensor, start: int) -> torch.Tensor:
    """A view of at most `_SAMPLE_BYTES`, from the element `start` on."""
    count = min(_SAMPLE_BYTES // tensor.element_size(), tensor.numel() - start)
    if tensor.is_contiguous():
        return tensor.detach().as_strided((count,), (1,), int(tensor.storage_offset()) + start)
    whole = Box.whole(tensor.shape)
    return tensor.detach()[max(whole.cover(range(start, start + count)), key=lambda box: box.volume).slices_in(whole)]


_rotas: weakref.WeakKeyDictionary[CopyPlan, _Rota] = weakref.WeakKeyDictionary()


def rota_of(capture: Capture) -> _Rota | None:
    if capture.plan.has_copies and capture.plan not in _rotas:
        _rotas[capture.plan] = _Rota(capture)
    return _rotas.get(capture.plan)


class Samples:
    """Those of one save. They are copied with its tensors, and one thread at a time uses this.

    `differing` has the places that have differed before. A later save must not pass for sound by chance.
    """

    def __init__(self, capture: Capture, turn: int, differing: Collection[str]) -> None:
        self._rota, self._turn = rota_of(capture), turn
        self.label_bytes = self._rota.count * _LABEL_BYTES if self._rota else 0
        # By source: whether it may still be read, if that is not so for all.
        self.readable: Sequence[bool] | None = None
        self._differing = differing
        self._area: Area | None = None
        # Each with its place and its size. The nth lies at n times `_SAMPLE_BYTES`.
        self._taken: list[tuple[_Copy, str, int]] = []

    def _choose(self, rota: _Rota, tensors: Sequence[torch.Tensor]) -> list[tuple[_Copy, int]]:
        """Each with the element to start at."""
        chosen = []
        for one in rota.at(self._turn):
            count, each = tensors[one.source].numel(), _SAMPLE_BYTES // tensors[one.source].element_size()
            chosen.append((one, xxhash.xxh3_64_intdigest(one.name.encode(), self._turn) % -(-count // each) * each))
        for name, start, _ in (place.split(":") for place in itertools.islice(self._differing, _REPEATED)):
            if (known := rota.by_name.get(name)) and int(start) < tensors[known.source].numel():
                chosen.append((known, int(start)))
        return [(one, start) for one, start in dict.fromkeys(chosen) if not self.readable or self.readable[one.source]]

    def copy(self, capture: Capture, after: copy.Events, *, in_background: bool = False) -> copy.Events:
        """As `copy.start`."""
        if not (self._rota and (chosen := self._choose(self._rota, capture.flat.tensors))):
            return {}
        size = (self._rota.count + _REPEATED) * _SAMPLE_BYTES
        area = self._rota.spare.pop() if self._rota.spare else None
        self._area = area = area if area and len(area.bytes) >= size else Area(size)
        with torch.inference_mode():
            sources = [_stretch(capture.flat.tensors[one.source], start) for one, start in chosen]
            memory = torch.from_numpy(area.bytes[:size])
            typed = {dtype: memory.view(dtype) for dtype in {source.dtype for source in sources}}
            targets = []
            for number, ((one, start), source) in enumerate(zip(chosen, sources, strict=True)):
                count, width = source.numel(), source.element_size()
                target = typed[source.dtype].as_strided((count,), (1,), number * _SAMPLE_BYTES // width)
                targets.append(target if source.dim() == 1 else target.view(source.shape))
                self._taken.append((one, f"{one.name}:{start}:{count}", count * width))
        return copy.start(area, targets, sources, after, in_background=in_background)

    def digests(self) -> list[str]:
        """As the protocol has them. Call it once the copy has ended."""
        area, self._area = self._area, None
        if area is None or self._rota is None:
            return []
        data, found = area.bytes.data, []
        for number, (one, place, size) in enumerate(self._taken):
            digest = xxhash.xxh3_64_hexdigest(data[number * _SAMPLE_BYTES :][:size])
            found.append(f"{'=' * one.is_whole}{digest} {place} {one.path}")
        self._rota.spare.append(area)
        return found

    def release(self) -> None:
        """If the save has failed, a device that hangs may yet write to the memory."""
        if self._area and self._area.pinning_tried:
            self._area.spoil()
        self._area = None
