"""A node's attempt, from events alone. The made-up nodes check that nothing is called durable too early."""

import random

import pytest

from ckptd_service.core.attempt import due, members, stuck
from ckptd_service.core.attempt.ranks import RankCall
from ckptd_service.core.attempt.stuck import Surroundings
from ckptd_service.core.messages import Report
from ckptd_service.core.records import Retention
from ckptd_service.core.tally import STORE
from ckptd_service.errors import Fenced
from support.made_up_nodes import OUTAGE, WAITS, MadeUpJob
from support.records import attempt_id, id_at

LONG = WAITS.deserted + 1


def statuses(job, step):
    return [node.status(step) for node in job.nodes if node.is_up]


def half_saved():
    """One node with two ranks, of which only the first has saved step 1. Then its trainers are gone."""
    job = MadeUpJob(2)
    del job.nodes[1]
    node = job.nodes[0]
    node.kill(wipe=True)
    node.restart()
    node.save(1)
    job.end()
    return job, node


def test_a_save_is_durable_on_all_nodes_and_the_nodes_part_once_the_job_has_gone():
    job = MadeUpJob(3)
    job.save(1)
    assert (statuses(job, 1), job.stored) == (["durable"] * 3, [1])
    assert [rank.stage for rank in job.nodes[0].machine.rank_statuses()] == ["durable"] * 3
    job.end()
    job.wait()
    assert all(node.team and node.machine.is_finished and not node.seals for node in job.nodes)
    job.wait(WAITS.hang_up + 1)
    assert not any(node.team or node.leader for node in job.nodes)


def test_a_second_process_for_a_rank_is_refused():
    with pytest.raises(Fenced, match="another process is already rank 0"):
        MadeUpJob().nodes[0].machine.admit(0, RankCall("another", 0))


def test_an_outage_reaches_all_nodes_and_so_does_its_end():
    job = MadeUpJob(2)
    job.is_store_down = True
    job.save(1)
    assert (statuses(job, 1), [node.machine.trouble for node in job.nodes]) == (["buffered"] * 2, [OUTAGE] * 2)
    job.is_store_down = False
    job.run()
    assert (statuses(job, 1), [node.machine.trouble for node in job.nodes]) == (["durable"] * 2, [None] * 2)


def test_a_restart_flushes_all_that_the_buffer_has_in_whatever_order_it_is_found():
    job = MadeUpJob()
    job.is_store_down = True
    for step in (1, 2, 3):
        job.save(step)
    (node,) = job.nodes
    node.seals, job.is_store_down = dict(reversed(node.seals.items())), False
    node.restart()
    job.run()
    assert job.stored == [1, 2, 3]


def test_the_job_that_came_second_writes_nothing_and_leaves_no_seal():
    job = MadeUpJob(2, twin="000001-ffffffff")
    job.save(1)
    assert (statuses(job, 1), job.uploads, [node.seals for node in job.nodes]) == (["fenced"] * 2, {}, [{}, {}])
    with pytest.raises(Fenced, match="another job that began from the same place"):
        job.nodes[1].save(2)


def test_a_fenced_job_saves_no_more_but_what_it_has_buffered_is_flushed():
    job = MadeUpJob(2)
    job.is_store_down = True
    job.save(1)
    job.nodes[0].machine.fence(attempt_id(2))
    job.is_store_down = False
    job.wait()
    assert job.stored == [1]
    with pytest.raises(Fenced, match="gone on in a newer attempt"):
        job.nodes[1].save(2)


def test_a_failure_from_before_the_leaders_call_fails_the_save_on_all_nodes_and_keeps_their_seals():
    job = MadeUpJob(2)
    job.nodes[0].save(1)
    job.nodes[1].machine.abandon(1, id_at(1), "buffer_full", "no room")
    job.run()
    assert (statuses(job, 1), len(job.nodes[0].seals)) == (["buffer_full"] * 2, 1)


def test_part_of_a_checkpoint_is_given_up_once_its_ranks_have_long_been_gone():
    job, node = half_saved()
    job.wait(WAITS.deserted)
    assert (node.status(1), stuck.outlives_sidecar(node.machine, id_at(1), 0)) == ("incomplete", False)
    job.wait(1)
    assert node.heard[id_at(1)].problem.message == "step 1 is incomplete: rank 1 never saved it."


