"""TorchTitan's stateful objects as a state, by the rules of torch.distributed.checkpoint that they are written for.

There a plain value is taken to be equal on the ranks that have it, and a rank may ask for any rank's key.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ckptd import Replicated
from ckptd.adapter import Agreed, Stepped, Verbatim, plain_weight

MODEL, OPTIMIZER = "model", "optimizer"


def weights(states: Mapping[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
    saved = {key: plain_weight(value) for key, value in states[MODEL].state_dict().items()}
    floats = [key for key, value in saved.items() if isinstance(value, torch.Tensor) and value.is_floating_point()]
    return saved | ({key: saved[key].to(dtype) for key in floats} if dtype else {})


def _state_dict(key: str, states: Mapping[str, Any]) -> dict[str, Any]:
    return weights(states) if key == MODEL else dict(states[key].state_dict())


def _present(states: Mapping[str, Any]) -> list[str]:
    return sorted((key for key, one in states.items() if one is not None), key=lambda key: key != MODEL)


def to_save(states: Mapping[str, Any], weights_as: torch.dtype | None = None) -> dict[str, Any]:
    """All of them, or else the weights alone in this dtype."""
    saved = (
        {MODEL: weights(states, weights_as)}
        if weights_as
        else {key: _state_dict(key, states) for key in _present(states)}
    )
    state: dict[str, Any] = {key: Agreed(Verbatim(value)) for key, value in saved.items()}
    return state | {MODEL: Stepped(state[MODEL], states[MODEL].model, list(states[OPTIMIZER].optimizers))}


def place_for(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Each key is asked for by itself, as another rank may have saved it."""
    return {key: value if isinstance(value, torch.Tensor) else Replicated(value) for key, value in saved.items()}


def to_fill(states: Mapping[str, Any], excluded: Iterable[str]) -> dict[str, Any]:
    for key in excluded:
        if key not in states:
            raise ValueError(f"exclude_from_loading has {key!r}, which is none of {', '.join(states)}.")
    return {key: place_for(_state_dict(key, states)) for key in _present(states) if key not in excluded}


def apply(states: Mapping[str, Any], filled: Mapping[str, Any]) -> None:
    for key, one in states.items():
        if key in filled:
            one.load_state_dict({k: v.value if isinstance(v, Replicated) else v for k, v in filled[key].items()})
        elif key == "ema":
            # That has it start again from the weights.
            one.load_state_dict({})
