"""Measures what this node reaches with a store, through the engine that a sidecar's flushes and restores use."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ckptd_common import memory_file, names, text
from ckptd_common.limits import MAX_CHUNK

from .. import host
from ..buffer import tiers
from ..core import records
from ..core.models import Finding
from ..core.records import Chunk, Pack, StoredChunk
from ..repository.upload import PACK_BYTES, crc32_of
from ..stores import Store
from ..stores.metered import Meter
from ..transfer.allowance import Allowance
from ..transfer.bulk_socket import Contexts
from ..transfer.engine import Engine
from ..transfer.gate import Turn
from ..transfer.kinds import GetRange, PutPack
from ..transfer.together import cancel_all, wait_for_all
from . import stall

# Without a checkpoint's size it only takes a quick look. With one, it goes on for this long each way at most.
_QUICK_BYTES, _MOST_BYTES = 64 << 20, 32 << 30
_SECONDS = 8.0
_ATTEMPT = "000001-00000000"


class Goal(NamedTuple):
    allowance: Allowance
    checkpoint_size: int | None
    # After SIGTERM a flush ends with whichever of these comes first.
    drain_timeout: float
    grace_period: float | None
    # Set if the checkpoint would be written through.
    window: int | None


class _Reached(NamedTuple):
    size: int
    seconds: float
    connections: int

    @property
    def rate(self) -> float:
        return self.size / self.seconds

    def __str__(self) -> str:
        return f"{text.size(self.rate)}/s on {text.count(self.connections, 'connection')}"


class _Way:
    """The transfers of one direction."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._tasks: list[asyncio.Task[None]] = []
        self._size = self._running = self._connections = 0
        self._has_failed = False

    @property
    def goes_on(self) -> bool:
        return not self._has_failed and time.monotonic() - self._began < _SECONDS

    def start(self, turn: Turn, size: int, work: Coroutine[Any, Any, None]) -> None:
        self._size, self._running = self._size + size, self._running + 1
        self._connections = max(self._connections, self._running)
        self._tasks.append(task := turn.last_for(work))
        task.add_done_callback(self._note_end)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._running -= 1
        self._has_failed |= task.cancelled() or task.exception() is not None

    async def end(self) -> _Reached:
        await wait_for_all(self._tasks)
        return _Reached(self._size, time.monotonic() - self._began, self._connections)

    async def cancel(self) -> None:
        await cancel_all(self._tasks)


