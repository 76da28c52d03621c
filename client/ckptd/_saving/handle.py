"""The handle that `save` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from .._capture.background import Background
from .._interrupts import deferring
from .._models import Checkpoint

if TYPE_CHECKING:
    from .waiting import Waiter

Stage = Literal["copied", "buffered", "durable"]


def check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, not {timeout!r}.")


@dataclass(eq=False)
class Progress:
    """What is known of one save. The tracker's lock guards it."""

    checkpoint: Checkpoint
    missing_ranks: tuple[int, ...] = ()
    copying: Background | None = None
    sealed: bool = False
    error: Exception | None = None
    # Whether the user has been shown the error.
    raised: bool = False
    # The key path of each large tensor of this rank's own, by offset.
    large: dict[int, str] = field(default_factory=dict)
    # Whether it has been buffered, with its copies on other nodes if it is to have any.
    buffered: bool = False
    # Whether it will be flushed whatever `persist_every` says.
    persists: bool = False

    def reached(self, stage: Stage) -> bool:
        return stage == "copied" or self.checkpoint.status == "durable" or (stage == "buffered" and self.buffered)


class Save:
    """A save that is under way."""

    def __init__(self, progress: Progress, waiter: "Waiter") -> None:
        self._progress = progress
        self._waiter = waiter

    @property
    def checkpoint(self) -> Checkpoint:
        """What is known of it just now. Unlike `wait`, looking neither blocks nor has it flushed."""
        return self._progress.checkpoint

    @deferring
    def wait(self, until: Stage = "durable", timeout: float | None = None) -> Checkpoint:
        """Block until this save reaches `until`. Any rank may call it, alone.

        "copied": this rank's tensors may change again. "buffered": the checkpoint survives the death of
        the trainer and of the sidecar, and with `replicas` the loss of a node. "durable": it is in the store.
        Under `persist_every`, waiting for that has the save flushed, unless a newer one has superseded it.

        `timeout` defaults to the Checkpointer's. Raises `Timeout`, naming the ranks or the store that
        it waited for, or the error that failed the save.
        """
        if until not in get_args(Stage):
            raise ValueError(f"until must be 'copied', 'buffered' or 'durable', not {until!r}.")
        if timeout is not None:
            check_timeout(timeout)
        return self._waiter.wait(self._progress, until, timeout)

    def __repr__(self) -> str:
        return f"<Save of step {self._progress.checkpoint.step}: {self._progress.checkpoint.status}>"
