"""Makes new values from a checkpoint's tree, and notes which tensors must be read into them."""

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from .._exceptions import Corrupt, StateMismatch, UnsupportedValue
from .._pieces import Box
from . import containers, dcp_keys, devices, layout, pickles, rng, values
from .build_subclass import SubclassBuilder
from .layout import Ranks
from .paths import Prefixes, show
from .saved import Cursor, Node, Read, Stored, StoredTree
from .sharded import Sharded, as_sharded, boxes_of, is_sharded_tensor

ABSENT: Any = object()
CAN_CAST = " To convert the values, pass cast=True to restore or read."


class Allocate(Protocol):
    """Gives memory to the state that an optimizer keeps for one parameter."""

    parameter: torch.Tensor

    def __call__(self, cursor: Cursor, stored: Stored) -> torch.Tensor: ...


def is_castable(live: torch.dtype, saved: torch.dtype) -> bool:
    """A dtype that packs two numbers into a byte is not."""
    return all(dtype.is_floating_point and not str(dtype).endswith("_x2") for dtype in (live, saved))


def mismatch(cursor: Cursor, live: str) -> StateMismatch:
    where = show(cursor.path)
    return StateMismatch(
        f"{where} is {live} in the state, but {cursor.sample} in the checkpoint. "
        f"Make them agree, or pass skip=[{where!r}] to keep the current value."
    )


def tensor_mismatch(cursor: Cursor, live: torch.Tensor) -> StateMismatch:
    return mismatch(cursor, f"a {values.dtype_name(live.dtype)} {list(live.shape)} tensor")


def _dressed(data: torch.Tensor, node: Node) -> torch.Tensor:
    """With all that was saved of a tensor but its values."""
    grad = bool(node.json.get("grad"))
    made = (
        torch.nn.Parameter(data, grad) if node.kind == "parameter" else data.detach().requires_grad_() if grad else data
    )
    for name, value in node.json.get("attributes", {}).items():
        vars(made)[name] = values.decode(value, allow_pickle=False)
    return made


