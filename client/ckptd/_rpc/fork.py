"""Turns off gRPC's fork handlers, which crash DataLoader workers and break the parent's calls."""

import contextlib
import os
import sys
from pathlib import Path

from .._log import log

_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"


def _grpc_is_running() -> bool:
    """gRPC has no call that tells, but its threads do."""
    for task in Path("/proc/self/task").glob("*") if "grpc" in sys.modules else ():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith(("event_engine", "grpc_")):
                return True
    return False


def disable_handlers() -> None:
    """gRPC reads the setting once, as it starts."""
    if _VARIABLE not in os.environ and _grpc_is_running():
        log.warning(
            "gRPC was started before ckptd was imported, with fork handlers that can crash DataLoader workers "
            "and make saves fail. Import ckptd first, or set %s=0.",
            _VARIABLE,
        )
    os.environ.setdefault(_VARIABLE, "0")
