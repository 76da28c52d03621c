"""A checkpoint's trees as a restore sees them: this rank's own first, and the others' when it must."""

import contextlib
import functools
import json
import math
import operator
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ckptd_common import text
from ckptd_common.limits import MAX_DEPTH

from ..._exceptions import CkptdError, Corrupt, NotFound, StateMismatch, of_other_ranks
from ..._patching import replacing
from ..._pieces import Box
from . import containers, schema, values
from .layout import PlaceInJob
from .paths import Path, blaming, show
from .values import Json

_ROLES = ("replicated", "module", "optimizer", "object")
# A save counts only down to the last container, and not the few levels of an optimizer's or a module's own.
_DEEPEST = MAX_DEPTH + 8
_CONTAINERS = frozenset(containers.KINDS.values())


class StoredPiece(NamedTuple):
    rank: int
    offset: int
    box: Box


@dataclass(frozen=True, eq=False)
class Stored:
    """A saved tensor. There is one object for each, so identity tells ties."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: tuple[StoredPiece, ...]
    device: str
    distributed: bool
    # What `Ranks.label` said of the ranks that it spans, or `None` if it is one rank's own.
    label: str | None
    # Its dimensions from the largest stride to the smallest, unless that is their own order.
    order: tuple[int, ...] | None = None
    view: "StoredView | None" = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{values.dtype_name(self.dtype)} {list(self.shape)}"


class StoredView(NamedTuple):
    """Where a saved tensor lay in the memory of another."""

    base: Stored
    offset: int
    stride: tuple[int, ...]


class Read(NamedTuple):
    """Fill `tensor` with one box of `stored`. If it has another dtype, the values are converted."""

    stored: Stored
    box: Box
    tensor: torch.Tensor


class ShardSource(Protocol):
    """Where the bytes of a checkpoint come from."""

    world_size: int
    layout: dict[str, Any]

    def trees(self, ranks: Sequence[int]) -> Iterator[bytes]: ...

    def sizes(self, ranks: Sequence[int]) -> list[int]: ...

    def expect(self, small: Iterable[Stored]) -> None:
        """Those of these that are small are about to be compared."""

    def read(self, reads: Sequence[Read]) -> None: ...

    def read_bytes(self, stored: Stored) -> memoryview: ...

    def same_bytes(self, first: Stored, second: Stored) -> bool: ...


class RankTree:
    """One rank's tree and table."""

    def __init__(self, saved: "StoredTree", rank: int, data: bytes) -> None:
        self.saved = saved
        self.rank = rank
        self.name = f"rank {rank}'s tree"
        self._own: dict[Any, Stored] = {}
        with values.parsing(self.name):
            document = json.loads(data)
            self._table = dict(enumerate(document["tensors"]))
            self.job = PlaceInJob(*map(operator.index, document["job"])) if "job" in document else None
            self.root = TreeNode(self, document["state"], 0)
        if not self.root.is_container or containers.is_sequence(self.root.kind):
            raise Corrupt(f"{self.name} is malformed: it is not a dict.")

    def stored(self, number: int) -> Stored:
        name, shape, place, device, distributed = self._table[number][:5]
        known, key = (self.saved.shared, place) if isinstance(place, str) else (self._own, number)
        if key not in known:
            schema.check_entry(self._table[number], self.saved.shards.layout)
            if isinstance(place, str):
                boxes = self.saved.shards.layout[place][2]
                pieces = tuple(StoredPiece(rank, at, Box(tuple(start), tuple(size))) for rank, at, start, size in boxes)
                label = "".join(place.partition("@")[1:])
            else:
                pieces, label = (StoredPiece(self.rank, place, Box.whole(shape)),), None
            form = self._table[number][5] if self._table[number][5:] else {}
            order, view = tuple(form.get("order", ())) or None, self._view(name, form.get("view"))
            known[key] = Stored(values.torch_dtype(name), tuple(shape), pieces, device, distributed, label, order, view)
        return known[key]

    def _view(self, dtype: str, view: Json) -> StoredView | None:
        if view is None:
            return None
        base, offset, stride = view
        if self._table[base][0] != dtype or self._table[base][5:]:
            raise ValueError("not a view of a plain buffer")
        return StoredView(self.stored(base), offset, tuple(stride))

    @functools.cached_property
    def bases(self) -> set[Stored]:
        """The tensors that others are views of."""
        with values.parsing(self.name):
            numbers = {entry[5]["view"][0] for entry in self._table.values() if entry[5:] and "view" in entry[5]}
            return set(map(self.stored, numbers))


