"""The REST API, and the dashboard's files."""

import asyncio
import importlib.resources
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import Field, StrictInt
from starlette.routing import Route
from starlette.types import ASGIApp

from ckptd_common import names

from ..core.models import Attempt, Checkpoint, Job, Key, Outlook, PastJob, Run, SaveRequest, SidecarStatus
from ..core.records import Mark, Model
from ..node.runs import status
from ..node.services import Services
from ..repository import refs, resuming
from . import guard, metrics, pages, problems, views

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGED: dict[int | str, dict[str, Any]] = {
    200: {
        "headers": {
            "Link": {"description": 'The next page, as `rel="next"`, if there is one.', "schema": {"type": "string"}},
            "X-Total-Count": {"description": "How many match, on all pages.", "schema": {"type": "integer"}},
        }
    }
}
Wait = Annotated[float, Query(ge=0, le=3600, description="How many seconds to wait for the store.")]


class Target(Model):
    ref: str | StrictInt = Field(description="`latest`, `best`, `healthy`, a step, a tag, an id, or `REF~N`.")


class Wanted(Model):
    tag: str | None = Field(default=None, description="For the new checkpoint.")


class Probe(Model):
    status: str


def _pager(request: Request, response: Response) -> Callable[[list[Any], pages.Page], list[Any]]:
    def send(found: list[Any], page: pages.Page) -> list[Any]:
        if page.total is not None:
            response.headers["X-Total-Count"] = str(page.total)
        if page.next is not None:
            query = [item for item in request.query_params.multi_items() if item[0] != "after"]
            # Relative, so that it holds behind any proxy.
            response.headers["Link"] = f'<?{urlencode([*query, ("after", page.next)])}>; rel="next"'
        return found

    return send


Pager = Annotated[Callable[[list[Any], pages.Page], list[Any]], Depends(_pager)]


def _probes(services: Services) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> Probe:
        """The sidecar is alive."""
        return Probe(status="ok")

    @router.get("/readyz", response_model=Probe, responses={503: {"model": Probe, "description": "It is draining."}})
    async def readyz() -> JSONResponse | Probe:
        """The sidecar takes new jobs. A store that is down does not change this, as saves are still buffered."""
        return JSONResponse({"status": "draining"}, 503) if services.node.draining else Probe(status="ready")

    return router


def _reads(services: Services) -> APIRouter:
    node, runs, router = services.node, services.runs, APIRouter(responses=problems.OF_READS)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        """In Prometheus' text format."""
        # For the next scrape. This one must not wait for the store.
        services.outlooks.refresh(only_if_due=True)
        return Response(metrics.render(services.status()), media_type=metrics.CONTENT_TYPE)

    @router.get("/v1/status")
    async def get_status() -> SidecarStatus:
        """The buffer, the flush queue, the store's health and the work at risk."""
        return services.status()

    @router.get("/v1/runs", responses=_PAGED)
    async def list_runs(query: Annotated[pages.RunQuery, Query()], send: Pager) -> list[Run]:
        """By name."""
        found = await runs.names(query.wants, query.limit + 1)
        shown = await asyncio.gather(*(runs.look(name, resuming.summary_or_problem) for name in found[: query.limit]))
        return send(shown, pages.Page(found[-2] if len(found) > query.limit else None))

    @router.get("/v1/runs/{run}")
    async def get_run(run: str) -> Run:
        return await runs.look(names.run_name(run), lambda history: resuming.summary(history.require()))

    @router.get("/v1/runs/{run}/outlook")
    async def get_outlook(run: str) -> Outlook:
        """Where a job would resume, and what a failure would cost."""
        await services.outlooks.look(name := names.run_name(run))
        return services.outlooks.of(name)

    @router.get("/v1/runs/{run}/checkpoints", responses=_PAGED)
    async def list_checkpoints(
        run: str, query: Annotated[pages.CheckpointQuery, Query()], send: Pager
    ) -> list[Checkpoint]:
        return send(*await runs.look(names.run_name(run), lambda h: pages.checkpoints(h, query)))

    @router.get("/v1/runs/{run}/checkpoints/{ref}")
    async def get_checkpoint(run: str, ref: str) -> Checkpoint:
        """`ref` is `latest`, `best`, `healthy`, a step, a tag, an id, or `REF~N`."""
        return await runs.look(names.run_name(run), lambda h: h.checkpoint(refs.resolve(h, ref)))

    @router.get("/v1/runs/{run}/checkpoints/{ref}/keys", responses=_PAGED)
    async def list_keys(run: str, ref: str, query: Annotated[pages.KeyQuery, Query()], send: Pager) -> list[Key]:
        """The paths, shapes, dtypes and sizes of what a checkpoint holds. No tensor is read."""
        name = names.run_name(run)
        id = await runs.look(name, lambda history: refs.resolve_complete(history, ref))
        return send(*query.cut(await services.key_lister.keys(name, id, query.rank)))

    @router.get("/v1/runs/{run}/jobs", responses=_PAGED)
    async def list_jobs(run: str, query: Annotated[pages.IdQuery, Query()], send: Pager) -> list[PastJob]:
        """The jobs that have begun or resumed the run, and how each ended."""
        return send(*await runs.look(names.run_name(run), lambda h: pages.past_jobs(h, query)))

    @router.get("/v1/runs/{run}/attempts", responses=_PAGED)
    async def list_attempts(run: str, query: Annotated[pages.IdQuery, Query()], send: Pager) -> list[Attempt]:
        """The run's lineage. A checkpoint's id starts with that of its attempt."""
        return send(*await runs.look(names.run_name(run), lambda h: pages.attempts(h, query)))

    @router.get("/v1/runs/{run}/ranks")
    async def list_ranks(run: str) -> Job:
        """Every rank of the run's job, on whichever node."""
        return await status.job(node, services.outlooks, names.run_name(run))

    return router


