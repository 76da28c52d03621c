"""The `ckptd` logger."""

import logging
import sys

log = logging.getLogger("ckptd")


class _UntilConfigured(logging.Handler):
    """Prints for scripts that never set logging up, which should still see where they resumed from."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and len(log.handlers) == 1:
            label = "ckptd" if record.levelno < logging.WARNING else f"ckptd {record.levelname.lower()}"
            sys.stderr.write(f"{label}: {record.getMessage()}\n")


class Once:
    """Logs each message only the first time."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, *messages: str, level: int = logging.WARNING) -> None:
        for message in messages:
            if message and message not in self._said:
                self._said.add(message)
                log.log(level, "%s", message)


log.addHandler(_UntilConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
