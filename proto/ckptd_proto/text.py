"""Wording shared by the client's and the sidecar's messages."""

from collections.abc import Iterable, Sequence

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
