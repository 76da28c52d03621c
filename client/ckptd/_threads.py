"""The client's background threads. None ends in silence: an unexpected error is logged, and reaches the user."""

import threading
from collections.abc import Callable

from ._exceptions import CkptdError
from ._log import log


def start_daemon(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"ckptd-{name}", daemon=True)
    thread.start()
    return thread


def start_finishing(name: str, work: Callable[[], None]) -> None:
    """Start a thread that Python waits for at exit, for work that a checkpoint depends on."""
    try:
        threading.Thread(target=work, name=f"ckptd-{name}", daemon=False).start()
    except RuntimeError:
        # Python 3.12 starts no threads once it is shutting down.
        work()


def as_failure(doing: str, error: Exception) -> Exception:
    """The error to show the user for one that a thread has caught. An unexpected one is logged with its traceback."""
    if isinstance(error, CkptdError | ValueError):
        return error
    failure = CkptdError(f"{doing} failed with {error!r}.")
    log.error("%s", failure, exc_info=error)
    return failure
