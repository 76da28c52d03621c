"""Decides where the next save goes on from, and whether it may go ahead. Nothing here does any I/O."""

import enum
from dataclasses import dataclass

from ckptd_common import limits, names
from ckptd_common.names import CheckpointId


@dataclass(frozen=True)
class Start:
    """Where an attempt begins. The ranks agree on one, as JSON."""

    # The sidecar fences by this id, so it dates from the read: a rollback since then must not be undone.
    attempt: str
    # The checkpoint that it goes on from, or "" for none.
    parent: str
    # Whether the user chose the parent, or chose to have none.
    deliberate: bool
    # Whether a save would bury checkpoints that the job has not read.
    refused: bool = False
    # That of the last save in the attempt before, which may have failed.
    last_step: int = 0

    @property
    def least_step(self) -> int:
        return max(self.last_step, names.step_of(self.parent) if self.parent else 0)


class Need(enum.Enum):
    """What must happen before the next save."""

    NOTHING = enum.auto()
    # The ranks agree on one rank's `first_start`.
    FIRST_START = enum.auto()
    # Each rank begins its `successor`, which is the same on all. In a new process group, they agree on one.
    SUCCESSOR = enum.auto()


class Refusal(enum.Enum):
    """Why a save raises `RunExists`, and what that says."""

    NOT_RESTORED = (
        "run {run!r} already has checkpoints in {store}. Call restore(state) before the first save to continue it, "
        "choose another run name, or pass start_over=True."
    )
    LOADED_IN_PART = (
        NOT_RESTORED + " Only a part of one has been loaded: to continue from that, call restore({{}}, ref)."
    )
    NEW_PROCESS = (
        "a new process has joined the job of run {run!r}, and has restored nothing. "
        "Call restore(state) on all ranks after making the process group."
    )


@dataclass
class _Saving:
    start: Start
    # The last id that was given out, and that of the last save that was taken.
    last: CheckpointId
    newest: str = ""


class Lineage:
    """One Checkpointer's place in its run. `RunWriter` owns it, tells it what happens, and does what it says.

    It is *undecided* at first. `begin` makes it *saving*, or *refused* if the ranks have agreed on a refused start.
    A refusal is raised once (`take_refusal`), and it is then undecided again, so that a load or a restore can mend it.
    """

    def __init__(self, start_over: str) -> None:
        self._start_over = start_over
        self._state: _Saving | Refusal | None = None
        # Where a first save goes on from: the newest checkpoint that has been loaded whole.
        self._loaded: Start | None = None
        # By checkpoint that has been loaded in part: the top-level keys that no load has read yet.
        self._unread: dict[str, frozenset[str]] = {}

    @property
    def is_saving(self) -> bool:
        return isinstance(self._state, _Saving)

    @property
    def is_at_start(self) -> bool:
        """Whether the next save would go on from no checkpoint of this run."""
        if isinstance(now := self._state, _Saving):
            return not (now.start.parent or now.newest)
        return self._loaded is None

    def note_load(self, id: str, attempt: str, *, chosen: bool, unread: frozenset[str] = frozenset()) -> bool:
        """Note a load that left the keys `unread` out. Returns whether the next save now goes on from it."""
        if unread := unread & self._unread.pop(id, unread):
            self._unread[id] = unread
            return False
        earlier = self._loaded
        # An older checkpoint counts only if the run has had another attempt, such as a rollback, between the loads.
        if earlier and id < earlier.parent and attempt[:6] <= earlier.attempt[:6]:
            return False
        self._loaded = Start(attempt, id, chosen)
        return not self.is_saving

    def note_rollback(self) -> None:
        """Forget what was loaded. An attempt that is saving stays, and the sidecar fences it."""
        self._loaded = None

    def note_save(self, id: str) -> None:
        self._saving().newest = id

    def needs(self, *, new_group: bool, new_settings: bool) -> Need:
        """Say what the next save needs, given what has changed since `begin`."""
        if isinstance(self._state, _Saving):
            return Need.SUCCESSOR if new_group or new_settings else Need.NOTHING
        # `prepare` may have met the refusal before the user loaded from the run.
        return Need.FIRST_START if self._state is None or self._loaded or new_group else Need.NOTHING

    def after_restore(self, attempt: str, parent: str, *, chosen: bool) -> Start:
        """Return where to begin after a restore. A checkpoint is `chosen` if it is anything but the plain latest."""
        return Start(attempt, parent, chosen or bool(self._start_over and not parent))

    def first_start(self, attempt: str, *, has_checkpoints: bool, saved_with: str) -> Start:
        """Propose where to begin without a restore. `saved_with` is the `start_over` of the run's latest checkpoint."""
        if self._loaded and self._start_over in ("", saved_with):
            return self._loaded
        return Start(attempt, "", bool(self._start_over), refused=has_checkpoints and not self._start_over)

    def successor(self) -> Start:
        """Return the start that goes on from the last save, as an attempt's settings and ranks never change."""
        now = self._saving()
        parent, deliberate = (now.newest, False) if now.newest else (now.start.parent, now.start.deliberate)
        return Start(names.attempt_after(now.start.attempt), parent, deliberate, last_step=now.last.step)

    def begin(self, start: Start) -> None:
        if start.refused:
            self._state = Refusal.NEW_PROCESS if self.is_saving else Refusal.NOT_RESTORED
        else:
            self._state, self._loaded = _Saving(start, CheckpointId(start.attempt, start.least_step, -1)), None

    def leave(self) -> None:
        """Become undecided again."""
        self._state = None

    def take_refusal(self) -> Refusal | None:
        if not isinstance(refusal := self._state, Refusal):
            return None
        self.leave()
        return Refusal.LOADED_IN_PART if refusal is Refusal.NOT_RESTORED and self._unread else refusal

    def next_id(self, step: int) -> str:
        """Give a save its id. One that then fails still counts, or its rank's next shard would join the wrong save."""
        now = self._saving()
        if step < now.last.step:
            raise ValueError(
                f"step {step} is lower than the last one, {now.last.step}. To go back, call restore(state, ref) with "
                "the checkpoint to continue from."
            )
        repeat = now.last.repeat + 1 if step == now.last.step else 0
        if repeat > limits.MAX_REPEAT:
            raise ValueError(f"step {step} has been saved {repeat} times, which is the limit. Count the step up.")
        now.last = CheckpointId(now.last.attempt, step, repeat)
        return str(now.last)

    def _saving(self) -> _Saving:
        if not isinstance(self._state, _Saving):
            raise RuntimeError("no attempt has begun.")
        return self._state
