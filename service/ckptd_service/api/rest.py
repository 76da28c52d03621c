"""The REST API."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import Field, StrictInt
from starlette.exceptions import HTTPException

from ckptd_proto import names

from ..core.models import Checkpoint, Job, Problem, Run, SidecarStatus
from ..core.records import Model
from ..errors import ReadOnly, ServiceError
from ..node import status
from ..node.services import Services
from . import auth

# How long a request about a run that is being saved here waits for the store before it does without.
_PATIENCE = 3.0
_STATUS = {"unauthorized": 401, "read_only": 403, "not_found": 404, "deleted": 404, "unavailable": 503, "timeout": 504}
_ERRORS: dict[int | str, dict[str, Any]] = {
    code: {"model": Problem, "description": description}
    for code, description in {
        400: "A name or ref is malformed.",
        401: "The token is missing or wrong.",
        404: "There is no such run or checkpoint.",
        409: "A record is damaged, or from a newer ckptd.",
        503: "The store does not answer.",
    }.items()
}


_WRITE_ERRORS: dict[int | str, dict[str, Any]] = {
    403: {"model": Problem, "description": "The sidecar has no token, so it is read-only."},
    504: {"model": Problem, "description": "A checkpoint did not become durable in time."},
}
Wait = Annotated[float, Query(ge=0, le=3600, description="How many seconds to wait for the store.")]


class Target(Model):
    ref: str | StrictInt = Field(description="`latest`, `best`, a step, a tag or an id.")


class Probe(Model):
    status: str


def _problem(code: int, error: str, message: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if code == 401 else None
    return JSONResponse(Problem(error=error, message=message).model_dump(), code, headers)


def _translate(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, ServiceError):
        return _problem(_STATUS.get(error.kind, 409), error.kind, str(error))
    if isinstance(error, HTTPException):
        kind = "not_found" if error.status_code == 404 else "invalid"
        return _problem(error.status_code, kind, f"{error.detail}. /openapi.json lists the routes.")
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        hint = (
            ' Send {"ref": "latest"} or the like, as Content-Type: application/json.'
            if first["loc"][0] == "body"
            else ""
        )
        return _problem(400, "invalid", f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg']}.{hint}")
    return _problem(400, "invalid", str(error))


def create_app(services: Services) -> FastAPI:
    node, runs = services.node, services.runs

    async def may_write() -> None:
        if node.settings.token is None:
            raise ReadOnly("REST is read-only, as this sidecar has no token. Start it with CKPTD_TOKEN set.")

    async def authorize(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> None:
        auth.check(node.settings.token, request.headers.get("authorization"))

    # No documentation pages: they would load scripts from other hosts.
    app = FastAPI(title="ckptd", version=status.version(), openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authorize)], responses=_ERRORS)
    writing = APIRouter(dependencies=[Depends(authorize), Depends(may_write)], responses=_ERRORS | _WRITE_ERRORS)
    for kind in (ServiceError, HTTPException, RequestValidationError, ValueError):
        app.add_exception_handler(kind, _translate)

    @app.get("/healthz")
    async def healthz() -> Probe:
        """The sidecar is alive."""
        return Probe(status="ok")

    @app.get("/readyz", response_model=Probe, responses={503: {"model": Probe, "description": "It is draining."}})
    async def readyz() -> JSONResponse:
        """The sidecar takes new jobs. A store that is down does not change this, as saves are still buffered."""
        return JSONResponse({"status": "draining"}, 503) if node.draining else JSONResponse({"status": "ready"})

    @guarded.get("/openapi.json", include_in_schema=False)
    async def openapi() -> JSONResponse:
        return JSONResponse(app.openapi())

    @guarded.get("/v1/status")
    async def get_status() -> SidecarStatus:
        """The buffer, the flush queue, the store's health and the work at risk."""
        return status.status(node, runs)

    @guarded.get("/v1/runs")
    async def list_runs() -> list[Run]:
        return await runs.summaries(_PATIENCE)

    @guarded.get("/v1/runs/{run}")
    async def get_run(run: str) -> Run:
        return await runs.read(names.run_name(run), lambda h: h.require().summary(), patience=_PATIENCE)

    @guarded.get("/v1/runs/{run}/checkpoints")
    async def list_checkpoints(run: str) -> Sequence[Checkpoint]:
        """Oldest first."""
        return await runs.read(names.run_name(run), lambda h: h.require().checkpoints(), patience=_PATIENCE)

    @guarded.get("/v1/runs/{run}/checkpoints/{ref}")
    async def get_checkpoint(run: str, ref: str) -> Checkpoint:
        """`ref` is `latest`, `best`, a step, a tag or an id."""
        return await runs.read(names.run_name(run), lambda h: h.checkpoint(h.resolve(ref)), patience=_PATIENCE)

    @guarded.get("/v1/runs/{run}/ranks")
    async def list_ranks(run: str) -> Job:
        """Every rank of the run's job, on whichever node."""
        return await status.job(node, names.run_name(run))

    @writing.put("/v1/runs/{run}/tags/{name}")
    async def put_tag(run: str, name: str, target: Target, timeout: Wait = 600) -> Checkpoint:
        """Set or move a tag."""
        return await services.edits.tag(names.run_name(run), names.tag_name(name), str(target.ref), timeout)

    @writing.delete("/v1/runs/{run}/tags/{name}")
    async def delete_tag(run: str, name: str) -> Checkpoint:
        """Answers with the checkpoint that had the tag."""
        return await services.edits.untag(names.run_name(run), names.tag_name(name))

    @writing.post("/v1/runs/{run}/rollback")
    async def roll_back(run: str, target: Target, timeout: Wait = 600) -> Checkpoint:
        """Make a checkpoint the latest, and fence the running job."""
        return await services.edits.rollback(names.run_name(run), str(target.ref), timeout)

    @writing.post("/v1/flush")
    async def flush(timeout: Wait = 600) -> SidecarStatus:
        """Answers once every job's newest buffered checkpoint is durable."""
        await services.edits.flush(timeout)
        return status.status(node, runs)

    app.include_router(guarded)
    app.include_router(writing)
    return app