class TreeNode:
    """A value in one rank's tree."""

    def __init__(self, tree: RankTree, json: Json, depth: int) -> None:
        """Call it under `values.parsing`."""
        self.tree = tree
        self.roles: dict[str, Json] = {}
        while isinstance(json, dict) and json["t"] in _ROLES:
            schema.check_role(json)
            self.roles[json["t"]], json = json, json["v"]
        self.json = json
        self.kind: str = json["t"] if isinstance(json, dict) else "plain"
        self.is_container = self.kind in _CONTAINERS
        self.stored = tree.stored(json["i"]) if isinstance(json, dict) and "i" in json else None
        # The same, unless those are the bytes of an array, a pickle or the like.
        self.tensor = self.stored if self.kind in ("tensor", "parameter") else None
        # A tensor subclass, or one rank's shard of a tensor. `inner` has the parts.
        self.is_made_of_parts = self.kind in ("subclass", "shard")
        self._depth = depth
        if depth > _DEEPEST:
            raise ValueError("nested too deep")
        if self.is_container:
            schema.check_container(json)
        elif self.is_made_of_parts:
            schema.check_made_of_parts(json)
        elif self.stored:
            schema.check_stored(json, self.stored.dtype, self.stored.shape)
        else:
            schema.check_plain(json)

    @functools.cached_property
    def children(self) -> dict[Hashable, "TreeNode"]:
        if not self.is_container:
            return {}
        allow = self.tree.saved.allow_pickle
        with values.parsing(self.tree.name):
            nodes = [TreeNode(self.tree, child, self._depth + 1) for child in self.json["v"]]
            with blaming("a key in the checkpoint"):
                keys = [values.decode(key, allow_pickle=allow) for key in self.json.get("k", range(len(nodes)))]
            return dict(zip(keys, nodes, strict=True))

    @property
    def is_dcps(self) -> bool:
        """Whether it was saved from a `DcpDict`."""
        return self.is_container and self.json.get("dcp") is True

    def child(self, key: Hashable) -> "TreeNode | None":
        return self.children.get(key) or (self.children.get(str(key)) if self.is_dcps else None)

    @property
    def metadata(self) -> "TreeNode | None":
        """A state dict's versions."""
        with values.parsing(self.tree.name):
            return TreeNode(self.tree, self.json["metadata"], self._depth + 1) if "metadata" in self.json else None

    @functools.cached_property
    def inner(self) -> "TreeNode":
        with values.parsing(self.tree.name):
            return TreeNode(self.tree, self.json["v"], self._depth + 1)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """If it is a tensor of any kind but a pickled one."""
        if self.is_made_of_parts:
            return tuple(self.json["shape"])
        return self.tensor.shape if self.tensor else None

    def walk(self) -> Iterator["TreeNode"]:
        yield self
        for child in [self.inner] if self.is_made_of_parts else self.children.values():
            yield from child.walk()

    @property
    def belongs_to_all(self) -> bool:
        """Whether it is a part of the job's state, such as a pipeline stage, and not a rank's private matter."""
        return any(
            node.roles.keys() - {"object"} or node.kind == "shard" or (node.stored and node.stored.label is not None)
            for node in self.walk()
        )

    def same_as(self, other: "TreeNode") -> bool:
        if self.kind != other.kind or self.children.keys() != other.children.keys():
            return False
        if self.is_container:
            return all(child.same_as(other.children[key]) for key, child in self.children.items())
        if self.is_made_of_parts:
            return {**self.json, "v": 0} == {**other.json, "v": 0} and self.inner.same_as(other.inner)
        if self.stored is None or other.stored is None:
            # Through text, where 1, 1.0 and True differ, as do 0.0 and -0.0.
            return repr(self.json) == repr(other.json)
        alike = {**self.json, "i": 0} == {**other.json, "i": 0}
        return alike and self.tree.saved.same_bytes(self.stored, other.stored)

    def __str__(self) -> str:
        if self.kind == "ndarray":
            return f"a {values.numpy_dtype(self.json['dtype'])} array of shape {list(self.json['shape'])}"
        if self.tensor:
            return f"a {self.tensor} tensor"
        if self.is_made_of_parts:
            return f"a {self.json['dtype']} {self.json['shape']} tensor of a subclass"
        return f"the value {self.json!r:.40}" if self.kind == "plain" else f"a {next(iter(self.roles), self.kind)}"


