"""The ranks that save together, their key-value store, and a cheap collective."""

import contextlib
import dataclasses
import os
import pickle
import weakref
from collections.abc import Iterator
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist

from .._exceptions import CkptdError, Unavailable
from .._settings import GroupChoice

# As text, since some builds of torch lack it.
Store: TypeAlias = "torch._C._distributed_c10d.Store"
T = TypeVar("T")
# The bytes that `gather` has for each rank's value.
_ROOM = 1024


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def _exists(group: "dist.ProcessGroup | None") -> bool:
    return group in dist.distributed_c10d._world.pg_map


@dataclasses.dataclass(frozen=True)
class Group:
    rank: int
    # The members' ranks in the default group, which is how DDP and device meshes name them.
    members: tuple[int, ...]
    store: "Store | None" = None
    # The process group that it describes. A weak reference, so that the user can still destroy that.
    source: "weakref.ref[dist.ProcessGroup] | None" = dataclasses.field(default=None, compare=False)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_outdated(self) -> bool:
        """Whether another process group has been made since. With none at all, the ranks are still who they were."""
        return _is_running() and not (self.source and _exists(self.source()))

    def without_store(self) -> "Group":
        """For whatever outlasts a call. While its store is kept, a new process group can't listen on the same port."""
        return dataclasses.replace(self, store=None)

    def gather(self, value: T) -> list[T]:
        """Return each rank's value. A small one takes one collective, where `all_gather_object` takes two."""
        if self.size == 1 or not self.source:
            return [value] * self.size
        data, group = pickle.dumps(value), self.source()
        # A pickle never begins with a zero, and has its own end.
        own = bytearray(data.ljust(_ROOM, b"\0") if len(data) <= _ROOM else _ROOM)
        device = dist.distributed_c10d._get_object_coll_device(group)
        everyone = torch.empty(self.size, _ROOM, dtype=torch.uint8, device=device)
        dist.all_gather(list(everyone), torch.frombuffer(own, dtype=torch.uint8).to(device), group)
        if (rows := everyone.cpu().numpy())[:, 0].all():
            return [pickle.loads(row.tobytes()) for row in rows]
        values = [value] * self.size
        dist.all_gather_object(values, value, group)
        return values

    @classmethod
    def of(cls, process_group: GroupChoice) -> "Group":
        if not _is_running():
            size = os.environ.get("WORLD_SIZE", "").strip()
            if size.isdigit() and int(size) > 1 and process_group != "local":
                raise CkptdError(
                    f"WORLD_SIZE is {size}, but there is no process group. Call "
                    'torch.distributed.init_process_group() first, or pass process_group="local".'
                )
            return cls(0, (0,))
        default = dist.distributed_c10d._get_default_group()
        if isinstance(process_group, str):
            return cls(0, (dist.get_rank(),), source=weakref.ref(default))
        if not _exists(group := process_group or default):
            raise CkptdError("this Checkpointer's process_group has been destroyed. Make a new one with the new group.")
        members = tuple(dist.get_process_group_ranks(group))
        store = dist.distributed_c10d._get_process_group_store(group) if len(members) > 1 else None
        return cls(dist.get_rank(group), members, store, weakref.ref(group))

    @classmethod
    def alone(cls, process_group: GroupChoice) -> "Group":
        """This rank in its place in the group, if there is one, but with no way to the others."""
        return cls.of(process_group).without_store() if _is_running() else cls(0, (0,))


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise Unavailable(f"torch.distributed's store is gone; has rank 0 or the launcher ended? {error}") from None
