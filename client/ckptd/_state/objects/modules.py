"""A module's canonical names, and which of its tensors DDP keeps equal across ranks."""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..._exceptions import UnsupportedValue
from ..tree.layout import ReplicaRanks, loaded_class
from ..tree.paths import Path, show
from . import ddp, fsdp1, members
from .memo import Memo

# Their modules are slow to import, and nobody has an instance before they are.
_LAZY_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
    (fsdp1.MODULE, "FullyShardedDataParallel", "_fsdp_wrapped_module"),
)


def _wrappers() -> list[tuple[tuple[type, ...], str]]:
    """The classes that wrap a module, each with the name under which it has that."""
    loaded = ((loaded_class(source, name), inner) for source, name, inner in _LAZY_WRAPPERS)
    return [((DistributedDataParallel, DataParallel), "module"), *loaded]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    for kinds, inner in _wrappers():
        if isinstance(module, kinds):
            return unwrapped(getattr(module, inner))
    return module


def _outermost_ddps(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """It does not look inside one, which spares each save a walk through the whole model."""
    if isinstance(module, DistributedDataParallel):
        yield module
        return
    for child in module._modules.values():
        yield from _outermost_ddps(child) if child is not None else ()


class ModuleEntry(NamedTuple):
    name: str
    replicas: ReplicaRanks | None
    # Under DDP: whether it is neither a parameter nor a buffer, as a metric's counts are. Each rank has its own.
    is_attribute: bool = False


class ModuleNames:
    def __init__(self, module: torch.nn.Module, path: Path, classes: set[type] | None = None) -> None:
        """`classes` are those of the module and all below it, if they are known."""
        self.module = module
        self.path = path
        wrappers, present = _wrappers(), classes or set(map(type, members.modules(module)))
        self._inner = {cls: inner for cls in present for some, inner in wrappers if issubclass(cls, some)}
        self._ranks: dict[int, tuple[int, ...]] = {}
        kind = loaded_class(fsdp1.MODULE, "FullyShardedDataParallel")
        self.units = fsdp1.Units(module, path, kind) if any(issubclass(cls, kind) for cls in present) else None
        # What to call `state_dict` and `load_state_dict` on, so that nothing is gathered.
        self.local: Any = self.units or module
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

    def member(self, key: str) -> ModuleEntry:
        """Look up a key of `state_dict()` or `named_parameters()`. Wrappers are known by type, never by name."""
        if not self._inner:
            return ModuleEntry(key, None)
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
            kept.append(part := parts[at])
            parameter = module._parameters[part] if module is not None and part in module._parameters else None
            is_attribute = module is not None and part in vars(module)
            module = module._modules.get(part) if module is not None else None
            at += 1
        name, in_ddp = ".".join(kept), ".".join(parts[below_ddp:])
        if wrapper is None or in_ddp in wrapper.parameters_to_ignore or name.endswith("_extra_state"):
            return ModuleEntry(name, None)
        if is_attribute:
            return ModuleEntry(name, None, is_attribute=True)
        if id(wrapper) not in self._ranks:
            self._ranks[id(wrapper)] = tuple(dist.get_process_group_ranks(wrapper.process_group))
        ranks = self._ranks[id(wrapper)]
        if parameter is not None:
            # Parts from ranks that differ would make a model that none of them had.
            return ModuleEntry(
                name, ReplicaRanks(ranks, first_only=id(parameter) not in self.kept_equal.get(id(wrapper), ()))
            )
        # Buffers differ after a forward pass. The next one starts from the first rank's.
        return ModuleEntry(name, ReplicaRanks(ranks, first_only=True) if wrapper.broadcast_buffers else None)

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
        config, given = module.config, (name, repr(vars(module.config)))
        return memo.value(
            (self.path, "config"), given, lambda: json.dumps(config.to_dict() | {"architectures": [name]}, default=str)
        )

    def parameters(self) -> Iterator[tuple[Any, ModuleEntry]]:
        """Call it after `state_dict()`, which makes FSDP2 put back the parameters that optimizers know.

        Under FSDP1 they are the `Original`s.
        """
        if self.units:
            for key, parameter in self.units.named_parameters():
                yield parameter, ModuleEntry(self.member(key).name, getattr(parameter, "replicas", None))
            return
        named = list(members.named_tensors(self.module, "_parameters"))
        if type(self.module).named_parameters is not torch.nn.Module.named_parameters:
            # It may know of more parameters, or have other names for them.
            stock = {key for key, _ in named}
            named += [(key, parameter) for key, parameter in self.module.named_parameters() if key not in stock]
        for key, parameter in named:
            yield parameter, self.member(key)


def local_state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """Its state dict under canonical names, with nothing gathered. Under FSDP1 each parameter is a `Sharded`."""
    names = ModuleNames(module, ())
    return {names.member(key).name: value for key, value in names.local.state_dict().items()}
