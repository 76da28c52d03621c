"""Stands between a client and a server on loopback, and makes the way as slow as a real network's."""

import contextlib
import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator

# How much a pump takes at once, in seconds of its rate.
_SLICE = 0.05


class _Pace:
    """Lets `rate` bytes a second pass, for all that share it."""

    def __init__(self, rate: float | None) -> None:
        self.block = min(1 << 20, int(rate * _SLICE)) if rate else 1 << 20
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def wait(self, size: int) -> None:
        if self._rate:
            with self._lock:
                # A thread that woke late may catch up by one slice.
                self._free_at = due = max(self._free_at, time.monotonic() - _SLICE) + size / self._rate
            time.sleep(max(0.0, due - time.monotonic()))


def _connect(client: socket.socket, port: int, up: _Pace, down: _Pace, delay: float) -> None:
    asked = threading.Event()

    def pump(source: socket.socket, sink: socket.socket, pace: _Pace) -> None:
        block = memoryview(bytearray(pace.block))
        with contextlib.suppress(OSError):
            while count := source.recv_into(block):
                if source is client:
                    asked.set()
                elif asked.is_set():
                    asked.clear()
                    time.sleep(delay)
                pace.wait(count)
                sink.sendall(block[:count])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=pump, args=(server, client, down), daemon=True)
        answers.start()
        pump(client, server, up)
        answers.join()


def _serve(listener: socket.socket, port: int, each: float | None, all_uploads: float | None, delay: float) -> None:
    shared = _Pace(all_uploads)
    while True:
        arguments = listener.accept()[0], port, shared if all_uploads else _Pace(each), _Pace(each), delay
        threading.Thread(target=_connect, args=arguments, daemon=True).start()


@contextlib.contextmanager
def relay(
    port: int, *, each: float | None = None, all_uploads: float | None = None, delay: float = 0.0
) -> Iterator[int]:
    """Gives a port that leads to `port`. Rates are in bytes a second, and `delay` comes before each answer."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(listener, port, each, all_uploads, delay)
        )
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()
