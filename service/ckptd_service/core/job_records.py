"""The stored records of a run's jobs. docs/format.md specifies them."""

from typing import Annotated, Literal

import pydantic
from pydantic import Field, StringConstraints

from ckptd_common import limits, names

from .records import AttemptId, CheckpointId, Count, Record, Time

Ending = Literal["closed", "stopped", "crashed", "vanished"]
REQUEST_PATTERN = "[0-9a-f]{16}"
RequestId = Annotated[str, StringConstraints(pattern=f"^{REQUEST_PATTERN}$")]


class JobStartRecord(Record):
    kind: Literal["job start"] = "job start"
    host: str
    world_size: Count
    # The checkpoint that it has passed over to leave a crash loop.
    instead_of: CheckpointId | None = None
    # Rank 0's process, and the attempt in which it saves.
    process: str = ""
    attempt: AttemptId | Literal[""] = ""
    # Its last sign of life, and until when that holds. Its sidecar renews both while the job is connected.
    seen_at: Time = 0.0
    alive_until: Time = 0.0
    # Whether it takes requests to save, and by request the checkpoints that it has saved for the last ones.
    listens: bool = False
    answers: dict[RequestId, CheckpointId] = Field(default={}, max_length=limits.MAX_ANSWERS)


class RequestRecord(Record):
    """Asks a job to save."""

    kind: Literal["request"] = "request"
    tag: Annotated[str, pydantic.AfterValidator(names.tag_name)] | None = None


class JobEndRecord(Record):
    kind: Literal["job end"] = "job end"
    time: Time
    error: str = ""
    rank: Count = 0
    # That of its last save.
    step: Count | None = None
