"""Tells the sidecar where a shard has floats, and which NaN or Inf among them would be there by design.

Trained tensors may have neither. Any other may have what it had when it was first saved, as masks and observers do.
"""

from typing import NamedTuple

import torch
import xxhash

from ckptd_proto import limits
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._capture.arrangement import LARGE, aligned
from .._capture.capture import CopyPlan
from .._capture.roles import Role
from .._state.paths import show
from .._state.values import dtype_name

# Beyond it the request would be too large, so the shard goes unchecked.
_MOST_STRETCHES = 400_000
# In a record.
_FINGERPRINT_BYTES = 11


class _Tensor(NamedTuple):
    offset: int
    size: int
    dtype: torch.dtype
    path: str
    role: Role


class _Asked(NamedTuple):
    plan: CopyPlan
    # Those of the tensors that need not be finite.
    paths: frozenset[str]
    message: pb.Checks


def _tensors(plan: CopyPlan) -> list[_Tensor]:
    """Those to check, by offset."""
    found, arrangement = [], plan.arrangement
    for (dtype, shape), offset, path, source in zip(
        arrangement.blobs, arrangement.offsets, map(show, plan.paths), plan.sources, strict=True
    ):
        role, size = plan.roles[source].given(path), torch.Size(shape).numel() * dtype.itemsize
        # A lone number is a metric, such as a gradient's norm, which is Inf at each step that a GradScaler skips.
        if (dtype.is_floating_point or dtype.is_complex) and size and (shape or role is not Role.UNKNOWN):
            found.append(_Tensor(offset, size, dtype, path, role))
    return sorted(found, key=lambda tensor: tensor.offset)


class Checks:
    """Remembers what earlier saves had. The senders' threads use it, one after the other."""

    def __init__(self) -> None:
        # Until a save has been checked: what is known of the checkpoint that the run goes on from.
        self.parent: pb.Baseline | None = None
        self._tolerated: set[int] = set()
        # The `_Asked.paths` of the last save that was checked.
        self._seen: frozenset[str] = frozenset()
        self._last: _Asked | None = None

    @property
    def label_bytes(self) -> int:
        return _FINGERPRINT_BYTES * min(len(self._tolerated), limits.MAX_TOLERATED)

    def go_on_from(self, parent: pb.Baseline | None) -> None:
        if parent is not None:
            self._tolerated, self._seen, self.parent, self._last = set(parent.tolerated), frozenset(), parent, None

    def _excused(self, tensor: _Tensor, outline: str) -> "pb.Floats.Excused.ValueType":
        if tensor.role is Role.TRAINED or tensor.path in self._seen:
            return pb.Floats.EXCUSED_NOTHING
        if self.parent is not None:
            # With other tensors than the parent's, this one may be a new mask. A new NaN is far less likely by design.
            return pb.Floats.EXCUSED_NOTHING if outline in self.parent.outlines else pb.Floats.EXCUSED_INF
        return pb.Floats.EXCUSED_INF if tensor.role is Role.FROZEN else pb.Floats.EXCUSED_INF_AND_NAN

    def _work_out(self, plan: CopyPlan) -> _Asked:
        tensors = _tensors(plan)
        paths = frozenset(tensor.path for tensor in tensors if tensor.role is not Role.TRAINED)
        outline = xxhash.xxh3_64_hexdigest("\n".join(sorted(paths)).encode(errors="replace"))
        stretches: list[pb.Floats] = []
        small: pb.Floats | None = None
        for tensor in tensors:
            dtype, excused = dtype_name(tensor.dtype), self._excused(tensor, outline)
            # Small neighbours are looked at together, as each look costs a call.
            follows = small is not None and tensor.size < LARGE and aligned(small.offset + small.size) == tensor.offset
            if small and follows and (small.dtype, small.excused) == (dtype, excused):
                small.size = tensor.offset + tensor.size - small.offset
            else:
                stretches.append(pb.Floats(offset=tensor.offset, size=tensor.size, dtype=dtype, excused=excused))
                small = stretches[-1] if tensor.size < LARGE else None
        return _Asked(plan, paths, pb.Checks(floats=stretches, outline=outline))

    def ask(self, plan: CopyPlan, seal: pb.SealRequest, samples: list[str]) -> None:
        """Add the checks to a request."""
        self._last = asked = self._last if self._last and self._last.plan is plan else self._work_out(plan)
        if len(asked.message.floats) <= _MOST_STRETCHES:
            seal.checks.CopyFrom(asked.message)
            seal.checks.tolerated.extend(self._tolerated)
            seal.checks.samples.extend(samples)

    def hear(self, reply: pb.SealReply) -> None:
        """Take in the answer to the last `ask`."""
        if (asked := self._last) and reply.HasField("baseline"):
            # An observer that has been reset may have Inf again, so what was once tolerated stays so.
            earlier = self._tolerated if len(self._tolerated) <= 4 * limits.MAX_TOLERATED else set()
            self._tolerated = earlier.union(reply.baseline.tolerated)
            if not (asked.paths is self._seen or asked.paths <= self._seen):
                # It has excused some that have now been seen.
                self._last = None
            self._seen, self.parent = asked.paths, None
