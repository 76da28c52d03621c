"""What ckptd records of a job by itself. It leaves out arguments and variables, as those hold secrets."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import BinaryIO

from ckptd_common import text

from .. import _threads
from .._state.tree.values import Json

# About the most that it takes in a record.
LABEL_BYTES = 768
_PACKAGES = "torch transformers accelerate trl peft deepspeed lightning pytorch_lightning torchtitan megatron.core"
# Slurm, PBS, LSF, AWS Batch, Google Batch, Azure ML and SageMaker.
_JOB_IDS = "SLURM_JOB_ID PBS_JOBID LSB_JOBID AWS_BATCH_JOB_ID BATCH_JOB_ID AZUREML_RUN_ID TRAINING_JOB_NAME"
# git can take long on a network volume, and a first seal waits for it only so long.
_GIT_SECONDS, _WAIT_FOR_GIT = 60.0, 2.0


def _script() -> Path | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file) if isinstance(file, str) else None


def _script_name() -> str:
    """For a package that is run with `python -m`, the package's."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "") or ""
    return script.name if (script := _script()) and script.name != "__main__.py" else module.removesuffix(".__main__")


def _start_git(output: BinaryIO) -> "subprocess.Popen[bytes]":
    # The script may be an installed tool, which is run from the project's folder.
    script = _script()
    is_own = script and script.suffix == ".py" and not any(part.endswith("-packages") for part in script.parts)
    # It takes no lock, and writes nothing.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    folder, quiet = script.parent if script and is_own else Path(), subprocess.DEVNULL
    return subprocess.Popen(command, cwd=folder, stdin=quiet, stdout=output, stderr=quiet)


class _AtStart:
    """What is found out once, before anybody has had time to edit the code.

    Its thread only waits for git. If it imported a module or asked for the temporary folder, a DataLoader worker that
    was forked just then would inherit a held lock, and hang.
    """

    def __init__(self) -> None:
        self.version = "unknown"
        self.git: Json = None
        self.patience = _WAIT_FOR_GIT
        self.is_known = threading.Event()
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            self.version = importlib.metadata.version("ckptd")
        try:
            with contextlib.ExitStack() as on_error:
                # A file, as a forked worker would keep a pipe open.
                git = _start_git(output := on_error.enter_context(tempfile.TemporaryFile()))
                _threads.start_daemon("provenance", lambda: self._await_git(git, output))
                on_error.pop_all()
        # From Python 3.12 on no thread may start at exit.
        except (OSError, RuntimeError):
            self.is_known.set()

    def _await_git(self, git: "subprocess.Popen[bytes]", output: BinaryIO) -> None:
        try:
            failed = git.wait(_GIT_SECONDS)
            lines = os.pread(output.fileno(), 1 << 16, 0).decode(errors="replace").splitlines()
            if lines and not failed and (commit := lines[0].removeprefix("# branch.oid ")).isalnum():
                self.git = {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}
        except subprocess.TimeoutExpired:
            git.kill()
            git.wait()
        finally:
            output.close()
            self.is_known.set()


@functools.cache
def find_out() -> _AtStart:
    return _AtStart()


def provenance() -> dict[str, Json]:
    at_start = find_out()
    at_start.is_known.wait(at_start.patience)
    at_start.patience = 0
    modules = {name: vars(module) for name in _PACKAGES.split() if (module := sys.modules.get(name))}
    versions = {name: str(known["__version__"])[:40] for name, known in modules.items() if "__version__" in known}
    job = next(filter(None, map(os.environ.get, _JOB_IDS.split())), "")
    found = {
        "host": text.printable(socket.gethostname()),
        "script": text.printable(_script_name(), 200),
        "git": at_start.git,
        "job_id": text.printable(job.strip(), 200),
        "versions": {"ckptd": at_start.version, "python": platform.python_version(), **versions},
    }
    return {key: value for key, value in found.items() if value}
