"""The routes that only the dashboard's page calls. They change with the page, and are no part of the REST API."""

import contextlib
import functools
import re
import shlex
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from pydantic_core import to_json

from ckptd_common import names, text

from ..core import records
from ..core.models import Attempt, Checkpoint, Origin, PastJob
from ..core.records import Mark
from ..errors import Corrupt, NotFound
from ..node.runs.overview import RunList
from ..node.services import Services
from ..repository import effects, refs
from ..repository.history import History
from . import guard, pages

# How long a change waits for a buffered checkpoint to become durable. The page waits longer than that.
_PATIENCE = 45.0

Json = dict[str, Any]


def _revision(history: History, id: str) -> str:
    """A text that changes whenever the checkpoint's row does."""
    local = history.local.get(id) if id not in history.durable else None
    unsettled = records.digest(local.model_dump_json().encode()) if local else ""
    return history.late_entries.get(id, [""])[-1].partition(".")[2] + unsettled


def _outline(history: History) -> Json:
    """A run's whole history, as far as a listing tells it."""
    line: list[str] | None = None
    best, rule, origin, attempts = None, None, None, list[Attempt]()
    with contextlib.suppress(Corrupt), history.skipping_uncached():
        line = list(history.line(history.complete))
    with contextlib.suppress(Corrupt, NotFound), history.skipping_uncached():
        if line and (rule := refs.best_rule(history)):
            best = refs.best_of(history, line, rule)
    with history.skipping_uncached():
        origin = Origin.of(history.as_saved(line[0])) if line else None
        attempts = pages.describe_attempts(history, sorted(history.attempts)[-pages.MAX_PAGE :])
    return {
        "checkpoints": [
            (id, history.status(id), history.is_abandoned(id), _revision(history, id)) for id in sorted(history.known)
        ],
        "attempts": attempts,
        "tags": history.tags,
        "latest": line[0] if line else None,
        "best": best,
        "best_by": rule,
        "origin": origin,
        # If the lineage can't be read, abandoned checkpoints may pass for live ones.
        "knows_line": line is not None,
    }


def _rows(history: History, first: str, last: str) -> Json:
    ids = sorted(id for id in history.known if first <= id <= last)[-pages.MAX_PAGE :]
    # Metadata may be a hundred times the rest, so it comes only with a checkpoint's details.
    found = [c.model_copy(update={"metadata": {}}) for c in history.checkpoints(ids)]
    return {"checkpoints": found, "stale": history.stale is not None}


def _details(history: History, ref: str, store: str) -> Json:
    run, id = history.name, refs.resolve(history, ref)
    # The digest tells apart two checkpoints of one step, and two runs whose names differ only in odd characters.
    plain, digest = re.sub(r"\W+", "-", run).strip("-") or "run", records.digest(f"{run}/{id}".encode())
    command = ["ckptd", "export", "--store", store, "--format", "auto", *["--"] * run.startswith("-")]
    command += [run, id, f"{plain[:50]}-step-{names.step_of(id)}-{digest[:6]}"]
    # As text, since a browser would round large integers.
    metadata = {path: text.as_json(value) for path, value in text.flat(history.checkpoint(id).metadata).items()}
    return {"id": id, "metadata": metadata, "export_command": shlex.join(command)}


def router(services: Services) -> APIRouter:
    node, edits, routes = services.node, services.edits, APIRouter(prefix="/dashboard", include_in_schema=False)

    @routes.get("/access")
    async def get_access(request: Request) -> Json:
        read_only = None if request.scope[guard.MAY_WRITE] else guard.why_read_only(node.settings)
        return {"read_only": read_only, "trainers_need_token": node.settings.token is not None}

    @routes.get("/runs")
    async def list_runs(q: str = "", limit: Annotated[int, Query(ge=1)] = 50) -> RunList:
        return await services.overview.list(q, limit)

    @routes.get("/runs/{run}")
    async def get_run(run: str, version: str = "") -> Json:
        """The outline is left out if the caller has this `version` of it."""
        services.runs.note_shown(name := names.run_name(run))
        history = await services.outlooks.look(name)
        pool = services.runs.pool(history.stale)
        outline, current = await pool.run(lambda: (found := _outline(history), records.digest(to_json(found))))
        return {
            "outlook": services.outlooks.of(name),
            "stale": history.stale is not None,
            "damaged": services.outlooks.damaged(name),
            "version": current,
            "outline": None if current == version else outline,
        }

    @routes.get("/runs/{run}/rows")
    async def list_rows(run: str, first: str, last: str) -> Json:
        """The newest 1,000 from one id to another, by the listing that the run's outline came from."""
        return await services.runs.recall(names.run_name(run), lambda history: _rows(history, first, last))

    @routes.get("/runs/{run}/details")
    async def get_details(run: str, ref: str) -> Json:
        return await services.runs.recall(names.run_name(run), lambda h: _details(h, ref, node.settings.store))

    async def job_training(run: str) -> PastJob | None:
        await services.outlooks.look(run)
        return outlook.job if (outlook := services.outlooks.of(run)).state == "training" else None

    @routes.post("/runs/{run}/effects")
    async def foresee(
        run: str, change: Annotated[effects.Change, Body(embed=True)], prepare: bool = False
    ) -> list[str]:
        """With `prepare`, it first waits for all that the change would, so that the person can still cancel."""
        job = await job_training(run := names.run_name(run))
        if prepare and change.kind != "untag":
            await edits.resolve_for_good(run, change.id, _PATIENCE, durable=change.kind == "rollback")
        return await services.runs.read(run, lambda history: effects.of(history, change, job))

    @routes.post("/runs/{run}/changes")
    async def make(run: str, change: effects.Change, agreed: list[str]) -> Checkpoint:
        """Make the change only if its effects are still those that the person has agreed to."""
        job = await job_training(run := names.run_name(run))
        check = functools.partial(effects.confirm, change=change, job=job, agreed=agreed)
        if change.kind == "tag":
            return await edits.tag(run, names.tag_name(change.words), change.id, 0, check)
        if change.kind == "untag":
            return await edits.untag(run, change.words, check)
        if change.kind == "rollback":
            return await edits.rollback(run, change.id, 0, check)
        return await edits.mark(run, change.id, Mark.of(change.kind, change.words), 0, check)

    return routes
