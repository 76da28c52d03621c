"""Who copies and reads which piece, and what is refused."""

import itertools
import logging
import logging.handlers
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ckptd
from support import parallel
from support.processes import error_of, eventually
from support.states import assert_same, weights


def ddp_state(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1000, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 50))


def split_replicas(address):
    rank, said = dist.get_rank(), {}
    model = torch.compile(nn.parallel.DistributedDataParallel(ddp_state(0)), backend="eager")
    plain = model._orig_mod.module
    optimizer = torch.optim.Adam(model.parameters())
    model._orig_mod(torch.randn(4, 1000) + rank).square().mean().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "ema": ckptd.Replicated(weights(7, 8) | {"rank": rank})}
    warnings = logging.handlers.BufferingHandler(100)
    logging.getLogger("ckptd").addHandler(warnings)
    with ckptd.Checkpointer("ddp", address=address) as ckpt:
        ckpt.save(1, state).wait()
        if rank == 0:
            assert_same(dict(ckpt.load(rank=2)["model"]), dict(plain.state_dict()))
        state["ema"] = ckptd.Replicated(weights(0, 8) | {"rank": None})
        ckpt.restore(state)
        assert_same(state["ema"].value, weights(7, 8) | {"rank": rank})
    said["one copy"] = 3 * sum(p.nbytes for p in plain.parameters()) + 8 * 2**20
    plain(torch.randn(4, 1000) + rank)
    with ckptd.Checkpointer("forgot", address=address) as ckpt:
        for step in range(3):
            ckpt.save(step, {"own": weights(rank, 2), "model": plain}).wait()
    said["warnings"] = [record.getMessage() for record in warnings.buffer if record.levelno >= logging.WARNING]
    return said


def test_ddp_and_replicated_state_is_stored_once(serve, launch, tmp_path):
    sidecar = serve()
    said = launch(split_replicas, sidecar.address, ranks=4).results()
    one_copy = said[0]["one copy"]
    folder = tmp_path / "store" / "ddp"
    eventually(lambda: not (folder / "holds").exists())
    stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    slots = [
        seal.with_suffix(".slot") for seal in sidecar.buffer.glob("*.durable") if '"run":"ddp"' in seal.read_text()
    ]
    sizes = [slot.stat().st_size for slot in slots]
    assert one_copy < sum(sizes) <= 1.05 * one_copy
    assert 0.99 * one_copy < stored <= 1.05 * one_copy
    assert len(sizes) == 4
    assert max(sizes) < 0.3 * one_copy

    (warning,) = itertools.chain(*(rank["warnings"] for rank in said))
    assert re.match(r"model/0.weight is the same on all 4 ranks.*ckptd.Replicated", warning)
    state = {"model": ddp_state(1), "ema": ckptd.Replicated({})}
    sidecar.client("ddp").restore(state)
    assert_same(state["ema"].value, weights(7, 8) | {"rank": 0})
    with pytest.raises(ckptd.StateMismatch, match=r"model/1\.running_mean was saved per rank"):
        sidecar.client("forgot").restore({"model": ddp_state(1)})
    sidecar.client("forgot").restore({"model": ckptd.Replicated(state["model"])})
    assert_same(state["model"].state_dict(), sidecar.client("forgot").load(rank=0)["model"])


