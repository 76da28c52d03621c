"""The leader's decisions, from events alone."""

import dataclasses
import json
import random

import pytest

from ckptd_service.core.events import Began, Begin, Gone, LookUp, Merge, NotStored, Settled, Team, Tick
from ckptd_service.core.leader import Leader
from ckptd_service.core.messages import LEFT, Commit, Flush, Holding, Report, Trouble
from ckptd_service.core.models import Checkpoint, Problem
from support.records import UPLOAD, attempt, id_at, summary


class Job:
    """A leader on node "a", and what each node holds. Rank N is on the Nth node."""

    def __init__(self, nodes="a", replicas=0, **settings):
        self.leader, self.now = Leader(attempt(len(nodes), **settings)), 0.0
        self.nodes, self.held = nodes, {node: {} for node in nodes}
        self.lists = {"": b""}
        self.actions = []
        if nodes[1:]:
            self.tell(Team(frozenset(nodes[1:]), replicas))

    def tell(self, event):
        """Returns the work that the leader has newly ordered. Commits are taken one at a time."""
        self.leader.handle(event, self.now)
        due = [self.leader.merge, self.leader.next_commit, *self.leader.preparations]
        new = [order for order in due if order and not any(order is old for old in self.actions)]
        self.actions += new
        return new

    def report(self, node, **fields):
        shards = tuple(self.held[node].values())
        reached = {s.rank: s.checkpoint for s in sorted(shards, key=lambda s: s.checkpoint) if not s.replica}
        return self.tell(Report(node, shards, self.lists, **{"reached": reached} | fields))

    def seal(self, step, nodes=None, **fields):
        new = []
        for node in nodes or self.nodes:
            shard = summary(step, **{"rank": self.nodes.index(node)} | fields)
            self.held[node][step, shard.rank] = shard
            new += self.report(node)
        return new

    def flush(self, step):
        """Do what the leader orders, up to its commit."""
        before = len(self.actions)
        self.upload(step)
        assert id_at(step) in [action.checkpoint for action in self.actions[before:] if isinstance(action, Commit)]
        self.tell(Settled(Checkpoint(id=id_at(step), step=step, status="durable")))
        return [action for action in self.actions[before:] if not isinstance(action, Commit)]

    def upload(self, step, base=None):
        self.tell(Began(id_at(step), base))
        for node in self.nodes:
            for rank in self.leader.view(node).flush.ranks:
                self.held[node][step, rank] = dataclasses.replace(self.held[node][step, rank], upload=UPLOAD)
            self.report(node)

    def shown(self, step, node="a"):
        self.tell(Tick())
        return self.leader.view(node).checkpoints[id_at(step)]

    def seal_pieces(self, step, node, start, size):
        """Seal a shard that has this part of a tensor of 4 elements."""
        self.lists[name := f"{start}+{size}"] = json.dumps([["w", "uint8", [4], [[0, [start], [size]]]]]).encode()
        return self.seal(step, node, pieces=name)


def test_a_checkpoint_is_buffered_with_its_last_shard_and_committed_with_its_last_upload():
    job = Job("ab")
    assert job.seal(1, "a") == []
    assert (job.shown(1).status, job.shown(1).missing_ranks) == ("incomplete", (1,))
    assert job.seal(1, "b") == [Begin(id_at(1))]
    assert (job.shown(1).status, job.leader.view("b").flush) == ("buffered", None)
    job.tell(Began(id_at(1), None))
    assert [job.leader.view(node).flush for node in "ab"] == [Flush(id_at(1), (0,)), Flush(id_at(1), (1,))]
    assert job.seal(1, "a", upload=UPLOAD) == []
    (commit,) = job.seal(1, "b", upload=UPLOAD)
    assert commit.record.indexes == (UPLOAD.index,) * 2
    assert job.report("b") == []


def test_a_verdict_is_repeated_until_a_node_has_let_go():
    job = Job("ab")
    job.seal(1)
    job.flush(1)
    assert job.leader.verdicts_for("b")[id_at(1)].status == "durable"
    job.held["b"].clear()
    job.report("b")
    assert (job.leader.verdicts_for("b"), job.leader.unsettled, job.leader.newest_durable) == ({}, set(), id_at(1))


def test_flushes_go_oldest_first_and_a_drain_turns_to_the_newest_once():
    job = Job()
    for step in (1, 2, 3, 4):
        job.seal(step)
    assert job.flush(1) == [Begin(id_at(2))]
    assert job.report("a", draining=True) == [Begin(id_at(4))]
    job.held["a"][5, 0] = summary(5)
    assert job.report("a", draining=True) == []