class _Trial:
    """Sends one chunk of random bytes again and again, and reads it back."""

    def __init__(self, engine: Engine, run: str, fd: int) -> None:
        self._engine = engine
        self._run = run
        self._fd = fd
        self._packs: list[Pack] = []
        os.write(fd, data := os.urandom(MAX_CHUNK))
        self._chunk, self._crc = Chunk(MAX_CHUNK, records.digest(data), 0), zlib_ng.crc32(data)

    async def _put(self, transfer: PutPack, turn: Turn) -> None:
        self._packs.append((await self._engine.upload(transfer, self._fd, turn))[self._chunk.digest].pack)

    async def upload(self, way: _Way, left: int) -> None:
        largest = max(MAX_CHUNK, min(PACK_BYTES, left // 16))
        for number in itertools.count():
            if left <= 0 or not way.goes_on:
                return
            count = math.ceil(min(self._engine.pack_bytes(left), largest, left) / MAX_CHUNK)
            crc = crc32_of([(self._crc, MAX_CHUNK)] * count)
            id = str(names.CheckpointId(_ATTEMPT, number, 0))
            transfer = PutPack(self._run, id, "test data", (self._chunk,) * count, (0,) * count, crc, False)
            turn = await self._engine.turn(transfer)
            way.start(turn, transfer.size, self._put(transfer, turn))
            left -= transfer.size

    def _ranges(self) -> Iterator[GetRange]:
        for pack in self._packs:
            offsets = range(0, pack.size, MAX_CHUNK)
            chunks = [StoredChunk(MAX_CHUNK, self._chunk.digest, 0, at, MAX_CHUNK, records.RAW) for at in offsets]
            while some := chunks[: self._engine.range_bytes // MAX_CHUNK]:
                del chunks[: len(some)]
                yield GetRange(self._run, pack.name, tuple(some), "test data", 0)

    async def download(self, way: _Way) -> None:
        os.ftruncate(self._fd, PACK_BYTES)
        for transfer in itertools.takewhile(lambda _: way.goes_on, self._ranges()):
            turn = await self._engine.turn(transfer)
            way.start(turn, transfer.size, self._engine.download(transfer, self._fd, turn))


async def _measure(store: Store, run: str, allowance: Allowance, size: int) -> tuple[_Reached, _Reached, int]:
    """Up, down, and the number of worker processes."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, fd := memory_file.create("doctor"))
        engine = Engine(store, Meter(), allowance, Contexts())
        stack.push_async_callback(engine.workers.close)
        trial = _Trial(engine, run, fd)
        await engine.workers.await_ready(size)
        stack.push_async_callback((uploads := _Way()).cancel)
        await trial.upload(uploads, size)
        up = await uploads.end()
        stack.push_async_callback((downloads := _Way()).cancel)
        await trial.download(downloads)
        return up, await downloads.end(), len(engine.workers.ready)


def _remedy(goal: Goal, up: _Reached, seconds: float) -> str:
    allowance, enough = goal.allowance, math.ceil(1.5 * seconds)
    limits = {"the sidecar's --drain-timeout": goal.drain_timeout, "the grace period": goal.grace_period}
    short = " and ".join(name for name, limit in limits.items() if limit is not None and limit < enough)
    if allowance.bandwidth and up.rate > 0.8 * allowance.bandwidth:
        return f"Raise the sidecar's --max-bandwidth, which holds it back, or raise {short} to {enough} s."
    if up.connections >= allowance.connections:
        return f"Raise the sidecar's --max-connections, which it has used up, or raise {short} to {enough} s."
    return f"Raise {short} to {enough} s. If the notice is fixed, set replicas=1, so that another node can flush."


def check(store: Store, run: str, goal: Goal) -> Iterator[Finding]:
    """It writes under `run`, which the caller deletes."""
    size, folder = min(goal.checkpoint_size or _QUICK_BYTES, _MOST_BYTES), store.local_path("")
    size = max(1, min(size, host.volume(Path(folder)).free // 2) if folder else size)
    # Each upload needs a chunk's room in the window.
    chunks = goal.window // tiers.chunk_bytes(size, goal.window, 1) if goal.window else math.inf
    most = min(goal.allowance.connections, chunks)
    allowance = dataclasses.replace(goal.allowance, connections=int(most))
    up, down, workers = asyncio.run(_measure(store, run, allowance, size))
    yield _judge(goal, up, down, workers)
    if goal.window and goal.checkpoint_size:
        yield stall.written_through(goal.checkpoint_size, goal.window, up.rate)


def _judge(goal: Goal, up: _Reached, down: _Reached, workers: int) -> Finding:
    said = f"{up} up, and {down} down, over {text.size(up.size)} with {text.count(workers, 'worker')}"
    said += f", under a cap of {text.size(cap)}/s." if (cap := goal.allowance.bandwidth) else "."
    if not goal.checkpoint_size:
        said += " To see whether a flush fits the grace period, give --checkpoint-size."
        return Finding.of("store speed", "ok", said)
    seconds, limit, name = goal.checkpoint_size / up.rate, goal.drain_timeout, "drain's timeout"
    if goal.grace_period is not None and goal.grace_period <= limit:
        limit, name = goal.grace_period, "grace period"
    fits = seconds <= limit
    said += (
        f" A flush of {text.size(goal.checkpoint_size)} would take about {stall.seconds(seconds)}, "
        f"which {'fits' if fits else 'does not fit'} the {name} of {limit:g} s."
    )
    if fits:
        return Finding.of("store speed", "ok", said)
    return Finding.of("store speed", "warning", said, _remedy(goal, up, seconds))
