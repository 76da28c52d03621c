"""Under DDP, many scripts call `save_state` on the main process alone. Nothing tells that but to wait and see."""

import datetime
import logging
import secrets
import time

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from ckptd import Timeout

log = logging.getLogger("ckptd")

# DDP keeps the ranks within a step of each other. To be wrong costs speed, and the other ranks' generators.
_PATIENCE = 5.0


class Callers:
    """Every rank makes one."""

    def __init__(self, timeout: float) -> None:
        # torchrun's store outlives a restart.
        dist.broadcast_object_list(launch := [secrets.token_hex(8)], src=0)
        self._store = PrefixStore(f"ckptd/save_state/{launch[0]}", dist.distributed_c10d._get_default_store())
        self._timeout = timeout
        self._calls = 0
        self._is_alone = False
        self._last_keys: tuple[str, ...] = ()

    def are_all_here(self, name: str) -> bool:
        """For the folder of this name. Once rank 0 has been alone, it saves alone from then on, and never waits."""
        if not self._is_alone:
            self._calls += 1
            keys = f"{self._calls}/here/{name}", f"{self._calls}/all"
            self._is_alone = not (self._decide(*keys) if dist.get_rank() == 0 else self._ask(*keys))
        return not self._is_alone

    def _ask(self, count: str, answer: str) -> bool:
        self._store.add(count, 1)
        try:
            self._store.wait([answer], datetime.timedelta(seconds=self._timeout))
        except dist.DistStoreError:
            raise Timeout(f"rank 0 has not called save_state() within {self._timeout:g} s of this rank.") from None
        return self._store.get(answer) == b"yes"

    def _decide(self, count: str, answer: str) -> bool:
        began, others = time.monotonic(), dist.get_world_size() - 1
        while not (are_here := self._store.add(count, 0) == others):
            if (waited := time.monotonic() - began) > _PATIENCE:
                log.warning(
                    "not every rank calls save_state(), so rank 0 copies everything by itself from now on. Call it "
                    "on all ranks to share that out, and to have their random generators saved."
                )
                break
            time.sleep(0.0002 + waited / 10)
        self._store.set(answer, "yes" if are_here else "no")
        for key in self._last_keys if are_here else ():
            self._store.delete_key(key)
        self._last_keys = count, answer
        return are_here
