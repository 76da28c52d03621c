"""The handle that `save` returns."""

from typing import get_args

from .._interrupts import deferring
from .._models import Checkpoint
from .attempt import Attempt
from .tracker import Progress, Stage


class Save:
    """A save that is under way."""

    def __init__(self, progress: Progress, attempt: Attempt) -> None:
        self._progress = progress
        self._attempt = attempt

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
        return self._attempt.wait(self._progress, until, timeout)

    def __repr__(self) -> str:
        return f"<Save of step {self._progress.checkpoint.step}: {self._progress.checkpoint.status}>"
