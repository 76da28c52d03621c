"""Savers, readers, taggers, rollbacks and two compacting deleters race call by call, and crash, against a model."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import random
import secrets
import time

import pytest

from ckptd_common.names import CheckpointId, attempt_of
from ckptd_service.core import records
from ckptd_service.core.messages import Commit, Layout
from ckptd_service.core.records import AttemptRecord, Chunk, CommitRecord, LayoutRecord, Retention, Shard
from ckptd_service.errors import Deleted, Fenced, NotFound, Protected
from ckptd_service.repository import commits, compact, download, edits, holds, prune, refs, upload
from ckptd_service.repository.catalog import Catalog
from ckptd_service.repository.history import History
from ckptd_service.stores import Body, parallel
from support.interleaving import Actor, Inline, MemoryStore

LAYOUT = Layout(records.digest(data := records.encode(LayoutRecord(tensors={}))), data)
happened = collections.Counter()


class Objects(dict):
    """The store's contents. It keeps what the model needs, and judges each tombstone and compaction as it lands."""

    def __init__(self):
        super().__init__()
        self.parents, self.committed, self.confirmed, self.deleted = {}, set(), set(), set()
        self.tags, self.readers, self.contents = {}, collections.Counter(), {}
        self.compactions = []
        self.changes = 0

    def is_covered(self, id):
        return any(
            any(first <= id <= last for first, last in record["deleted"])
            or (attempt_of(id) < record["horizon"] and attempt_of(id) not in record["attempts"])
            for record in self.compactions
        )

    def delete(self, id):
        if id not in self.deleted:
            assert id != self.latest(), "the latest was deleted"
            assert id not in self.tags.values(), "a tagged checkpoint was deleted"
            assert not self.readers[id], "a checkpoint was deleted under its reader"
            self.deleted.add(id)

    def __setitem__(self, key, data):
        folder, name = key.split("/")[1], key.split("/")[-1].removesuffix(".json").removesuffix(".copy")
        if "/compacted/" in key:
            self.compactions.append(record := json.loads(data)["record"])
            happened["compactions"] += 1
            happened["skips"] += bool(record["skips"])
            for id in filter(self.is_covered, self.committed - self.deleted):
                assert id not in self.confirmed, "a compaction deleted a durable checkpoint"
                self.delete(id)
        elif folder == "deleted":
            self.delete(name)
        elif folder == "attempts" and name != "999999-ffffffff":
            self.parents[name] = json.loads(data)["record"]["parent"]
        elif folder == "commits":
            self.committed.add(name)
            self.parents[attempt_of(name)] = json.loads(data)["record"]["attempt"]["parent"]
            if self.is_covered(name):
                self.deleted.add(name)
                happened["late commits"] += 1
        super().__setitem__(key, data)
        self.changes += folder in ("deleted", "attempts", "commits")

    def pop(self, key, default):
        self.changes += key in self and key.split("/")[1] in ("data", "deleted", "attempts")
        return super().pop(key, default)

    def line(self):
        alive = self.committed - self.deleted
        attempt = max((a for a, parent in self.parents.items() if parent or a in map(attempt_of, alive)), default=None)
        position = "~"
        while attempt:
            yield from sorted((id for id in alive if attempt_of(id) == attempt and id <= position), reverse=True)
            position = self.parents[attempt]
            attempt = position and attempt_of(position)

    def latest(self):
        return next(self.line(), None)