class StoredTree:
    """`rank` is whose tree counts as this process's own; `None` if the world size has changed."""

    def __init__(self, shards: ShardSource, rank: int | None, *, allow_pickle: bool) -> None:
        if rank is not None and not 0 <= rank < shards.world_size:
            raise NotFound(f"the checkpoint has no rank {rank}: it has ranks 0 to {shards.world_size - 1}.")
        self.shards = shards
        self.rank = rank
        self.allow_pickle = allow_pickle
        self.shared: dict[Any, Stored] = {}
        self._trees: dict[int, RankTree] = {}
        self._vouched: set[Stored] = set()
        self._claimed: Counter[int] = Counter()
        self._memory_left = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._refusals: dict[str, StateMismatch] | None = None

    def refuse(self, error: StateMismatch) -> None:
        """For a value that belongs to other ranks. It raises, unless within `refusing_together`."""
        if self._refusals is None:
            raise error
        self._refusals.setdefault(error.to_skip, error)

    def refusing_at_once(self) -> contextlib.AbstractContextManager[None]:
        return replacing(self, "_refusals", None)

    @contextlib.contextmanager
    def refusing_together(self) -> Iterator[None]:
        """Raises at its end, with one message that names all the values that were refused."""
        refusals: dict[str, StateMismatch] = {}
        try:
            with replacing(self, "_refusals", refusals):
                yield
        except CkptdError as error:
            # Any other mismatch may only follow from going on with a refused value.
            if not (refusals and isinstance(error, StateMismatch)):
                raise
        if keys := list(refusals):
            more = f" Nor does {text.listing(keys[1:])} fit these ranks, so in all: skip={keys!r}." * bool(keys[1:])
            raise StateMismatch(f"{refusals[keys[0]]}{more} Skip only in the launch that changes the ranks.")

    def tree(self, rank: int) -> RankTree:
        return self.trees([rank])[0]

    def trees(self, ranks: Sequence[int]) -> list[RankTree]:
        if missing := [rank for rank in ranks if rank not in self._trees]:
            for rank, data in zip(missing, self.shards.trees(missing), strict=True):
                self._trees[rank] = RankTree(self, rank, data)
        return [self._trees[rank] for rank in ranks]

    def vouch_for(self, stored: Stored, *, on_host: bool = False) -> None:
        """Before memory is taken for a tensor, check that the tensors claim no more bytes than the shards have."""
        if stored not in self._vouched:
            self._vouched.add(stored)
            pieces = [piece for piece in stored.pieces if piece.box.volume]
            for (rank, offset, box), room in zip(pieces, self.shards.sizes([p.rank for p in pieces]), strict=True):
                self._claimed[rank] += (size := box.volume * stored.dtype.itemsize)
                if max(offset + size, self._claimed[rank]) > room:
                    raise Corrupt(f"a {stored} tensor lies outside rank {rank}'s shard, or on top of another.")
        self._memory_left -= stored.nbytes * on_host
        if self._memory_left < 0:
            raise CkptdError(
                "the checkpoint is larger than this machine's memory. Load a part of it with keys=[...], "
                "or export it as safetensors."
            )

    @contextlib.contextmanager
    def for_a_moment(self) -> Iterator[None]:
        """The memory that is taken in this block does not add up with the rest."""
        before = self._memory_left
        yield
        self._memory_left = before

    def read_bytes(self, stored: Stored) -> memoryview:
        self.vouch_for(stored, on_host=True)
        return self.shards.read_bytes(stored)

    def same_bytes(self, first: Stored, second: Stored) -> bool:
        if first is second:
            return True
        for stored in (first, second):
            self.vouch_for(stored)
        return self.shards.same_bytes(first, second)

    def root(self) -> "Cursor":
        return Cursor(self, (), None if self.rank is None else self.tree(self.rank).root, None)


