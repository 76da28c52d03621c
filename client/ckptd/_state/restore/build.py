"""Makes new values from a checkpoint's tree, and notes which tensors must be read into them."""

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from ..._exceptions import Corrupt, StateMismatch, UnsupportedValue
from ..._patching import replacing
from ..._pieces import Box
from ..objects import devices, rng, subclasses
from ..tree import containers, layout, pickles, values
from ..tree.layout import Ranks
from ..tree.paths import Prefixes, blaming, show
from ..tree.saved import Cursor, Read, Stored, StoredTree, TreeNode
from ..tree.sharded import Sharded, as_sharded, boxes_of, is_sharded_tensor
from . import dcp_keys
from .shards import ShardPlan, check_shape

ABSENT: Any = object()
CAN_CAST = " To convert the values, pass cast=True to restore or read."


class StateAllocator(Protocol):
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


def _shares_memory(cursor: Cursor, stored: Stored) -> bool:
    return bool(stored.view or stored in cursor.sample.tree.bases)


def _dressed(data: torch.Tensor, node: TreeNode) -> torch.Tensor:
    """With all that was saved of a tensor but its values."""
    grad = bool(node.json.get("grad"))
    made = data.detach().requires_grad_() if grad else data
    made = torch.nn.Parameter(data, grad) if node.kind == "parameter" else made
    for name, value in node.json.get("attributes", {}).items():
        vars(made)[name] = values.decode(value, allow_pickle=False)
    return made


