"""Tells the modules and optimizers that load in PyTorch's stock way from those that have code of their own for it."""

from typing import Any

import torch

from ..objects import members
from ..objects.modules import ModuleNames

# The hooks of FSDP2 and the like only tend to their wrappers, and never look at a value.
_WRAPPERS = ("torch.distributed.", "torch._dynamo.")
_OPTIMIZER_HOOKS = [
    f"_optimizer_{call}_{when}_hooks" for call in ("state_dict", "load_state_dict") for when in ("pre", "post")
]


def _overrides(owner: object, base: type, method: str) -> bool:
    return method in vars(owner) or getattr(type(owner), method) is not getattr(base, method)


def _has_hooks(hooks: dict[int, Any]) -> bool:
    unwrapped = (getattr(hook, "hook", hook) for hook in hooks.values())
    return any(not (getattr(hook, "__module__", None) or "").startswith(_WRAPPERS) for hook in unwrapped)


class OwnLoading:
    """The parts of a module whose own code sees their saved values, and may rename, resize or convert them."""

    def __init__(self, names: ModuleNames) -> None:
        base, root = torch.nn.Module, names.module
        self._parts = {""} if _overrides(root, base, "load_state_dict") else set()
        # Such a hook runs before later parts are loaded, so it may write to them and expect that to be overwritten.
        self.runs_midway = False
        for key, module in members.named_modules(root):
            if (
                _overrides(module, base, "_load_from_state_dict")
                or _overrides(module, base, "set_extra_state")
                or _has_hooks(module._load_state_dict_pre_hooks)
            ):
                self._parts.add(names.member(key).name)
            if _has_hooks(module._load_state_dict_post_hooks) and names.member(key).name:
                self.runs_midway = True

    def __bool__(self) -> bool:
        return bool(self._parts)

    def covers(self, name: object) -> bool:
        """Whether the value of this canonical name passes through such code."""
        owner = str(name) if self._parts else ""
        while owner:
            if (owner := owner.rpartition(".")[0]) in self._parts:
                return True
        return False


def is_stock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its state dict is its very state, and loading one only puts that back."""
    overridden = any(_overrides(optimizer, torch.optim.Optimizer, call) for call in ("state_dict", "load_state_dict"))
    return not overridden and not any(getattr(optimizer, hooks, None) for hooks in _OPTIMIZER_HOOKS)
