"""Reads a checkpoint's tensors whole, in one process: all into a new tree, or a few at a time."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, cast

import torch

from ckptd_proto.v1 import sidecar_pb2 as pb

from .. import _interrupts
from .._exceptions import NotFound, StateMismatch
from .._state.objects import subclasses
from .._state.restore.merged import MergedTreeBuilder, name_below
from .._state.tree import casting
from .._state.tree.paths import Prefixes, show
from .._state.tree.saved import Cursor, StoredTree
from .fallback import Fallback
from .run_client import RunClient

# Enough to keep a store's connections busy.
_BATCH_BYTES = 128 << 20

Named = tuple[str, torch.Tensor]


def load_tree(
    run: RunClient, id: str, guide: pb.Contact | None = None, *, keys: list[str] | None, rank: int, keeps_forms: bool
) -> tuple[dict[Any, Any], frozenset[str]]:
    """Return the tree, and the top-level keys that it lacks or has only a part of."""
    with run.open(id, guide=guide) as reader:
        builder = MergedTreeBuilder(StoredTree(reader, rank, allow_pickle=run.allow_pickle))
        builder.keeps_forms = keeps_forms
        tree = builder.value(builder.saved.root()) if keys is None else builder.select(Prefixes("keys", keys))
        reader.read(builder.reads)
        saved = () if keys is None else map(str, builder.keys(builder.saved.root()))
        return tree, frozenset(saved).difference(key.strip("/") for key in keys or ())


def _leaves_at(builder: MergedTreeBuilder, key: str) -> list[tuple[str, Cursor]]:
    """A key such as "model/blocks.0" names a part of a state dict, and gives the names that the part has for itself."""
    try:
        top, prefix = builder.find(key), ""
    except NotFound:
        parent, _, part = key.strip("/").rpartition("/")
        top, prefix = builder.find(parent), part + "."
        if not (top.sample.is_container and any(str(name).startswith(prefix) for name in builder.keys(top))):
            raise
    named = ((name_below(top, leaf), leaf) for leaf in builder.leaves(top))
    return [(name.removeprefix(prefix), leaf) for name, leaf in named if name.startswith(prefix)]


def _tensors_at(saved: StoredTree, key: str, *, is_rank_chosen: bool) -> list[tuple[str, Cursor]]:
    builder = MergedTreeBuilder(saved)
    found = [(name, leaf) for name, leaf in _leaves_at(builder, key) if leaf.sample.shape is not None]
    if not found:
        raise NotFound(f"{key.strip('/') or 'the checkpoint'} has no tensors. Choose another key.")
    for _, leaf in () if is_rank_chosen else found:
        # Never one pipeline stage's layer in place of another's of the same name.
        try:
            if leaf.sample.kind != "shard":
                leaf.agreed(trust_own=False)
        except StateMismatch:
            raise StateMismatch(
                f"{show(leaf.path)} differs between the ranks that saved it. Choose one, as with rank=0."
            ) from None
    return found


def _batches(leaves: Sequence[tuple[str, Cursor]]) -> Iterator[list[tuple[str, Cursor]]]:
    batch: list[tuple[str, Cursor]] = []
    size = 0
    for name, leaf in leaves:
        nbytes = leaf.sample.stored.nbytes if leaf.sample.stored else 2 * torch.Size(leaf.sample.shape or ()).numel()
        if batch and size + nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append((name, leaf))
        size += nbytes
    yield batch


@_interrupts.deferring
def _read(saved: StoredTree, batch: Sequence[tuple[str, Cursor]]) -> list[Named]:
    builder = MergedTreeBuilder(saved)
    with saved.for_a_moment():
        made = [(name, builder.value(leaf)) for name, leaf in batch]
    saved.shards.read(builder.reads)
    return made


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype | None, kept: Container[str]) -> Named:
    if subclasses.is_subclass(tensor):
        return name, tensor
    return name, casting.cast(tensor.detach(), None if name in kept else dtype, name)


def _stream(run: RunClient, ref: str, key: str, dtype: torch.dtype | None, rank: int | None) -> Iterator[Named | None]:
    with contextlib.ExitStack() as stack:

        def open(id: str) -> tuple[StoredTree, list[tuple[str, Cursor]]]:
            stack.close()
            saved = StoredTree(stack.enter_context(run.open(id)), rank or 0, allow_pickle=run.allow_pickle)
            return saved, _tensors_at(saved, key, is_rank_chosen=rank is not None)

        saved, leaves = Fallback(run, ref).first_to_work(open)[1]
        kept = casting.of_quantization(dict(leaves)) if dtype else ()
        yield None
        for batch in _batches(leaves):
            # Each is let go of as it is handed over.
            made = _read(saved, batch)[::-1]
            while made:
                yield _cast(*made.pop(), dtype, kept)


def tensors(run: RunClient, ref: str, key: str, dtype: torch.dtype | None, rank: int | None) -> Iterator[Named]:
    """The checkpoint is open when this returns, so a wrong ref or key raises here, and `ref` can't move any more."""
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1)):
        raise ValueError(f"dtype must be a float of 16 bits or more, such as torch.bfloat16, not {dtype!r}.")
    if not isinstance(key, str):
        raise ValueError(f"key must be one key path, such as 'model', not {key!r}.")
    stream = _stream(run, ref, key, dtype, rank)
    next(stream)
    return cast(Iterator[Named], stream)
