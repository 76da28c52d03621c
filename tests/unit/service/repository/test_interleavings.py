"""Savers, readers, taggers, rollbacks and two deleters race call by call, and crash, against a simple model."""

import collections
import contextlib
import itertools
import json
import random
import secrets
import time

import pytest

from ckptd_proto.names import CheckpointId, attempt_of
from ckptd_service.core import records
from ckptd_service.core.messages import Commit
from ckptd_service.core.records import AttemptRecord, Chunk, CommitRecord, LayoutRecord, Retention, Shard
from ckptd_service.errors import Deleted, Fenced, NotFound, Protected
from ckptd_service.repository import commits, download, edits, holds, parallel, prune, upload
from ckptd_service.repository.catalog import Catalog
from ckptd_service.repository.history import History
from ckptd_service.stores import Body
from support.interleaving import Actor, Inline, MemoryStore

LAYOUT = records.encode(LayoutRecord(tensors={}))
happened = collections.Counter()


class Objects(dict):
    """The store's contents. It keeps what the model needs, and judges each tombstone as it lands."""

    def __init__(self):
        super().__init__()
        self.parents, self.committed, self.deleted = {}, set(), set()
        self.tags, self.readers, self.contents = {}, collections.Counter(), {}
        self.changes = 0

    def __setitem__(self, key, data):
        folder, name = key.split("/")[1], key.split("/")[-1].removesuffix(".json")
        if folder == "deleted" and name not in self.deleted:
            assert name != self.latest(), "the latest was deleted"
            assert name not in self.tags.values(), "a tagged checkpoint was deleted"
            assert not self.readers[name], "a checkpoint was deleted under its reader"
            self.deleted.add(name)
        elif folder == "attempts":
            self.parents[name] = json.loads(data)["record"]["parent"]
        elif folder == "commits":
            self.committed.add(name)
            self.parents[attempt_of(name)] = json.loads(data)["record"]["attempt"]["parent"]
        super().__setitem__(key, data)
        self.changes += folder in ("deleted", "attempts", "commits")

    def pop(self, key, default):
        self.changes += key in self and "/data/" in key
        return super().pop(key, default)

    def latest(self):
        alive = self.committed - self.deleted
        attempt = max((a for a, parent in self.parents.items() if parent or a in map(attempt_of, alive)), default=None)
        position = "~"
        while attempt:
            if found := [id for id in alive if attempt_of(id) == attempt and id <= position]:
                return max(found)
            position = self.parents[attempt]
            attempt = position and attempt_of(position)
        return None


def read(run, id):
    commit = run.commit(id)
    run.layout(commit.layout)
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
        holds.check(run, [id])
        self.objects.readers[id] += 1
        try:
            assert read(run, id) == self.objects.contents[id]
        finally:
            self.objects.readers[id] -= 1
        holds.release(run, hold)
        happened["reads"] += 1

    def flush(self, run, attempt, chain, placed, id, parts, interruption=lambda: None):
        self.objects.contents[id] = b"".join(parts)
        chunks = [Chunk(len(part), records.digest(part), 0) for part in parts]
        shard = Shard(
            attempt=attempt, checkpoint=id, rank=0, tree=(0, 0), pieces=(0, 0), tags=(), metrics={}, saved_at=0
        )
        assert chain.found(id) is None
        base = chain.begin(id)
        earlier = placed[base.id] if base else {}
        placed[id] = upload.reusable(run, chunks, earlier)
        happened["references"] += len(placed[id])
        interruption()
        for pack in iter(upload.PackPlan(chunks, placed[id], earlier, compress=False).take, []):
            members = [chunks[at] for at in pack]
            placed[id] |= upload.put_pack(run, id, members, Body.of(b"".join(parts[at] for at in pack)))
        done = upload.put_index(run, shard, chunks, placed[id])
        fields = {"indexes": (done.index,), "older_packs": tuple(done.older_packs), "layout": None, "metrics": {}}
        record = CommitRecord(id=id, attempt=attempt, nbytes=sum(map(len, parts)), stored_bytes=0, saved_at=0, **fields)
        tags = ("travelling",) * (self.random.random() < 0.15)
        chain.commit(Commit(record, (records.digest(LAYOUT), LAYOUT), tags))
        chain.tidy(id, tags, is_latest=True)

    def trainer(self, store, saves=6):
        history = self.history(store)
        run, start_over = history.run, self.random.random() < 0.1
        with contextlib.suppress(Deleted):
            parent = None if start_over else next(history.line(history.durable), None)
            if parent:
                self.read_held(run, parent)
            attempt = AttemptRecord(id=history.next_attempt(), parent=parent, world_size=1, deliberate=start_over)
            chain, placed, parts = commits.Commits(run, attempt), {}, [self.random.randbytes(8) for _ in range(4)]
            chain.register()

            def save(step, interruption=lambda: None):
                parts[:] = [self.random.randbytes(8) if self.random.random() < 0.3 else part for part in parts]
                self.flush(
                    run, attempt, chain, placed, str(CheckpointId(attempt.id, step, 0)), list(parts), interruption
                )

            for step in range(0, 2 * saves, 2):
                if commits.successor(run, attempt.id):
                    return
                # A drain leaves one flush for a newer one, and then comes back to it.
                save(step, lambda step=step: self.random.random() < 0.2 and save(step + 1))

    def reader(self, store):
        history = self.history(store)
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
                assert history.resolve(name) == id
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
        assert next(history.line(history.durable), None) == self.objects.latest()
        assert self.objects.latest() or not self.objects.committed
        for id in history.durable:
            assert read(history.run, id) == self.objects.contents[id]

    def race(self, turns):
        roles = [self.trainer, self.trainer, self.reader, self.tagger, self.roller, self.deleter, self.deleter]
        actors, checked = {}, 0
        for _ in range(turns):
            seat = self.random.choices(range(len(roles)), [6, 1, 2, 2, 1, 4, 4])[0]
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


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 125), marks=pytest.mark.slow)], ids=str)
def test_every_interleaving_keeps_the_promises(seeds, monkeypatch):
    monkeypatch.setattr(parallel, "ThreadPoolExecutor", Inline)
    monkeypatch.setattr(holds, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(download, "RANGE_BYTES", 1024)
    happened.clear()
    for seed in seeds:
        print("seed", seed)
        world = World(seed)
        monkeypatch.setattr(secrets, "token_hex", lambda size, world=world: world.random.randbytes(size).hex())
        monkeypatch.setattr(time, "time", lambda: 1e9)
        world.race(250)
        happened["deletions"] += len(world.objects.deleted)

        # By the next day the holds of crashed readers have lapsed.
        monkeypatch.setattr(time, "time", lambda: 1e9 + 86400)
        store = MemoryStore(world.objects)
        with contextlib.suppress(NotFound):
            world.trainer(store, saves=1)
        prune.prune(Catalog(store), "run", prune.Rules(Retention(keep_last=2), abandoned=True))
        world.check()
        assert world.orphans() == set()
    kinds = ("reads", "references", "tags", "rollbacks", "crashes", "deletions")
    assert all(happened[kind] >= len(seeds) // 4 for kind in kinds), happened


@pytest.mark.parametrize("rival", ["rollback", "tag"])
def test_a_whole_edit_between_any_two_calls_of_a_deleter(rival, monkeypatch):
    monkeypatch.setattr(parallel, "ThreadPoolExecutor", Inline)
    monkeypatch.setattr(holds, "_FIRST_PAUSE", 0)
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
