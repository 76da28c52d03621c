"""Random number generators as objects with a state dict."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._log import log
from . import devices

_KEY_TYPES = {"MT19937": np.uint32, "Philox": np.uint64}


def _python_state(generator: Any) -> dict[str, Any]:
    version, words, gauss = generator.getstate()
    return {"version": version, "words": torch.from_numpy(np.array(words, dtype=np.int64)), "gauss": gauss}


def _set_python_state(generator: Any, state: dict[str, Any]) -> None:
    generator.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))


def _numpy_state() -> dict[str, Any]:
    state: dict[str, Any] = dict(np.random.get_state(legacy=False))
    # Not an array, so that plain torch.load opens an export.
    if "key" in state["state"]:
        state["state"] = state["state"] | {"key": torch.from_numpy(state["state"]["key"].view(np.uint8))}
    return state


def numpy_form(state: Any) -> Any:
    """What `_numpy_state` returned, as NumPy takes it."""
    if isinstance(key := state["state"].get("key"), torch.Tensor):
        return state | {"state": state["state"] | {"key": key.numpy().view(_KEY_TYPES[state["bit_generator"]])}}
    return state


def _device_states(kind: torch.device) -> dict[str, Any]:
    module = torch.get_device_module(kind)
    # Asking would start a device that the job does not use.
    if not getattr(module, "is_initialized", lambda: True)():
        return {}
    current = torch.accelerator.current_device_index()
    state: dict[str, Any] = {"accelerator": {kind.type: module.get_rng_state(current)}}
    # As after model.to("cuda:3") without set_device.
    if (used := devices.in_use(kind)) not in ([], [current]):
        state["devices"] = {number: module.get_rng_state(number) for number in used}
    return state


def _set_device_states(kind: torch.device, of_current: torch.Tensor, by_number: dict[int, torch.Tensor]) -> None:
    """The job may have moved to other devices, so they are paired in order if there are as many."""
    module, used = torch.get_device_module(kind), devices.in_use(kind)
    module.set_rng_state(of_current, torch.accelerator.current_device_index())
    saved = list(by_number.values()) or [of_current]
    for number, state in zip(used, saved, strict=True) if len(used) == len(saved) else by_number.items():
        if number < torch.accelerator.device_count():
            module.set_rng_state(state, number)


class RNG:
    """The global generators of torch, the accelerators in use, NumPy and Python.

    Put one in the state. Each rank gets its own back.
    """

    def state_dict(self) -> dict[str, Any]:
        state = {"torch": torch.get_rng_state(), "numpy": _numpy_state(), "python": _python_state(random)}
        return state | (_device_states(kind) if (kind := devices.accelerator()) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        np.random.set_state(numpy_form(state["numpy"]))
        _set_python_state(random, state["python"])
        device = devices.accelerator()
        for kind, saved in state.get("accelerator", {}).items():
            if device and device.type == kind:
                _set_device_states(device, saved, state.get("devices", {}))
            else:
                log.warning("the checkpoint has the state of a %s generator, and this process has no such device", kind)

    def __repr__(self) -> str:
        return "RNG()"


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def stateful(value: Any) -> Stateful | None:
    """How to get and set an object's state, if there is a way. Generators count, though they name it otherwise."""
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        return Stateful(lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state))
    if isinstance(value, np.random.RandomState):
        return Stateful(lambda: value.get_state(legacy=False), value.set_state)
    if type(value) is random.Random:
        return Stateful(lambda: _python_state(value), lambda state: _set_python_state(value, state))
    try:
        get, set_ = value.state_dict, value.load_state_dict
    except (AttributeError, KeyError):
        # Dicts that offer their keys as attributes raise KeyError.
        return None
    return Stateful(get, set_) if callable(get) and callable(set_) and not isinstance(value, type) else None


_GENERATORS: dict[type, str] = {
    np.random.Generator: "numpy",
    np.random.RandomState: "numpy_legacy",
    random.Random: "python",
}


def generator_kind(value: object) -> str | None:
    """What `new_generator` needs to make another like it, if it is a generator."""
    return f"torch:{value.device.type}" if type(value) is torch.Generator else _GENERATORS.get(type(value))


def new_generator(kind: str, state: Any, home: torch.device | None) -> Any:
    """`home` is the device for one that was saved from that kind."""
    made: Any
    if kind == "python":
        made = random.Random()
    elif kind.startswith("numpy"):
        bits = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]
        made = (np.random.Generator if kind == "numpy" else np.random.RandomState)(bits())
    else:
        saved_on = kind.removeprefix("torch:")
        made = torch.Generator(home if home and home.type == saved_on else saved_on)
    if access := stateful(made):
        access.load_state_dict(state)
    return made