def read(run, id):
    commit = run.commit(id)
    run.layout_bytes(commit.layout)
    index = run.index(commit, 0)
    return download.read_range(run, index, 0, sum(chunk.size for chunk in index.chunks))


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.objects = Objects()

    def history(self, store):
        return History.stored(Catalog(store), "run")

    def pick(self, history):
        return self.random.choice(sorted(history.durable)) if history.durable else None

    def read_held(self, run, id):
        hold = holds.new_hold(id)
        run.touch(run.hold_key(hold))
        holds.check(run, id)
        self.objects.readers[id] += 1
        try:
            assert read(run, id) == self.objects.contents[id]
        finally:
            self.objects.readers[id] -= 1
        holds.release(run, hold)
        happened["reads"] += 1

    def upload(self, run, attempt, placed, id, base, parts):
        self.objects.contents[id] = b"".join(parts)
        chunks = [Chunk(len(part), records.digest(part), 0) for part in parts]
        shard = Shard(
            attempt=attempt, checkpoint=id, rank=0, tree=(0, 0), pieces=(0, 0), tags=(), metrics={}, saved_at=0
        )
        earlier = placed.get(base, {})
        found = upload.reusable(chunks, earlier)
        happened["references"] += len(found)
        for pack in iter(upload.PackPlan.of(chunks, found, earlier, compress=False).take, []):
            members = [chunks[at] for at in pack]
            found |= upload.put_pack(run, id, members, Body.of(b"".join(parts[at] for at in pack)))
        done, placed[id] = upload.put_index(run, shard, chunks, found), found
        fields = {"indexes": (done.index,), "older_packs": tuple(done.older_packs), "layout": None, "metrics": {}}
        record = CommitRecord(id=id, attempt=attempt, nbytes=sum(map(len, parts)), stored_bytes=0, saved_at=0, **fields)
        return Commit(record, LAYOUT, ("travelling",) * (self.random.random() < 0.15))

    def trainer(self, store, saves=6, *, is_zombie=False):
        """Its flushes overlap, and some are passed over for a while, as in a drain. A zombie ignores the fence."""
        history = self.history(store)
        run, start_over = history.run, self.random.random() < 0.1
        with contextlib.suppress(Deleted):
            parent = None if start_over else next(history.line(history.durable), None)
            if parent:
                self.read_held(run, parent)
            attempt = AttemptRecord(id=history.next_attempt(), parent=parent, world_size=1, deliberate=start_over)
            chain, placed, parts = commits.Commits(run, attempt), {}, [self.random.randbytes(8) for _ in range(4)]
            chain.register()
            saved = [str(CheckpointId(attempt.id, step, 0)) for step in range(saves)]
            begun, uploaded = {}, []
            while saved or begun or uploaded:
                may = [stage for stage in (uploaded, begun, saved * (len(begun) < 2)) if stage]
                stage, is_drain = self.random.choice(may), self.random.random() < 0.15
                if stage is uploaded:
                    commit = uploaded.pop(-is_drain)
                    chain.commit(commit)
                    done = chain.confirm(commit.checkpoint, is_latest=True)
                    self.objects.confirmed.add(commit.checkpoint)
                    commits.drop_older_tags(run, commit.checkpoint, commit.tags)
                    if done.successor and not is_zombie:
                        return
                elif stage is begun:
                    id = (max if is_drain else min)(begun)
                    parts[:] = [self.random.randbytes(8) if self.random.random() < 0.3 else part for part in parts]
                    uploaded.append(self.upload(run, attempt, placed, id, begun.pop(id), list(parts)))
                else:
                    id = saved.pop(-is_drain)
                    assert chain.found(id) is None
                    base = max([*placed, *(() if is_drain else begun)], default=None)
                    begun[id] = chain.begin(id, base if self.random.random() < 0.9 else None, LAYOUT)

    def short_job(self, store):
        self.trainer(store, saves=self.random.choice([1, 2]))

    def zombie(self, store):
        self.trainer(store, is_zombie=True)

    def reader(self, store):
        gone, history = set(self.objects.deleted), self.history(store)
        assert not history.durable & gone, "a deleted checkpoint is back"
        # It reads attempts' records one by one, and a compaction may remove them meanwhile.
        assert set(history.line(history.durable)) <= history.durable
        if id := self.pick(history):
            with contextlib.suppress(Deleted):
                self.read_held(history.run, id)

    def tagger(self, store):
        history = self.history(store)
        name, id = f"tag-{self.random.getrandbits(40)}", self.pick(history)
        with contextlib.suppress(Deleted):
            if id:
                edits.tag(history, name, id)
                assert id not in self.objects.deleted
                self.objects.tags[name] = id
                happened["tags"] += 1
                history = self.history(store)
                assert refs.resolve(history, name) == id
                if self.random.random() < 0.8:
                    del self.objects.tags[name]
                    edits.untag(history, name)

    def roller(self, store):
        history = self.history(store)
        with contextlib.suppress(Deleted, Fenced):
            if (id := self.pick(history)) and self.random.random() < 0.4:
                edits.rollback(history, id)
                happened["rollbacks"] += 1

    def deleter(self, store):
        if self.random.random() < 0.8:
            rules = prune.Rules(Retention(keep_last=self.random.choice([1, 1, 3])), self.random.random() < 0.5)
            prune.prune(Catalog(store), "run", rules)
        elif id := self.pick(self.history(store)):
            with contextlib.suppress(Protected):
                prune.delete(Catalog(store), "run", id)

    def check(self):
        history = self.history(MemoryStore(self.objects))
        assert history.durable == self.objects.committed - self.objects.deleted
        assert list(history.line(history.durable)) == list(self.objects.line())
        assert self.objects.latest() or not self.objects.committed
        for id in history.durable:
            assert read(history.run, id) == self.objects.contents[id]

    def race(self, turns):
        roles = [self.trainer, self.short_job, self.zombie, self.reader, self.tagger, self.roller, *[self.deleter] * 2]
        actors, checked = {}, 0
        for _ in range(turns):
            seat = self.random.choices(range(len(roles)), [5, 2, 0.3, 2, 2, 1, 5, 5])[0]
            if seat not in actors or actors[seat].done:
                actors[seat] = Actor(self.objects, roles[seat])
            # Bursts, so that one actor can do a great deal between two calls of another.
            for _ in range(self.random.choice([1, 1, 2, 5, 40])):
                if not actors[seat].done:
                    actors[seat].step(crash=(crash := self.random.random() < 0.003))
                    happened["crashes"] += crash
                    if checked != self.objects.changes:
                        checked = self.objects.changes
                        self.check()
        for actor in actors.values():
            if not actor.done:
                actor.step(crash=True)

    def orphans(self):
        history = self.history(MemoryStore(self.objects))
        run, needed = history.run, set()
        for commit in map(run.commit, history.durable):
            needed |= {run.layout_key(commit.layout), run.index_key(commit.id, 0, commit.indexes[0])}
            needed |= {run.commit_key(commit.id), *(run.pack_key(pack.name) for pack in run.index(commit, 0).packs)}
        return {key for key in self.objects if key.split("/")[1] in ("data", "commits", "holds", "deleting")} - needed