def _writes(services: Services) -> APIRouter:
    router = APIRouter(responses=problems.OF_WRITES)

    @router.put("/v1/runs/{run}/tags/{name}")
    async def put_tag(run: str, name: str, target: Target, timeout: Wait = 600) -> Checkpoint:
        """Set or move a tag."""
        return await services.edits.tag(names.run_name(run), names.tag_name(name), str(target.ref), timeout)

    @router.delete("/v1/runs/{run}/tags/{name}")
    async def delete_tag(run: str, name: str) -> Checkpoint:
        """Answers with the checkpoint that had the tag."""
        return await services.edits.untag(names.run_name(run), names.stored_tag_name(name))

    @router.put("/v1/runs/{run}/checkpoints/{ref}/mark")
    async def put_mark(run: str, ref: str, mark: Mark, timeout: Wait = 600) -> Checkpoint:
        """Say that a checkpoint is ok or suspect, whatever the checks have found."""
        return await services.edits.mark(names.run_name(run), ref, Mark.of(mark.health, mark.reason), timeout)

    @router.post("/v1/runs/{run}/rollback")
    async def roll_back(run: str, target: Target, timeout: Wait = 600) -> Checkpoint:
        """Make a checkpoint the latest, and fence the running job."""
        return await services.edits.rollback(names.run_name(run), str(target.ref), timeout)

    @router.post("/v1/runs/{run}/save", responses=problems.OF_REQUESTS)
    async def request_save(
        run: str, wanted: Wanted | None = None, wait: bool = False, timeout: Wait = 600
    ) -> SaveRequest:
        """Ask the running job to save, and to flush that. With `wait`, it answers once the checkpoint is durable."""
        tag = None if wanted is None or wanted.tag is None else names.tag_name(wanted.tag)
        return await services.requests.make(names.run_name(run), tag, timeout if wait else None)

    @router.post("/v1/flush")
    async def flush(timeout: Wait = 600) -> SidecarStatus:
        """Answers once every job's newest buffered checkpoint is durable."""
        await services.edits.flush(timeout)
        return services.status()

    return router


def create_app(services: Services) -> ASGIApp:
    # No documentation pages: they would load scripts from other hosts.
    app = FastAPI(title="ckptd", version=status.VERSION, docs_url=None, redoc_url=None)
    for kind in problems.HANDLED:
        app.add_exception_handler(kind, problems.translate)
    app.include_router(_probes(services))
    for router in (_reads(services), _writes(services)):
        # This only tells OpenAPI of the token. The guard checks it.
        app.include_router(router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.include_router(views.router(services))

    public = {"/healthz", "/readyz"}
    for file in (importlib.resources.files(__package__) / "dashboard").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            app.router.routes.append(Route(path, Response(file.read_bytes(), media_type=media_type), methods=["GET"]))
            public.add(path)
    return guard.Guard(app, services.node.settings, public)
