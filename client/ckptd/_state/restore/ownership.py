"""Refuses to give a process a place in the data, or generators, that belong to another rank or number of ranks.

That all ranks saved the same value proves nothing: each of two has taken 8 samples, and one alone must skip 16.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ..._exceptions import StateMismatch, of_other_ranks
from ..objects import rng
from ..tree.layout import PlaceInJob
from ..tree.paths import Path, Prefixes, show
from ..tree.saved import Cursor, TreeNode
from . import state_dicts

_OF_THE_JOB = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
_MISPLACED = "Its place in the data would make this job skip or repeat samples"
_CARRIED = "Other ranks can go on only from a StatefulDataLoader over a DistributedSampler that is itself in the state"
_AT_START = "at the start of its epoch"


def _is_loader(live: object) -> bool:
    """Whether it is a loader, a sampler, a dataset or an iterator."""
    if isinstance(live, Mapping):
        return state_dicts.is_loaders(live)
    gives_data = isinstance(live, Iterable | torch.utils.data.Dataset) or hasattr(type(live), "__next__")
    return gives_data and not isinstance(live, (torch.nn.Module, *_OF_THE_JOB))


def _has_weights(saved: TreeNode) -> bool:
    """As an average of the model has, or an object that gathers the state dicts of the model and its optimizer."""
    tensors = (node.stored for node in saved.walk() if node.stored)
    return saved.belongs_to_all or any(tensor.dtype.is_floating_point and tensor.shape for tensor in tensors)


def _count(ranks: int) -> str:
    return "one process" if ranks == 1 else f"{ranks} ranks"


def _change(cursor: Cursor) -> tuple[str, bool]:
    """Say how the processes that restore a value differ from those that saved it, or "" if they don't.

    With that comes whether the value is borrowed from another process, which alone has saved.
    """
    now, size, is_resized = PlaceInJob.here(), cursor.saved.shards.world_size, cursor.saved.rank is None
    # Earlier releases did not record it.
    then = cursor.sample.tree.job or (PlaceInJob(0, size) if is_resized else now)
    is_borrowed = size == 1 and now.size > 1 and then.rank != now.rank
    if not (is_resized or is_borrowed or then.size != now.size):
        return "", False
    who = f"rank {then.rank} alone" if size == 1 < then.size else _count(size)
    who += f" in a job of {then.size}" * (then.size not in (size, now.size))
    here = f"rank {now.rank} of {now.size}" if now.size > 1 else _count(1)
    return f"was saved by {who}, and this is {here}", is_borrowed


def _containers(path: Path, node: TreeNode, skip: Prefixes) -> Iterator[tuple[Path, TreeNode]]:
    yield path, node
    for key, child in node.children.items():
        if (child.is_container or child.roles) and not skip.cover((*path, key)):
            yield from _containers((*path, key), child, skip)


def _is_of_the_job(live: Any, cursor: Cursor) -> bool:
    """Whether an object's state is known to mean the same on any number of ranks."""
    # Other libraries' schedulers have no base class in common.
    if isinstance(live, _OF_THE_JOB) or isinstance(getattr(live, "optimizer", None), torch.optim.Optimizer):
        return True
    saved = cursor.sample
    is_empty = saved.is_container and not saved.children
    return is_empty or cursor.within("replicated") or _has_weights(saved)


def misplaced_loader(cursor: Cursor) -> str | None:
    """What is wrong, if this is the state dict of one of torchdata's loaders and does not fit this process."""
    if state_dicts.is_loaders(cursor.sample.children) and (change := _change(cursor)[0]):
        return f"{show(cursor.path)} {change}. {_MISPLACED}"
    return None


def check(live: Any, cursor: Cursor, skip: Prefixes) -> None:
    """`live` is an object with a state dict, or a plain value that the saved one is to replace."""
    change, is_borrowed = ("", False) if cursor.take_first else _change(cursor)
    if not change:
        return
    saved, is_object = cursor.sample, rng.stateful(live) is not None
    for path, node in _containers(cursor.path, saved, skip):
        # Even at an epoch's end, a sampler keeps its count, and would skip that many samples of the next.
        if state_dicts.is_loaders(node.children) or (node is saved and is_object and _is_loader(live)):
            raise _refusal(path, f"{change}. {_MISPLACED}. {_CARRIED}", _AT_START, may_share=False)
        is_generator = state_dicts.is_rngs(node.children) or "class" in node.roles.get("object", {})
        if is_borrowed and (is_generator or (node is saved and rng.generator_kind(live))):
            raise _refusal(path, f"{change}, so they would draw the same random numbers", "as the script seeded it")
    if cursor.saved.rank is None and is_object and not _is_of_the_job(live, cursor):
        doubt = f"ckptd can't tell whether a {type(live).__name__} depends on the number of ranks, as a loader does"
        raise _refusal(cursor.path, f"{change}. {doubt}", "as it is")


def misplaced(cursor: Cursor, problem: str) -> StateMismatch:
    """For a loader that would go on if it were not for this problem."""
    return _refusal(cursor.path, f"{problem}. On these ranks, {_MISPLACED.lower()}", _AT_START, may_share=False)


def _refusal(path: Path, problem: str, kept: str, *, may_share: bool = True) -> StateMismatch:
    where = show(path)
    share = " If the first rank's value is right for every rank, restore into ckptd.Replicated(...)." * may_share
    return of_other_ranks(where, f"{where} {problem}. Pass skip=[{where!r}] to leave it {kept}.{share}")
