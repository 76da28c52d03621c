"""What a follower gets next, and the hold that keeps retention off what it has not finished with."""

import contextlib
import time
from dataclasses import dataclass

from ckptd_common import names

from ..core.holds import FollowHold
from ..errors import NotFound, StoreError
from . import holds, refs
from .history import History
from .run import StoredRun
from .view import View

# For so long after an evaluator's hold has lapsed, it still keeps the checkpoints that have no score.
UNSCORED_SECONDS = 86400
UNSCORED = "its evaluator was cut off before it had scored it"


@dataclass(frozen=True)
class Position:
    """How far a follower has got. FollowRequest in sidecar.proto says what each field means."""

    after: str
    given: frozenset[str]
    in_hand: str
    newest_only: bool

    @property
    def held(self) -> tuple[str, str]:
        """The checkpoint and the reach of the hold that it needs."""
        if self.newest_only:
            # With nothing in hand it holds nothing, and still shows that the run is followed.
            return self.in_hand or names.BEFORE_ALL, "only"
        return max([self.after, *(id for id in self.given if not self.in_hand or id < self.in_hand)]), "after"


def start_after(history: History, ref: str) -> str:
    """The id that `after=ref` stands for. A step or an id need not exist: retention may have deleted it since."""
    if not ref or names.is_checkpoint_id(ref):
        return ref or names.BEFORE_ALL
    if ref.isascii() and ref.isdigit():
        earlier = [id for id in history.complete if names.step_of(id) <= int(ref)]
        return next(history.line(earlier), names.BEFORE_ALL)
    # In a new run there is none yet.
    if ref == "latest":
        return next(history.line(history.complete), names.BEFORE_ALL)
    return refs.resolve(history, ref)


def _check_is_same_run(history: History, position: Position) -> None:
    """A new run of the same name has ids that begin again, so the follower might wait for ever."""
    ids, compacted = {position.after, *position.given} - {names.BEFORE_ALL}, history.listing.deleted.compacted
    known = (a in history.attempts or compacted.has_dropped(a) for a in map(names.attempt_of, ids))
    if ids and history.complete and not any(known):
        raise NotFound(
            f"run {history.name!r} is not the run that had checkpoint {max(ids)}: it has been removed and begun "
            "again. To follow the new one, call follow() again, with no id as `after`."
        )


def waiting(history: History, position: Position, *, buffered: bool) -> list[str]:
    """The line's checkpoints that it has yet to be given, oldest first."""
    _check_is_same_run(history, position)
    among = history.complete if buffered else history.durable
    if not position.newest_only:
        return list(history.line([id for id in among - position.given if id > position.after]))[::-1]
    last = max([position.after, *position.given])
    newer = [id for id in among if id > last]
    newest = history.healthy(newer)
    return [newest] if newest else []


def move_hold(run: StoredRun, follower: str, old: FollowHold | None, held: tuple[str, str] | None) -> FollowHold | None:
    """Replace `old`. Without one, it replaces any that an earlier sidecar has left for this follower."""
    stale = [old] if old else [hold for hold in run.holds().followers if hold.follower == follower]
    new = FollowHold(*held, holds.expiry(), follower) if held else None
    # The new key sorts after the old one, so a listing that is under way sees at least one of them.
    if new:
        run.touch(run.hold_key(new))
    # They lapse in any case.
    with contextlib.suppress(StoreError):
        run.store.delete([run.hold_key(hold) for hold in stale if hold != new])
    return new


def _unscored(history: History, hold: FollowHold) -> list[str]:
    """What the hold covers and keep_best has no score for, if the run's scores are recorded after its saves."""
    if hold.reach != "after" or not history.late_entries or not (best := history.retention().keep_best):
        return []
    line = list(history.line(history.durable))
    scores, _ = history.scores(best.metric, line)
    if scores.keys().isdisjoint(history.late_entries):
        return []
    return [id for id in line if hold.covers(id) and id not in scores and history.checkpoint(id).health != "suspect"]


def _lapsed(view: View) -> list[FollowHold]:
    now = time.time()
    return [hold for hold in view.holds.followers if now - UNSCORED_SECONDS < hold.expiry <= now]


def awaiting_scores(view: View) -> set[str]:
    """The checkpoints that stay for an evaluator that was cut off, as any of them may be the best."""
    return {id for hold in _lapsed(view) for id in _unscored(view.history, hold)}


def void_holds(view: View) -> list[str]:
    """The keys of the readers' and followers' holds that keep nothing any more."""
    now, waiting = time.time(), {hold for hold in _lapsed(view) if _unscored(view.history, hold)}
    return [view.history.run.hold_key(h) for h in view.holds.expiring if h.expiry < now and h not in waiting]


def leave_for_successor(history: History, hold: FollowHold, in_hand: str | None) -> None:
    """Before a follower's hold is removed: leave a lapsed one in its place, if it has left scoring undone.

    `in_hand` is `None` if the follower did not leave by itself. One that did, with that one scored, has finished.
    """
    unscored = _unscored(history, hold)
    if unscored and (in_hand is None or in_hand in unscored):
        history.run.touch(history.run.hold_key(hold._replace(expiry=int(time.time()) - 1)))