def test_flushes_overlap_and_each_builds_on_the_one_before_if_that_spares_enough():
    job = Job()
    for step in (1, 2, 3, 4):
        job.seal(step, repeated=0 if step == 3 else 1 << 20)
    assert job.tell(Began(id_at(1), None)) == [Begin(id_at(2), id_at(1))]
    assert job.tell(Began(id_at(2), id_at(1))) == []
    assert job.leader.view("a").flush == Flush(id_at(1), (0,))
    job.upload(1)
    # Step 1 is not committed yet.
    assert job.leader.view("a").flush == Flush(id_at(2), (0,), id_at(1), {0: UPLOAD.index})
    assert job.actions[-1] == Begin(id_at(3), None)
    job.upload(2, id_at(1))
    job.tell(Began(id_at(3), None))
    # Uploads do not run far ahead of a store that takes no commits.
    assert job.leader.view("a").flush is None
    assert job.tell(Settled(Checkpoint(id=id_at(1), step=1, status="durable")))[1:] == [Begin(id_at(4), id_at(3))]


def test_no_flush_builds_on_one_that_was_never_uploaded():
    job = Job()
    for step in (1, 2):
        job.seal(step, repeated=1 << 20)
    job.tell(Began(id_at(1), None))
    job.tell(Began(id_at(2), id_at(1)))
    job.report("a", failures={id_at(1): Problem(error="corrupt", message="no")})
    assert job.leader.view("a").flush == Flush(id_at(2), (0,))


def test_persist_every_passes_over_all_but_the_newest_and_the_marked():
    job = Job(persist_every=60)
    job.seal(1)
    job.flush(1)
    assert job.seal(2) + job.seal(3) == []
    assert job.shown(2).superseded
    job.now = 61
    assert job.tell(Tick()) == [Begin(id_at(3))]
    job.seal(4, persist=True)
    job.seal(5, tags=("good",))
    job.seal(6)
    assert [job.flush(3), job.flush(4), job.flush(5)] == [[Begin(id_at(4))], [Begin(id_at(5))], []]
    assert job.report("a", hurry=True) == [Begin(id_at(6))]


def test_only_a_checkpoint_with_all_its_replicas_supersedes_another():
    job = Job("ab", replicas=1, persist_every=60)
    for step in (1, 2, 3):
        job.seal(step)
    assert (job.shown(2).status, job.shown(3).replicated) == ("buffered", False)
    job.seal(3, "a", rank=1, replica=True)
    job.seal(3, "b", rank=0, replica=True)
    assert (job.shown(2).superseded, job.shown(3).replicated) == (True, True)


def test_a_replica_is_uploaded_in_the_place_of_a_node_that_has_gone():
    job = Job("ab", replicas=1)
    job.seal(1)
    job.seal(1, "a", rank=1, replica=True)
    job.tell(Began(id_at(1), None))
    assert job.leader.view("a").flush.ranks == (0,)
    job.tell(Gone("b"))
    assert (job.leader.view("a").flush.ranks, job.leader.away) == ((0, 1), {"b"})


def test_nothing_is_given_up_while_a_node_is_away():
    job = Job("ab")
    job.seal(1)
    job.tell(Gone("b"))
    assert (job.shown(1).status, job.shown(1).problem) == ("incomplete", None)
    job.report("b")
    assert job.shown(1).status == "buffered"


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"reached": {1: LEFT}}, "timeout", "will never be buffered: rank 1"),
        ({"lost": frozenset({(id_at(1), 1)})}, "unavailable", "was lost with the sidecar's buffer"),
    ],
)
def test_the_store_is_asked_before_a_checkpoint_is_given_up(fields, error, words):
    job = Job("ab")
    job.seal(1, "a")
    assert job.report("b", **fields) == [LookUp(id_at(1), (1,) * ("lost" in fields))]
    assert job.shown(1).problem is None
    job.tell(NotStored(id_at(1)))
    assert job.shown(1).problem.error == error
    assert words in job.shown(1).problem.message


def test_a_rank_that_writes_through_is_not_missing_and_has_its_save_flushed():
    job, through = Job("ab", persist_every=3600), frozenset({(id_at(2), 1)})
    job.seal(1)
    job.flush(1)
    job.seal(2, "a")
    assert job.report("b", through=through, reached={1: LEFT}) == []
    assert (job.shown(2).status, job.shown(2).missing_ranks) == ("incomplete", ())
    assert job.seal(2, "b", upload=UPLOAD) == [Begin(id_at(2), is_under_way=True)]
    job.tell(Began(id_at(2), None))
    assert [job.leader.view(node).flush.ranks for node in "ab"] == [(0,), ()]


