"""Runs the REST API on the sidecar's own event loop."""

import contextlib
import socket
from collections.abc import Generator

import uvicorn
from fastapi import FastAPI

from ckptd_proto import places


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, host: str, port: int) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise ValueError(
                f"--http: can't listen on {places.join_host_port(host, port)}: {error.strerror}. "
                "Choose another address, or 'off'."
            ) from None
        self.url = f"http://{places.join_host_port(host, self.socket.getsockname()[1])}"

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        # uvicorn's own handlers would end the process before the drain.
        yield
