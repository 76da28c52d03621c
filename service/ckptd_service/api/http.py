"""Runs the REST API on the sidecar's own event loop."""

import contextlib
import socket
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp

from ckptd_proto import places

from ..config import Tls

MAX_CONNECTIONS = 1000


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, host: str, port: int, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise ValueError(
                f"--http: can't listen on {places.join_host_port(host, port)}: {error.strerror}. "
                "Choose another address, or 'off'."
            ) from None
        # asyncio leaves it off for a socket made like this, and each answer would then wait 40 ms for an ACK.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http{'s' if tls else ''}://{places.join_host_port(host, self.socket.getsockname()[1])}"

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        # uvicorn's own handlers would end the process before the drain.
        yield
