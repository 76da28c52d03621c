"""Says what a tag, a mark or a rollback would do to a run, so that a person can agree to it first."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Literal

from ckptd_common import names, text

from ..core import lineage
from ..core.models import PastJob
from ..core.records import CheckpointId, Model
from ..errors import Changed, Corrupt
from . import prune, refs, sweep
from .history import History


class Change(Model):
    kind: Literal["tag", "untag", "ok", "suspect", "rollback"]
    id: CheckpointId
    # The tag, or the reason for a mark.
    words: str = ""
    # A rollback then does not count what it abandons, as a job that saves quickly would outrun every question.
    open_ended: bool = False


def _steps(ids: Collection[str]) -> str:
    return f"step{'s' * (len(ids) > 1)} {text.listing([f'{names.step_of(id):,}' for id in sorted(ids)])}"


def _unkept(history: History, line: list[str]) -> set[str]:
    """What the retention policy would not keep of this line, tags aside."""
    durable = [id for id in line if id in history.durable]
    with contextlib.suppress(sweep.Vanished):
        return prune.beyond_policy(history, prune.Rules(newest=next(iter(durable), None)), durable)
    raise Changed("the run has just moved, so nothing was done. Try again.")


def _of_losing(history: History, tag: str) -> Iterator[str]:
    id = history.tags[tag]
    yield f"The tag {tag!r} leaves {_steps([id])}."
    if history.checkpoint(id).tags != (tag,):
        yield "That checkpoint stays, as it has another tag."
    elif history.is_abandoned(id):
        yield "That checkpoint is abandoned, so `ckptd prune --abandoned` would delete it."
    elif history.retention().keeps_all:
        yield "That checkpoint stays, as the run has no retention rule."
    elif id in _unkept(history, list(history.line(history.complete))):
        yield "No rule keeps that checkpoint, so retention's next pass will delete it, for good."
    else:
        yield "Retention may delete that checkpoint once there are newer ones."


def _of_rollback(history: History, change: Change, job: PastJob | None) -> Iterator[str]:
    is_suspect = history.checkpoint(change.id).health == "suspect"
    outcome = "It is suspect, so a job refuses it until it is marked ok" if is_suspect else "The next job resumes it"
    yield f"{_steps([change.id]).capitalize()} becomes the latest. {outcome}."
    who = f"The job that is training on {job.host or 'its nodes'}" if job else "Any job that is still training"
    yield f"{who} is stopped: its next save fails, and those that are not durable yet may be lost."
    before = set(history.line(history.complete))
    after = list(lineage.on_line(lineage.ancestry(change.id, history.parent), history.complete))
    stay = "Abandoned ones stay in the store until `ckptd prune --abandoned`, so you can roll forward again."
    if change.open_ended and job:
        yield f"The rollback abandons all that does not lead up to that step, however many the job saves. {stay}"
    elif left := before.difference(after):
        yield f"The rollback abandons {text.count(len(left), 'checkpoint')}: {_steps(left)}. {stay}"
    if back := set(after) - before:
        yield f"The rollback brings {_steps(back)} back onto the run's line."
        if doomed := (back & _unkept(history, after)).difference(history.tags.values()):
            yield f"Retention's next pass will delete {_steps(doomed)}, for good."


def _sentences(history: History, change: Change, job: PastJob | None) -> Iterator[str]:
    id = change.id
    if change.kind == "rollback":
        yield from _of_rollback(history, change, job)
    elif change.kind == "untag":
        if history.tags.get(change.words) != id:
            raise Changed(f"the tag {change.words!r} is no longer on {_steps([id])}, so it was left as it is.")
        yield from _of_losing(history, change.words)
    elif change.kind == "tag":
        yield "Retention never deletes a tagged checkpoint."
        if history.tags.get(tag := names.tag_name(change.words), id) != id:
            yield from _of_losing(history, tag)
    elif change.kind == "ok":
        yield "It counts as healthy, whatever the checks have found, so a job may resume from it."
        if history.as_saved(id).health != "suspect" and not history.retention().keeps_all:
            yield "Retention may then delete a checkpoint that it has kept in its place."
    else:
        yield "The ref 'healthy' and followers pass over it. A running job goes on, and nothing is deleted."
        if id == next(history.line(history.complete), None):
            healthy = history.healthy(history.complete - {id})
            way_back = f"With skip_unhealthy it takes {_steps([healthy])}." if healthy else "No other is healthy."
            yield f"It is the latest, so a job will refuse to resume the run. {way_back}"


def of(history: History, change: Change, job: PastJob | None) -> list[str]:
    """The change's effects, as sentences. `job` is the one that is training the run, if any is known to be."""
    refs.resolve_complete(history, change.id)
    said: list[str] = []
    try:
        said.extend(_sentences(history, change, job))
    except Corrupt as error:
        # It must still be possible, as a rollback is the way out of a broken lineage.
        said.append(f"What else it does is unknown: {error}")
    return said


def confirm(history: History, change: Change, job: PastJob | None, agreed: list[str]) -> None:
    """Raise `Changed` unless the change would still do what the person has agreed to."""
    if of(history, change, job) != agreed:
        raise Changed("the run has moved since you were asked, so nothing was done. If it keeps moving, stop its job.")
