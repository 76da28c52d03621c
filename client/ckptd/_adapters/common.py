"""What every adapter needs: its framework, that framework's private hooks, and names for its files."""

import contextlib
import hashlib
import importlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptd_proto import limits, names

from .._checkpointer import Checkpointer
from .._exceptions import CkptdError, NotFound, RunExists

_LONGEST_NAME = 150


@contextlib.contextmanager
def needing(package: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"ckptd.{extra} needs {package}: pip install 'ckptd[{extra}]'", name=package
        ) from None


def check_hooks(package: str, tested: str, owner: type, *hooks: str) -> None:
    """A hook that has been renamed would leave the framework writing files as if ckptd were not there."""
    if missing := [hook for hook in hooks if not hasattr(owner, hook)]:
        version = getattr(importlib.import_module(package), "__version__", "?")
        raise CkptdError(
            f"{package} {version} lacks {owner.__name__}.{missing[0]}, which ckptd's adapter needs. "
            f"Install {package} {tested}, which it was tested with, or upgrade ckptd."
        )


def check_checkpointer(value: object) -> Checkpointer:
    if not isinstance(value, Checkpointer):
        raise TypeError(f"this needs a ckptd.Checkpointer, not a {type(value).__name__}.")
    return value


def check_can_save(ckpt: Checkpointer, remedy: str) -> None:
    """Raise now, and not at the first save, if training is starting from nothing in a run that has more."""
    try:
        ckpt._writing().ready_to_save()
    except RunExists:
        raise RunExists(
            f"run {ckpt._run!r} already has checkpoints. {remedy} to continue it, choose another run name, "
            "or make the Checkpointer with start_over=True."
        ) from None


def newest_with(ckpt: Checkpointer, alias: str) -> tuple[str | None, bool]:
    """The ref of the newest checkpoint with `alias`, else of the latest, and whether any has it. All ranks call it.

    The ref is `None` in a new run.
    """
    if (latest := ckpt.restore({})) is None:
        return None, False
    # Where it can be, it is "latest", as only that falls back from damage.
    with contextlib.suppress(NotFound):
        if alias not in latest.aliases and ckpt.restore({}, alias):
            return alias, True
    return "latest", alias in latest.aliases


def stay_on_latest(ckpt: Checkpointer) -> int:
    """After a look at an older checkpoint: the next save abandons nothing. Returns the least step that it may have."""
    latest = ckpt.restore({})
    return latest.step if latest else 0


def as_name(text: str) -> str:
    """Any text as a tag or alias. Those that are fit to be one stay as they are."""
    name = re.sub(r"[/\\]", "|", text)
    with contextlib.suppress(ValueError):
        return names.tag_name(name)
    name = "_" + re.sub(r"[^\w.=|+-]", "_", name)
    if len(name.encode()) > _LONGEST_NAME:
        name = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12] + name.encode()[-_LONGEST_NAME:].decode(
            errors="ignore"
        )
    return name


def numbers_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Those of a framework's logged values that can be metrics."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        is_number = (
            value.numel() == 1 and value.is_floating_point()
            if type(value) is torch.Tensor
            else isinstance(value, int | float)
        )
        with contextlib.suppress(ValueError):
            if is_number and len(found) < limits.MAX_METRICS:
                names.check_metric_names({name: value})
                found[name] = value
    return found
