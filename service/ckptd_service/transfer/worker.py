"""A worker process: `python -m ckptd_service.transfer.worker SOCKET`. It runs each transfer in a thread.

It keeps nothing that could be lost, and ends as soon as its sidecar has gone.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Below the trainer, but with a quarter of a contested core, so that a drain still ends.
_NICENESS = 5
_MOST_THREADS = 4096


def _step_back() -> None:
    # Schedulers signal all of a job's processes, and the sidecar still has its drain to do.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        # Its threads wake very often. As batch work they do not push a trainer's off the core when they do.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(OSError):
        # Of all that share the memory, a worker costs the least to kill.
        Path("/proc/self/oom_score_adj").write_text("1000")


def main(fd: int) -> None:
    _step_back()
    # Only now, as they take a while and may start threads, which inherit the priority.
    from .. import host
    from ..stores import open_store
    from ..typed_json import dump, parse
    from . import kinds, messages

    host.keep_freed_memory()
    sidecar, current = socket.socket(fileno=fd), threading.local()
    setup: messages.Setup = parse(messages.Setup, sys.stdin.buffer.read())

    def tell(number: int, event: messages.Event, body: bytes = b"") -> None:
        with contextlib.suppress(ConnectionError):
            sidecar.send(messages.packet(number, event, body))

    tools = kinds.Tools(open_store(setup.store, lambda news: tell(current.number, news)), setup.tls)

    def work(number: int, kind: str, body: bytes, fds: list[int]) -> None:
        current.number = number
        try:
            transfer = parse(kinds.KINDS[kind], body)
            tell(number, "done", dump(transfer.do(tools, fds)))
        except Exception as error:
            tell(number, "failed", dump(messages.Failed.of(error)))
        finally:
            for fd in fds:
                os.close(fd)

    threads = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="transfer")
    tell(0, "ready")
    threads.submit(tools.store.sign_in)
    with contextlib.suppress(ConnectionError):
        while (received := socket.recv_fds(sidecar, messages.MAX_BYTES, 2))[0]:
            threads.submit(work, *messages.unpack(received[0]), received[1])


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
    # An ordinary exit would wait for the transfers under way.
    os._exit(1)
