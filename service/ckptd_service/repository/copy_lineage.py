"""Decides whether a run may be copied into another, and brings over the attempts that give the copy its line."""

import contextlib
import functools
from collections.abc import Set

from ckptd_common.names import attempt_of

from ..core import lineage
from ..core.records import AttemptRecord
from ..errors import Corrupt, Protected
from .history import History


def refusal(target: History, reason: str) -> Protected:
    return Protected(
        f"run {target.name!r} in {target.catalog.store.url} {reason}, so nothing was copied. "
        "Give the copy another name with --as."
    )


def check_target(source: History, target: History, copied: Set[str] | None) -> None:
    """Two histories under one name would mix: a launch of either could become the latest.

    `copied` has the attempts that have come from this source before, if that is known.
    """
    if not (unknown := target.attempts - source.attempts):
        return
    if not (common := target.attempts & source.attempts):
        raise refusal(target, "is another run")
    # A compacted source can't tell an attempt that it has forgotten from one that it never had.
    forgotten = set(filter(source.listing.deleted.compacted.has_dropped, unknown))
    if not (foreign := unknown - {a for a in forgotten if a < max(common) or a in (copied or ())}):
        return
    is_sure = copied is not None or not foreign <= forgotten
    raise refusal(target, f"{'has' if is_sure else 'may have'} gone on by itself, in attempt {max(foreign)}")


class Lineage:
    """The attempts as the target has them, or will have them."""

    def __init__(self, source: History, target: History) -> None:
        self._source = source
        self._target = target
        self._parent = functools.cache(self._find_parent)
        self._newest = {attempt_of(id): id for id in sorted(target.durable | target.listing.deleted.named)}

    def record(self, attempt: AttemptRecord) -> AttemptRecord:
        """A commit's copy of the record must have the parent that the record has, as readers take either."""
        return attempt.model_copy(update={"parent": self._parent(attempt.id)})

    def lacking(self, only: str | None) -> list[str]:
        """The attempts to write, oldest first."""
        source, there = self._source, self._target.listing
        if only is None:
            wanted = set(source.attempts)
        else:
            # The first attempt is never forgotten, so it shows later that both are one run.
            wanted = {min(source.attempts), *self._ancestors(only)}
            if self._target.durable and any(source.line([only])):
                # What the target has already may have been rolled back since.
                head, _ = next(source.stretches())
                wanted |= {head, *self._ancestors(self._parent(head))}
        return sorted(a for a in wanted - there.attempts if not there.deleted.compacted.has_dropped(a))

    def _ancestors(self, position: str | None) -> list[str]:
        return [attempt for attempt, _ in lineage.ancestry(position, self._parent)] if position else []

    def _find_parent(self, attempt: str) -> str | None:
        source, target = self._source, self._target
        if attempt in target.attempts or target.listing.deleted.compacted.has_dropped(attempt):
            with contextlib.suppress(Corrupt):
                return target.attempt(attempt).parent
        parent, onward = source.attempt(attempt).parent, source.parent(attempt)
        if parent is None or parent == onward or attempt_of(parent) in target.attempts:
            return parent
        # Neither store has the parent's attempt. The source's line skips to `onward`, past what only the target has.
        end = self._end_before(attempt_of(parent), attempt_of(onward) if onward else "")
        is_between = end and any(position == onward for _, position in lineage.ancestry(end, self._parent))
        return end if is_between else onward

    def _end_before(self, attempt: str, oldest: str) -> str | None:
        """Where the line ended when `attempt` began, as far as the attempts after `oldest` tell.

        A forgotten attempt went on from the latest checkpoint, as compaction keeps those that went back.
        """
        between = [a for a in self._source.attempts | self._target.attempts if oldest < a < attempt]
        return next(filter(None, (self._newest.get(a) or self._parent(a) for a in sorted(between, reverse=True))), None)
