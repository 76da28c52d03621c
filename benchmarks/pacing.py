"""Whether a store that is far slower than the saves holds training up under `persist_every=0`."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import ckptd

from . import harness

SLOWER = 10


@contextlib.contextmanager
def _throttle(port: int, rate: float) -> Iterator[int]:
    """A relay to `port` that passes at most `rate` bytes a second towards it, over all connections together."""
    lock, free_at = threading.Lock(), [0.0]

    def pump(source: socket.socket, sink: socket.socket, limited: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if limited:
                    with lock:
                        free_at[0] = due = max(free_at[0], time.monotonic()) + len(data) / rate
                    time.sleep(max(0.0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=pump, args=(upstream, self.request, False), daemon=True).start()
                pump(self.request, upstream, True)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def _saves(ckpt: ckptd.Checkpointer, state: dict, steps: range, interval: float, wait: bool) -> list[float]:
    stalls = []
    for step in steps:
        began = time.monotonic()
        with torch.no_grad():
            for parameter in state["model"].parameters():
                parameter.mul_(1.001)
        stalls.append(harness.timed(lambda step=step: ckpt.save(step, state)))
        if wait:
            ckpt.flush()
        time.sleep(max(0.0, began + interval - time.monotonic()))
    return stalls


def run(folder: Path, repeats: int, tiny: bool) -> None:
    state = {"model": harness.gpt2(tiny)}
    size, interval = sum(parameter.nbytes for parameter in state["model"].parameters()), 0.05 if tiny else 1.5
    with harness.minio(folder) as minio, _throttle(minio.port, size / (SLOWER * interval)) as slow_port:
        slow = minio.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{slow_port}"}
        three_slots = ["--buffer-size", str(int(3.2 * size))]
        with (
            harness.sidecar(minio.store, minio.env) as quick_sidecar,
            harness.sidecar(minio.store, slow, flags=three_slots) as slow_sidecar,
            ckptd.Checkpointer("usual", address=quick_sidecar.address, keep_last=1) as usual,
            ckptd.Checkpointer("paced", address=slow_sidecar.address, persist_every=0) as paced,
        ):
            usual.prepare(state)
            paced.prepare(state)
            before = _saves(usual, state, range(2 + repeats), interval, wait=True)[2:]
            during = _saves(paced, state, range(4 * SLOWER), interval, wait=False)[3:]
            durable = [checkpoint.step for checkpoint in paced.checkpoints() if checkpoint.status == "durable"]
            paced.flush()
            after = _saves(usual, state, range(100, 100 + repeats), interval, wait=True)
    title = f"A save of {size / 1e6:.0f} MB every {interval} s, with three slots and a store {SLOWER} times slower"
    harness.timings(title, {"idle store": before + after, "slow store": during}, "idle store")
    harness.say(f"Durable by the end of the {4 * SLOWER} saves: steps {durable}.")
