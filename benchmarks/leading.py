"""A real node leads made-up ones over gRPC, and a heartbeat shows how long its event loop is ever held up."""

import asyncio
import dataclasses
import gc
import json
import logging
import multiprocessing
import os
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path

import grpc

from ckptd_common.names import CheckpointId
from ckptd_proto import wire
from ckptd_service import config, host
from ckptd_service.buffer.recovery import recover
from ckptd_service.core import records
from ckptd_service.core.messages import Announcement, Holding, Inventory, Report, Summary, Upload
from ckptd_service.core.models import RankStatus
from ckptd_service.core.records import AttemptRecord, Baseline, Checked, Contact, Member
from ckptd_service.node.node import Node
from ckptd_service.node.peers import protocol as protocol
from ckptd_service.node.peers.protocol import Appointment, PieceLists
from ckptd_service.node.runs import status
from ckptd_service.node.services import Services
from ckptd_service.repository import refs
from ckptd_service.stores import open_store
from ckptd_service.typed_json import dump, parse

from . import harness, serving

RANKS_PER_NODE = 8
TENSORS = 64
OLDER_PACKS = 4
SAVES = 3
_BEAT = 0.002
_CHECKED = Checked(
    samples=tuple(f"{n:016x} {n} model/layers.{n}.norm.weight" for n in range(32)),
    baseline=Baseline(outlines=("0" * 16,)),
)


class _Member:
    """Its ranks save as soon as their last checkpoint is durable. The last one is never uploaded."""

    def __init__(self, first: int, attempt: AttemptRecord, store: Path) -> None:
        self._data = store / "run" / "data"
        self._attempt, self._node, self._ranks = attempt, f"node-{first}", range(first, first + RANKS_PER_NODE)
        shape = [attempt.world_size * 4, 4096]
        self._lists = {
            rank: json.dumps(
                [
                    [f"model/layers.{n}.weight", "float32", shape, [[n << 16, [4 * rank, 0], [4, 4096]]]]
                    for n in range(TENSORS)
                ]
            ).encode()
            for rank in self._ranks
        }
        self._held: dict[int, Summary] = {}
        self._step = 0

    def _report(self) -> Report:
        shards = tuple(self._held.values())
        ranks = tuple(RankStatus(rank=rank, host=self._node, connected=True, step=self._step) for rank in self._ranks)
        lists = {shard.pieces: self._lists[shard.rank] for shard in shards}
        return Report(self._node, shards, lists, reached={s.rank: s.checkpoint for s in shards}, ranks=ranks)

    def _save(self) -> list[Report]:
        self._step, self._held, reports = self._step + 1, {}, []
        id = str(CheckpointId(self._attempt.id, self._step, 0))
        for rank, pieces in self._lists.items():
            sample = {records.digest(b"%d %d" % (rank, n)): n << 20 for n in range(32)}
            self._held[rank] = Summary(
                id,
                rank,
                1 << 30,
                records.digest(pieces),
                (),
                {"loss": 1.0},
                time.time(),
                sample=sample,
                checked=_CHECKED,
            )
            reports.append(self._report())
        return reports

    def _answer(self, view: Announcement) -> list[Report]:
        id = self._held[self._ranks[0]].checkpoint
        if id in view.checkpoints and view.checkpoints[id].settled:
            return self._save()
        reports = []
        for rank in view.flush.ranks if view.flush and view.flush.checkpoint == id and self._step <= SAVES else ():
            if not self._held[rank].upload:
                first = CheckpointId(self._attempt.id, 1, 0)
                older = (f"{first}/{records.digest(b'%d %d' % (rank, n))}" for n in range(OLDER_PACKS))
                upload = Upload(records.digest(b"%d" % rank), 1 << 30, frozenset(older if self._step > 1 else ()))
                # The leader looks for an index of each node before it commits.
                (self._data / id).mkdir(parents=True, exist_ok=True)
                (self._data / id / f"{rank}-{upload.index}.json").write_text("{}")
                self._held[rank] = dataclasses.replace(self._held[rank], upload=upload)
                reports.append(self._report())
        return reports

    async def answer_leader(self, requests: AsyncIterator[bytes], context: object) -> AsyncIterator[bytes]:
        requests, lists = aiter(requests), PieceLists()
        parse(Appointment, await anext(requests))
        for report in self._save():
            yield dump(lists.strip(report))
        async for data in requests:
            for report in self._answer(parse(Announcement, data)):
                yield dump(lists.strip(report))

    async def inventory(self, request: bytes, context: object) -> bytes:
        report = self._report()
        return dump(Inventory((Holding(self._attempt, report.shards, report.piece_lists),), (), ()))


