"""Tells the sidecar where a shard has floats, what each is for, and which NaN or Inf earlier saves had by design."""

from typing import NamedTuple

import xxhash

from ckptd_common import limits
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._capture.arrangement import LARGE, aligned
from .._capture.capture import CopyPlan
from .._capture.chunks import MOST_STRETCHES
from .._state.tree.paths import show
from .._state.tree.values import dtype_name

# In a record.
_FINGERPRINT_BYTES = 11


class _Asked(NamedTuple):
    plan: CopyPlan
    paths: frozenset[str]
    message: pb.Checks


class Checks:
    """Remembers what earlier saves had. The senders' threads use it, one after the other."""

    def __init__(self) -> None:
        # Until a save has been checked: what is known of the checkpoint that the run goes on from.
        self.parent: pb.Baseline | None = None
        # Whether replicas had differed in that checkpoint.
        self.have_drifted = False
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
            self.have_drifted = parent.drifted

    def _work_out(self, plan: CopyPlan) -> _Asked:
        blobs = plan.arrangement
        tensors = [
            (offset, size, dtype_name(dtype), show(path), role.value)
            for (dtype, _), offset, size, path, source in zip(
                blobs.blobs, blobs.offsets, blobs.sizes, plan.paths, plan.sources, strict=True
            )
            if (dtype.is_floating_point or dtype.is_complex) and size and (role := plan.roles[source])
        ]
        paths = frozenset(path for _, _, _, path, _ in tensors)
        outline = xxhash.xxh3_64_hexdigest("\n".join(sorted(paths)).encode(errors="replace"))
        # With other tensors than the parent's, there is no telling which of them are new.
        is_as_parent = self.parent is not None and outline in self.parent.outlines
        stretches: list[pb.Floats] = []
        small: pb.Floats | None = None
        for offset, size, name, path, used_as in sorted(tensors):
            is_first = not (is_as_parent or path in self._seen)
            # Small neighbours are looked at together, as each look costs a call.
            follows = small is not None and size < LARGE and aligned(small.offset + small.size) == offset
            if small and follows and (small.dtype, small.role, small.is_first) == (name, used_as, is_first):
                small.size = offset + size - small.offset
            else:
                stretches.append(pb.Floats(offset=offset, size=size, dtype=name, role=used_as, is_first=is_first))
                small = stretches[-1] if size < LARGE else None
        return _Asked(plan, paths, pb.Checks(floats=stretches, outline=outline))

    def ask(self, plan: CopyPlan, seal: pb.SealRequest, samples: list[str]) -> None:
        """Add the checks to a request."""
        self._last = asked = self._last if self._last and self._last.plan is plan else self._work_out(plan)
        if len(asked.message.floats) <= MOST_STRETCHES:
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
                # Some were new in it, and are no longer.
                self._last = None
            self._seen, self.parent = asked.paths, None
