"""Admits or refuses each HTTP request before it is routed, so that no route can lack the checks."""

from collections.abc import Container
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ckptd_proto import places

from ..config import Settings
from ..errors import Forbidden, ReadOnly, ServiceError
from . import auth, callers, problems

MAX_BODY_BYTES = 64 << 10
# The key of a request's scope that says whether it came with the full token.
MAY_WRITE = "ckptd.may_write"

_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


def _check_is_local(headers: Headers, *, is_public: bool) -> None:
    """Without a token, a page from another site must not get to use the browser's place on loopback."""
    host = headers.get("host", "localhost")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    # A page whose own name has been pointed at 127.0.0.1 passes for the same origin, but still sends that name.
    if not (places.is_loopback(name) or name.endswith(".localhost")):
        raise Forbidden(f"without CKPTD_TOKEN this sidecar answers only to localhost, not to {host[:100]!r}.")
    from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if "origin" in headers:
        from_elsewhere |= headers["origin"].partition("://")[2] != host
    if from_elsewhere and not is_public:
        raise Forbidden("this sidecar does not answer other sites' pages. Call it from a server, with CKPTD_TOKEN.")


def why_read_only(settings: Settings) -> str:
    if settings.token is None:
        return "REST is read-only, as this sidecar has no token for changes. Start it with CKPTD_TOKEN set."
    return "this is the read-only token. A change needs the full one, CKPTD_TOKEN."


class Guard:
    """The token is never a cookie, so no other page can have a browser send it."""

    def __init__(self, app: ASGIApp, settings: Settings, public: Container[str]) -> None:
        self._app = app
        self._settings = settings
        self._public = public

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers, is_public = Headers(scope=scope), scope["path"] in self._public
        try:
            if not (self._settings.token or self._settings.read_token):
                _check_is_local(headers, is_public=is_public)
                if not is_public:
                    # A connection that is already broken has no addresses.
                    callers.check(scope["client"], filter(None, [scope["server"]]), self._settings.group)
            elif not is_public:
                scope[MAY_WRITE] = auth.may_write(self._settings, headers.get("authorization"))
        except ServiceError as error:
            return problems.refusal(error)
        if "transfer-encoding" in headers:
            return problems.response(411, "invalid", "a body needs a Content-Length.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return problems.response(413, "invalid", f"a body has at most {MAX_BODY_BYTES} bytes.")
        if scope["method"] != "GET" and not scope[MAY_WRITE]:
            return problems.refusal(ReadOnly(why_read_only(self._settings)))
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        # HEAD is GET without the body, which the server leaves out by its own copy of the scope.
        scope = {**scope, "method": "GET" if scope["method"] == "HEAD" else scope["method"], MAY_WRITE: False}
        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)