@pytest.fixture(autouse=True)
def _small_and_in_one_thread(monkeypatch):
    monkeypatch.setattr(parallel, "ThreadPoolExecutor", Inline)
    monkeypatch.setattr(holds, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(download, "RANGE_BYTES", 1024)
    for name in ("TOMBSTONES", "ATTEMPTS"):
        monkeypatch.setattr(compact, name, 3)
    for module in (compact, prune):
        monkeypatch.setattr(module, "RECENT_ATTEMPTS", 1)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 50), marks=pytest.mark.slow)], ids=str)
def test_every_interleaving_keeps_the_promises(seeds, monkeypatch):
    happened.clear()
    for seed in seeds:
        print("seed", seed)
        world = World(seed)
        monkeypatch.setattr(secrets, "token_hex", lambda size, world=world: world.random.randbytes(size).hex())
        monkeypatch.setattr(time, "time", lambda: 1e9)
        world.race(400)
        happened["deletions"] += len(world.objects.deleted)

        # By the next day the holds of crashed readers have lapsed.
        monkeypatch.setattr(time, "time", lambda: 1e9 + 86400)
        store = MemoryStore(world.objects)
        with contextlib.suppress(NotFound):
            world.trainer(store, saves=1)
        prune.prune(Catalog(store), "run", prune.Rules(Retention(keep_last=2), abandoned=True))
        world.check()
        assert world.orphans() == set()
    kinds = ("reads", "references", "tags", "rollbacks", "crashes", "deletions", "compactions", "skips", "late commits")
    assert all(happened[kind] >= len(seeds) // 4 for kind in kinds), happened


@pytest.mark.parametrize("rival", ["rollback", "tag"])
def test_a_whole_edit_between_any_two_calls_of_a_deleter(rival):
    outcomes = set()
    for calls in itertools.count():
        world = World(1)
        world.trainer(store := MemoryStore(world.objects), saves=3)
        history, rules = world.history(store), prune.Rules(Retention(keep_last=1))
        id = min(history.durable - set(history.tags.values()))
        deleter = Actor(world.objects, lambda store, rules=rules: prune.prune(Catalog(store), "run", rules))
        for _ in range(calls):
            deleter.step()
            if deleter.done:
                assert outcomes == {"done", "Contested", "Deleted"}
                return
        try:
            edits.rollback(history, id) if rival == "rollback" else edits.tag(history, "kept", id)
            outcomes.add(outcome := "done")
        except (Deleted, holds.Contested) as error:
            outcomes.add(outcome := type(error).__name__)
        while not deleter.done:
            deleter.step()
        world.check()
        assert (id in world.objects.deleted) == (outcome != "done")


def long_run():
    """Five jobs, of whose checkpoints a tag and `latest` keep two."""
    world = World(2)
    run, parent = Catalog(MemoryStore(world.objects)).run("run"), None
    for number in range(1, 6):
        attempt = AttemptRecord(id=f"{number:06d}-00000000", parent=parent, world_size=1)
        (chain := commits.Commits(run, attempt)).register()
        for step in (1, 3):
            save(world, run, attempt, chain, parent := str(CheckpointId(attempt.id, step, 0)))
    edits.tag(world.history(run.store), "kept", min(world.objects.committed))
    return world


def save(world, run, attempt, chain, id):
    chain.begin(id, None, LAYOUT)
    chain.commit(dataclasses.replace(world.upload(run, attempt, {}, id, None, [id.encode()]), tags=()))
    chain.confirm(id, is_latest=False)
    world.objects.confirmed.add(id)


def compactor(store):
    prune.prune(Catalog(store), "run", prune.Rules(Retention(keep_last=1)))


def late_flush(step):
    def work(world, store):
        attempt = AttemptRecord(id="000001-00000000", parent=None, world_size=1)
        if step == "in a dropped attempt":
            attempt = AttemptRecord(id="000004-00000000", parent="000003-00000000-000000000003-0000", world_size=1)
        run = Catalog(store).run("run")
        id = str(CheckpointId(attempt.id, 3 if step == "of a deleted step" else 2, 0))
        with contextlib.suppress(Deleted):
            save(world, run, attempt, commits.Commits(run, attempt), id)

    return work


def whole_line(world, store):
    history = world.history(store)
    line = list(history.line(history.durable))
    assert [id for id in line if id not in world.objects.deleted] == list(world.objects.line())


RIVALS = {
    "crash": None,
    "compactor": lambda world, store: compactor(store),
    "reader": whole_line,
    **{f"late commit {which}": late_flush(which) for which in ("of a deleted step", "in a dropped attempt")},
}


@pytest.mark.parametrize("compactor_is_whole", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("rival", RIVALS)
def test_a_compaction_and_a_rival_between_any_two_calls_of_the_other(rival, compactor_is_whole, monkeypatch):
    for calls in itertools.count():
        monkeypatch.setattr(time, "time", lambda: 1e9)
        world = long_run()
        other = functools.partial(RIVALS[rival] or (lambda world, store: None), world)
        is_swapped = compactor_is_whole and rival != "crash"
        first = Actor(world.objects, other if is_swapped else compactor)
        for _ in range(calls):
            first.done or first.step()
        if first.done:
            break
        with contextlib.suppress(holds.Contested):
            (compactor if is_swapped else other)(MemoryStore(world.objects))
        while not first.done:
            first.step(crash=rival == "crash")
        world.check()

        monkeypatch.setattr(time, "time", lambda: 1e9 + 86400)
        for _ in range(2):
            compactor(MemoryStore(world.objects))
        world.check()
        assert (len(world.objects.committed - world.objects.deleted), world.orphans()) == (2, set())
        assert world.objects.compactions
    assert calls > 5


def test_a_pass_ends_and_compacts_although_saves_come_faster_than_it_deletes():
    world = long_run()
    run = Catalog(MemoryStore(world.objects)).run("run")
    attempt = AttemptRecord(id="000006-00000000", parent=max(world.objects.committed), world_size=1)
    chain, deleter = commits.Commits(run, attempt), None
    for step in range(200):
        save(world, run, attempt, chain, str(CheckpointId(attempt.id, step, 0)))
        deleter = deleter or Actor(world.objects, compactor)
        for _ in range(3):
            deleter.done or deleter.step()
    ended = deleter.done
    while not deleter.done:
        deleter.step()
    assert ended and world.objects.compactions
    world.check()
