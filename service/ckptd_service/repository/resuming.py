"""Describes a run as it stands: its state, and where a restore of `latest` would resume it."""

import contextlib
from collections.abc import Container

from ckptd_common.names import is_rollback, step_of

from ..core.models import Origin, Outlook, Problem, ResumePoint, Run, Score
from ..core.records import Best
from ..errors import Corrupt, NewerFormat, NotFound
from . import choosing, jobs, refs
from .history import History


def _damage(history: History, id: str) -> str | None:
    """It reads the commit again, as a restore would. The cached one may be from before the damage."""
    try:
        history.run.commit(id)
    except (Corrupt, NotFound) as error:
        return None if history.run.is_deleted(id) else str(error)
    return None


def _positions(history: History, in_memory: Container[str], damaged: dict[str, str]) -> tuple[str | None, str | None]:
    """The ids of `resume` and `durable`. What it passes over is added to `damaged`."""
    resume = None
    for id in history.line(history.complete):
        if id in history.durable and (message := _damage(history, id)):
            damaged[id] = message
        if resume is None and (id not in damaged or id in in_memory):
            resume = id
        if id in history.durable and id not in damaged:
            return resume, id
    return resume, None


def has_vanished(history: History, id: str) -> bool:
    """Whether a checkpoint that was durable before the listing has gone, and not by retention or `ckptd rm RUN REF`."""
    listing = history.listing
    return not (id in listing.commits or id in listing.deleted or history.run.is_deleted(id))


def assess(history: History, in_memory: Container[str]) -> tuple[Outlook, dict[str, str]]:
    """Where a job would resume, and what is wrong with each later checkpoint that the store can't give.

    `in_memory` has the durable checkpoints that are also in the buffer.
    """
    damaged, problem = {}, None
    try:
        if (lost := history.lost()) and lost.problem:
            damaged[lost.id] = lost.problem.message
        resume, durable = _positions(history, in_memory, damaged)
        if resume is None and not damaged:
            # It raises unless the run is surely new.
            history.latest()
    except (Corrupt, NotFound) as error:
        return Outlook(run=history.name, problem=f"A restore would fail: {error}"), {}
    if damaged:
        outcome = f"would give step {step_of(durable)}" if durable else "would fail"
        problem = f"Step {step_of(max(damaged))} is damaged, so a restore from the store {outcome}: "
        problem += damaged[max(damaged)]
    if resume is None:
        return Outlook(run=history.name, problem=problem), damaged
    is_suspect = history.checkpoint(resume).health == "suspect"
    healthy = history.healthy(history.complete - damaged.keys()) if is_suspect else None
    points = {id: ResumePoint.of(history.checkpoint(id)) for id in (resume, durable, healthy) if id}
    outlook = Outlook(
        run=history.name,
        resume=points[resume],
        durable=points.get(durable or ""),
        healthy=points.get(healthy or ""),
        problem=problem,
        warnings=tuple(choosing.loop_warnings(history, resume)),
        # A job that restores after a rollback has no attempt in the store until it saves.
        rolled_back_to=step_of(resume) if is_rollback(max(history.attempts)) else None,
    )
    return outlook, damaged


def _score(history: History, rule: Best | None) -> Score | None:
    """Damage may hide the best, and then there is no score."""
    with contextlib.suppress(Corrupt, NotFound), history.skipping_uncached():
        if (rule := rule or history.retention().keep_best) and (line := list(history.line(history.complete))):
            best, scores = refs.best_of(history, line, rule), history.scores(rule.metric, line)[0]
            values = {"best": scores[best], "latest": scores[max(scores)]}
            return Score(metric=rule.metric, mode=rule.mode, best_id=best, best_step=step_of(best), **values)
    return None


def summary(history: History, rule: Best | None = None) -> Run:
    """`rule` takes the place of the run's own for its score."""
    latest, durable = (next(history.line(among), None) for among in (history.complete, history.durable))
    state, current, _ = jobs.of(history, 1)
    newest = history.checkpoint(latest) if latest else None
    return Run(
        name=history.name,
        latest=newest,
        latest_durable=history.checkpoint(durable) if durable else None,
        checkpoint_count=len(history.complete),
        tags=history.tags,
        stale=str(history.stale) if history.stale else None,
        state=state,
        last_job=current,
        origin=Origin.of(newest) if newest else None,
        score=_score(history, rule),
    )


def summary_or_problem(history: History, rule: Best | None = None) -> Run:
    """For a list of runs, where one that can't be read must not hide the others."""
    try:
        return summary(history, rule)
    except (Corrupt, NewerFormat) as error:
        problem = Problem(error=error.kind, message=str(error))
    count = len(history.complete)
    return Run(name=history.name, latest=None, latest_durable=None, checkpoint_count=count, tags={}, problem=problem)
