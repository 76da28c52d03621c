"""A copy of a model that has stand-ins for its tensors, and neither wrappers nor hooks.

`save_pretrained` runs on this one. It sets values in configs and may switch to eval mode, which training must not see.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter

from ..objects.modules import unwrapped
from ..tree.layout import loaded_class
from ..tree.sharded import Sharded
from .tracer import Tracer, Untraceable

# The attributes that every module has: its parts and its hooks.
STOCK_ATTRIBUTES = frozenset(vars(Module()))


def is_settings(value: Any) -> bool:
    """Whether it is a config of some kind."""
    kind = type(value)
    return (dataclasses.is_dataclass(kind) or hasattr(kind, "to_json_string")) and hasattr(value, "__dict__")


def _refuse_to_run(*args: Any, **kwargs: Any) -> None:
    raise Untraceable("runs the model")


_REPLACED: dict[str, Callable[..., Any]] = {
    # transformers would gather the shards of a model that it has distributed itself, and write only on rank 0.
    "gather_sharded_state_dict_for_save": lambda model, state_dict, *args, **kwargs: state_dict,
    "should_save_on_this_rank": lambda *args, **kwargs: True,
    # sentence-transformers would, for the example in its model card.
    **dict.fromkeys(("forward", "encode", "predict", "rank"), _refuse_to_run),
}


class Twin:
    """`saved` is the model's state dict, under canonical names."""

    def __init__(self, model: Module, saved: Mapping[str, Any], tracer: Tracer) -> None:
        self._tracer = tracer
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.saved = {
            name: tracer.stand_in(value, [name]) if isinstance(value, torch.Tensor | Sharded) else value
            for name, value in saved.items()
        }
        # By step: the dict or list in which the model has that tensor, and its key there.
        self.places: dict[int | None, tuple[Any, Any]] = {}
        self.model: Any = self._module(model)
        for name, value in saved.items():
            if isinstance(value, Sharded):
                # FSDP1 has taken it out of its module.
                owner, _, attribute = name.rpartition(".")
                vars(module := self.model.get_submodule(owner)).pop(attribute, None)
                module._parameters[attribute] = self._parameter(self.saved[name], True)
        for name, module in self.model.named_modules():
            vars(module)["state_dict"] = self._state_dict(name and name + ".")

    def _state_dict(self, below: str) -> Callable[..., Any]:
        """A module's `state_dict` gives exactly what the checkpoint has."""

        def state_dict(*, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
            found = collections.OrderedDict() if destination is None else destination
            found.update((prefix + name[len(below) :], v) for name, v in self.saved.items() if name.startswith(below))
            return found

        return state_dict

    def _parameter(self, stand_in: torch.Tensor, requires_grad: bool) -> Any:
        if id(stand_in) not in self._copies:
            self._copies[id(stand_in)] = stand_in, Parameter(stand_in, requires_grad and stand_in.is_floating_point())
        return self._copies[id(stand_in)][1]

    def _module(self, module: Module) -> Module:
        module = unwrapped(module)
        if id(module) in self._copies:
            return self._copies[id(module)][1]  # type: ignore[no-any-return]
        # FSDP2 swaps in a subclass of its own.
        sharded = loaded_class("torch.distributed.fsdp", "FSDPModule")
        kind: Any = next(kind for kind in type(module).__mro__ if not issubclass(kind, sharded))
        twin: Module = object.__new__(kind)
        Module.__init__(twin)
        self._copies[id(module)] = module, twin
        own, copied = vars(module), vars(twin)
        for name in ("_parameters", "_buffers", "_modules"):
            copied[name] = {key: self._item(own[name], key, value) for key, value in own[name].items()}
        copied["_parameters"].pop("_flat_param", None)
        copied["training"] = module.training
        for name, value in own.items():
            # A method that was replaced on the instance is bound to the real model.
            if name not in STOCK_ATTRIBUTES and not (callable(value) and callable(getattr(kind, name, None))):
                copied[name] = self._item(own, name, value)
        if hasattr(kind, "save_pretrained"):
            copied |= {name: method for name, method in _REPLACED.items() if hasattr(kind, name)}
        if is_settings(card := copied.get("model_card_data")):
            # It would ask the Hub about its base model, at every save.
            vars(card)["local_files_only"] = True
        return twin

    def _item(self, container: Any, key: Any, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self._copy(value)
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            return value
        stand_in = self._tracer.stand_in(value)
        self.places.setdefault(self._tracer.step_of(stand_in), (container, key))
        return self._parameter(stand_in, value.requires_grad) if isinstance(value, Parameter) else stand_in

    def _copy(self, value: Any) -> Any:
        """Modules, configs and plain containers are copied. All else is shared."""
        if isinstance(value, Module):
            return self._module(value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        made: Any
        if type(value) in (list, tuple):
            self._copies[id(value)] = value, (made := [])
            made += (self._item(value, at, item) for at, item in enumerate(value))
            self._copies[id(value)] = value, (made := made if type(value) is list else tuple(made))
        elif type(value) in (dict, collections.OrderedDict):
            self._copies[id(value)] = value, (made := type(value)())
            made.update((key, self._item(value, key, item)) for key, item in value.items())
        elif is_settings(value) and not isinstance(value, dict | str | int):
            self._copies[id(value)] = value, (made := object.__new__(type(value)))
            vars(made).update(self._copy(vars(value)))
        else:
            made = value
        return made
