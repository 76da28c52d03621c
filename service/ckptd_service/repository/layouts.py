"""Merges and checks layouts. A large job's take seconds and gigabytes, so they get a process of their own.

In a thread, parsing one would hold Python's lock for so long that the event loop would stand still.
"""

import gc
import marshal
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ckptd_common import python

from ..core import layout, records
from ..core.records import LayoutRecord
from ..errors import Corrupt, NewerFormat

# So much JSON is parsed in about 50 ms. Starting a process takes some 300.
_LARGE = 1 << 20
_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (Corrupt, NewerFormat, ValueError)}


def _checked(data: bytes, name: str, world_size: int) -> bytes:
    record = records.decode(LayoutRecord, data, name)
    if not layout.is_sound(record, world_size):
        raise Corrupt(f"{name} is not valid: its pieces leave a gap or overlap.")
    return record.model_dump_json().encode()


_WORK: dict[str, Callable[..., bytes]] = {"merge": layout.merge, "check": _checked}


def _do(size: int, work: str, *arguments: Any) -> bytes:
    if size < _LARGE:
        return _WORK[work](*arguments)
    done = subprocess.run(
        python.command(__name__),
        input=marshal.dumps((work, arguments)),
        capture_output=True,
        env=os.environ | python.same_path(),
        # A signal that starts a drain is for the sidecar.
        start_new_session=True,
        check=False,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "Is memory short?"
        raise RuntimeError(f"the process for a layout ended with status {done.returncode}. {said}")
    kind, _, result = done.stdout.partition(b"\n")
    if kind:
        raise _ERRORS[kind.decode()](result.decode())
    return result


def merge(lists: Sequence[bytes]) -> bytes:
    """As `layout.merge`."""
    return _do(sum(map(len, lists)), "merge", list(lists))


def checked(data: bytes, name: str, world_size: int) -> bytes:
    """The body of the stored layout called `name`. Raises `Corrupt` unless its pieces cover each tensor once."""
    return _do(len(data), "check", data, name, world_size)


def _serve() -> None:
    """Answers with a line that names the error, if there is one, and then the result or the message."""
    work, arguments = marshal.loads(sys.stdin.buffer.read())
    try:
        answer = b"\n", _WORK[work](*arguments)
    except tuple(_ERRORS.values()) as error:
        name = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        answer = f"{name}\n".encode(), str(error).encode(errors="backslashreplace")
    sys.stdout.buffer.writelines(answer)


if __name__ == "__main__":
    # All that it makes lives until it exits, so collecting would only double the time.
    gc.disable()
    _serve()
