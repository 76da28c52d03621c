"""The sidecar's log: one line an event, as text or JSON, without floods and without secrets."""

import json
import logging
import re
import sys
import textwrap
import threading
from dataclasses import dataclass
from datetime import datetime, timezone

from ckptd_common.hiding import scrub

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")

_REPEATS = 5
_WINDOW = 60.0
_KINDS_TRACKED = 1000
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_VARYING = re.compile(r"[0-9a-f]{8,}|[0-9]+")


def about(run: str, step: int | None = None) -> dict[str, object]:
    """The `extra` of a record that concerns a run."""
    return {"run": run} if step is None else {"run": run, "step": step}


@dataclass
class _Tally:
    since: float
    count: int = 0


class _RepeatLimit(logging.Filter):
    """Passes a few warnings a minute that differ only in their numbers. The next to pass counts the others."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._tallies: dict[tuple[object, str], _Tally] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind = vars(record).get("run"), _VARYING.sub("", record.getMessage())
        with self._lock:
            tally = self._tallies.pop(kind, None) or _Tally(record.created)
            if not 0 <= record.created - tally.since < _WINDOW:
                if tally.count > _REPEATS:
                    vars(record)["suppressed"] = tally.count - _REPEATS
                tally = _Tally(record.created)
            tally.count += 1
            self._tallies[kind] = tally
            if len(self._tallies) > _KINDS_TRACKED:
                del self._tallies[next(iter(self._tallies))]
            return tally.count <= _REPEATS


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        fields = {name: vars(record)[name] for name in ("run", "step", "suppressed") if name in vars(record)}
        message = scrub(record.getMessage())
        trace = scrub(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            entry = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return json.dumps(entry | fields | ({"exception": trace} if trace else {}))
        # Escaped or indented, so that no user's text can pass for a line of its own.
        line = _CONTROL.sub(lambda match: repr(match[0])[1:-1], message)
        if "run" in fields:
            line = f"run {fields['run']!r}: {line}"
        if "suppressed" in fields:
            line += f" ({fields['suppressed']} more like this were left out.)"
        return f"{time} {record.levelname} {line}\n{textwrap.indent(trace, '    ')}".rstrip()


def configure(format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(format == "json"))
    handler.addFilter(_RepeatLimit())
    # Libraries stay at warnings, as their debug output has the requests' headers.
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("ckptd_service").setLevel(level.upper())
