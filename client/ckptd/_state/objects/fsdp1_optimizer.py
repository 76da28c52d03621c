"""The optimizer of an FSDP1 module, by the names and shapes of the parameters before they were flattened."""

from collections.abc import Hashable
from typing import Any

import torch

from ..tree.layout import ReplicaRanks
from .fsdp1 import Original, split_entry
from .optimizer import ParameterNames, parameters_of


def unflattened_groups(optimizer: torch.optim.Optimizer, names: ParameterNames) -> list[list[Any]]:
    """Each group's parameters, with the `Original`s in place of FSDP1's own, as an unwrapped model orders them."""
    groups = []
    for group in optimizer.param_groups:
        members = [member for parameter in group["params"] for member in names.originals(parameter) or [parameter]]
        is_flat = any(isinstance(member, Original) and member.optimized is member.flat for member in members)
        groups.append(sorted(members, key=names.position) if is_flat else members)
    return groups


def named_state(
    optimizer: torch.optim.Optimizer, names: ParameterNames
) -> tuple[dict[str, Any], dict[Hashable, ReplicaRanks | None], list[list[Hashable]]] | None:
    """This rank's part of the state dict, who has copies of each entry, and all of each group's names.

    `None` if the state can't be told apart by parameter, as with one that is quantized in blocks.
    """
    saved, groups = optimizer.state_dict(), unflattened_groups(optimizer, names)
    if saved.keys() != {"state", "param_groups"}:
        return None
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    entries = {
        id(parameter): saved["state"].get(n) for n, parameter in zip(numbers, parameters_of(optimizer), strict=True)
    }
    members = [member for group in groups for member in group]
    replicas = names.describe(members)
    key_of = dict(zip(map(id, members), replicas, strict=True))
    state, elsewhere = {}, set()
    for member in members:
        key, is_original = key_of[id(member)], isinstance(member, Original)
        if is_original and not member.is_stepped_here:
            # Left off this rank's list, it is looked for in the other ranks' trees.
            elsewhere.add(key)
        elif entry := entries[id(member.optimized if is_original else member)]:
            state[key] = split_entry(entry, member) if is_original else entry
    if any(entry is None for entry in state.values()):
        return None
    order = [[key_of[id(member)] for member in group] for group in groups]
    listed = [
        {name: value for name, value in group.items() if name != "param_names"}
        | {"params": [key for key in keys if key not in elsewhere]}
        for group, keys in zip(saved["param_groups"], order, strict=True)
    ]
    return {"state": state, "param_groups": listed}, replicas, order
