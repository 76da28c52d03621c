"""The keys that tell which jobs have resumed a run and how each ended, and when those make a crash loop."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, get_args

from ckptd_common import text
from ckptd_common.names import ATTEMPT_PATTERN, CHECKPOINT_PATTERN, step_of

from .job_records import REQUEST_PATTERN, Ending

# So many resumes from one step, none of which got further, are a loop.
LOOP = 3
# So many of the newest jobs keep their records.
KEPT = 20
_NOTHING = "none"
# The number of a job that failed before it had an attempt.
_UNNUMBERED = "000000"
_START = re.compile(rf"({ATTEMPT_PATTERN})\.([0-9]{{13}})\.({CHECKPOINT_PATTERN}|{_NOTHING})")
_REQUEST = re.compile(rf"({ATTEMPT_PATTERN})\.request\.({REQUEST_PATTERN})")
# The first that a job has counts: rank 0 may close in good order after another rank has crashed.
_BY_WEIGHT: Sequence[Ending] = ("crashed", "stopped", "closed", "vanished")


class JobStart(NamedTuple):
    # The attempt in which it began.
    id: str
    milliseconds: int
    parent: str | None

    @classmethod
    def parse(cls, key: str) -> "JobStart | None":
        match = _START.fullmatch(key)
        return cls(match[1], int(match[2]), None if match[3] == _NOTHING else match[3]) if match else None

    @property
    def time(self) -> float:
        return self.milliseconds / 1000

    def __str__(self) -> str:
        return f"{self.id}.{self.milliseconds:013d}.{self.parent or _NOTHING}"


def end_name(job: str, ending: Ending) -> str:
    return f"{job}.{ending}"


def request_name(job: str, request: str) -> str:
    return f"{job}.request.{request}"


def requests_to(job: str, keys: Iterable[str]) -> list[str]:
    """The ids of the requests that ask this job to save."""
    return sorted(match[2] for match in map(_REQUEST.fullmatch, keys) if match and match[1] == job)


def is_job_key(name: str) -> bool:
    job, _, ending = name.partition(".")
    is_end = re.fullmatch(ATTEMPT_PATTERN, job) and ending in get_args(Ending)
    return bool(JobStart.parse(name) or is_end or _REQUEST.fullmatch(name))


def in_order(begun: Iterable[JobStart]) -> list[JobStart]:
    """Oldest first, each job once. The clock decides only among jobs of one number, and for those that have none."""
    numbers: dict[str, tuple[str, JobStart]] = {}
    highest = _UNNUMBERED
    for start in sorted(begun, key=lambda start: start.milliseconds):
        highest = max(highest, number := start.id[:6])
        numbers.setdefault(start.id, (highest if number == _UNNUMBERED else number, start))
    return [start for _, start in sorted(numbers.values(), key=lambda pair: pair[0])]


def starts(keys: Iterable[str]) -> list[JobStart]:
    return in_order(filter(None, map(JobStart.parse, keys)))


def heaviest(endings: Collection[Ending | None]) -> Ending | None:
    return next((ending for ending in _BY_WEIGHT if ending in endings), None)


def ending_of(job: str, keys: Collection[str]) -> Ending | None:
    return heaviest([ending for ending in _BY_WEIGHT if end_name(job, ending) in keys])


def outdated(keys: Collection[str], kept: Collection[JobStart]) -> list[str]:
    """The keys of all other jobs. An ending stays if its start may be on its way."""
    ids, begun = {start.id for start in kept}, starts(keys)
    others = {start.id for start in begun} - ids
    oldest = begun[-KEPT:][0].id[:6] if others else ""
    return [key for key in keys if (job := key.partition(".")[0]) in others or (job not in ids and job[:6] < oldest)]


def times(count: int) -> str:
    """How often, in words, for a count of jobs. Older ones may have lost their records."""
    return f"{'at least ' * (count >= KEPT - 1)}{text.count(count, 'time')}"


def failed_resumes(
    keys: Collection[str], step: int, saved: Iterable[str], is_on_line: Callable[[str], bool]
) -> list[JobStart]:
    """The jobs that have resumed from `step` and failed since a later step was last saved.

    `saved` has the newest id of each attempt, even if it is deleted. A job that closed or was asked to stop has not
    failed: it may be an evaluator, a job that had nothing left to do, or one that was preempted.
    """
    from_here = [start for start in starts(keys) if start.parent and step_of(start.parent) == step]
    failed = [start for start in from_here if ending_of(start.id, keys) not in ("closed", "stopped")]
    further = max((id[:6] for id in saved if step_of(id) > step), default="") if failed else ""
    return [start for start in failed if start.id[:6] > further and is_on_line(start.parent or "")]
