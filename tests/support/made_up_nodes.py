"""An attempt's machines on made-up nodes, over a made-up store. A test does their tasks' work, one step at a time.

As in a sidecar, a task starts only at a `Wake`, and a leader speaks only after an `Announce` or a report. So work
that becomes due without one of those is never done.
"""

import functools

from ckptd_common.names import step_of
from ckptd_service.core import records
from ckptd_service.core.attempt import due
from ckptd_service.core.attempt.actions import Announce, KeepTeam, Learned, ReleaseSlot
from ckptd_service.core.attempt.machine import AttemptMachine
from ckptd_service.core.attempt.ranks import RankCall
from ckptd_service.core.attempt.shards import Replica
from ckptd_service.core.attempt.stuck import Surroundings
from ckptd_service.core.events import Began, Begin, LookUp, NotStored, Settled
from ckptd_service.core.messages import Trouble, Upload
from ckptd_service.core.models import Checkpoint
from ckptd_service.core.records import Chunk, Contact, Member, SealRecord, Shard
from ckptd_service.waits import Waits

from .records import attempt, id_at

WAITS = Waits()
OUTAGE = Trouble("503", 0, 0)


def _durable(id):
    return Checkpoint(id=id, step=step_of(id), status="durable")


class MadeUpNode:
    """`seals` and `team` are its buffer's folder. `heard` is what its rank has been told, across restarts."""

    def __init__(self, job, rank):
        self.job, self.rank, self.name = job, rank, f"node-{rank}"
        self.contact = Contact(node=self.name, host=self.name, address=f"{self.name}:1")
        self.seals, self.team, self.heard, self.saved = {}, None, {}, []
        self.is_up = self.has_rank = True
        self._boot()

    def _boot(self):
        self.is_up, self.leader, self.running, self.has_news, self.to_tell = True, None, set(), False, set()
        self.machine = AttemptMachine("run", self.job.record, self.contact, WAITS, lambda: self.job.now, self._act)
        if self.team:
            self.machine.rejoin(self.team)
        for seal in list(self.seals.values()):
            if not seal.replica:
                self._admit()
            self.machine.add_shard(seal, b"")
        if self.seals:
            self.machine.start()
        if self.has_rank:
            self._admit()
            self.machine.connect(self.rank, [id for id in self.saved if not self.is_settled(id)])
            if self.machine.shards.lost:
                self.machine.start()

    def _admit(self):
        self.machine.admit(self.rank, RankCall(f"client-{self.rank}", 0, timeout=600, process="trainer"))

    def _act(self, action):
        if isinstance(action, KeepTeam):
            self.team = action.team
        elif isinstance(action, ReleaseSlot):
            assert not action.is_durable or action.checkpoint in self.job.commits, "a slot is freed too early"
            self.seals.pop((action.checkpoint, action.rank), None)
        elif isinstance(action, Learned):
            id, is_durable = action.checkpoint.id, action.checkpoint.status == "durable"
            assert not is_durable or id in self.job.commits, "it is called durable without a commit"
            self.heard[id] = self.heard[id] if self.is_settled(id) else action.checkpoint
        elif isinstance(action, Announce):
            self.to_tell |= self.machine.leading.members.links.keys()
        else:
            self.has_news = True
            self.running |= {name for name, (order, _) in self._chores().items() if order}

    def is_settled(self, id):
        return id in self.heard and self.heard[id].settled

    def status(self, step):
        checkpoint = self.heard[id_at(step)]
        return checkpoint.problem.error if checkpoint.problem else checkpoint.status

    def save(self, step, **fields):
        id, chunks = id_at(step), (Chunk(10, records.digest(b"%d %d" % (step, self.rank)), 0),)
        where = {"attempt": self.job.record, "checkpoint": id, "rank": self.rank, "tree": (0, 0), "pieces": (0, 0)}
        shard = Shard(**where, tags=(), metrics={}, saved_at=0, **fields)
        self.machine.start()
        self.machine.begin_save(self.rank, id, 10)
        self.saved.append(id)
        self._keep(SealRecord(store="store", run="run", client=f"client-{self.rank}", shard=shard, chunks=chunks))

    def _keep(self, seal):
        if not self.machine.checkpoints.is_settled(seal.shard.checkpoint):
            self.seals[seal.shard.checkpoint, seal.shard.rank] = seal
            self.machine.add_shard(seal, b"")

    def end_rank(self):
        self.has_rank = False
        if self.is_up:
            self.machine.disconnect(self.rank)

    def kill(self, *, wipe=False):
        for node in self.job.nodes:
            if node.leader and self in (node, node.leader):
                node.break_call()
        self.is_up = False
        if wipe:
            self.seals, self.team = {}, None

    def restart(self, *, wipe=False):
        self.kill(wipe=wipe)
        self._boot()
        if self.has_rank and self.rank == 0:
            self.job.join()

    # The call between a leader and this node.

    def break_call(self):
        leader, self.leader = self.leader, None
        leader.machine.note_break(self.name, "it hung up.")
        self.machine.lose_leader()

    def _answer(self, leader):
        self.machine.accept_leader(leader.machine.leading.term, self.contact, leader.contact)
        self.leader, self._said = leader, None

    def _report(self):
        self.has_news = False
        if (report := self.machine.report()) != self._said:
            self._said = report
            self.leader.machine.hear_member(report)
            self.leader.to_tell.add(self.name)

    def _hear(self):
        self.leader.to_tell.remove(self.name)
        self.machine.hear(self.leader.machine.view(self.name))

    def _link_steps(self):
        links = self.machine.leading.members.links if self.machine.leading else {}
        for node in self.job.nodes:
            if node.leader is self and node.name not in links:
                yield node.break_call
            elif node.leader is self:
                if node.has_news:
                    yield node._report
                if node.name in self.to_tell and links[node.name].is_up:
                    yield node._hear
            elif node.name in links and node.is_up and not node.leader:
                yield functools.partial(node._answer, self)
            elif node.name in links and not node.is_up and not links[node.name].error:
                yield functools.partial(self.machine.note_break, node.name, "it does not answer.")

    # Its tasks.

    def _chores(self):
        machine, leading = self.machine, self.machine.leading
        chores = {"flush": (due.flush(machine), self._upload), "look": (due.look_ups(machine), self._look)}
        chores |= {route: (replica, self._replicate) for route, replica in due.replicas(machine).items()}
        if leading:
            chores["prepare"] = due.preparation(machine, leading), self._prepare
            chores["commit"] = leading.leader.next_commit, self._commit
            chores["prune"] = leading.prune_request, machine.note_pass
        return chores

    def _upload(self, flush):
        id, rank = flush.checkpoint, flush.ranks[0]
        if not due.ordered_flush(self.machine) and id in self.job.commits:
            self.machine.settle(_durable(id))
        else:
            self.job.uploads[id, rank] = index = self.seals[id, rank].chunks[0].digest
            self.machine.note_upload(id, rank, Upload(index, 10))

    def _look(self, ids):
        for id in ids:
            if id in self.job.commits:
                self.machine.settle(_durable(id))

    def _replicate(self, replica):
        target = next(node for node in self.job.nodes if node.contact == replica.target)
        target.machine.start()
        if (shard := (replica.checkpoint, replica.rank)) not in target.seals:
            target._keep(self.seals[shard].model_copy(update={"replica": True}))
        self.machine.note_replica(replica)

    def _prepare(self, order):
        if not isinstance(order, Begin | LookUp):
            self.machine.note_registration(self.job.twin)
        elif (id := order.checkpoint) in self.job.commits:
            self.machine.tell_leader(Settled(_durable(id)))
        elif isinstance(order, Begin):
            assert self.machine.leading.is_registered, "a flush begins before its attempt is in the store"
            self.machine.tell_leader(Began(id, None))
        else:
            self.machine.tell_leader(NotStored(id))

    def _commit(self, commit):
        id, ranks = commit.checkpoint, range(self.job.record.world_size)
        assert commit.record.indexes == tuple(self.job.uploads.get((id, rank)) for rank in ranks)
        assert id not in self.job.commits, "it is committed twice"
        self.job.commits.append(id)
        self.machine.tell_leader(Settled(_durable(id)))

    def steps(self):
        """All that could happen next. A try that could only fail again is not among them."""
        chores, job = self._chores(), self.job
        self.running = {name for name in self.running if name in chores and chores[name][0]}
        yield from self._link_steps()
        for name, (order, work) in chores.items():
            needs_store = name in ("flush", "prepare", "commit")
            trouble = OUTAGE if job.is_store_down and order else None
            if needs_store and self.machine.troubles.get(name) != trouble:
                yield functools.partial(self.machine.note_trouble, name, trouble)
            elif name in self.running and self._may_succeed(name, order):
                yield functools.partial(work, order)

    def _may_succeed(self, name, order):
        if isinstance(order, Replica):
            return any(node.contact == order.target and node.is_up for node in self.job.nodes)
        return not self.job.is_store_down and (name != "look" or set(order) & set(self.job.commits))