def test_it_waits_for_suspended_ranks_for_as_long_as_they_would_and_there_is_room():
    job, node = half_saved()
    job.wait(LONG, may_return=True)
    assert node.status(1) == "incomplete"
    assert [stuck.awaited_processes(node.machine, now) for now in (599, 600)] == [["trainer"], []]
    job.wait(0, Surroundings(starving_runs={"other"}), may_return=True)
    assert node.status(1) == "timeout"


def test_a_fence_gives_it_up_at_once():
    job, node = half_saved()
    node.machine.fence(attempt_id(2))
    job.wait()
    assert node.status(1) == "timeout"


@pytest.mark.parametrize("cause", ["deserted", "drain", "in the way"])
def test_a_job_on_several_nodes_gives_nothing_up_and_uploads_what_it_has(cause):
    job = MadeUpJob(2)
    job.nodes[1].save(1)
    job.end()
    job.wait(0, Surroundings(starving_runs={"run"}, is_crowded=True))
    assert job.uploads == {}
    if cause == "drain":
        job.nodes[1].machine.drain()
    job.wait(LONG * (cause == "deserted"), Surroundings(starving_runs={"other"}, is_crowded=cause == "in the way"))
    assert (list(job.uploads), job.nodes[1].status(1)) == ([(id_at(1), 1)], "incomplete")
    assert not job.nodes[1].machine.needs_slot(id_at(1), 1)


def without_leader(steps, **settings):
    """These steps are buffered on two nodes, and then the job and its leader's node are gone."""
    job = MadeUpJob(2, **settings)
    job.is_store_down = True
    for step in steps:
        job.save(step)
    job.end()
    job.nodes[0].kill(wipe=True)
    job.is_store_down = False
    return job, job.nodes[1]


def test_a_node_without_its_job_and_leader_uploads_the_newest_first_and_replicas_last():
    job, _ = without_leader([1, 2], replicas=1)
    job.wait()
    assert (list(job.uploads), job.commits) == ([(id_at(step), rank) for step in (2, 1) for rank in (1, 0)], [])


def test_it_gives_up_only_what_the_run_has_gone_on_without_or_the_store_has_deleted():
    job, node = without_leader([1, 2, 3])
    newer = MadeUpJob().nodes[0].machine
    newer.record = job.record.model_copy(update={"id": attempt_id(2), "parent": id_at(2)})
    newer.start()
    node.machine.note_deleted(id_at(1))
    job.wait(0, Surroundings([newer]))
    assert ([node.status(step) for step in (1, 2, 3)], list(job.uploads)) == (
        ["timeout", "buffered", "timeout"],
        [(id_at(2), 1)],
    )


def test_a_restore_adopts_the_attempt_and_commits_from_the_replicas():
    job, node = without_leader([1, 2], replicas=1)
    assert node.machine.adopt(attempt_id(2), node.contact, [], Report(STORE))
    job.run()
    assert job.stored == [1, 2]


def test_a_running_job_keeps_its_leader_and_a_dead_one_takes_the_later():
    job = MadeUpJob(2)
    job.save(1)
    machine, contact = job.nodes[1].machine, job.nodes[1].contact
    assert not machine.adopt(attempt_id(3), contact, [], Report(STORE))
    job.end()
    assert machine.adopt(attempt_id(3), contact, [], Report(STORE))
    with pytest.raises(Fenced, match="has another leader"):
        machine.accept_leader(attempt_id(2), contact, job.nodes[0].contact)


@pytest.mark.parametrize(("replicas", "outcome"), [(0, "corrupt"), (1, "durable")])
def test_a_damaged_shard_costs_its_checkpoint_unless_another_node_has_a_copy(replicas, outcome):
    job = MadeUpJob(2, replicas=replicas)
    job.is_store_down = True
    job.save(1)
    assert job.nodes[1].machine.note_damage(id_at(1), 1, "it is damaged") == bool(replicas)
    job.is_store_down = False
    job.run()
    assert statuses(job, 1) == [outcome] * 2


