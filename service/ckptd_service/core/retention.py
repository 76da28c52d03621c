"""Which checkpoints a policy keeps, and which is the best."""

import math
from collections.abc import Mapping, Sequence

from ckptd_proto.names import step_of

from .records import Best, Retention


def ranked(best: Best, scores: Mapping[str, float]) -> list[str]:
    """The ids, best first. NaN takes no part, and of equal scores the earlier wins."""
    sign = 1 if best.mode == "min" else -1
    return sorted((id for id in scores if not math.isnan(scores[id])), key=lambda id: (sign * scores[id], id))


def kept(policy: Retention, line: Sequence[str], scores: Mapping[str, float]) -> set[str]:
    """`line` has the durable checkpoints, newest first, and `scores` those of them that have the policy's metric."""
    if policy.keeps_all:
        return set(line)
    keep = set(line[: policy.keep_last or 1])
    if policy.keep_every:
        last_of_step = {step_of(id): id for id in reversed(line)}
        keep.update(id for step, id in last_of_step.items() if step % policy.keep_every == 0)
    if best := policy.keep_best:
        keep.update(ranked(best, scores)[: best.count])
        keep.update([id for id in line if id not in scores][: best.pending])
    return keep
