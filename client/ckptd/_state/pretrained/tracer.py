"""Traces what code does with a model's tensors, without their values.

Each tensor has a stand-in: memory that is reserved but never touched, so it costs nothing and has a real address.
Views of it are made for real. Any other operation is noted as a step of a recipe, and gives a new stand-in.
"""

import contextlib
import io
import math
import pickle
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._patching import replacing
from ..objects import subclasses
from ..tree import layout, values
from ..tree.flat import identity
from ..tree.sharded import Sharded
from ..tree.values import Json
from . import recipe

# What is computed from the weights' values is computed anew at each save, and goes into each checkpoint.
_MOST_BYTES = 256 << 20
# These say where a result lies, and not what it holds.
_PLACEMENT = "device", "layout", "pin_memory", "memory_format", "non_blocking"
# These read a tensor's memory without an operation.
_READERS = torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__dlpack__


class Untraceable(Exception):
    """Its message says what `save_pretrained` does, and lacks that subject."""


def _is_whole(value: Any) -> bool:
    return not (isinstance(value, Sharded) or layout.is_dtensor(value) or hasattr(value, "ds_id"))


def _tie(value: Any) -> Hashable:
    return id(value) if isinstance(value, Sharded) or hasattr(value, "ds_id") else identity(value)


def _memory(tensor: Any) -> int | None:
    if not isinstance(tensor, torch.Tensor) or subclasses.is_subclass(tensor) or layout.is_dtensor(tensor):
        return None
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None


