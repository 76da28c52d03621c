"""Settings as people type them, the same in an argument, a flag and a variable."""

import re
from typing import Literal

_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_DURATION = rf"({_NUMBER})\s*(ms|seconds?|secs?|s|minutes?|mins?|m|hours?|h)"
# Each opening quote with its closing one. Word processors and chats make the curly ones.
_QUOTES = {'"': '"', "'": "'", "`": "`", "\u201c": "\u201d", "\u2018": "\u2019"}
_INVISIBLE = "\ufeff\u200b"


def unquoted(value: str) -> str:
    """Without the quotes that `docker run --env-file` and the like leave on a value, or the space around it."""
    while True:
        value = value.strip().strip(_INVISIBLE).strip()
        if len(value) < 2 or _QUOTES.get(value[0]) != value[-1]:
            return value
        value = value[1:-1]


def parse_seconds(value: str) -> float:
    plain = unquoted(value).lower()
    if not re.fullmatch(rf"{_NUMBER}|(?:{_DURATION}\s*)+", plain):
        raise ValueError(f"{value!r} is not a duration. Write it like 90, 90s or 1m30s.")
    parts = re.findall(_DURATION, plain) or [(plain, "s")]
    return sum(float(n) * (0.001 if unit == "ms" else {"s": 1, "m": 60, "h": 3600}[unit[0]]) for n, unit in parts)


def best_rule(value: str) -> tuple[str, Literal["min", "max"], int] | None:
    """The parts of `METRIC:min|max[:N]`, or `None` if it is not written so."""
    match = re.fullmatch(r"(.+?)\s*:\s*(min|max)(?:\s*:\s*([0-9]{1,12}))?", unquoted(value), re.IGNORECASE)
    if match is None:
        return None
    return match[1], "min" if match[2].lower() == "min" else "max", int(match[3] or 1)