def test_a_silent_member_is_named_once_and_gets_its_replicas_again_when_it_is_back():
    job = MadeUpJob(2, replicas=1)
    job.is_store_down = True
    job.save(1)
    leader, member = job.nodes
    member.kill(wipe=True)
    job.now += WAITS.peer_gone
    assert [leader.machine.tick(), leader.machine.tick()] == [["it hung up."], []]
    assert leader.machine.silent_nodes == "the sidecar on node-1 (node-1:1) does not answer."
    assert leader.machine.rank_statuses()[1].stage == "unreachable"
    member.restart()
    job.run()
    assert (list(member.seals), leader.machine.silent_nodes) == ([(id_at(1), 0)], "")


def test_many_silent_members_count_as_gone_over_several_ticks(monkeypatch):
    monkeypatch.setattr(members, "GONE_AT_ONCE", 2)
    job = MadeUpJob(4)
    job.save(1)
    leader, *others = job.nodes
    for member in others:
        member.kill(wipe=True)
    job.now += WAITS.peer_gone
    assert [len(leader.machine.tick()) for _ in range(3)] == [2, 1, 0]
    assert len(leader.machine.leading.leader.away) == 3


def test_the_ranks_hear_that_retention_is_to_come_when_they_hear_that_a_save_is_durable():
    job = MadeUpJob(retention=Retention(keep_last=1))
    (node,) = job.nodes
    node.save(1)
    while not job.commits:
        job.steps()[0]()
    assert (node.status(1), node.machine.announcement.pruning, node.machine.has_work) == ("durable", True, True)
    job.run()
    assert (node.machine.announcement.pruning, node.machine.has_work) == (False, False)


def test_a_node_writes_nothing_until_it_knows_that_it_leads():
    job = MadeUpJob(2)
    machine = job.nodes[1].machine
    job.nodes[1].save(1)
    assert due.preparation(machine, machine.leading) is None


def random_history(seed):
    """Ranks save out of step, while calls break, the store fails, and sidecars stop and start."""
    chance = random.Random(seed)
    job = MadeUpJob(chance.randint(1, 4), replicas=chance.randint(0, 1), persist_every=chance.choice([None, 30]))
    wiped = chance.choice(job.nodes) if chance.random() < 0.3 else None
    for _ in range(250):
        node, luck = chance.choice(job.nodes), chance.random()
        if luck < 0.12 and node.is_up and len(node.saved) < min(len(other.saved) for other in job.nodes) + 2:
            node.save(step := len(node.saved) + 1, persist=step % 3 == 0)
        elif 0.12 <= luck < 0.14:
            node.kill(wipe=node is wiped)
        elif 0.14 <= luck < 0.24 and not node.is_up:
            node.restart()
        elif 0.24 <= luck < 0.26 and node.leader:
            node.break_call()
        elif 0.26 <= luck < 0.29:
            job.is_store_down = chance.random() < 0.3
        elif 0.29 <= luck < 0.34:
            job.pass_time(chance.choice([0.2, 6, 40]))
        elif steps := job.steps():
            chance.choice(steps)()
    return job, wiped


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_every_save_is_settled_and_none_is_lost_unless_with_a_buffer(seed):
    job, wiped = random_history(seed)
    job.is_store_down, last = False, max(len(node.saved) for node in job.nodes) + 1
    for node in job.nodes:
        if not node.is_up:
            node.restart()
    for node in job.nodes:
        for step in range(len(node.saved) + 1, last + 1):
            node.save(step, persist=step % 3 == 0)
    job.wait()
    job.end()
    job.wait()
    job.wait(WAITS.hang_up + 1)

    assert last in job.stored
    for step in range(1, last + 1):
        may_be_passed_over = job.record.persist_every and step % 3
        assert step in job.stored or may_be_passed_over or wiped
        for node in job.nodes:
            assert node.is_settled(id_at(step))
            # A new leader may pass over a step that the one before had just committed.
            assert node.status(step) == "durable" or may_be_passed_over or wiped
    assert all(node.machine.is_finished and not node.team for node in job.nodes)
    assert wiped or not any(id in job.commits for node in job.nodes for id, _ in node.seals)
