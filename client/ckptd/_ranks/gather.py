"""`all_gather_object` takes two collectives, as it first asks for the sizes. In a save call, one is enough."""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_ROOM = 1024


def gather(value: T, group: Any) -> list[T]:
    data, size = pickle.dumps(value), dist.get_world_size(group)
    # A pickle never begins with a zero, and has its own end.
    own = bytearray(data.ljust(_ROOM, b"\0") if len(data) <= _ROOM else _ROOM)
    device = dist.distributed_c10d._get_object_coll_device(group)
    everyone = torch.empty(size, _ROOM, dtype=torch.uint8, device=device)
    dist.all_gather(list(everyone), torch.frombuffer(own, dtype=torch.uint8).to(device), group)
    if (rows := everyone.cpu().numpy())[:, 0].all():
        return [pickle.loads(row.tobytes()) for row in rows]
    values = [value] * size
    dist.all_gather_object(values, value, group)
    return values