def placements_and_refusals(address):
    rank, said = dist.get_rank(), {}
    grid, line = parallel.mesh((2, 2), ("a", "b")), parallel.mesh((4,), ("all",))
    layouts = [(grid, list(pair)) for pair in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)]
    layouts += [(line, [Shard(2)]), (grid, [_StridedShard(0, split_factor=2), Shard(0)])]
    layouts += [(line, [_StridedShard(0, split_factor=2)]), (parallel.mesh((3,), ("some",)), [Shard(0)])]
    tensors = [
        torch.rand(shape, generator=torch.Generator().manual_seed(1)) for shape in [(1, 2, 3), (9, 5, 1), (431, 411, 3)]
    ]

    def spread(fill, order):
        return {
            str(n): [distribute_tensor(fill(t), *layout, src_data_rank=None) for t in tensors]
            for n, layout in enumerate(order)
        }

    with ckptd.Checkpointer("placements", address=address) as ckpt:
        ckpt.save(1, spread(torch.clone, layouts)).wait()
        assert_same(ckpt.load(), {str(number): tensors for number in range(len(layouts))})
        for shift in (0, 5):
            order = layouts[shift:] + layouts[:shift]
            state, expected = spread(torch.zeros_like, order), spread(torch.clone, order)
            ckpt.restore(state)
            for key in state:
                assert_same([t.to_local() for t in state[key]], [t.to_local() for t in expected[key]], key)

    with ckptd.Checkpointer("gap", address=address) as ckpt:
        sharded = distribute_tensor(torch.ones(10, 4), line, [Shard(0)])
        said["gap"] = error_of(lambda: ckpt.save(1, {"w": sharded} if rank != 2 else {}).wait())
        said["shapes"] = error_of(lambda: ckpt.save(2, {"w": ckptd.Replicated(torch.ones(rank // 3 + 1))}).wait())
        said["partial"] = error_of(lambda: ckpt.save(3, {"w": DTensor.from_local(torch.ones(2), line, [Partial()])}))
        ckpt.save(5, {"w": sharded}).wait()

    with ckptd.Checkpointer("stages", address=address) as ckpt:
        stage = distribute_tensor(torch.full((4,), float(rank // 2)), grid["b"], [Shard(0)])
        ckpt.save(1, {"w": stage, "loader": {"position": rank}, "epoch": 3})
        state = {"w": torch.zeros_like(stage)}
        ckpt.restore(state)
        assert state["w"].full_tensor().tolist() == [rank // 2] * 4
        said["merged"] = error_of(lambda: ckpt.restore({"w": distribute_tensor(torch.zeros(4), line, [Shard(0)])}))

    with ckptd.Checkpointer(f"local {rank}", address=address, process_group="local") as ckpt:
        said["local"] = error_of(lambda: ckpt.save(1, {"w": sharded}))
    return said


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="older torches can't make these uneven shards")
def test_placements_gaps_and_stages(serve, launch):
    sidecar = serve()
    for said in launch(placements_and_refusals, sidecar.address, ranks=4).results():
        assert re.match(r"StateMismatch: step 1 .* ranks 0, 1 and 3 leave a gap .* w \[10, 4\]", said["gap"])
        assert "w is float32 [1] on rank 0, but float32 [2] on rank 3" in said["shapes"]
        assert re.match("UnsupportedValue: w is a DTensor .*Redistribute", said["partial"])
        assert "differs between ranks 0 and 2" in said["merged"]
        assert re.match("UnsupportedValue: w is sharded over ranks .*process_group", said["local"])
    assert [c.step for c in sidecar.client("gap").checkpoints() if c.status == "durable"] == [5]
    stages = sidecar.client("stages")
    assert [stages.load(rank=rank)["w"].tolist() for rank in (1, 2)] == [[0] * 4, [1] * 4]
    state = {"w": torch.zeros(4), "loader": {"position": -1}, "epoch": 0}
    with pytest.raises(ckptd.StateMismatch, match=r"loader/position was saved per rank.*skip="):
        stages.restore(state, skip=["w"])
    stages.restore(state, skip=["w", "loader"])
    assert (state["loader"], state["epoch"]) == ({"position": -1}, 3)


def ten_by_four(address):
    """Saves on the first launch, and checks on later ones."""
    line = parallel.mesh((dist.get_world_size(),), ("all",))
    model = nn.ParameterDict({"w": distribute_tensor(torch.zeros(10, 4), line, [Shard(0)])})
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "loader": dist.get_rank()}
    gradient = torch.arange(40.0).view(10, 4)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        if dist.get_world_size() == 4:
            model["w"].grad = distribute_tensor(gradient, line, [Shard(0)])
            state["optimizer"].step()
            ckpt.save(1, state)
        else:
            assert "skip=['loader']" in error_of(lambda: ckpt.restore(state))
            ckpt.restore(state, skip=["loader"])
    tensors = [model["w"], *state["optimizer"].state[model["w"]].values()]
    return [parallel.whole(tensor).tolist() for tensor in tensors]


@pytest.mark.slow
def test_from_4_ranks_to_1_3_and_8(serve, launch):
    sidecar = serve()
    saved = launch(ten_by_four, sidecar.address, ranks=4).results()[0]
    for ranks in (1, 3, 8):
        assert launch(ten_by_four, sidecar.address, ranks=ranks).results() == [saved] * ranks


@pytest.mark.slow
def test_only_the_chunks_that_are_needed_are_read(serve_s3, proxy, launch):
    sidecar = serve_s3()
    launch(halves, sidecar.address, True, ranks=2).results()
    sidecar.restart(wipe=True)
    ranges = []
    proxy.inject("^GET .*pack", rewrite=lambda request: ranges.append(request.headers["Range"]))
    launch(halves, sidecar.address, False, ranks=4).results()
    read = sum(int(last) - int(first) + 1 for first, last in (re.findall(r"\d+", span) for span in ranges))
    assert 32 * 2**20 <= read < 33 * 2**20


def halves(address, saving):
    line = parallel.mesh((dist.get_world_size(),), ("all",))
    expected = distribute_tensor(weights(1, 32)["w"], line, [Shard(0)], src_data_rank=None)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        if saving:
            ckpt.save(1, {"w": expected, "unwanted": expected + 1})
        else:
            state = {"w": torch.zeros_like(expected)}
            ckpt.restore(state)
            assert_same(state["w"].to_local(), expected.to_local())
