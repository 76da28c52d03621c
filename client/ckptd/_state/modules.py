"""A module's canonical names, and which of its tensors DDP keeps equal across ranks."""

import functools
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .._exceptions import UnsupportedValue
from . import ddp, fsdp1, members
from .layout import Replicas
from .memo import Memo
from .paths import Path, show

# Their modules are slow to import, and nobody has an instance before they are.
_LAZY_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
    (fsdp1.MODULE, "FullyShardedDataParallel", "_fsdp_wrapped_module"),
)


def loaded_class(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`: the class, or nothing if its module was never imported."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def _wrappers() -> list[tuple[tuple[type, ...], str]]:
    """The classes that wrap a module, each with the name under which it has that."""
    loaded = ((loaded_class(source, name), inner) for source, name, inner in _LAZY_WRAPPERS)
    return [((DistributedDataParallel, DataParallel), "module"), *loaded]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    for kinds, inner in _wrappers():
        if isinstance(module, kinds):
            return unwrapped(getattr(module, inner))
    return module


def _classes(module: torch.nn.Module) -> set[type]:
    """Of it and all below it. `modules()` would take several times as long, building names."""
    found: set[type] = set()
    level = {id(module): module}
    seen: set[int] = set()
    while level:
        seen.update(level)
        found.update(map(type, level.values()))
        level = {id(c): c for m in level.values() for c in m._modules.values() if c is not None and id(c) not in seen}
    return found


def _outermost_ddps(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """It does not look inside one, which spares each save a walk through the whole model."""
    if isinstance(module, DistributedDataParallel):
        yield module
        return
    for child in module._modules.values():
        yield from _outermost_ddps(child) if child is not None else ()


class Member(NamedTuple):
    name: str
    replicas: Replicas | None
    # Under DDP: whether it is neither a parameter nor a buffer, as a metric's counts are. Each rank has its own.
    is_attribute: bool = False


class ModuleNames:
    def __init__(self, module: torch.nn.Module, path: Path, classes: set[type] | None = None) -> None:
        """`classes` are those of the module and all below it, if they are known."""
        self.module = module
        self.path = path
        wrappers, present = _wrappers(), classes or _classes(module)
        self._inner = {cls: inner for cls in present for some, inner in wrappers if issubclass(cls, some)}
        self._ranks: dict[int, tuple[int, ...]] = {}
        kind = loaded_class(fsdp1.MODULE, "FullyShardedDataParallel")
        self.units = fsdp1.Units(module, path, kind) if any(issubclass(cls, kind) for cls in present) else None
        if hasattr(next(members.parameters(module), None), "ds_id"):
            raise UnsupportedValue(
                f"{show(path)} is partitioned by DeepSpeed ZeRO-3, so its state_dict() is empty. Call "
                "ckptd.deepspeed.attach(engine, ckpt), and save with engine.save_checkpoint."
            )

    @property
    def wrappers(self) -> set[type]:
        return set(self._inner)

    @functools.cached_property
    def kept_equal(self) -> dict[int, frozenset[int]]:
        """By the id of each DDP module in it: the ids of the parameters that it keeps equal."""
        if not any(issubclass(cls, DistributedDataParallel) for cls in self._inner):
            return {}
        return {id(part): ddp.kept_equal(part) for part in _outermost_ddps(self.module)}

    def state_dict(self) -> Any:
        return (self.units or self.module).state_dict()

    def load_state_dict(self, given: Any) -> None:
        (self.units or self.module).load_state_dict(given)

    def member(self, key: str) -> Member:
        """Look up a key of `state_dict()` or `named_parameters()`. Wrappers are known by type, never by name."""
        if not self._inner:
            return Member(key, None)
        parts, kept = key.split("."), []
        module: torch.nn.Module | None = self.module
        wrapper, below_ddp, parameter, is_attribute = None, 0, None, False
        at = 0
        while at < len(parts):
            if module is not None and (inner := self._inner.get(type(module))):
                # Some wrappers already strip their own name from a state dict.
                at += parts[at] == inner
                if isinstance(module, DistributedDataParallel):
                    wrapper, below_ddp = module, at
                module = module._modules[inner]
                continue
            kept.append(parts[at])
            parameter = (
                module._parameters[parts[at]] if module is not None and parts[at] in module._parameters else None
            )
            is_attribute = module is not None and parts[at] in vars(module)
            module = module._modules.get(parts[at]) if module is not None else None
            at += 1
        name = ".".join(kept)
        if (
            wrapper is None
            or ".".join(parts[below_ddp:]) in wrapper.parameters_to_ignore
            or name.endswith("_extra_state")
        ):
            return Member(name, None)
        if is_attribute:
            return Member(name, None, is_attribute=True)
        if id(wrapper) not in self._ranks:
            self._ranks[id(wrapper)] = tuple(dist.get_process_group_ranks(wrapper.process_group))
        ranks = self._ranks[id(wrapper)]
        if parameter is not None:
            # Parts from ranks that differ would make a model that none of them had.
            return Member(name, Replicas(ranks, first_only=id(parameter) not in self.kept_equal.get(id(wrapper), ())))
        # Buffers differ after a forward pass. The next one starts from the first rank's.
        return Member(name, Replicas(ranks, first_only=True) if wrapper.broadcast_buffers else None)

    def key_of(self, name: str) -> str:
        """The key that `load_state_dict` takes for a canonical name, which the module need not have."""
        module: torch.nn.Module | None = self.module
        parts = []
        for part in name.split("."):
            while module is not None and (inner := self._inner.get(type(module))):
                # This one's own hook puts its name back.
                parts += [inner] * (inner != "_checkpoint_wrapped_module")
                module = module._modules[inner]
            parts.append(part)
            module = module._modules[part] if module is not None and part in module._modules else None
        return ".".join(parts)

    def hugging_face_config(self, memo: Memo) -> str | None:
        """The JSON that `from_pretrained` needs beside the weights, if this is a transformers model."""
        module: Any = unwrapped(self.module)
        if not issubclass(type(module), loaded_class("transformers.modeling_utils", "PreTrainedModel")):
            return None
        # FSDP2 swaps in a subclass of its own.
        name = next(cls.__name__ for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))
        config: str = memo.value(
            (self.path, "config"),
            (name, repr(vars(module.config))),
            lambda: json.dumps(module.config.to_dict() | {"architectures": [name]}, default=str),
        )
        return config

    def parameters(self) -> Iterator[tuple[Any, Member]]:
        """Call it after `state_dict()`, which makes FSDP2 put back the parameters that optimizers know.

        Under FSDP1 they are the `Original`s.
        """
        if self.units:
            for key, parameter in self.units.named_parameters():
                yield parameter, Member(self.member(key).name, getattr(parameter, "replicas", None))
            return
        named = list(members.named_parameters(self.module))
        if type(self.module).named_parameters is not torch.nn.Module.named_parameters:
            # It may know of more parameters, or have other names for them.
            stock = {key for key, _ in named}
            named += [(key, parameter) for key, parameter in self.module.named_parameters() if key not in stock]
        for key, parameter in named:
            yield parameter, self.member(key)
