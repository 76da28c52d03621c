"""Tells the lists and deques that are collections of data, such as a replay buffer, from a fixed set of tensors."""

import collections
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ..._models import Replicated
from ..objects import rng
from ..tree import containers
from ..tree.flat import identity, is_dense
from ..tree.saved import Cursor, TreeNode
from ..tree.sharded import Sharded
from .state_dicts import is_alias


def _is_data(leaf: Any, *, may_be_alias: bool) -> bool:
    """Whether nothing is lost if a new value takes its place."""
    if not isinstance(leaf, torch.Tensor):
        return not isinstance(leaf, Replicated | Sharded) and rng.stateful(leaf) is None
    if type(leaf) is not torch.Tensor or not is_dense(leaf) or (leaf.requires_grad and leaf.is_leaf):
        return False
    # As `parameter.data` is. A slice of a batch has a base.
    return may_be_alias or leaf._base is not None or not is_alias(leaf)


def _fits(live: Any, saved: TreeNode, seen: set[Hashable]) -> bool:
    if type(live) in containers.KINDS:
        items = containers.items(live)
        return items.keys() == saved.children.keys() and all(_fits(items[k], saved.children[k], seen) for k in items)
    if isinstance(live, np.ndarray):
        key: Hashable = id(live)
        fits = saved.kind == "ndarray" and tuple(saved.json["shape"]) == live.shape
    elif isinstance(live, torch.Tensor):
        key = identity(live) if is_dense(live) else id(live)
        fits = saved.shape == live.shape and not (saved.stored and saved.stored.dtype != live.dtype)
    else:
        return True
    # A stack of frames starts with one frame in every place.
    fits = fits and key not in seen
    seen.add(key)
    return fits


def is_replaced(live: Any, cursor: Cursor) -> bool:
    """Whether the saved items take the place of the live ones, and are not read into them."""
    is_deque = type(live) is collections.deque
    if not (is_deque or type(live) is list) or cursor.sample.kind != containers.KINDS[type(live)]:
        return False
    if _fits(live, cursor.sample, set()) if is_deque else len(live) == len(cursor.child_keys()):
        return False
    return all(_is_data(leaf, may_be_alias=is_deque) for leaf in containers.leaves(live))
