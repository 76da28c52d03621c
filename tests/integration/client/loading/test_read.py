"""`read` fills a state, alone, and leaves the run where it is."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptd
from support.processes import flip
from support.states import assert_same, snapshot, train, training, weights


def test_it_gives_what_restore_gives(ckpt, connect, transport):
    saved = training() | {"tokens": 5}
    train(saved, 2)
    ckpt.save(2, saved)
    state = training(1) | {"tokens": 0}
    found = ckpt.read(state)
    assert (found.step, found.source, state["tokens"]) == (2, "memory", 5)
    assert_same(snapshot(state), snapshot(saved))
    state = {"tokens": 0, "new": 1}
    assert connect(transport=transport).read(state, 2, skip=["new"]).id == found.id
    assert state == {"tokens": 5, "new": 1}


def test_a_look_back_in_mid_run_abandons_nothing(ckpt):
    first = ckpt.save(1, weights(1))
    ckpt.save(2, weights(2))
    ckpt.read(state := weights(0), 1)
    assert_same(state, weights(1))
    with pytest.raises(ValueError, match="lower than the last one"):
        ckpt.save(1, state)
    assert ckpt.save(3, weights(3)).wait().id[:15] == first.checkpoint.id[:15]
    assert [(c.step, c.abandoned) for c in ckpt.checkpoints()] == [(1, False), (2, False), (3, False)]


def test_a_reader_neither_fences_the_job_nor_takes_its_run_over(shared_sidecar, connect, run):
    job, evaluator = connect(), connect()
    job.save(1, weights(1)).wait()
    evaluator.read(weights(0))
    assert len([a for a in shared_sidecar.get("/v1/status")["attempts"] if a["run"] == run]) == 1
    with pytest.raises(ckptd.RunExists):
        evaluator.save(2, weights(2))
    assert job.save(2, weights(2)).wait().status == "durable"


def test_mistakes_are_named_and_change_nothing(shared_sidecar, connect, run):
    with pytest.raises(ckptd.NotFound, match="has no checkpoints"):
        connect().read({})
    connect().save(1, weights(1)).wait()
    with pytest.raises(ckptd.NotFound, match="no checkpoint at step 7"):
        connect().read({}, 7)
    with pytest.raises(ckptd.StateMismatch, match="w is a float32"):
        connect().read(state := weights(0, 2))
    assert_same(state, weights(0, 2))
    with pytest.raises(TypeError, match="the state must be a dict"):
        connect().read("latest")
    assert shared_sidecar.client("another", start_over=True).read(weights(0), run=run).step == 1


def test_only_latest_falls_back_from_damage(serve, tmp_path, caplog):
    sidecar = serve()
    with sidecar.client() as ckpt:
        saves = [ckpt.save(step, weights(step)).wait() for step in (1, 2)]
    flip(max((tmp_path / "store/run/data" / saves[1].id).glob("*.pack"), key=lambda path: path.stat().st_size))
    ckpt, state = sidecar.restart(wipe=True).client(), weights(0)
    assert ckpt.read(state).step == 1
    assert_same(state, weights(1))
    assert "step 2 of run 'run' is damaged" in caplog.text
    with pytest.raises(ckptd.Corrupt):
        ckpt.read(state, 2)


def one_rank_reads(address, run):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))

    def state(scale):
        return {"w": distribute_tensor(scale * torch.arange(6.0), mesh, [Shard(0)]), "own": scale * (rank + 1)}

    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, state(10)).wait()
        target = state(0)
        if rank == 1:
            ckpt.read(target)
        read = target["w"].to_local().tolist(), target["own"]
        # The ranks are still in step.
        return read, ckpt.restore(target).step


def test_one_rank_reads_its_own_part_without_the_others(shared_sidecar, connect, launch, run):
    results = launch(one_rank_reads, shared_sidecar.address, run, ranks=2).results()
    assert results == [[[[0, 0, 0], 0], 1], [[[30, 40, 50], 20], 1]]
    connect().read(whole := {"w": torch.zeros(6)})
    assert_same(whole["w"], 10 * torch.arange(6.0))
