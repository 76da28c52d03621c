"""Stands between a client and a server on loopback, and makes the way as slow as a real network's."""

import contextlib
import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator

# How much a pump takes at once, in seconds of its rate.
_SLICE = 0.05
# Connections that share a rate take turns, so a small answer waits for one such block of each.
_SHARED_BLOCK = 128 << 10
_SPAWN = multiprocessing.get_context("spawn")


class _Pace:
    """Lets `rate` bytes a second pass, for all that share it."""

    def __init__(self, rate: float | None, most: int = 1 << 20) -> None:
        self.block = min(most, int(rate * _SLICE)) if rate else most
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def wait(self, size: int) -> None:
        if self._rate:
            with self._lock:
                # A thread that woke late may catch up by one slice.
                self._free_at = due = max(self._free_at, time.monotonic() - _SLICE) + size / self._rate
            time.sleep(max(0.0, due - time.monotonic()))


class Traffic:
    """What has passed a relay, if that was plain HTTP. All processes see the same figures."""

    def __init__(self) -> None:
        self._figures = _SPAWN.Array("q", 3)

    def note(self, block: bytearray, count: int, *, is_answer: bool) -> None:
        line = b"" if is_answer else block[: max(0, block.find(b" HTTP/1.1\r\n", 0, count))]
        with self._figures.get_lock():
            self._figures[0] += count * is_answer
            self._figures[1 + line.endswith(b".pack")] += bool(line)

    @property
    def answered_bytes(self) -> int:
        return self._figures[0]

    @property
    def other_requests(self) -> int:
        """Those that were not for packs."""
        return self._figures[1]

    def clear(self) -> None:
        self._figures[:] = [0, 0, 0]


def _connect(client: socket.socket, port: int, up: _Pace, down: _Pace, delay: float, traffic: Traffic | None) -> None:
    asked = threading.Event()

    def pump(source: socket.socket, sink: socket.socket, pace: _Pace) -> None:
        block = memoryview(data := bytearray(pace.block))
        with contextlib.suppress(OSError):
            while count := source.recv_into(block):
                if source is client:
                    asked.set()
                elif asked.is_set():
                    asked.clear()
                    time.sleep(delay)
                pace.wait(count)
                sink.sendall(block[:count])
                if traffic:
                    traffic.note(data, count, is_answer=sink is client)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=pump, args=(server, client, down), daemon=True)
        answers.start()
        pump(client, server, up)
        answers.join()


def _serve(listener: socket.socket, port: int, each: float | None, totals: list[float | None], *rest: object) -> None:
    shared = [total and _Pace(total, _SHARED_BLOCK) for total in totals]
    while True:
        arguments = listener.accept()[0], port, *(pace or _Pace(each) for pace in shared), *rest
        threading.Thread(target=_connect, args=arguments, daemon=True).start()


@contextlib.contextmanager
def relay(
    port: int,
    *,
    each: float | None = None,
    all_uploads: float | None = None,
    all_downloads: float | None = None,
    delay: float = 0.0,
    traffic: Traffic | None = None,
) -> Iterator[int]:
    """Gives a port that leads to `port`. Rates are in bytes a second, and `delay` comes before each answer."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = _SPAWN.Process(
            target=_serve, args=(listener, port, each, [all_uploads, all_downloads], delay, traffic)
        )
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()
