"""What every adapter needs: its framework, that framework's private hooks, and names for its files."""

import contextlib
import hashlib
import importlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ckptd_common import limits, names

from .._exceptions import CkptdError
from .._versions import check_version

_LONGEST_NAME = 150
# A longer number is a time.
_NUMBER = r"(?<![0-9])([0-9]{1,9})(?![0-9])"
_SCORE = r"[0-9]+\.[0-9]+|f1|top[0-9]"


@contextlib.contextmanager
def needing(package: str, requirement: str, lowest: str | None = None) -> Iterator[None]:
    """Around the import of a framework: refuse if `package` is missing, or is older than the version `lowest`.

    The error says that `requirement` installs it.
    """
    try:
        if lowest:
            check_version(importlib.import_module(package), lowest, requirement)
        yield
    except ModuleNotFoundError as error:
        if not f"{package}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(f"this adapter needs {package}: pip install '{requirement}'", name=package) from None


def check_hooks(package: str, tested: str, owner: object, *hooks: str) -> None:
    """Raise unless `owner` has these attributes. Without one, the framework would silently go on writing files."""
    if missing := [hook for hook in hooks if not hasattr(owner, hook)]:
        version = getattr(importlib.import_module(package), "__version__", "?")
        name = getattr(owner, "__name__", type(owner).__name__)
        raise CkptdError(
            f"{package} {version} lacks {name}.{missing[0]}, which ckptd's adapter needs. "
            f"Install {package} {tested}, which it was tested with, or upgrade ckptd."
        )


def as_name(text: str) -> str:
    """Any text as a tag or alias. Those that are fit to be one stay as they are."""
    name = re.sub(r"[/\\]", "|", text)
    with contextlib.suppress(ValueError):
        return names.tag_name(name)
    name = "_" + re.sub(r"[^\w.=|+-]", "_", name)
    if len(name.encode()) > _LONGEST_NAME:
        end = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
        name = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12] + end
    return name


def step_in(path: Path) -> int | None:
    """The number that its name calls a step, or else the last that is no score."""
    name = re.sub(_SCORE, "", path.name.lower())
    found = re.findall(rf"(?:step|iter|checkpoint|ckpt)[a-z]*[-_=]?{_NUMBER}", name) or re.findall(_NUMBER, name)
    return int(found[-1]) if found else None


def numbers_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Those of a framework's logged values that can be metrics."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        is_scalar = type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point()
        with contextlib.suppress(ValueError):
            if (is_scalar or isinstance(value, int | float)) and len(found) < limits.MAX_METRICS:
                names.check_metric_names({name: value})
                found[name] = value
    return found