class Tracer:
    """Hands out the stand-ins, and collects the `steps` of one recipe."""

    def __init__(self) -> None:
        self.steps: list[Json] = []
        # The steps that are no operation: the tensor that each stands for.
        self.originals: dict[int, Any] = {}
        # Those of them whose values have been read.
        self.read: set[int] = set()
        self._stand_ins: list[torch.Tensor] = []
        self._by_memory: dict[int | None, int] = {}
        self._by_tie: dict[Hashable, torch.Tensor] = {}
        self._bytes_read = 0
        self.is_paused = False

    def stand_in(self, value: Any, name: Sequence[str] = ()) -> torch.Tensor:
        """For a tensor of the model. `name` is its key in the state dict, and those of its parts after that."""
        value = subclasses.plain_weight(value)
        if subclasses.is_sharded_subclass(value):
            raise Untraceable("needs whole tensors of a model that is both quantized and sharded")
        if subclasses.is_subclass(value):
            inner, context = subclasses.take_apart(value)
            parts = {part: self.stand_in(tensor, name and [*name, part]) for part, tensor in inner.items()}
            return subclasses.put_together(type(value), parts, context, value.shape, value.stride())
        if (tie := _tie(value)) not in self._by_tie:
            shape = value.global_shape if isinstance(value, Sharded) else getattr(value, "ds_shape", value.shape)
            self.originals[len(self.steps)] = value
            self._by_tie[tie] = self._add({"saved": list(name)} if name else {"constant": True}, shape, value.dtype)
        return self._by_tie[tie]

    def _add(self, step: Json, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # torch.empty would fill it if deterministic algorithms are on.
        memory = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device="cpu")
        made = torch.empty(0, dtype=dtype, device="cpu").set_(memory).view(tuple(shape))
        self._by_memory[memory._cdata] = len(self.steps)
        self._stand_ins.append(made)
        self.steps.append(step | {"dtype": values.dtype_name(dtype), "shape": list(shape)})
        return made

    def step_of(self, tensor: Any) -> int | None:
        """`None` unless it is a stand-in, or a view of one."""
        return self._by_memory.get(_memory(tensor))

    def check_has_no_stand_ins(self, value: Any) -> None:
        """Before it is pickled. A stand-in's bytes would pass for the weights."""

        ours = self._by_memory

        class Looking(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, torch.UntypedStorage | torch.TypedStorage):
                    return None
                if getattr(part, "_untyped_storage", part)._cdata in ours:
                    raise Untraceable("pickles an object that holds weights")
                return 0

        Looking(io.BytesIO()).dump(value)

    def reference(self, tensor: torch.Tensor) -> Json:
        if (number := self.step_of(tensor)) is None:
            if subclasses.has_subclass(tensor):
                raise Untraceable(f"writes a {type(tensor).__name__} as it is")
            number = len(self.steps)
            self.originals[number] = tensor.detach().clone()
            tensor = self._add({"constant": True}, tensor.shape, tensor.dtype)
        base, dtype = self._stand_ins[number], values.dtype_name(tensor.dtype)
        found = {"step": number, "dtype": dtype, "shape": list(tensor.shape)}
        if tensor.dtype != base.dtype:
            found["as"] = dtype
        if tensor.dtype != base.dtype or tensor.shape != base.shape or not tensor.is_contiguous():
            found |= {"stride": list(tensor.stride()), "offset": tensor.storage_offset()}
        return found

    def original(self, number: int) -> torch.Tensor:
        value, name = self.originals[number], self.steps[number].get("saved", ["a tensor"])[0]
        if not _is_whole(value):
            raise Untraceable(f"computes with the values of {name}, which no rank has whole")
        self._bytes_read += 0 if number in self.read else value.nbytes
        if self._bytes_read > _MOST_BYTES:
            raise Untraceable(f"computes with the values of {name} and others, over {_MOST_BYTES >> 20} MiB in all")
        self.read.add(number)
        whole: torch.Tensor = value.detach().cpu()
        return whole

    def with_values(self, tree: Any) -> Any:
        """With the real tensor in place of each stand-in."""

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if self.step_of(tensor) is None:
                return tensor
            return recipe.Replay(self.steps, self.original).tensor(self.reference(tensor)).clone()

        with self.paused():
            return tree_map_only(torch.Tensor, real, tree)

    def fill(self, tensor: Any) -> None:
        """Before a stand-in is changed in place, give its memory the real values. It is then a stand-in no more."""
        if (number := self.step_of(tensor)) is not None:
            with self.paused():
                self._stand_ins[number].data.copy_(self.with_values(self._stand_ins[number]))
            del self._by_memory[_memory(tensor)]

    def _encoded(self, argument: Any) -> Json:
        if isinstance(argument, list | tuple):
            return list(map(self._encoded, argument))
        if isinstance(argument, torch.dtype):
            return {"dtype": values.dtype_name(argument)}
        return self.reference(argument) if isinstance(argument, torch.Tensor) else argument

    def note(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add the steps for one of the recipe's operations, and return stand-ins for its results."""

        def outline(tensor: torch.Tensor) -> torch.Tensor:
            # The size of what a mask selects depends on its values.
            is_mask = tensor.dtype == torch.bool and op is torch.ops.aten.index.Tensor
            return self.with_values(tensor) if is_mask else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        kwargs = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
        results = op(*tree_map_only(torch.Tensor, outline, args), **kwargs)
        step = {"op": str(op), "args": self._encoded(args), "kwargs": {k: self._encoded(v) for k, v in kwargs.items()}}
        if isinstance(results, torch.Tensor):
            return self._add(step, results.shape, results.dtype)
        return tuple(self._add(step | {"result": n}, one.shape, one.dtype) for n, one in enumerate(results))

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return replacing(self, "is_paused", True)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace what this thread does in the block. Other threads are left alone."""
        with _OperationMode(self), _ReadMode(self):
            yield


class _OperationMode(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and that would import dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        if tracer.is_paused:
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            raise Untraceable("communicates with other ranks")
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            # A subclass turns it into operations on its parts, which come here.
            return NotImplemented
        if all(tracer.step_of(argument) is None for argument in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            # Under inference_mode, `reshape` and its like arrive whole, and may copy.
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(one.name) for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
        for tensor in tree_leaves(written):
            tracer.fill(tensor)
        if str(op) in recipe.OPERATIONS:
            return tracer.note(op, args, kwargs)
        args, kwargs = tracer.with_values((args, kwargs))
        return op(*args, **kwargs)


class _ReadMode(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._tracer.is_paused and function is torch.Tensor.__deepcopy__:
            return args[0].clone()
        if not self._tracer.is_paused and function in _READERS:
            args = self._tracer.with_values(args)
        return function(*args, **kwargs or {})
