"""Several ranks on one node."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.processes import die, error_of, eventually
from support.states import assert_same, weights


def save_amid_collectives(address, transport):
    rank, size = dist.get_rank(), dist.get_world_size()
    with ckptd.Checkpointer("busy", address=address, transport=transport, timeout=100) as ckpt:
        for step in range(10):
            total, received = torch.tensor(rank + step), torch.tensor(0)
            reducing = dist.all_reduce(total, async_op=True)
            # Half of the ranks save while the other half wait for them to receive.
            if rank % 2:
                ckpt.save(step, weights(rank + step, 0.1), metrics={"rank": rank})
                dist.recv(received, rank - 1)
            else:
                dist.send(torch.tensor(step), rank + 1)
                ckpt.save(step, weights(rank + step, 0.1), metrics={"rank": rank})
            reducing.wait()
            dist.barrier()
            assert (total, received) == (sum(range(size)) + size * step, step * (rank % 2))


def each_gets_its_own(address, transport):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    with ckptd.Checkpointer("own", address=address, transport=transport) as ckpt:
        ckpt.save(1, {"rng": ckptd.RNG(), "loader": {"position": rank, f"worker {rank}": 1}} | weights(rank))
        expected = torch.rand(3)
    state = {"rng": ckptd.RNG(), "loader": {}} | weights(9)
    with ckptd.Checkpointer("own", address=address, transport=transport) as ckpt:
        assert ckpt.restore(state).world_size == 4
        assert_same(torch.rand(3), expected)
        assert state["loader"] == {"position": rank, f"worker {rank}": 1}
        assert_same(state["w"], weights(rank)["w"])


def healthy_job(address):
    transport = ("shm", "stream")[dist.get_rank() // 2]
    save_amid_collectives(address, transport)
    each_gets_its_own(address, transport)


def test_four_ranks(serve, launch):
    sidecar = serve()
    launch(healthy_job, sidecar.address, ranks=4).results()
    busy = sidecar.client("busy")
    assert [(c.step, c.status, c.metrics) for c in busy.checkpoints()] == [
        (s, "durable", {"rank": 0}) for s in range(10)
    ]
    assert_same(busy.load(rank=3), weights(3 + 9, 0.1))
    own = sidecar.client("own")
    assert own.load(keys=["loader"], rank=2) == {"loader": {"position": 2, "worker 2": 1}}
    with pytest.raises(ckptd.StateMismatch, match=r"w was saved per rank.*skip=\['w'\]"):
        own.restore({"w": weights(9)["w"]})


def misbehave(address):
    rank, said = dist.get_rank(), {}

    def start(run, timeout=100, **options):
        dist.barrier()
        return ckptd.Checkpointer(run, address=address, timeout=timeout, **options)

    ckpt = start("absent")
    ckpt.save(1, {}).wait()
    if rank != 3:
        save = ckpt.save(2, {})
    dist.barrier()
    if rank != 3:
        eventually(lambda: "rank 3 sent" in error_of(lambda: save.wait(timeout=0.05)))
        said["absent"] = error_of(lambda: save.wait(timeout=0.05))
    dist.barrier()
    said["absent close"] = error_of(ckpt.close) if rank != 3 else ckpt.close()

    ckpt = start("other step")
    save = ckpt.save(21 if rank == 3 else 20, {})
    if rank != 3:
        said["other step"] = error_of(save.wait)
    dist.barrier()
    if rank != 3:
        ckpt.save(30, {})
    else:
        error_of(save.wait)
        ckpt.save(30, {})
    ckpt.close()

    ckpt = start("one fails")
    state = {"bad": lambda: 0} if rank == 1 else {}
    if rank == 1:
        said["one fails"] = error_of(lambda: ckpt.save(5, state))
    else:
        # The verdict is there before this rank's own save, which must leave it to `wait`.
        ckpt.prepare(state)
        eventually(lambda: "failed" in [c.status for c in ckpt.checkpoints()])
        said["one fails"] = error_of(ckpt.save(5, state).wait)
    ckpt.save(5, {"try": 2})
    ckpt.close()

    ckpt, state = start("one fails"), {"try": 0} | ({"unknown": 0} if rank == 2 else {})
    said["mismatch"] = error_of(lambda: ckpt.restore(state))
    assert state["try"] == 0
    said["other ref"] = error_of(lambda: ckpt.restore({}, "latest" if rank else 5))
    said["forgot restore"] = error_of(lambda: ckpt.save(6, {}))
    if rank == 0:
        ckpt.load()
    dist.barrier()
    ckpt.save(6, {})
    ckpt.close()

    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    with start(f"pair {rank // 2}", process_group=pairs[rank // 2]) as ckpt:
        assert ckpt.restore({}) is None
        assert ckpt.save(1, {}).wait().world_size == 2

    alone, lone_restore = start("alone", timeout=2), start("lone restore", timeout=2)
    if rank == 0:
        alone.save(1, {})
        said["alone"] = error_of(alone.close)
        said["lone restore"] = error_of(lambda: lone_restore.restore({}))
    with start(f"local {rank}", process_group="local") as ckpt:
        assert ckpt.save(1, {}).wait().world_size == 1
    return said


@pytest.mark.slow
def test_ranks_that_misbehave_hang_nobody(serve, launch):
    sidecar = serve()
    said = launch(misbehave, sidecar.address, ranks=4).results()
    first = said[0]
    assert first["absent"].startswith("Timeout: step 2 is not durable after 0.05 s: rank 3 sent nothing")
    assert "step 2 will never be buffered: rank 3" in first["absent close"]
    assert "step 20 will never be buffered: rank 3" in first["other step"]
    assert "failed on rank 1: bad holds a function" in first["one fails"]
    assert first["mismatch"].startswith("StateMismatch: on rank 2: the checkpoint lacks unknown")
    assert all("All must restore the same ref" in rank["other ref"] for rank in said)
    assert all(rank["forgot restore"].startswith("RunExists") for rank in said)
    for case in ("alone", "lone restore"):
        assert "ranks 1, 2 and 3" in first[case]
        assert 'process_group="local"' in first[case]

    absent = sidecar.get("/v1/runs/absent/checkpoints/2")
    assert (absent["status"], absent["missing_ranks"]) == ("incomplete", [3])
    assert sidecar.get("/v1/runs/absent")["latest"]["step"] == 1
    assert sidecar.client("other step").get().step == 30
    assert sidecar.client("one fails").load(5, rank=1) == {"try": 2}


class DieWhenSaved:
    def state_dict(self):
        die()

    def load_state_dict(self, state):
        pass


def crash_inside_step_20(address, transport):
    rank = dist.get_rank()
    state = weights(0)
    with ckptd.Checkpointer("run", address=address, transport=transport) as ckpt:
        found = ckpt.restore(state)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            ckpt.save(10, weights(10 + rank)).wait()
            if rank == 0:
                ckpt.save(20, weights(20))
                signal.pause()
            eventually(lambda: len(ckpt.checkpoints()) == 2)
            ckpt.save(20, {"fatal": DieWhenSaved()})
        assert_same(state, weights(10 + rank))
        listed = [(c.step, c.status) for c in ckpt.checkpoints()]
        dist.barrier()
        ckpt.save(20, weights(30 + rank))
    return [found.step, listed]


def test_a_rank_killed_inside_a_save(serve, launch, transport):
    # Room for two shards a rank, so the abandoned one must make way.
    sidecar = serve("--buffer-size", "5Mi")
    job = launch(crash_inside_step_20, sidecar.address, transport, ranks=2, restarts=1)
    assert job.results() == [[10, [[10, "durable"], [20, "incomplete"]]]] * 2
    assert_same(sidecar.client().load(20, rank=0), weights(30))


def one_rank_finds_damage(address):
    state = weights(0)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        if found := ckpt.restore(state):
            return [found.step, state["seed"]]
        for step in (10, 20):
            ckpt.save(step, weights(step + dist.get_rank()))
    return None


def test_all_ranks_fall_back_together(serve, launch, tmp_path):
    sidecar = serve()
    launch(one_rank_finds_damage, sidecar.address, ranks=2).results()
    sidecar.restart(wipe=True)
    max((tmp_path / "store").glob("run/data/*/1-*.json")).unlink()
    assert launch(one_rank_finds_damage, sidecar.address, ranks=2).results() == [[10, 10], [10, 11]]


def restore_nothing(address, run):
    return ckptd.Checkpointer(run, address=address).restore({}).source


@pytest.mark.slow
def test_an_empty_state_restores_on_another_number_of_ranks(shared_sidecar, connect, launch, run):
    connect().save(1, {"n": 1}).wait()
    assert launch(restore_nothing, shared_sidecar.address, run, ranks=2).results() == ["memory"] * 2


def relaunch(address, run):
    """The first launch dies when only rank 1 has come to the restore, and leaves its ballot in torchrun's store."""
    ckpt = ckptd.Checkpointer(run, address=address, timeout=60)
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    # As under a launcher that does not keep the launches' keys apart.
    dist.distributed_c10d._get_process_group_store = lambda group: store
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    def has_voted(rank):
        rolls = [store.get(key) for key in store.list_keys() if key.endswith("/1/ballots")]
        return any(line.startswith(b"%d " % rank) for roll in rolls for line in roll.splitlines())

    if first and dist.get_rank() == 0:
        eventually(lambda: has_voted(1))
        die()
    if not first and dist.get_rank() == 1:
        eventually(lambda: has_voted(0))
    found = ckpt.restore({})
    return found, ckpt.save(1, {"rank": dist.get_rank()}).wait().world_size


@pytest.mark.slow
def test_ranks_meet_although_an_earlier_launch_left_keys_behind(shared_sidecar, launch, run):
    job = launch(relaunch, shared_sidecar.address, run, ranks=2, launcher=["--max-restarts=1"])
    assert job.results() == [[None, 2]] * 2
    assert "SIGKILL" in job.output or "exitcode: -9" in job.output
