"""Checks the gRPC requests on health, metadata, jobs and followers, and turns them into the node's values."""

import json
import re
import time
from collections.abc import Iterable
from typing import Any, NoReturn

import pydantic

from ckptd_common import limits, names, text
from ckptd_common.hiding import scrub
from ckptd_proto.v1 import sidecar_pb2 as pb

from ..core.floats import Floats, width_of
from ..core.job_ledger import JobAccount
from ..core.job_records import Ending, JobEndRecord, JobStartRecord
from ..core.jobs import JobStart
from ..core.records import Baseline
from ..node.save.examine import AskedChecks
from ..repository.following import Position

_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_ENDINGS: dict[str, Ending] = {"closed": "closed", "stopped": "stopped", "crashed": "crashed"}
_MAX_GIVEN = 1024


def floats(stretches: Iterable[pb.Floats]) -> list[Floats]:
    """A dtype that the checks do not know is left unchecked."""
    found, end = [], 0
    for one in stretches:
        if width := width_of(one.dtype):
            if one.offset < end or one.offset % width or one.size % width:
                raise ValueError("the stretches of floats must be in order, and hold whole, aligned numbers.")
            found.append(Floats(one.offset, one.size, one.dtype, role=one.role, is_first=one.is_first))
            end = one.offset + one.size
    return found


def checks(request: pb.SealRequest) -> AskedChecks | None:
    if not request.HasField("checks"):
        return None
    asked = request.checks
    longest = max(map(len, [asked.outline, *asked.samples]))
    if len(asked.samples) > limits.MAX_SAMPLES or longest > limits.MAX_SAMPLE_LENGTH:
        raise ValueError(f"a shard has at most {limits.MAX_SAMPLES} samples of {limits.MAX_SAMPLE_LENGTH} characters.")
    samples = tuple(map(text.printable, asked.samples))
    return AskedChecks(floats(asked.floats), frozenset(asked.tolerated), asked.outline, samples)


def baseline(value: Baseline | None) -> pb.Baseline | None:
    if value is None:
        return None
    tolerated = [number & 0xFFFFFFFF for number in value.tolerated]
    return pb.Baseline(tolerated=tolerated, outlines=value.outlines, drifted=value.drifted)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(_depth, items), default=0)


def metadata(spelt: str) -> dict[str, Any]:
    """It must come back from a record as it went in, or the checkpoint could not be read."""
    # There is room for what the client records by itself.
    if len(spelt.encode()) > 2 * limits.MAX_METADATA_BYTES:
        raise ValueError(f"the metadata has more than {text.size(limits.MAX_METADATA_BYTES)}.")
    try:
        found = _OBJECT.validate_json(spelt or "{}")
        json.loads(spelt or "{}", parse_constant=_refuse)
    except ValueError as error:
        raise ValueError(f"the metadata is not a JSON object: {error!s:.200}") from None
    if _depth(found) > limits.MAX_METADATA_DEPTH:
        raise ValueError(f"the metadata is nested more than {limits.MAX_METADATA_DEPTH} deep.")
    return found


def _id_or_none(id: str) -> str:
    return id and str(names.CheckpointId.parse(id))


def job(message: pb.Job, store: str) -> JobAccount:
    if not (names.is_attempt_id(message.id) and 0 <= message.time < 1e10):
        raise ValueError("a job has the id of an attempt, and begins at a time in seconds since 1970.")
    record = JobStartRecord(
        host=text.printable(message.host, 255),
        world_size=message.world_size,
        instead_of=message.instead_of or None,
        process=message.process[:200],
        attempt=message.attempt,
        listens=message.listens,
        answers=dict(message.answers),
    )
    start = JobStart(message.id, int(message.time * 1000), _id_or_none(message.parent) or None)
    run = names.run_name(message.run)
    return JobAccount(
        store=store, run=run, rank=message.rank, start=start, record=record, is_tentative=message.tentative
    )


def job_end(request: pb.JobEndedRequest) -> tuple[Ending, JobEndRecord]:
    if request.ending not in _ENDINGS or request.step > limits.MAX_STEP:
        raise ValueError("a job ends as closed, stopped or crashed, and at a step that a save may have.")
    error = text.printable(scrub(request.error), limits.MAX_NOTE_LENGTH)
    step = request.step if request.HasField("step") else None
    return _ENDINGS[request.ending], JobEndRecord(time=time.time(), error=error, rank=request.start.rank, step=step)


def follower(request: pb.FollowRequest) -> tuple[str, str, str, Position]:
    """Its run, id, process and position."""
    if not re.fullmatch("[0-9a-f]{8}", request.follower) or len(request.given) > _MAX_GIVEN:
        raise ValueError(f"a follower is named by eight hex digits, and lists at most {_MAX_GIVEN} checkpoints.")
    given = frozenset(filter(None, map(_id_or_none, request.given)))
    position = Position(_id_or_none(request.after), given, _id_or_none(request.in_hand), request.newest_only)
    return names.run_name(request.run), request.follower, request.process[:200], position
