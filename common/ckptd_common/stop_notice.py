"""Lets the processes that feed a trainer outlast a signal to its whole job, for as long as the trainer needs them.

It is here, and not in the client, because multiprocessing's fork server must import it without torch.
"""

import contextlib
import os
import signal
from pathlib import Path

from . import memory_file

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_NAME = "ckptd-stops-by-itself"


def put_up() -> int:
    """Show this process's children that it catches those signals, until the returned file is closed."""
    return memory_file.create(_NAME)


def is_up(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for link in Path("/proc", str(pid), "fd").iterdir():
            with contextlib.suppress(OSError):
                if _NAME in os.readlink(link):
                    return True
    return False
