"""Tells a copy of a run from the run itself. The rules that a job saved with apply only where it saved."""

from typing import Literal

from ckptd_common.names import attempt_of

from ..core.records import AttemptId, CheckpointId, Record
from ..errors import Corrupt, NotFound
from .history import History
from .run import StoredRun


class CopyRecord(Record):
    """Lies in a copy, and says what `ckptd cp` has brought there. All else has been done in the copy itself."""

    kind: Literal["copy"] = "copy"
    # `StoredRun.place` of the run that was last copied here.
    source: str
    attempts: frozenset[AttemptId]
    # The source's tags, and the newest metrics record of each of its checkpoints, as they were last copied.
    tags: dict[str, CheckpointId]
    late: dict[CheckpointId, str]


def record_in(run: StoredRun) -> CopyRecord | None:
    try:
        return run.read(CopyRecord, run.copy_key)
    except (NotFound, Corrupt):
        return None


def _latest_attempt(history: History) -> str | None:
    latest = next(history.line(history.durable), None)
    return latest and attempt_of(latest)


def is_copy(history: History) -> bool:
    """Whether `ckptd cp` has brought its latest checkpoint, so that no job has saved to it since."""
    record = record_in(history.run)
    return record is not None and _latest_attempt(history) in record.attempts


def is_original(history: History) -> bool:
    """Whether its latest checkpoint is known to have been saved right here. Any tool may have made a copy."""
    attempt = _latest_attempt(history)
    return attempt is not None and history.attempt(attempt).home == history.run.place and not is_copy(history)
