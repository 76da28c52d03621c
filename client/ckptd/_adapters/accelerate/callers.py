"""Under DDP, a script may call `save_state` on rank 0 alone. This finds out, for each call, who calls.

All ranks begin the same collectives in the same order. So one that has begun a collective which a caller has not, or
that has ended, will never come to that call. A thread says so, as the rank itself may be blocked in the collective.
"""

import contextlib
import json
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from ckptd.adapter import Folders

from ..._log import log

# Between a thread's looks. With more ranks each looks less often, as one answer is enough.
_SECONDS_FOR_EACH_RANK, _MOST_SECONDS = 0.01, 1.0


def _collectives() -> dict[str, int]:
    """How many this rank has begun, in each process group whose backend counts them."""
    counts: dict[str, int] = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(RuntimeError):
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def _is_past(counts: dict[str, int], callers: dict[str, int]) -> bool:
    return any(counts.get(name, 0) > count for name, count in callers.items())


class Callers:
    """Every rank of a job of several makes one, which lasts as long as `owner` does.

    Rank 0 puts each of its calls in torch.distributed's store, and decides it.
    """

    def __init__(self, folders: Folders, owner: object) -> None:
        self._folders, connector = folders, folders.connector
        self._rank, self._others, self._timeout = dist.get_rank(), dist.get_world_size() - 1, connector.timeout
        self._pause = min(_SECONDS_FOR_EACH_RANK * (self._others + 1), _MOST_SECONDS)
        self._calls = 0
        self._was_alone = False
        # The store outlives a restart under torchrun.
        prefix = f"ckptd/callers/{connector.from_rank_0(lambda: secrets.token_hex(8))}"
        self._store: Any = PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        for key, value in (("call", {"id": 0, "all": False}), ("absent from", 0), ("collectives", {})):
            self._store.compare_set(key, "", json.dumps(value))
        self._ended = threading.Event()
        # It is no daemon, so that Python waits for it to tell the others that this rank has ended.
        watched = weakref.ref(owner), weakref.ref(dist.group.WORLD)
        threading.Thread(target=self._answer, args=watched, name="ckptd-callers").start()

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(key))

    def _set(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def _has_any_ended(self) -> bool:
        return bool(self._store.check(["ended"]))

    def _answer(self, owner: Any, group: Any) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._ended.wait(self._pause) and not self._has_any_ended():
                if not (threading.main_thread().is_alive() and owner() and group() is dist.group.WORLD):
                    break
                if self._rank == 0:
                    self._set("collectives", _collectives())
                elif (call := self._get("call"))["all"] is None and _is_past(_collectives(), call["collectives"]):
                    self._set("absent from", call["id"])
            self._set("ended", True)
            # Rank 0 may be the store's host, and the other threads must stop looking before it goes.
            time.sleep(0 if self._rank else 2 * self._pause)

    def end(self) -> None:
        """This rank will take part in no more collectives."""
        self._ended.set()

    def _looks(self) -> Iterator[None]:
        """The time limit only catches a rank that waits for the caller in some way of its own."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < self._timeout:
            yield
            time.sleep(min(self._others * 0.0002 + waited / 10, self._pause))
        log.warning("a rank has neither come to a call nor gone on in %g s, so it counts as absent", self._timeout)

    def takes_part(self, name: str) -> bool:
        """Whether this rank is to save to the run: with all others, or as rank 0 alone. `name` tells calls apart."""
        are_all, was_alone = False, False
        # After that, the store may be gone.
        if not self._ended.is_set() and dist.is_initialized():
            are_all, was_alone = self._join(name) if self._rank else self._decide(name)
        if are_all and was_alone:
            self._folders.rejoin()
        elif not are_all and self._rank == 0:
            self._folders.connector.act_alone()
        return are_all or self._rank == 0

    def _decide(self, name: str) -> tuple[bool, bool]:
        """Whether all ranks call, and whether rank 0 was alone in its call before."""
        self._store.delete_key(f"here/{self._calls}")
        self._calls, are_all, was_alone = self._calls + 1, False, self._was_alone
        call = {"id": self._calls, "name": name, "collectives": _collectives(), "was_alone": was_alone}
        self._set("call", call | {"all": None})
        for _ in self._looks():
            are_all = self._store.add(f"here/{self._calls}", 0) == self._others
            if are_all or self._get("absent from") == self._calls or self._has_any_ended():
                break
        self._set("call", call | {"all": are_all})
        self._was_alone = not are_all
        return are_all, was_alone

    def _join(self, name: str) -> tuple[bool, bool]:
        joined, own = None, _collectives()
        for _ in self._looks():
            if (call := self._get("call"))["id"] == joined:
                if call["all"] is not None:
                    return call["all"], call["was_alone"]
            elif joined or self._has_any_ended() or _is_past(self._get("collectives"), own):
                break
            elif call["all"] is None and call["name"] == name:
                self._store.add(f"here/{(joined := call['id'])}", 1)
            elif call["all"] is None:
                # Rank 0 saves elsewhere first, such as to `best`, and may yet come to this call.
                self._set("absent from", call["id"])
        return False, False