class MadeUpJob:
    """Rank N is on node N. `twin` is the attempt of another job that came to the store first."""

    def __init__(self, nodes=1, twin=None, **settings):
        self.record, self.now, self.twin = attempt(nodes, **settings), 0.0, twin
        self.uploads, self.commits, self.is_store_down = {}, [], False
        self.nodes = [MadeUpNode(self, rank) for rank in range(nodes)]
        self.join()

    def join(self):
        first = self.nodes[0]
        first.machine.lead(first.contact, [Member(contact=node.contact, ranks=(node.rank,)) for node in self.nodes])

    def steps(self):
        return [step for node in self.nodes if node.is_up for step in node.steps()]

    def run(self):
        """Until nothing is left to do."""
        for _ in range(10_000):
            if not (steps := self.steps()):
                return
            steps[0]()
        raise AssertionError("the work never ends")

    def pass_time(self, seconds, around=None, **facts):
        self.now += seconds
        for node in self.nodes:
            if node.is_up:
                node.machine.tidy(around or Surroundings(), **facts)
                node.machine.tick()

    def wait(self, seconds=0, around=None, **facts):
        """Let the tasks finish, have a round of housekeeping so much later, and let them finish again."""
        self.run()
        self.pass_time(seconds, around, **facts)
        self.run()

    def save(self, step, **fields):
        for node in self.nodes:
            node.save(step, **fields)
        self.run()

    def end(self):
        for node in self.nodes:
            if node.has_rank:
                node.end_rank()

    @property
    def stored(self):
        return [step_of(id) for id in self.commits]
