"""Wording shared by the client's and the sidecar's messages."""

import json
from collections.abc import Iterable, Mapping, Sequence

_SHOWN = 8


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[object]) -> str:
    """`a`, `a and b`, or `a, b, ... and 12 more`."""
    words = [str(item) for item in items[:_SHOWN]]
    if len(items) > _SHOWN:
        words.append(f"{len(items) - _SHOWN} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    return f"rank{'' if len(ordered) == 1 else 's'} {listing(ordered)}"


def silent(numbers: Iterable[int]) -> str:
    """Why a checkpoint is incomplete, and what to do about it."""
    return (
        f"{ranks(numbers)} sent nothing for it. Every rank must call save() with the same step and run name; "
        'to save from one process alone, pass process_group="local".'
    )


def printable(words: str, longest: int | None = None) -> str:
    """Users' text as one line that a terminal only shows. If it is too long, its middle goes."""
    if longest and len(words) > longest:
        words = f"{words[: longest // 2 - 2]}...{words[-(longest // 2 - 1) :]}"
    return words if words.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)


def flat(values: Mapping[str, object], above: str = "") -> dict[str, object]:
    """The values of nested dicts by their key paths."""
    found: dict[str, object] = {}
    for key, value in values.items():
        found |= flat(value, f"{above}{key}/") if isinstance(value, Mapping) and value else {f"{above}{key}": value}
    return found


def as_json(value: object) -> str:
    return printable(json.dumps(value, ensure_ascii=False))
