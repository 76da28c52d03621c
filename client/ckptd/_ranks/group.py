"""The ranks that save together, and their key-value store."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import torch.distributed as dist

from .._exceptions import CkptdError, Unavailable

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# A Checkpointer's `process_group`.
GroupChoice: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"


@dataclass(frozen=True)
class Group:
    rank: int
    # The members' ranks in the default group, which is how DDP and device meshes name them.
    members: tuple[int, ...]
    store: "Store | None" = None

    @property
    def size(self) -> int:
        return len(self.members)

    @classmethod
    def of(cls, process_group: "GroupChoice") -> "Group":
        running = dist.is_available() and dist.is_initialized()
        if isinstance(process_group, str):
            return cls(0, (dist.get_rank() if running else 0,))
        if not running:
            if (size := os.environ.get("WORLD_SIZE", "").strip()).isdigit() and int(size) > 1:
                raise CkptdError(
                    f"WORLD_SIZE is {size}, but there is no process group. Call "
                    'torch.distributed.init_process_group() first, or pass process_group="local".'
                )
            return cls(0, (0,))
        group = process_group or dist.distributed_c10d._get_default_group()
        members = tuple(dist.get_process_group_ranks(group))
        store = dist.distributed_c10d._get_process_group_store(group) if len(members) > 1 else None
        return cls(dist.get_rank(group), members, store)

    @classmethod
    def alone(cls, process_group: "GroupChoice") -> "Group":
        """This rank in its place in the group, if there is one, but with no way to the others."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(0, (0,))
        return dataclasses.replace(cls.of(process_group), store=None)


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise Unavailable(f"torch.distributed's store is gone; has rank 0 or the launcher ended? {error}") from None
