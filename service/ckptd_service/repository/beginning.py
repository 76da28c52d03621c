"""What a job needs to know of a run before it starts an attempt without a checkpoint."""

import contextlib
from typing import NamedTuple

from ckptd_common.names import attempt_of, is_rollback

from ..errors import Corrupt, NotFound
from .history import History


class Beginning(NamedTuple):
    attempt: str
    has_checkpoints: bool
    # The `start_over` of the job that saved the latest checkpoint, or that a rollback has fenced. It may be empty.
    start_over: str


def of(history: History) -> Beginning:
    """A damaged run raises nothing here, as starting over is the way out of damage."""
    try:
        latest = history.latest()
        has_checkpoints = latest is not None
    except (Corrupt, NotFound):
        latest, has_checkpoints = history.run.hint(), True
    start_over = ""
    with contextlib.suppress(Corrupt, NotFound):
        head = next(history.stretches(), ("", ""))[0]
        start_over = history.attempt(head if is_rollback(head) else attempt_of(latest)).start_over if latest else ""
    return Beginning(history.next_attempt(), has_checkpoints, start_over)