class Builder:
    """What it returns is whole once `reads` have been carried out, except for bytes, which it reads at once.

    Without `ranks` every tensor is made on the CPU.
    """

    def __init__(self, saved: StoredTree, skip: Prefixes, ranks: Ranks | None = None) -> None:
        self.saved = saved
        self.skip = skip
        self.reads: list[Read] = []
        # Is asked about each saved object that has a live one. It returns whether it will fill that one.
        self.adopt: Callable[[Any, Cursor], bool] | None = None
        # Whether tensors get back their order of strides and their views, and are not all plain row-major ones.
        self.keeps_forms = ranks is not None
        # Whether a live floating tensor may be filled from a saved one of another floating dtype.
        self.casts = False
        # The accelerators that the live state is on.
        self.homes: set[torch.device] = set()
        # By id: live tensors that are filled and handed back in place of new ones, if they fit.
        self.refillable: dict[int, torch.Tensor] = {}
        self.ranks = ranks
        self._device: torch.device | None = None if ranks else torch.device("cpu")
        self._tensors: dict[Stored, torch.Tensor] = {}
        self._tied: dict[tuple[Stored, str, bool], torch.Tensor] = {}
        # Each entry is made once, however often the tree names it.
        self._leaves: dict[tuple[Stored, str], Any] = {}

    @property
    def _home(self) -> torch.device | None:
        """Where a value goes that was saved from an accelerator. `None` if the state is on several."""
        if self._device or len(self.homes) > 1:
            return self._device
        return next(iter(self.homes), None) or devices.accelerator() or torch.device("cpu")

    def _device_for(self, stored: Stored, like: Any) -> torch.device | str:
        if self._device or stored.device == "cpu":
            return self._device or "cpu"
        if isinstance(like, torch.Tensor) and devices.is_on_accelerator(like):
            return like.device
        return self._home or devices.accelerator() or "cpu"

    def _can_refill(self, cursor: Cursor, stored: Stored, like: Any) -> bool:
        is_plain = not (stored.view or stored.order or stored in cursor.sample.tree.bases)
        return is_plain and id(like) in self.refillable and (like.dtype, like.shape) == (stored.dtype, stored.shape)

    def can_fill(self, live: torch.dtype, saved: torch.dtype) -> bool:
        return live == saved or (self.casts and is_castable(live, saved))

    def source_for(self, cursor: Cursor, tensor: torch.Tensor) -> Node:
        """The saved value to fill `tensor` from."""
        own = cursor.own.stored if cursor.own else None
        if own and self.ranks and layout.is_dtensor(tensor):
            # Parts that the ranks take from different tensors would not make one.
            return cursor.agreed(
                trust_own=own.label == self.ranks.label(layout.spread_at(tensor, cursor.path).mesh_ranks)
            )
        return cursor.agreed()

    def read_into(self, cursor: Cursor, stored: Stored, tensor: torch.Tensor) -> None:
        if not layout.is_dtensor(tensor):
            self.reads.append(Read(stored, Box.whole(stored.shape), tensor.detach()))
            return
        local = layout.local_tensor(tensor)
        for box, place in layout.spread_at(tensor, cursor.path).boxes:
            self.reads.append(Read(stored, box, local[place.slices_in(Box.whole(local.shape))]))

    @contextlib.contextmanager
    def reading_apart(self, reads: list[Read]) -> Iterator[None]:
        """What is made in this block needs only `reads`, to which it adds, for a caller that must have it early."""
        usual = self.reads, self._tensors, self._tied, self._leaves
        self.reads, self._tensors, self._tied, self._leaves = reads, {}, {}, {}
        try:
            yield
        finally:
            self.reads, self._tensors, self._tied, self._leaves = usual

    def read_pieces(self, cursor: Cursor, sharded: Sharded) -> None:
        """Note that the pieces of `sharded` must be read, having checked that they are of the saved tensor."""
        where, boxes, own = show(cursor.path), boxes_of(sharded), cursor.own.stored if cursor.own else None
        if any(tensor.is_meta for _, tensor in boxes):
            raise StateMismatch(f"{where} is on the meta device. Give it memory first.")
        # Parts that the ranks each take from a tensor of their own would not make one.
        is_sound = own is not None and (own.label is not None or all(box.size == own.shape for box, _ in boxes))
        node = cursor.agreed(trust_own=is_sound)
        stored = node.stored if node.kind in ("tensor", "parameter") else None
        if stored is None or stored.shape != sharded.global_shape or not self.can_fill(sharded.dtype, stored.dtype):
            live = f"a sharded {values.dtype_name(sharded.dtype)} {list(sharded.global_shape)} tensor"
            can_cast = stored and stored.shape == sharded.global_shape and is_castable(sharded.dtype, stored.dtype)
            raise StateMismatch(f"{mismatch(cursor, live)}{CAN_CAST if can_cast else ''}")
        self.reads += [Read(stored, box, tensor.detach()) for box, tensor in boxes]

    def value(self, cursor: Cursor, like: Any = ABSENT, allocate: Allocate | None = None) -> Any:
        """`like` is the live value, if known. It shows how DTensors lie, and stands in for what is skipped."""
        sample = cursor.sample
        if sample.roles:
            if (kind := sample.roles.get("object", {}).get("class")) is not None:
                return self._generator(cursor, kind)
            if self.adopt and like is not ABSENT and self.adopt(like, cursor):
                return like
        return self.bare_value(cursor, like, allocate)

    def bare_value(self, cursor: Cursor, like: Any = ABSENT, allocate: Allocate | None = None) -> Any:
        """As `value`, but a saved object gives its state dict."""
        sample = cursor.sample
        if sample.is_made_of_parts:
            return SubclassBuilder(self).value(cursor, like, allocate.parameter if allocate else None)
        if sample.is_container:
            return self._container(cursor, like, allocate)
        if is_sharded_tensor(like) and (sharded := as_sharded(like)):
            # To make another takes a collective.
            self.read_pieces(cursor, sharded)
            return like
        if isinstance(like, Sharded):
            pieces = [(offset, torch.empty_like(tensor)) for offset, tensor in like.pieces]
            self.read_pieces(cursor, made := Sharded(like.global_shape, pieces, dtype=like.dtype, replica=like.replica))
            return made
        if sample.stored and sample.kind in ("tensor", "parameter"):
            return self._tensor(cursor, sample.stored, like, allocate)
        return self.leaf(cursor, cursor.agreed())

    def fresh(self) -> "Builder":
        """One that shares no tensor with this one, skips nothing, and makes all on the CPU."""
        return Builder(self.saved, Prefixes("skip", ()))

    @functools.cached_property
    def _eager(self) -> "Builder":
        return self.fresh()

    def read_now(self, cursor: Cursor, like: Any = ABSENT) -> Any:
        """A value that is needed while planning, on the CPU."""
        builder = self._eager
        made = builder.bare_value(cursor, like)
        if builder.reads:
            self.saved.shards.read(builder.reads)
            builder.reads.clear()
        return made

    @contextlib.contextmanager
    def placing(self, device: torch.device) -> Iterator[None]:
        """Make new tensors on this device, wherever they were saved from."""
        before, self._device = self._device, device
        try:
            yield
        finally:
            self._device = before

    def _generator(self, cursor: Cursor, kind: str) -> Any:
        state = self.read_now(cursor)
        with values.parsing(cursor.sample.tree.name):
            return rng.new_generator(kind, state, self._home)

    def _container(self, cursor: Cursor, like: Any, allocate: Allocate | None) -> Any:
        cursor.check_shape_agreed()
        live = containers.items(like) if type(like) in containers.KINDS else like if isinstance(like, Mapping) else {}
        contents, keys = {}, self.keys(cursor)
        is_dcps = cursor.sample.is_dcps and isinstance(like, Mapping)
        for key in dcp_keys.as_live(cursor.path, keys, live, self.skip) if is_dcps else keys:
            child = cursor.child(key)
            if not self.skip.cover(child.path):
                contents[key] = self.value(child, live.get(key, ABSENT), allocate)
            elif key in live:
                contents[key] = live[key]
        contents |= {k: v for k, v in live.items() if k not in contents and self.skip.cover((*cursor.path, k))}
        return dcp_keys.in_form_of(like, contents) if is_dcps else self.assemble(cursor.sample, contents)

    def rest(self, taken: Container[Hashable]) -> dict[Hashable, Any]:
        """The top-level values other than `taken`, on the CPU. Rank 0's count for a rank that saved none."""
        root, self._device = self.saved.root(), torch.device("cpu")
        keys = dict.fromkeys([*root.child_keys(), *self.saved.tree(0).root.children])
        return {key: self.value(root.child(key)) for key in keys if key not in taken and not self.skip.cover((key,))}

    def keys(self, cursor: Cursor) -> list[Hashable]:
        return cursor.child_keys()

    def assemble(self, node: Node, contents: dict[Hashable, Any]) -> Any:
        with values.parsing(node.tree.name):
            made = containers.build(node.kind, contents, node.json)
        if versions := node.metadata:
            made._metadata = self._versions(versions)
        return made

    def _versions(self, node: Node) -> Any:
        # This lies outside the trees, and has no counterpart on other ranks.
        return self.read_now(Cursor(self.saved, ("_metadata",), node, None))

    def versions(self, cursor: Cursor) -> dict[Hashable, Any] | None:
        """The `_metadata` of a saved state dict, with that of all its pipeline stages."""
        nodes = [cursor.own] if cursor.own else cursor.everyone
        distinct = {repr(found.json): found for node in nodes if (found := node.metadata)}
        merged = [self._versions(node) for node in reversed(distinct.values())]
        if not all(type(part) is dict for part in merged):
            raise Corrupt(f"{cursor.sample.tree.name} is malformed: a state dict's versions are not a dict.")
        return {name: entry for part in merged for name, entry in part.items()} if merged else None

    def empty(self, stored: Stored, device: torch.device | str) -> torch.Tensor:
        """Memory whose size only the checkpoint states is taken only here, in `_array` and in `read_bytes`."""
        self.saved.vouch_for(stored, on_host=str(device) == "cpu")
        order = stored.order if self.keeps_forms and stored.order else range(len(stored.shape))
        return torch.empty_permuted(stored.shape, tuple(order), dtype=stored.dtype, device=device)

    def _new(self, cursor: Cursor, stored: Stored, like: Any) -> torch.Tensor:
        if stored in self._tensors:
            return self._tensors[stored]
        if self.keeps_forms and stored.view:
            base = self._new(cursor, stored.view.base, like)
            with values.parsing(cursor.sample.tree.name):
                made = base.as_strided(stored.shape, stored.view.stride, stored.view.offset)
        else:
            refills = self._can_refill(cursor, stored, like)
            made = like.detach() if refills else self.empty(stored, self._device_for(stored, like))
            self.read_into(cursor, stored, made)
        self._tensors[stored] = made
        return made

    def _tensor(self, cursor: Cursor, sample: Stored, like: Any, allocate: Allocate | None) -> torch.Tensor:
        if (
            allocate
            and (sample.view or sample in cursor.sample.tree.bases)
            and not layout.is_dtensor(allocate.parameter)
        ):
            with self.placing(allocate.parameter.device):
                return self._tensor(cursor, sample, ABSENT, None)
        target = allocate(cursor, sample) if allocate else None
        if target is None and layout.is_dtensor(like):
            if tuple(like.shape) != sample.shape:
                raise StateMismatch(
                    f"{show(cursor.path)} has the shape {list(like.shape)}, but is {cursor.sample} in the checkpoint."
                )
            target = like.detach() if self._can_refill(cursor, sample, like) else layout.empty_like(like, sample.dtype)
        node = cursor.agreed() if target is None else self.source_for(cursor, target)
        stored = node.stored or sample
        if target is not None:
            self.read_into(cursor, stored, target)
            return target if layout.is_dtensor(target) else _dressed(target, node)
        key = stored, node.kind, bool(node.json.get("grad"))
        if key not in self._tied:
            self._tied[key] = _dressed(self._new(cursor, stored, like).detach(), node)
        return self._tied[key]

    def leaf(self, cursor: Cursor, node: Node) -> Any:
        """Anything but a container or a tensor."""
        try:
            if node.stored is None:
                return values.decode(node.json, allow_pickle=self.saved.allow_pickle)
            if node.kind == "ndarray":
                return self._array(cursor, node, node.stored)
            key = node.stored, node.kind
            if key not in self._leaves:
                self._leaves[key] = self._from_bytes(node.kind, self.saved.read_bytes(node.stored))
            return self._leaves[key]
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{show(cursor.path)} {error}") from error.__cause__

    def _from_bytes(self, kind: str, data: memoryview) -> Any:
        if kind == "pickle":
            return pickles.undump(bytes(data), allow_pickle=self.saved.allow_pickle, home=self._home)
        if kind not in ("bytes", "bytearray"):
            raise values.unknown(kind)
        return bytearray(data) if kind == "bytearray" else bytes(data)

    def _array(self, cursor: Cursor, node: Node, stored: Stored) -> np.ndarray[Any, Any]:
        first = self._leaves.get((stored, node.kind))
        self.saved.vouch_for(stored, on_host=first is None)
        with values.parsing(node.tree.name):
            array: np.ndarray[Any, Any] = np.ndarray(node.json["shape"], values.numpy_dtype(node.json["dtype"]), first)
        if first is None and array.nbytes:
            self._leaves[stored, node.kind] = array.reshape(-1).view(np.uint8)
            self.read_into_array(cursor, stored, array)
        return array

    def read_into_array(self, cursor: Cursor, stored: Stored, array: np.ndarray[Any, Any]) -> None:
        if array.nbytes:
            self.read_into(cursor, stored, torch.from_numpy(array.reshape(-1).view(np.uint8)))
