"""TorchTitan's stateful objects as a state, by the rules of torch.distributed.checkpoint that they are written for.

There a plain value is taken to be equal on the ranks that have it, and a rank may ask for any rank's key.
"""

from collections.abc import Collection, Container, Mapping
from typing import Any

import torch

from ckptd import Replicated
from ckptd.adapter import Agreed, Stepped, Verbatim, plain_weight

MODEL, OPTIMIZER = "model", "optimizer"


def weights(states: Mapping[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
    saved = {key: plain_weight(value) for key, value in states[MODEL].state_dict().items()}
    floats = [key for key, value in saved.items() if isinstance(value, torch.Tensor) and value.is_floating_point()]
    return saved | ({key: saved[key].to(dtype) for key in floats} if dtype else {})


def _state_dicts(states: Mapping[str, Any], but: Container[str] = ()) -> dict[str, Any]:
    """The model's comes first."""
    keys = sorted((key for key, one in states.items() if one is not None and key not in but), key=lambda k: k != MODEL)
    return {key: weights(states) if key == MODEL else dict(states[key].state_dict()) for key in keys}


def to_save(states: Mapping[str, Any], weights_as: torch.dtype | None = None) -> dict[str, Any]:
    """All of them, or else the weights alone in this dtype."""
    saved = {MODEL: weights(states, weights_as)} if weights_as else _state_dicts(states)
    state: dict[str, Any] = {key: Agreed(Verbatim(value)) for key, value in saved.items()}
    return state | {MODEL: Stepped(state[MODEL], states[MODEL].model, list(states[OPTIMIZER].optimizers))}


def place_for(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Each key is asked for by itself, as another rank may have saved it."""
    return {key: value if isinstance(value, torch.Tensor) else Replicated(value) for key, value in saved.items()}


def to_fill(states: Mapping[str, Any], excluded: Collection[str]) -> dict[str, Any]:
    for key in excluded:
        if key not in states:
            raise ValueError(f"exclude_from_loading has {key!r}, which is none of {', '.join(states)}.")
    return {key: place_for(saved) for key, saved in _state_dicts(states, excluded).items()}


def apply(states: Mapping[str, Any], filled: Mapping[str, Any]) -> None:
    for key, one in states.items():
        if key in filled:
            one.load_state_dict({k: v.value if isinstance(v, Replicated) else v for k, v in filled[key].items()})
        elif key == "ema":
            # That has it start again from the weights.
            one.load_state_dict({})
