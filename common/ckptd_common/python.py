"""Starts ckptd's own Python processes."""

import os
import sys

# What -P does, which Python 3.10 lacks.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def command(module: str, *arguments: str) -> list[str]:
    """As `python -m`, but a user's `secrets.py` in the working folder does not take the place of Python's own."""
    options = ["-P", "-m"] if sys.version_info >= (3, 11) else ["-c", _RUN_MODULE]
    return [sys.executable, *options, module, *arguments]


def same_path() -> dict[str, str]:
    """The variable that has a child import the same ckptd as this process, wherever that found it."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
