"""The engine's front: the gates that transfers pass, the size that suits each, and what runs them."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ckptd_common.limits import MAX_CHUNK

from .. import counters
from ..errors import PeerError
from ..repository.upload import PACK_BYTES, Placed
from ..stores import TRANSFERS, Store
from ..stores.metered import Meter
from . import bulk_socket
from .allowance import Allowance
from .gate import Connections, Gate, Pace, Turn
from .kinds import CheckRange, GetRange, PutPack, Receive, Send, Tools, Transfer
from .process import WorkerDied
from .together import outlast
from .workers import Workers

# So that a transfer fits in one message to a worker.
MAX_CHUNKS = 256
# A request should take about this long: long enough to be worth its cost, and short enough not to end a flush alone.
_REQUEST_SECONDS = 1.0
# It is less while the number of connections grows, as each step waits for the last one's requests.
_ROUND_SECONDS = 0.25
# Under a cap on bandwidth, a transfer still runs at the link's speed, so each takes only this long a share of the cap.
_BURST_SECONDS = 0.1
_RANGE_BYTES = 32 << 20
_BULK_BYTES = 64 << 20

R = TypeVar("R")


class Engine:
    """Only the event loop may touch it. A transfer that is cancelled still ends before its caller goes on."""

    def __init__(self, store: Store, meter: Meter, allowance: Allowance, tls: bulk_socket.Contexts) -> None:
        self.allowance = allowance
        self._outward, self._inward = Pace(allowance.bandwidth), Pace(allowance.bandwidth)
        to_store = Connections(allowance.connections)
        self.uploads = Gate(to_store, allowance.memory)
        self.downloads = Gate(to_store, allowance.memory)
        # Two, as a connection that this node has dialled waits for the other end to answer it.
        self.dials = Gate(Connections(allowance.streams), allowance.memory)
        self._answers = Gate(Connections(2 * allowance.streams), allowance.memory)
        self.workers = Workers(Tools(store, tls), allowance.workers, self._fit_gates)
        self._meter = meter
        self._fit_gates()

    def _fit_gates(self) -> None:
        for gate in (self.uploads, self.downloads):
            gate.fixed = None if self.workers.ready else TRANSFERS
            gate.wake()

    def _within_burst(self, size: float) -> int:
        cap = self.allowance.bandwidth
        return max(MAX_CHUNK, int(min(size, cap * _BURST_SECONDS) if cap else size))

    def _request_bytes(self, gate: Gate, most: int, left: int = 0) -> int:
        """It is little until connections have proved quick. Without workers there are too few to gain from that."""
        concurrency = gate.concurrency
        suits = (concurrency.speed or 0) * (_ROUND_SECONDS if concurrency.is_growing else _REQUEST_SECONDS)
        if not concurrency.is_growing:
            suits = max(suits, left / (2 * concurrency.limit))
        return self._within_burst(most if gate.fixed else min(most, suits))

    def pack_bytes(self, left: int) -> int:
        """How much the next upload should carry. With enough `left` to keep all connections busy, it is the most."""
        return self._request_bytes(self.uploads, PACK_BYTES, left)

    @property
    def range_bytes(self) -> int:
        """How much the next download should carry."""
        return self._request_bytes(self.downloads, _RANGE_BYTES)

    @property
    def bulk_bytes(self) -> int:
        """How much one connection to another node should carry."""
        return self._within_burst(_BULK_BYTES)

    async def _run(self, transfer: Transfer[R], fds: Sequence[int], turn: Turn, on_cancel: Callable[[], None]) -> R:
        running = asyncio.ensure_future(self.workers.run(transfer, fds, turn.hear))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            on_cancel()
            await outlast([running])
            raise

    async def _with_store(self, transfer: Transfer[R], fds: Sequence[int], turn: Turn) -> R:
        while True:
            with contextlib.suppress(WorkerDied):
                result = await self._run(transfer, fds, turn, lambda: None)
                turn.note_done()
                return result
            # Workers that keep dying are not replaced, and the sidecar's own threads come last.
            await self.workers.await_any()

    async def turn(self, transfer: Transfer[Any]) -> Turn:
        """Wait until it may begin."""
        is_outward = isinstance(transfer, PutPack | Send)
        gate = self.uploads if is_outward else self.downloads
        if isinstance(transfer, Send | Receive):
            gate = self._answers if transfer.endpoint.server_name is None else self.dials
        return await gate.enter(transfer.size, transfer.memory, self._outward if is_outward else self._inward)

    async def upload(self, transfer: PutPack, fd: int, turn: Turn) -> dict[str, Placed]:
        with self._meter.uploading() as note_size:
            placed = await self._with_store(transfer, [fd], turn)
            note_size(next(iter(placed.values())).pack.size)
            return placed

    async def download(self, transfer: GetRange, fd: int, turn: Turn) -> None:
        with self._meter.call("get"):
            await self._with_store(transfer, [fd], turn)
        counters.bytes_read.inc(transfer.size)

    async def check(self, transfer: CheckRange) -> str:
        with await self.turn(transfer) as turn, self._meter.call("get"):
            damage = await self._with_store(transfer, [], turn)
        counters.bytes_read.inc(transfer.size)
        return damage

    async def carry(self, transfer: Send | Receive, fd: int, connection: socket.socket, turn: Turn) -> None:
        def hang_up() -> None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

        try:
            await self._run(transfer, [fd, connection.fileno()], turn, hang_up)
        except WorkerDied:
            raise PeerError(f"the worker that was connected to {transfer.endpoint.peer} has ended.") from None
