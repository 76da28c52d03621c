"""What a client runs to start its own sidecar: `python -m ckptd_service.embedded STORE [VARIANT]`.

It writes one line to standard output and closes it: "ckptd: ", then "ready", "in use", or why it can't start.
"""

import os
import sys
from pathlib import Path

from ckptd_proto import places

from . import config
from .errors import InUse

_LOG_BYTES = 4 << 20


def _answer(line: str) -> None:
    print("ckptd:", line, flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _log_to(file: Path) -> None:
    places.make_private(file.parent)
    too_long = file.exists() and file.stat().st_size > _LOG_BYTES
    fd = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if too_long else 0), 0o600)
    os.dup2(fd, sys.stderr.fileno())


def main(store: str, variant: str = "") -> None:
    # The second fork: launchers kill a trainer's descendants, and this one must outlive it.
    if os.fork():
        os._exit(0)
    try:
        _log_to(places.log_file(store, variant))
        settings = config.from_environment("embedded", {"--store": store}, variant)
        # gRPC must not be loaded before the fork.
        from .server import serve

        serve(settings, lambda: _answer("ready"))
    except InUse:
        _answer("in use")
    except (ValueError, OSError) as error:
        _answer(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