def test_a_shard_that_is_no_longer_written_through_is_missing_again():
    job = Job("ab")
    job.seal(1, "a")
    job.report("b", through=frozenset({(id_at(1), 1)}))
    job.tell(Gone("b"))
    assert job.shown(1).missing_ranks == (1,)


def test_lost_shards_that_the_store_has_count_whenever_their_nodes_speak_up():
    job = Job("abc")
    job.seal(1, "a")
    job.report("c")
    for rank, node in ((1, "b"), (2, "c")):
        assert job.report(node, lost=frozenset({(id_at(1), rank)})) == [LookUp(id_at(1), (rank,))]
        job.tell(NotStored(id_at(1), (Holding(attempt(3), (summary(1, rank, upload=UPLOAD),), job.lists),)))
    assert job.shown(1).status == "buffered"


def test_one_ranks_failure_and_one_nodes_trouble_reach_all():
    job, problem, trouble = Job("ab"), Problem(error="unspecified", message="no"), Trouble("503", 0, 0)
    job.seal(1, "a")
    job.report("b", failures={id_at(1): problem}, trouble=trouble)
    assert (job.shown(1).status, job.shown(1).problem, job.leader.view("a").trouble) == ("failed", problem, trouble)
    job.report("b")
    assert job.leader.view("a").trouble is None


def test_a_layout_is_merged_once_and_later_checkpoints_wait_for_it():
    job = Job("ab")
    job.seal_pieces(1, "a", 0, 2)
    (merge,) = job.seal_pieces(1, "b", 2, 2)
    assert job.seal(2) + job.seal_pieces(3, "a", 0, 2) == []
    assert [job.leader.is_checking(id_at(step)) for step in (1, 2, 3)] == [True, True, False]
    assert job.tell(merged := merge.work_out()) == [Begin(id_at(1), None, merged.layout)]
    assert [job.shown(step).status for step in (1, 2)] == ["buffered"] * 2
    job.flush(1)
    assert [a.layout for a in job.actions if isinstance(a, Commit)] == [merged.layout] != [None]

    (again,) = job.seal_pieces(3, "b", 2, 2)
    job.tell(again.work_out())
    assert job.seal_pieces(4, "a", 0, 2) + job.seal_pieces(4, "b", 2, 2) == []
    assert job.shown(4).status == "buffered"


def test_pieces_that_leave_a_gap_fail_the_checkpoint():
    job = Job("ab")
    job.seal_pieces(1, "a", 0, 2)
    (merge,) = job.seal_pieces(1, "b", 3, 1)
    assert job.tell(merge.work_out()) == []
    assert job.shown(1).problem.error == "state_mismatch"
    assert "leave a gap or overlap in w [4]" in job.shown(1).problem.message


def test_a_lost_checkpoint_counts_as_superseded_by_one_that_is_still_being_merged():
    job, lost = Job(persist_every=60), frozenset({(id_at(1), 0)})
    job.lists["whole"] = json.dumps([["w", "uint8", [4], [[0, [0], [4]]]]]).encode()
    job.held["a"][2, 0] = summary(2, pieces="whole")
    (merge,) = job.report("a", lost=lost)
    job.tell(merge.work_out())
    job.tell(NotStored(id_at(1)))
    assert job.shown(1).superseded


@pytest.mark.parametrize("seed", range(20))
def test_seals_in_any_order_are_committed_once_each_and_in_the_order_of_saving(seed):
    chance, job = random.Random(seed), Job("abc")
    next_step, done = dict.fromkeys("abc", 1), 0
    while next_step or done < len(job.actions):
        if next_step and (done == len(job.actions) or chance.random() < 0.7):
            node = chance.choice(list(next_step))
            job.seal_pieces(
                step := next_step.pop(node),
                node,
                *[[0, 1 + step % 2], [1 + step % 2, 2 - step % 2], [3, 1]]["abc".index(node)],
            )
            next_step |= {node: step + 1} if step < 5 else {}
            continue
        action, done = job.actions[done], done + 1
        if isinstance(action, Merge):
            job.tell(action.work_out())
        elif isinstance(action, Begin):
            job.flush(int(action.checkpoint.split("-")[2]))
    assert [a.checkpoint for a in job.actions if isinstance(a, Commit)] == [id_at(step) for step in range(1, 6)]
