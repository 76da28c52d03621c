"""Makes tensor subclasses, and shards of them, from a checkpoint's tree."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch

from .._exceptions import Corrupt, UnsupportedValue
from .._pieces import Box
from . import layout, subclasses, values
from .paths import show
from .saved import Cursor, Node
from .shards import ShardPlan

if TYPE_CHECKING:
    from .build import Builder


class SubclassBuilder:
    def __init__(self, builder: "Builder") -> None:
        self._builder = builder
        self._saved = builder.saved

    def value(self, cursor: Cursor, like: Any, parameter: torch.Tensor | None) -> torch.Tensor:
        """`parameter` is given for an optimizer's state, which lies as that does."""
        node = cursor.sample
        if parameter is not None and node.shape == parameter.shape:
            like = parameter
        if node.kind == "subclass" and not layout.is_dtensor(like):
            with self._builder.placing(like.device) if isinstance(like, torch.Tensor) else contextlib.nullcontext():
                made = self._subclass(cursor, like)
        else:
            made = self._shard(cursor, like, may_be_plain=parameter is not None or not subclasses.has_subclass(like))
        if node.json.get("parameter"):
            return torch.nn.Parameter(made, bool(node.json.get("grad")))
        return made.requires_grad_() if node.json.get("grad") else made

    def _subclass(self, cursor: Cursor, like: Any) -> torch.Tensor:
        about, inside = cursor.sample.json, cursor.inside()
        is_like = subclasses.is_subclass(like) and subclasses.name_of(type(like)) == about["class"]
        try:
            cls = (
                type(like) if is_like else subclasses.find_class(about["class"], allow_pickle=self._saved.allow_pickle)
            )
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{show(cursor.path)} {error}") from None
        if inside.sample.children.keys() != {"tensors", "context"} or inside.child("tensors").sample.kind != "dict":
            raise Corrupt(f"{cursor.sample.tree.name} is malformed: {show(cursor.path)} lacks its parts.")
        inner_like = subclasses.take_apart(like)[0] if is_like else {}
        inner = self._builder.value(inside.child("tensors"), inner_like)
        context = self._builder.read_now(inside.child("context"))

        def put_together() -> torch.Tensor:
            try:
                return subclasses.put_together(cls, inner, context, about["shape"], about["stride"])
            except Exception as error:
                raise UnsupportedValue(
                    f"{show(cursor.path)} is a {cls.__name__} that this version of its class can't rebuild: {error!r}."
                ) from error

        with contextlib.suppress(UnsupportedValue):
            made = put_together()
            if all(getattr(made, name, None) is tensor for name, tensor in inner.items()):
                return made
        # It looks at its inner tensors or copies them, so they can't be filled afterwards.
        with self._builder.reading_apart([]):
            inner = self._builder.value(inside.child("tensors"), inner_like)
            self._saved.shards.read(self._builder.reads)
        return put_together()

    def part(self, cursor: Cursor, box: Box, like: torch.Tensor) -> torch.Tensor:
        """One box of a saved subclass, to be copied into `like`."""
        return self._shard(cursor, like, may_be_plain=not subclasses.is_subclass(like), box=box)

    def _shard(self, cursor: Cursor, like: Any, *, may_be_plain: bool, box: Box | None = None) -> torch.Tensor:
        plan = ShardPlan(cursor, like, box)
        local_like = like if plan.like is None else like._local_tensor
        device = local_like.device if isinstance(local_like, torch.Tensor) else torch.device("cpu")

        def read(node: Node) -> Any:
            # By a builder of its own, which lets go of the saved shard once it has been cut.
            with self._saved.for_a_moment():
                return self._builder.fresh().read_now(Cursor(self._saved, cursor.path, node, None), local_like)

        if (node := plan.saved_as_wanted()) is None:
            dtype = values.torch_dtype(cursor.sample.json["dtype"])
            local = plan.cut_anew(read, dtype, may_be_plain=may_be_plain).to(device)
        else:
            with self._builder.placing(device):
                local = self._builder.bare_value(Cursor(self._saved, cursor.path, node, None), local_like)
        if not isinstance(local, torch.Tensor) or local.shape != plan.shape:
            raise Corrupt(f"{cursor.sample.tree.name} is malformed: a shard of {show(cursor.path)} has another shape.")
        return local if plan.like is None else layout.around(local.detach() if local.requires_grad else local, like)