async def _be_members(attempt: AttemptRecord, store: Path, pipe: Connection) -> None:
    servers, members = [], []
    for first in range(0, attempt.world_size, RANKS_PER_NODE):
        member = _Member(first, attempt, store)
        methods = {
            protocol.LEAD.name: grpc.stream_stream_rpc_method_handler(member.answer_leader),
            protocol.INVENTORY.name: grpc.unary_unary_rpc_method_handler(member.inventory),
        }
        handler = grpc.method_handlers_generic_handler(protocol.SERVICE, methods)
        servers.append(server := grpc.aio.server(handlers=[handler], options=wire.SERVER_OPTIONS))
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        contact = Contact(node=f"node-{first}", host=f"node-{first}", address=address)
        members.append(Member(contact=contact, ranks=tuple(range(first, first + RANKS_PER_NODE))))
    pipe.send(members)
    await asyncio.Event().wait()


def _members(attempt: AttemptRecord, store: Path, pipe: Connection) -> None:
    asyncio.run(_be_members(attempt, store, pipe))


async def _watched(work: Callable[[], Awaitable[object]]) -> list[str]:
    """The longest that the loop was held up meanwhile, and the node's CPU time."""
    task, longest, began = asyncio.ensure_future(work()), 0.0, time.process_time()
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(_BEAT)
        longest = max(longest, time.perf_counter() - before - _BEAT)
    await task
    return [harness.milliseconds(longest), f"{time.process_time() - began:.1f}"]


async def _lead(
    settings: config.Settings, record: AttemptRecord, members: list[Member], end: Callable[[], None]
) -> list:
    host.keep_freed_memory()
    logging.getLogger("ckptd_service").addHandler(logging.FileHandler(os.devnull))
    node = Node(settings, open_store(settings.store), recover(settings.buffer_dir, settings.store))
    services, attempt = Services(node), node.attempt("run", record)

    # As a sidecar does once it is ready.
    gc.freeze()

    async def until(condition: Callable[[], object]) -> None:
        while not condition():
            await asyncio.sleep(settings.waits.tick)
            services.tick()

    def id_of(step: int) -> str:
        return str(CheckpointId(record.id, step, 0))

    async def first_save() -> None:
        node.start(attempt)
        attempt.connect(0)
        attempt.lead(node.peers.own, members)
        await until(lambda: attempt.leading.leader.newest_durable)

    async def later_saves() -> None:
        await until(lambda: attempt.checkpoints.is_complete(id_of(SAVES + 1)))
        assert attempt.leading.leader.newest_durable == id_of(SAVES)

    async def show_job() -> None:
        job = await status.job(node, services.outlooks, "run")
        assert sum(rank.connected for rank in job.ranks) == record.world_size

    async def restore() -> None:
        history, _ = await services.locator.survey("run", [member.contact for member in members])
        assert await services.locator.header("run", refs.resolve(history, "latest"))

    async def lose_all() -> None:
        end()
        await until(lambda: len(attempt.leading.leader.away) == len(members))

    phases = {
        "the nodes join, and a first save": first_save,
        "later saves": later_saves,
        "the status of every rank": show_job,
        "a restore asks every buffer": restore,
        "all other nodes vanish": lose_all,
    }
    rows = [[name, *await _watched(work)] for name, work in phases.items()]
    assert not node.tasks.warnings, node.tasks.warnings
    attempt.stop()
    return rows


def _measure(folder: Path, ranks: int) -> list:
    record = AttemptRecord(id="000001-00000000", parent=None, world_size=ranks)
    (ours, theirs), store = multiprocessing.Pipe(), folder / str(ranks)
    others = multiprocessing.get_context("fork").Process(target=_members, args=(record, store, theirs))
    others.start()
    try:
        with serving.in_memory() as buffer:
            given = {"--store": str(store), "--buffer-dir": buffer}
            settings = config.from_environment("embedded", given)
            return asyncio.run(_lead(settings, record, ours.recv(), others.kill))
    finally:
        others.kill()
        others.join()


def run(folder: Path, repeats: int, tiny: bool) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows = _measure(folder, ranks := 16 if tiny else 8192)
    harness.table(f"Leading {ranks:,} simulated ranks", ["", "longest hold-up, ms", "leader's CPU, s"], rows)
