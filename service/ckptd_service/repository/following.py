"""What a follower gets next, and the hold that keeps retention off what it has not finished with."""

import contextlib
from dataclasses import dataclass

from ckptd_proto import names

from ..core.holds import FollowHold
from ..errors import StoreError
from . import holds
from .history import History
from .run import StoredRun


@dataclass(frozen=True)
class Position:
    """How far a follower has got. FollowRequest in sidecar.proto says what each field means."""

    after: str
    given: frozenset[str]
    in_hand: str
    newest_only: bool

    @property
    def held(self) -> tuple[str, str] | None:
        """The checkpoint and the reach of the hold that it needs."""
        if self.newest_only:
            return (self.in_hand, "only") if self.in_hand else None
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
    return history.resolve(ref)


def waiting(history: History, position: Position, *, buffered: bool, skip_unhealthy: bool) -> list[str]:
    """The line's checkpoints that it has yet to be given, oldest first."""
    among = history.complete if buffered else history.durable
    if not position.newest_only:
        return list(history.line([id for id in among - position.given if id > position.after]))[::-1]
    last = max([position.after, *position.given])
    newer = [id for id in among if id > last]
    newest = history.healthy(newer) if skip_unhealthy else next(history.line(newer), None)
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
