"""FSDP1 modules and ShardedTensors in a plain state. FSDP's own full state dicts say what is right."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType, fully_shard

import ckptd
from support.parallel import Block, Model, mesh
from support.processes import cli, die, error_of
from support.states import raw

pytestmark = pytest.mark.filterwarnings("ignore")
LAYOUTS = {
    "flat": {},
    "original": {"use_orig_params": True},
    "zero-2": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True},
    "mixed": {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)},
    "unsharded": {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True},
}


def start(layout, seed=0, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = Model()
    model.blocks["first"].down.bias = model.blocks["first"].norm.bias
    model.register_buffer("count", torch.tensor(seed))
    if layout == "fsdp2":
        fully_shard(model)
    elif layout != "plain":
        options = LAYOUTS.get(layout) or {}
        if layout == "hybrid":
            options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh((2, 2), ("a", "b"))}
        model.blocks["second"] = checkpoint_wrapper(model.blocks["second"])
        policy = lambda module, recurse, **_: recurse or isinstance(module, Block)  # noqa: E731
        model = FSDP(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01 * (seed + 1))}


def batch(step):
    return torch.randn(6, 7, generator=torch.Generator().manual_seed(step))


def train(state, steps):
    for step in steps:
        state["model"](batch(step)).float().square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def spelt(model, optimizer):
    values = {f"{name} {key}": value for name, entry in optimizer["state"].items() for key, value in entry.items()}
    return {name: raw(value).hex() for name, value in (model | values).items()} | {
        "lr": optimizer["param_groups"][0]["lr"]
    }


def whole(state):
    return spelt(*get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(full_state_dict=True)))


def save_and_die(address, layouts, report):
    expected = {}
    for layout in layouts:
        state, ckpt = start(layout), ckptd.Checkpointer(layout, address=address, overlap=True)
        train(state, range(2))
        flat = [unit._handle.flat_param for unit in FSDP.fsdp_modules(state["model"])]
        assert len(flat) == 3
        assert layout == "unsharded" or all(p.numel() < p._unpadded_unsharded_size.numel() for p in flat)
        at_save = whole(state)
        # This leaves the outer unit gathered.
        with torch.no_grad():
            state["model"](batch(0))
        with mock.patch.multiple(dist, all_gather=None, all_gather_into_tensor=None, barrier=None):
            save = ckpt.save(2, state)
        train(state, range(2, 4))
        expected[layout] = at_save, whole(state)
        save.wait()
    if dist.get_rank() == 0:
        torch.save(expected, report)
    dist.barrier()
    die()


def resume(address, pairs):
    results = []
    for saved, layout in pairs:
        state = start(layout, seed=1)
        if saved == layout:
            with torch.no_grad():
                state["model"](batch(0))
        ckptd.Checkpointer(saved, address=address).read(state)
        restored = whole(state) if saved != layout else None
        train(state, range(2, 4))
        results.append(restored or whole(state))
    return results


def killed(serve, launch, tmp_path, layouts, ranks, **options):
    sidecar = serve(**options)
    job = launch(save_and_die, sidecar.address, layouts, tmp_path / "report", ranks=ranks)
    assert job.wait() != 0
    assert (tmp_path / "report").exists(), job.output[-6000:]
    assert "FSDP1 gives them other memory" in job.output
    return sidecar.restart(wipe=True), torch.load(tmp_path / "report")


@pytest.mark.slow
def test_a_killed_job_resumes_bit_for_bit_and_under_other_layouts(serve, embedded, launch, tmp_path):
    sidecar, expected = killed(serve, launch, tmp_path, list(LAYOUTS), 2, store=embedded())
    same = [(layout, layout) for layout in LAYOUTS]
    others = [("flat", "original"), ("original", "flat"), ("original", "fsdp2"), ("unsharded", "flat")]
    for results in launch(resume, sidecar.address, same + others, ranks=2).results():
        assert results == [expected[saved][saved == layout] for saved, layout in same + others]
    others = [("flat", "original"), ("original", "flat"), ("zero-2", "plain")]
    for results in launch(resume, sidecar.address, others, ranks=3).results():
        assert results == [expected[saved][0] for saved, _ in others]

    # An export is what the unwrapped model and its optimizer would have saved.
    for layout in ("flat", "original"):
        done = cli("export", layout, "latest", tmp_path / f"{layout}.pt", "--store", sidecar.store)
        assert done.returncode == 0, done.stderr
        state = start("plain", seed=1)
        for key, saved in torch.load(tmp_path / f"{layout}.pt").items():
            state[key].load_state_dict(saved)
        assert whole(state) == expected[layout][0]


@pytest.mark.slow
def test_hybrid_sharding_stores_one_copy(serve, launch, tmp_path):
    sidecar, expected = killed(serve, launch, tmp_path, ["hybrid"], 4)
    results = launch(resume, sidecar.address, [("hybrid", "hybrid"), ("hybrid", "flat")], ranks=4).results()
    assert results == [list(expected["hybrid"][::-1])] * 4


def from_others(address, run):
    """What FSDP1 did not save, and what it can't tell apart."""
    ckpt, source = ckptd.Checkpointer(run, address=address), start("fsdp2")
    train(source, range(2))
    ckpt.save(1, source)
    for layout in ("flat", "original"):
        ckpt.restore(state := start(layout, seed=1))
        assert whole(state) == whole(source)

        train(state, range(2, 3))
        before = whole(state)
        ckpt.restore(state, skip=["model/head"])
        kept = {key: value for key, value in before.items() if key.startswith("head")}
        assert whole(state) == whole(source) | kept

    source["optimizer"].state[source["model"].head.bias]["step"] += 1
    ckpt.save(2, source)
    assert "use_orig_params=True" in error_of(lambda: ckpt.restore(start("flat")))
    with torch.no_grad():
        other = FSDP(nn.Sequential(nn.Linear(2, 2)), device_id=torch.device("cpu"))
    assert "lacks model/0.weight" in error_of(lambda: ckpt.restore({"model": other}))

    class Blockwise(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["scales"] = parameter.detach()[:2].clone()

    train(state := start("flat", optimizer=Blockwise), range(1))
    ckpt.save(3, state)
    ckpt.restore(again := start("flat", seed=1, optimizer=Blockwise))
    torch.testing.assert_close(*(s["optimizer"].state_dict()["state"] for s in (state, again)), rtol=0, atol=0)


def test_other_checkpoints_and_optimizers(shared_sidecar, launch, run):
    assert launch(from_others, shared_sidecar.address, run, ranks=2).results() == [None] * 2


def table(dim, value):
    places = [f"rank:{rank}/cpu" for rank in range(dist.get_world_size())]
    made = sharded_tensor.zeros(ChunkShardingSpec(dim, places), 5, 4)
    for shard in made.local_shards():
        cut = tuple(slice(at, at + n) for at, n in zip(shard.metadata.shard_offsets, shard.tensor.shape, strict=True))
        shard.tensor.copy_(value[cut])
    return made


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def sharded_tensors(address, run, saves):
    ckpt, values = ckptd.Checkpointer(run, address=address), torch.arange(20.0).view(5, 4)
    model = start("flat", seed=not saves)["model"]
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        weights = model.state_dict()
        del weights["count"]
        make = functools.partial(table, not saves, values * saves)
        state = {"table": make(), "holder": Holder(make()), "weights": weights}
        if saves:
            return ckpt.save(1, state).wait().step
        ckpt.restore(state)
        model.load_state_dict(weights, strict=False)
    for found in (state["table"], state["holder"].value):
        for own, wanted in zip(found.local_shards(), table(1, values).local_shards(), strict=True):
            assert torch.equal(own.tensor, wanted.tensor)
    return model(batch(0)).tolist()


def test_sharded_tensors_reshard(shared_sidecar, launch, run, connect):
    assert launch(sharded_tensors, shared_sidecar.address, run, True, ranks=2).results() == [1, 1]
    assert torch.equal(connect().load()["table"], torch.arange(20.0).view(5, 4))
    expected = start("plain")["model"](batch(0)).tolist()
    assert launch(sharded_tensors, shared_sidecar.address, run, False, ranks=3).results() == [expected] * 3
