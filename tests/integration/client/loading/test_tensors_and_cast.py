"""Weights for another process: `tensors`, and `cast`."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support import parallel
from support.processes import eventually
from support.states import assert_same, train, training

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn


@pytest.mark.usefixtures("transport")
def test_tensors_gives_a_state_dicts_names_and_values(ckpt):
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    ckpt.save(1, {"model": model, "ema": {"a": [torch.ones(2)], "decay": 0.9}, "step": 1})
    assert_same(dict(ckpt.tensors()), dict(model.state_dict()))
    assert_same(dict(ckpt.tensors(dtype=torch.bfloat16)), dict(copy.deepcopy(model).bfloat16().state_dict()))
    assert_same(dict(ckpt.tensors(1, key="ema")), {"a.0": torch.ones(2)})
    assert_same(dict(ckpt.tensors(key="model/1")), dict(model[1].state_dict()))


def test_tensors_raises_at_the_call_and_never_overflows_in_silence(connect):
    (ckpt := connect()).save(1, {"weights": {"w": torch.tensor([1e6])}, "step": 1})
    with pytest.raises(ckptd.NotFound, match=r"no key 'model'. It has: weights, step"):
        ckpt.tensors()
    with pytest.raises(ckptd.NotFound, match="step has no tensors"):
        ckpt.tensors(key="step")
    with pytest.raises(ValueError, match=r"such as torch\.bfloat16, not 'bf16'"):
        ckpt.tensors(dtype="bf16")
    with pytest.raises(ckptd.UnsupportedValue, match="w has values that are too large for float16"):
        list(ckpt.tensors(key="weights", dtype=torch.float16))


def test_tensors_keeps_its_checkpoint_until_it_is_dropped(serve):
    sidecar = serve()
    with sidecar.client() as trainer:
        trainer.save(1, {"model": {"w": torch.ones(3)}})
        trainer.save(2, {})
    ckpt = sidecar.restart(wipe=True).client()
    opened = ckpt.tensors(1)
    with pytest.raises(ValueError, match="being read"):
        ckpt.delete(1)
    del opened
    eventually(lambda: not list(sidecar.run_folder("run").glob("holds/*")))


def peak_memory():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def stream_it(address):
    ckpt = ckptd.Checkpointer("run", address=address)
    ckpt.get()
    before = peak_memory()
    firsts = [float(tensor[0]) for _, tensor in ckpt.tensors(dtype=torch.bfloat16)]
    return firsts, peak_memory() - before


@pytest.mark.slow
def test_tensors_holds_only_a_few_at_a_time(serve, launch):
    sidecar = serve()
    sidecar.client().save(1, {"model": {n: torch.full([8 << 20], float(n)) for n in range(24)}}).wait("buffered")
    ((firsts, growth),) = launch(stream_it, sidecar.address).results()
    assert firsts == list(range(24))
    assert growth < 24 * (32 << 20) / 2


@pytest.mark.parametrize(("saved", "transport"), list(zip(FLOATS, itertools.cycle(["shm", "stream"]))), ids=str)
def test_cast_gives_what_torchs_own_copy_gives(ckpt, saved, transport):
    torch.manual_seed(0)
    values = {"large": torch.randn(1100, 1000).to(saved), "scalar": torch.tensor(1.7).to(saved)}
    ckpt.save(1, values)
    for live in FLOATS:
        state = {"large": torch.zeros(1000, 1100, dtype=live).t(), "scalar": torch.zeros((), dtype=live)}
        tensors = dict(state)
        ckpt.read(state, cast=True)
        assert all(state[key] is tensors[key] for key in state)
        assert_same(
            {key: value.contiguous() for key, value in state.items()}, {k: v.to(live) for k, v in values.items()}
        )


def test_only_floats_are_cast_and_only_if_asked(connect):
    (ckpt := connect()).save(1, {"w": torch.ones(2), "count": torch.ones(2, dtype=torch.int64)})
    with pytest.raises(ckptd.StateMismatch, match="pass cast=True"):
        ckpt.read({"w": torch.ones(2).half()})
    for key, dtype in (("w", torch.int32), ("count", torch.float32)):
        with pytest.raises(ckptd.StateMismatch, match=r"give what load\(\) returns"):
            ckpt.read({key: torch.ones(2, dtype=dtype)}, cast=True)


def test_training_goes_on_in_another_dtype_as_after_torchs_own_load(connect):
    train(source := training(), 2)
    (ckpt := connect()).save(2, source)
    ours, theirs = training(1), training(1)
    for state in (ours, theirs):
        state["model"].bfloat16()
    ckpt.restore(ours, cast=True)
    for key in ("model", "optimizer"):
        theirs[key].load_state_dict(copy.deepcopy(source[key].state_dict()))
        assert_same(ours[key].state_dict(), theirs[key].state_dict())
    ours["model"](torch.ones(2, 16).bfloat16()).sum().backward()
    ours["optimizer"].step()


def from_other_layouts(address):
    expected = {name: value.bfloat16() for name, value in parallel.build("plain", 0).state_dict().items()}
    for layout in ("2x2", "pipeline"):
        with ckptd.Checkpointer(layout, address=address) as ckpt:
            own = {"w": torch.tensor([float(dist.get_rank())])}
            ckpt.save(1, {"model": parallel.build(layout, 0), "own": own}).wait()
            assert_same(dict(ckpt.tensors(dtype=torch.bfloat16)), expected)
            with pytest.raises(ckptd.StateMismatch, match=r"own/w differs between the ranks.*rank=0"):
                ckpt.tensors(key="own")
            assert float(dict(ckpt.tensors(key="own", rank=2))["w"]) == 2
            model = parallel._shard(parallel.build("plain", 1).bfloat16(), parallel.mesh((4,), ("data",)))
            ckpt.restore({"model": model}, cast=True)
            assert_same({name: parallel.whole(value) for name, value in model.state_dict().items()}, expected)
            sharded = ckptd.Sharded((1, 7), [((0, 2), part := torch.zeros(1, 3).bfloat16())])
            others = [f"model/{name}" for name in expected if name != "head.weight"]
            ckpt.read({"model": {"head.weight": sharded}}, cast=True, skip=others)
            assert_same(part, expected["head.weight"][:, 2:5].contiguous())


@pytest.mark.slow
def test_both_work_whatever_layout_saved(serve, launch):
    launch(from_other_layouts, serve().address, ranks=4).results()
