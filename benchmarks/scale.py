"""A simulation: the real leader, commit and catalog code, driven by made-up nodes over a store in memory."""

import asyncio
import dataclasses
import itertools
import json
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from pathlib import Path

from ckptd_common.names import CheckpointId
from ckptd_service.core import records
from ckptd_service.core.events import Began, Event, Settled, Team, Tick
from ckptd_service.core.leader import Leader
from ckptd_service.core.messages import Announcement, Holding, Inventory, Report, Summary
from ckptd_service.core.records import AttemptRecord, Chunk, Contact, Member, Retention, Shard
from ckptd_service.core.roster import Roster
from ckptd_service.errors import NotFound
from ckptd_service.node.peers.protocol import CLAIM, PieceLists, Query, Question
from ckptd_service.node.restore import locator
from ckptd_service.node.restore import team as restoring
from ckptd_service.repository import commits, download, holds, prune, refs, upload
from ckptd_service.repository.catalog import Catalog, describe
from ckptd_service.repository.history import History
from ckptd_service.stores import Body, Store
from ckptd_service.typed_json import dump, parse

from . import harness

RANKS_PER_NODE = 8
TENSORS = 16
# The leader announces small changes once in 0.2 s. Here the ranks take a second to arrive.
TICKS = 5


class CountingStore(Store):
    """Counts requests as S3 would need them."""

    url = "memory:"

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.requests = 0

    def put(self, key: str, body: Body) -> None:
        self.requests += 1
        self.objects[key] = b"".join(bytes(part) for part in body.parts())

    def get(self, key: str) -> bytes:
        self.requests += 1
        if key not in self.objects:
            raise NotFound(key)
        return self.objects[key]

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        into[:] = self.get(key)[offset : offset + len(into)]
        return len(into)

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        found = {key[len(prefix) :]: len(data) for key, data in self.objects.copy().items() if key.startswith(prefix)}
        self.requests += 1 + len(found) // 1000
        return found

    def folders(self, prefix: str) -> Sequence[str]:
        return sorted({key.split("/")[0] for key in self.list(prefix)})

    def delete(self, keys: Sequence[str]) -> None:
        self.requests += -(-len(keys) // 1000)
        for key in keys:
            self.objects.pop(key, None)


class Job:
    def __init__(self, ranks: int) -> None:
        self.store = CountingStore()
        self.catalog = Catalog(self.store)
        self.run = self.catalog.run("run")
        self.attempt = AttemptRecord(id="000001-00000000", parent=None, world_size=ranks)
        self.nodes = {f"node-{at}": range(at, at + RANKS_PER_NODE) for at in range(0, ranks, RANKS_PER_NODE)}
        self.leader, self.commits = Leader(self.attempt), commits.Commits(self.run, self.attempt)
        self.cost: Counter[str] = Counter()
        self.lists = [
            json.dumps([[f"w{n}", "float32", [ranks], [[0, [rank], [1]]]] for n in range(TENSORS)]).encode()
            for rank in range(ranks)
        ]
        self.held: dict[str, dict[int, Summary]] = {node: {} for node in self.nodes}
        self.heard = dict.fromkeys(self.nodes, Announcement())
        self.ends = {node: (PieceLists(), PieceLists()) for node in self.nodes}
        self.inbox: deque[tuple[str, Announcement]] = deque()
        self.commits.register()
        self.tell(Team(frozenset(self.nodes) - {"node-0"}, 0))

    def send(self, message: object) -> bytes:
        data = dump(message)
        self.cost.update(messages=1, bytes=len(data))
        return data

    def answer(self, node: str) -> None:
        if (view := self.leader.view(node)) != self.heard[node]:
            self.heard[node] = view
            self.send(view)
            self.inbox.append((node, view))

    def tell(self, event: Event) -> None:
        leader = self.leader
        for node in self.nodes if leader.handle(event, 0.0) else ():
            self.answer(node)
        if leader.merge:
            self.tell(leader.merge.work_out())
        elif begin := next(iter(leader.preparations), None):
            self.commits.found(begin.checkpoint)
            self.tell(Began(begin.checkpoint, self.commits.begin(begin.checkpoint, begin.base, begin.layout)))
        elif commit := leader.next_commit:
            record = self.commits.commit(commit)
            self.commits.confirm(record.id, is_latest=True)
            self.tell(Settled(describe(record)))

    def lead(self, event: Event) -> None:
        began = time.process_time()
        self.tell(event)
        self.cost.update(seconds=time.process_time() - began)

    def snapshot(self, node: str) -> Report:
        shards = tuple(self.held[node].values())
        lists = {shard.pieces: self.lists[shard.rank] for shard in shards}
        return Report(node, shards, lists, reached={shard.rank: shard.checkpoint for shard in shards})

    def report(self, node: str) -> None:
        data = self.send(self.ends[node][0].strip(self.snapshot(node)))
        began = time.process_time()
        self.tell(self.ends[node][1].fill(parse(Report, data)))
        self.answer(node)
        self.cost.update(seconds=time.process_time() - began)

    def shard(self, id: str, rank: int) -> Shard:
        where = {"tree": (0, 0), "pieces": (0, len(self.lists[rank]))}
        return Shard(attempt=self.attempt, checkpoint=id, rank=rank, tags=(), metrics={}, saved_at=0, **where)

    def buffer(self, step: int) -> None:
        id = str(CheckpointId(self.attempt.id, step, 0))
        for turn in range(RANKS_PER_NODE):
            for node, ranks in self.nodes.items():
                self.held[node][ranks[turn]] = Summary.of(
                    self.shard(id, ranks[turn]), len(self.lists[ranks[turn]]), self.lists[ranks[turn]]
                )
                self.report(node)
            if turn < TICKS:
                self.lead(Tick())

    def flush(self) -> None:
        while self.inbox:
            node, view = self.inbox.popleft()
            for rank in view.flush.ranks if view.flush else ():
                if (summary := self.held[node].get(rank)) and not summary.upload:
                    shard, data = self.shard(summary.checkpoint, rank), self.lists[rank]
                    chunks = [Chunk(len(data), records.digest(data), 0)]
                    placed = upload.put_pack(self.run, shard.checkpoint, chunks, Body.of(data))
                    done = upload.put_index(self.run, shard, chunks, placed)
                    self.held[node][rank] = dataclasses.replace(summary, upload=done)
                    self.report(node)
            if self.held[node] and any(checkpoint.settled for checkpoint in view.checkpoints.values()):
                self.held[node] = {}
                self.report(node)

    def restore(self) -> None:
        """Every node needs every shard: from a peer if it is buffered, and else from the store."""
        replies = {}
        for node in self.nodes:
            report = self.snapshot(node)
            replies[node] = self.send(Inventory((Holding(self.attempt, report.shards, report.piece_lists),), (), ()))
        began = time.process_time()
        begun = {hold.holder for hold in self.run.holds().flushes}
        inventories = {node: parse(Inventory, data) for node, data in replies.items()}
        contacts = {node: Contact(node=node, host=node, address=node) for node in self.nodes}
        history, survey = locator.assemble(History.stored(Catalog(self.store), "run"), begun, inventories, contacts)
        id = refs.resolve(history, "latest")
        roster = Roster.of(Member(contact=contacts[node], ranks=tuple(ranks)) for node, ranks in self.nodes.items())
        for _ in self.nodes:
            self.send(survey.places(id))
            self.send(roster)
        self.cost.update(seconds=time.process_time() - began, messages=3 * len(self.nodes))
        if id in history.durable:
            asyncio.run(self.read_together(id, roster))

    async def read_together(self, id: str, roster: Roster) -> None:
        async def ask(contact: Contact, query: Query, question: Question) -> object:
            team = teams[contact.node]
            answer = team.award(question) if query is CLAIM else await team.records_for_peer(question)
            self.send(question)
            self.send(answer)
            return answer

        async def at_once(work: Callable[[], bytes]) -> bytes:
            return work()

        means = restoring.Means(ask, at_once, asyncio.ensure_future, lambda digest: False)
        teams = {node: restoring.Team(self.run, Question("run", id), roster, node, {}, means) for node in self.nodes}
        size, parsed = self.attempt.world_size, {}
        for team in teams.values():
            hold, commit = holds.hold_for_reading(self.run, id), self.run.commit(id)
            await team.layout(commit.layout)
            found = await asyncio.gather(*(team.index(size, *named) for named in enumerate(commit.indexes)))
            # Each real node parses them all, which here would only take time.
            parsed = parsed or {
                n: self.run.index_named(id, n, commit.indexes[n], commit, found[n]) for n in range(size)
            }
            for home, ranks in enumerate(self.nodes.values()):
                owners = await team.claim(home, [parsed[rank].chunks[0].digest + str(rank) for rank in ranks], None)
                for rank in itertools.compress(ranks, (owner == team.own for owner in owners)):
                    download.read_range(self.run, parsed[rank], 0, 1)
            holds.release(self.run, hold)

    def measure(self, *work) -> list[str]:
        self.cost.clear()
        before, ranks = self.store.requests, self.attempt.world_size
        for step in work:
            step()
        figures = (
            self.store.requests - before,
            self.cost["messages"],
            self.cost["bytes"] / 1e3,
            self.cost["seconds"] * 1e3,
        )
        return [f"{figure:,.0f} ({figure / ranks:.2f})" for figure in figures]


def run(folder: Path, repeats: int, tiny: bool) -> None:
    rows: dict[str, list[list[object]]] = {"commit": [], "restore from the store": [], "restore from memory": []}
    for ranks in (8, 64) if tiny else (8, 64, 512, 8192):
        job = Job(ranks)
        job.measure(lambda job=job: job.buffer(1), job.flush)

        def retain(job: Job = job) -> None:
            prune.prune(job.catalog, "run", prune.Rules(Retention(keep_last=1), newest=job.leader.newest_durable))

        rows["commit"].append([ranks, *job.measure(lambda job=job: job.buffer(2), job.flush, retain)])
        rows["restore from the store"].append([ranks, *job.measure(job.restore)])
        job.buffer(3)
        rows["restore from memory"].append([ranks, *job.measure(job.restore)])
    headings = ["ranks", "store requests", "messages", "their kB", "leader's CPU, ms"]
    for title, table in rows.items():
        harness.table(f"Simulated {title}; in brackets, per rank", headings, table)
