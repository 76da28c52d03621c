"""Checks the arguments of a save, and keeps them as they were at the call."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ckptd_common import limits, names

from .._capture import copy
from .._settings import flag
from .._state.tree import layout
from .metadata import check_metadata


def check_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool):
            if not 0 <= (number := operator.index(step)) <= limits.MAX_STEP:
                raise ValueError(f"step must be from 0 to {limits.MAX_STEP}, not {number}.")
            return number
    raise TypeError(f"step must be an integer, not a {type(step).__name__}. The call is save(step, state).")


def _metric(name: str, value: Any) -> float | torch.Tensor:
    if layout.is_dtensor(value):
        if not all(placement.is_replicate() for placement in value.placements):
            raise ValueError(
                f"the metric {name!r} is a DTensor that takes a collective to read. Pass its full_tensor()."
            )
        value = layout.local_of(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex() and copy.lanes([value]):
        # Reading it now would wait for all that is queued on its device.
        return value.detach().clone()
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    raise ValueError(
        f"the metric {name!r} must be one number, not {value!r:.60}. "
        "Give text, lists and configs to save(metadata=...), and put large values in the state."
    )


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: float(value) for name, value in _take_metrics(metrics).items()}


def _take_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float | torch.Tensor]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, such as {{'loss': loss}}, not a {type(metrics).__name__}.")
    names.check_metric_names(metrics or {})
    return {name: _metric(name, value) for name, value in (metrics or {}).items()}


def _tags(tags: Iterable[str], check: Callable[[object], str] = names.tag_name) -> tuple[str, ...]:
    return names.tag_names([tags] if isinstance(tags, str) else tags or (), check)


class Added(NamedTuple):
    """What ckptd adds to the arguments of a save."""

    # For requests that the save answers.
    tags: tuple[str, ...] = ()
    persist: bool = False
    origin: names.Origin | None = None


class Labels:
    """What a save is called and how it scored. A metric on a device stays a tensor until the save is sealed."""

    def __init__(
        self, metrics: Any, tags: Iterable[str], aliases: Iterable[str], persist: bool, metadata: Any, added: Added
    ) -> None:
        self.tags, self.aliases = _tags(tags), _tags(aliases, names.alias_name)
        self.tags = _tags(self.tags + added.tags) if added.tags else self.tags
        self.persist, self.origin = flag("persist", persist) or added.persist, added.origin
        self.metrics, self.metadata = _take_metrics(metrics), check_metadata(metadata)
        self.on_devices = [value for value in self.metrics.values() if isinstance(value, torch.Tensor)]


class SaveArguments:
    """Checks these now and keeps them as they are, for an adapter whose framework calls `save` later."""

    def __init__(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.step, self.metrics, self.tags = check_step(step), check_metrics(metrics), _tags(tags)
        self.metadata = check_metadata(metadata)