class Builder:
    """Makes values, and collects in `reads` what must be read into them. They are whole only after those reads.

    Without `ranks` every tensor is made on the CPU.
    """

    def __init__(self, saved: StoredTree, skip: Prefixes | None = None, ranks: Ranks | None = None) -> None:
        self.saved = saved
        self.skip = Prefixes("skip", ()) if skip is None else skip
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
        is_plain = not (stored.order or _shares_memory(cursor, stored))
        return is_plain and id(like) in self.refillable and (like.dtype, like.shape) == (stored.dtype, stored.shape)

    def can_fill(self, live: torch.dtype, saved: torch.dtype) -> bool:
        return live == saved or (self.casts and is_castable(live, saved))

    def source_for(self, cursor: Cursor, tensor: torch.Tensor) -> TreeNode:
        """The saved value to fill `tensor` from."""
        own = cursor.own.stored if cursor.own else None
        if own and self.ranks and layout.is_dtensor(tensor):
            # Parts that the ranks take from different tensors would not make one.
            label = self.ranks.label(layout.spread(tensor, cursor.path).mesh_ranks)
            return cursor.agreed(trust_own=own.label == label)
        return cursor.agreed()

    def read_into(self, cursor: Cursor, stored: Stored, tensor: torch.Tensor) -> None:
        if not layout.is_dtensor(tensor):
            self.reads.append(Read(stored, Box.whole(stored.shape), tensor.detach()))
            return
        local = layout.local_of(tensor).detach()
        for box, place in layout.spread(tensor, cursor.path).boxes:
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
        stored = cursor.agreed(trust_own=is_sound).tensor
        if stored is None or stored.shape != sharded.global_shape or not self.can_fill(sharded.dtype, stored.dtype):
            live = f"a sharded {values.dtype_name(sharded.dtype)} {list(sharded.global_shape)} tensor"
            can_cast = stored and stored.shape == sharded.global_shape and is_castable(sharded.dtype, stored.dtype)
            raise StateMismatch(f"{mismatch(cursor, live)}{CAN_CAST if can_cast else ''}")
        self.reads += [Read(stored, box, tensor.detach()) for box, tensor in boxes]

    def value(self, cursor: Cursor, like: Any = ABSENT, allocate: StateAllocator | None = None) -> Any:
        """`like` is the live value, if known. It shows how DTensors lie, and stands in for what is skipped."""
        sample = cursor.sample
        if (kind := sample.roles.get("object", {}).get("class")) is not None:
            state = self.read_now(cursor)
            with values.parsing(sample.tree.name):
                return rng.new_generator(kind, state, self._home)
        if sample.roles and self.adopt and like is not ABSENT and self.adopt(like, cursor):
            return like
        return self.bare_value(cursor, like, allocate)

    def bare_value(self, cursor: Cursor, like: Any = ABSENT, allocate: StateAllocator | None = None) -> Any:
        """As `value`, but a saved object gives its state dict."""
        sample = cursor.sample
        if sample.is_made_of_parts:
            return self._made_of_parts(cursor, like, allocate.parameter if allocate else None)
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
        if sample.tensor:
            return self._tensor(cursor, sample.tensor, like, allocate)
        return self.leaf(cursor, cursor.agreed())

    @functools.cached_property
    def _eager(self) -> "Builder":
        return Builder(self.saved)

    def read_now(self, cursor: Cursor, like: Any = ABSENT) -> Any:
        """A value that is needed while planning, on the CPU."""
        builder = self._eager
        made = builder.bare_value(cursor, like)
        if builder.reads:
            self.saved.shards.read(builder.reads)
            builder.reads.clear()
        return made

    def _placing(self, device: torch.device | None) -> contextlib.AbstractContextManager[None]:
        """Make new tensors on this device, wherever they were saved from."""
        return replacing(self, "_device", device)

    def _container(self, cursor: Cursor, like: Any, allocate: StateAllocator | None) -> Any:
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

    def assemble(self, node: TreeNode, contents: dict[Hashable, Any]) -> Any:
        with values.parsing(node.tree.name):
            made = containers.build(node.kind, contents, node.json)
        if versions := node.metadata:
            made._metadata = self._versions(versions)
        return made

    def _versions(self, node: TreeNode) -> Any:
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

    def _tensor(self, cursor: Cursor, sample: Stored, like: Any, allocate: StateAllocator | None) -> torch.Tensor:
        if allocate and _shares_memory(cursor, sample) and not layout.is_dtensor(allocate.parameter):
            with self._placing(allocate.parameter.device):
                return self._tensor(cursor, sample, ABSENT, None)
        target = allocate(cursor, sample) if allocate else None
        if target is None and layout.is_dtensor(like):
            check_shape(cursor, like)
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

    def _made_of_parts(self, cursor: Cursor, like: Any, parameter: torch.Tensor | None) -> torch.Tensor:
        """Make a tensor subclass or a shard. An optimizer's state lies across the ranks as its `parameter` does."""
        node = cursor.sample
        if parameter is not None and node.shape == parameter.shape:
            like = parameter
        if node.kind == "subclass" and not layout.is_dtensor(like):
            with self._placing(like.device if isinstance(like, torch.Tensor) else self._device):
                made = self._subclass(cursor, like)
        else:
            made = self.shard(cursor, like, may_be_plain=parameter is not None or not subclasses.has_subclass(like))
        if node.json.get("parameter"):
            return torch.nn.Parameter(made, bool(node.json.get("grad")))
        return made.requires_grad_() if node.json.get("grad") else made

    def _subclass(self, cursor: Cursor, like: Any) -> torch.Tensor:
        about, inside, where = cursor.sample.json, cursor.inside(), show(cursor.path)
        is_like = subclasses.is_subclass(like) and subclasses.name_of(type(like)) == about["class"]
        cls = type(like) if is_like else subclasses.find_class(about["class"], where, self.saved.allow_pickle)
        if inside.sample.children.keys() != {"tensors", "context"} or inside.child("tensors").sample.kind != "dict":
            raise Corrupt(f"{cursor.sample.tree.name} is malformed: {where} lacks its parts.")
        inner_like = subclasses.take_apart(like)[0] if is_like else {}
        inner, context = self.value(inside.child("tensors"), inner_like), self.read_now(inside.child("context"))
        with contextlib.suppress(Exception):
            made = subclasses.put_together(cls, inner, context, about["shape"], about["stride"])
            if all(getattr(made, name, None) is tensor for name, tensor in inner.items()):
                return made
        # The class looks at its inner tensors or copies them, so they can't be filled afterwards.
        with self.reading_apart([]):
            inner = self.value(inside.child("tensors"), inner_like)
            self.saved.shards.read(self.reads)
        try:
            return subclasses.put_together(cls, inner, context, about["shape"], about["stride"])
        except Exception as error:
            raise UnsupportedValue(
                f"{where} is a {cls.__name__} that this version of its class can't rebuild: {error!r}."
            ) from error

    def shard(self, cursor: Cursor, like: Any, *, may_be_plain: bool, box: Box | None = None) -> torch.Tensor:
        """Make this rank's shard of a saved subclass if `like` is a DTensor, and otherwise `box` or the whole."""
        plan, local_like = ShardPlan(cursor, like, box), layout.local_of(like)
        device = local_like.device if isinstance(local_like, torch.Tensor) else torch.device("cpu")

        def read(node: TreeNode) -> Any:
            # By a builder of its own, which lets go of the saved shard once it has been cut.
            with self.saved.for_a_moment():
                return Builder(self.saved).read_now(Cursor(self.saved, cursor.path, node, None), local_like)

        if (node := plan.saved_as_wanted()) is None:
            local = plan.cut_anew(read, may_be_plain=may_be_plain).to(device)
        else:
            with self._placing(device):
                local = self.bare_value(Cursor(self.saved, cursor.path, node, None), local_like)
        if not isinstance(local, torch.Tensor) or local.shape != plan.shape:
            raise Corrupt(f"{cursor.sample.tree.name} is malformed: a shard of {show(cursor.path)} has another shape.")
        return local if local_like is like else layout.around(local.detach() if local.requires_grad else local, like)

    def leaf(self, cursor: Cursor, node: TreeNode) -> Any:
        """Anything but a container or a tensor."""
        if not isinstance(node.json, dict):
            return node.json
        with blaming(show(cursor.path)):
            if node.stored is None:
                return values.decode(node.json, allow_pickle=self.saved.allow_pickle)
            if node.kind == "ndarray":
                return self._array(cursor, node, node.stored)
            if node.kind not in ("pickle", "bytes", "bytearray"):
                raise values.unknown(node.kind)
            if (key := (node.stored, node.kind)) not in self._leaves:
                data: Any = (bytearray if node.kind == "bytearray" else bytes)(self.saved.read_bytes(node.stored))
                if node.kind == "pickle":
                    data = pickles.undump(data, allow_pickle=self.saved.allow_pickle, home=self._home)
                self._leaves[key] = data
            return self._leaves[key]

    def _array(self, cursor: Cursor, node: TreeNode, stored: Stored) -> np.ndarray[Any, Any]:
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
