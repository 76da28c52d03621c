"""Chooses the checkpoint to read or to resume from, given its health and any crash loop, and says why."""

import shlex
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ckptd_common.names import HOW_TO_START_OVER, is_step_or_id, step_of

from ..core.jobs import LOOP, times
from ..core.models import Checkpoint, PastJob
from ..core.records import Best
from ..errors import NotFound, Outdated, Unhealthy
from . import jobs, refs
from .history import History


@dataclass(frozen=True)
class Wish:
    """See ResolveRequest in sidecar.proto."""

    ref: str = "latest"
    best: Best | None = None
    damaged: Collection[str] = ()
    skip_unhealthy: bool = False
    to_resume: bool = False
    job: str = ""
    # Only if all ranks get this one answer may it be an earlier checkpoint than each would find alone.
    is_for_all_ranks: bool = False
    unless_followed: bool = False
    only_looks: bool = False


@dataclass
class Chosen:
    # `None` in a new run.
    id: str | None
    warnings: list[str] = field(default_factory=list)
    passed_over: str = ""
    leaves_loop: bool = False


def why_suspect(history: History, checkpoint: Checkpoint) -> str:
    return f"step {checkpoint.step} of run {history.name!r} is suspect: {'; '.join(checkpoint.findings)}."


def _command(history: History, verb: str, rest: object) -> str:
    """One that works as it is pasted, in whichever folder."""
    return f"`ckptd {verb} {shlex.quote(history.name)} {rest} --store {shlex.quote(history.catalog.store.url)}`"


def _exact_ref(history: History, checkpoint: Checkpoint) -> str:
    return str(checkpoint.step) if refs.at_step(history, checkpoint.step) == checkpoint.id else checkpoint.id


def _if_sound(history: History, checkpoint: Checkpoint) -> str:
    return f"If it is sound, say so with {_command(history, 'mark', f'{_exact_ref(history, checkpoint)} ok')}."


def _way_back(history: History, ref: str) -> str:
    if (healthy := history.healthy(history.complete)) is None:
        return f"No checkpoint on the line is healthy. {HOW_TO_START_OVER}"
    if ref != "latest":
        return f'The newest healthy one is step {step_of(healthy)}, which has the ref "healthy".'
    return (
        f'The newest healthy one is step {step_of(healthy)}. To go on from it, use the ref "healthy", make the '
        f"Checkpointer with skip_unhealthy=True, or run {_command(history, 'rollback', 'healthy')}."
    )


def check_health(history: History, ref: str, id: str) -> list[str]:
    """Refuse a suspect checkpoint unless `ref` is its step or id, and a mixture even then. Returns the warnings."""
    if (checkpoint := history.checkpoint(id)).health != "suspect":
        return []
    why = why_suspect(history, checkpoint)
    if checkpoint.mixed:
        raise Unhealthy(
            f"{why} Each rank saved a part of such tensors, so it holds a model that no rank had. "
            f"{_way_back(history, ref)} {_if_sound(history, checkpoint)}"
        )
    if is_step_or_id(ref):
        return [why]
    raise Unhealthy(
        f"{why} {_way_back(history, ref)} {_if_sound(history, checkpoint)} "
        f"To read it as it is, use the ref {_exact_ref(history, checkpoint)}."
    )


def _not_suspect(history: History, among: Collection[str]) -> str | None:
    """It may be damaged. The reader then says so, and asks for the one before."""
    return next((c.id for c in history.in_turn(history.checkpoint, history.line(among)) if c.health != "suspect"), None)


def _skip_suspects(history: History, latest: Checkpoint, among: Collection[str]) -> Chosen:
    if (id := _not_suspect(history, among)) is None:
        raise Unhealthy(
            f"{why_suspect(history, latest)} There is no healthy checkpoint before it, and nothing was deleted. "
            f"{_if_sound(history, latest)} {HOW_TO_START_OVER}"
        )
    said = f"{why_suspect(history, latest)} As skip_unhealthy is set, step {step_of(id)} is used in its place."
    return Chosen(id, [said], passed_over=latest.id)


def _look_for_loop(history: History, wish: Wish, id: str, chosen: Chosen) -> None:
    if len(failed := jobs.failed_resumes(history, id, but=wish.job)) < LOOP:
        return
    step, past = step_of(id), [job for job in jobs.of(history).all if job.id != wish.job]
    last = next(job for job in past if job.id == failed[-1].id)
    said = (
        f"run {history.name!r} has been resumed from step {step} {times(len(failed))}, and no later step was saved. "
        f"The last job {jobs.outcome(last).rstrip('.') if last.ending else 'was not seen to end'}."
    )
    earlier = [other for other in history.complete.difference(wish.damaged) if step_of(other) < step]
    before = _not_suspect(history, earlier)
    if not (wish.skip_unhealthy and wish.ref == "latest" and wish.is_for_all_ranks):
        if before:
            command = _command(history, "rollback", step_of(before))
            said += f" If the checkpoint is the cause, {command} goes back to the one before."
    elif _has_gone_back(past, step):
        said += " Going back a checkpoint did not help, so the cause is likely to be the code or the data."
    elif before:
        said += f" As skip_unhealthy is set, this job tries step {step_of(before)}, once. Nothing is deleted for it."
        chosen.id, chosen.passed_over, chosen.leaves_loop = before, id, True
    else:
        said += " There is no healthy checkpoint before it to try."
    chosen.warnings.append(said)


def _has_gone_back(past: Iterable[PastJob], step: int) -> bool:
    """A job that went back and was stopped before it could save has not tried anything."""
    for job in past:
        has_tried = job.ending not in ("stopped", "closed") or job.last_step is not None
        is_here = job.instead_of and (job.resumed_step or 0) <= step <= step_of(job.instead_of)
        if has_tried and is_here:
            return True
    return False


def as_named(history: History, wish: Wish) -> Chosen:
    if wish.ref == "latest":
        return Chosen(history.latest(wish.damaged))
    try:
        return Chosen(refs.resolve(history, wish.ref, wish.best, prefers_healthy=wish.skip_unhealthy))
    except Outdated:
        raise
    except NotFound:
        if wish.unless_followed and history.run.holds().followed(history.line(history.complete), time.time()):
            return Chosen(None)
        raise


def loop_warnings(history: History, id: str) -> list[str]:
    """What a plain restore of `latest`, which is `id`, would say of a crash loop."""
    _look_for_loop(history, Wish(), id, chosen := Chosen(id))
    return chosen.warnings


def choose(history: History, wish: Wish) -> Chosen:
    chosen = as_named(history, wish)
    if chosen.id and (checkpoint := history.checkpoint(chosen.id)).health == "suspect":
        if wish.skip_unhealthy and wish.ref == "latest":
            chosen = _skip_suspects(history, checkpoint, history.complete.difference(wish.damaged))
        elif not wish.only_looks:
            chosen.warnings += check_health(history, wish.ref, checkpoint.id)
    if chosen.id and wish.to_resume:
        _look_for_loop(history, wish, chosen.id, chosen)
    return chosen