class Cursor:
    """One key path, in the trees of all ranks."""

    def __init__(self, saved: StoredTree, path: Path, own: TreeNode | None, parent: "Cursor | None") -> None:
        self.saved = saved
        self.path = path
        self.own = own
        self._parent = parent
        self._outer: Cursor | None = None
        # Set where the live value is `Replicated`.
        self.take_first: bool = parent is not None and parent.take_first

    def child(self, key: Hashable) -> "Cursor":
        return Cursor(self.saved, (*self.path, key), self.own.child(key) if self.own else None, self)

    @functools.cached_property
    def everyone(self) -> list[TreeNode]:
        """The nodes of all ranks that have one here. This reads their trees."""
        if self._outer:
            return [node.inner for node in self._outer.everyone if node.is_made_of_parts]
        if self._parent is None:
            return [tree.root for tree in self.saved.trees(range(self.saved.shards.world_size))]
        found = (node.child(self.path[-1]) for node in self._parent.everyone)
        return [node for node in found if node]

    @property
    def exists(self) -> bool:
        return bool(self.own or self.everyone)

    @property
    def sample(self) -> TreeNode:
        """A node to tell the kind of value by. `agreed` gives the one to read."""
        return self.own or self.everyone[0]

    def inside(self) -> "Cursor":
        """The parts of a subclass, which have no key of their own."""
        cursor = Cursor(self.saved, self.path, self.own.inner if self.own else None, self._parent)
        cursor.take_first = self.is_replicated
        cursor._outer = self
        return cursor

    def within(self, role: str) -> bool:
        return role in self.sample.roles or (self._parent is not None and self._parent.within(role))

    @property
    def is_replicated(self) -> bool:
        """Whether the save or the restore has given its word that any rank's value will do."""
        return self.take_first or self.within("replicated")

    def lineage(self) -> list["Cursor"]:
        """The cursors from the root down to this one."""
        return [*(self._parent.lineage() if self._parent else ()), self]

    def child_keys(self) -> list[Hashable]:
        nodes = [self.own] if self.own else self.everyone
        return list(dict.fromkeys(key for node in nodes for key in node.children))

    def agreed(self, *, trust_own: bool = True) -> TreeNode:
        """This rank's own value, or else the one that all who saved it have in common."""
        if self.own and trust_own:
            return self.own
        first, *others = self.everyone
        if self.is_replicated:
            return first
        if len(distinct := dict.fromkeys(node.stored for node in self.everyone if node.stored)) > 1:
            self.saved.shards.expect(distinct)
        if odd := next((other for other in others if not first.same_as(other)), None):
            self.saved.refuse(self.differs(first, odd))
        return first

    def check_shape_agreed(self) -> None:
        """For a container that is made anew: ranks may differ only in which parts of the whole job they hold."""
        if self.own or self.is_replicated:
            return
        first, *others = self.everyone
        in_parts = self._parent is None or self.within("module") or self.within("optimizer")
        for other in others:
            odd = [(first.children | other.children)[key] for key in first.children.keys() ^ other.children.keys()]
            mergeable = not containers.is_sequence(first.kind) and (in_parts or all(n.belongs_to_all for n in odd))
            if first.kind != other.kind or (odd and not mergeable):
                raise self.differs(first, other)

    def differs(self, first: TreeNode, other: TreeNode) -> StateMismatch:
        whole = next((c for c in self.lineage() if "object" in c.sample.roles), self)
        return of_other_ranks(
            show(whole.path),
            f"{show(self.path)} was saved per rank, and differs between ranks {first.tree.rank} and {other.tree.rank} "
            f"of {self.saved.shards.world_size}, so there is no one value for this layout. "
            f"Pass skip=[{show(whole.path)!r}] to keep the current one, or restore into ckptd.Replicated(...) "
            "to take the first rank's.",
        )
