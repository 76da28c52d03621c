"""REST's one shape of error."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ..core.models import Problem
from ..errors import ServiceError

_STATUS = {
    "unauthorized": 401,
    "read_only": 403,
    "forbidden": 403,
    "not_found": 404,
    "deleted": 404,
    "unavailable": 503,
    "timeout": 504,
}
HANDLED = (ServiceError, HTTPException, RequestValidationError, ValueError, Exception)


def _documented(descriptions: dict[int | str, str]) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": description} for code, description in descriptions.items()}


OF_READS = _documented(
    {
        400: "A name, ref or parameter is malformed.",
        401: "The token is missing or wrong.",
        403: "A change without the full token. Or the sidecar has no token, and the request is from elsewhere.",
        404: "There is no such run or checkpoint.",
        409: "A record is damaged, or from a newer ckptd.",
        503: "The store does not answer.",
        # This also keeps FastAPI from listing a 422, which is never sent.
        "default": "Any other error.",
    }
)
OF_WRITES = OF_READS | _documented({504: "A checkpoint did not become durable in time."})
OF_REQUESTS = _documented({409: "No job is listening, or it has ended without an answer. Or a record is damaged."})
_BODIES = {"mark": '{"health": "ok"}', "save": '{"tag": "name"}'}


def response(code: int, error: str, message: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if code == 401 else None
    # It may quote half of a surrogate pair, which has no UTF-8.
    problem = Problem(error=error, message=message.encode(errors="backslashreplace").decode())
    return JSONResponse(problem.model_dump(), code, headers)


def refusal(error: ServiceError) -> JSONResponse:
    return response(_STATUS.get(error.kind, 409), error.kind, str(error))


async def translate(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, ServiceError):
        return refusal(error)
    if isinstance(error, HTTPException):
        kind = "not_found" if error.status_code == 404 else "invalid"
        reply = response(error.status_code, kind, f"{error.detail}. /openapi.json lists the routes.")
        reply.headers.update(error.headers or {})
        return reply
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        hint = "/openapi.json lists the parameters."
        if first["loc"][0] == "body":
            body = _BODIES.get(request.url.path.rpartition("/")[2], '{"ref": "latest"}')
            hint = f"Send {body} or the like, as Content-Type: application/json."
        return response(400, "invalid", f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg']}. {hint}")
    if isinstance(error, ValueError):
        return response(400, "invalid", str(error))
    return response(500, "internal", f"the sidecar failed with {type(error).__name__}. Its log has the details.")
