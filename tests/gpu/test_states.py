"""Odd tensors, optimizers and steps on a real GPU. PyTorch's own files say what is right."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves

import ckptd
from support.differential import assert_resumes_like_torch, descend, state_dicts, through_a_file
from support.processes import cli
from support.states import assert_same, raw
from support.stepping import WIDTH, advance, check, setup, values

GPU = "cuda"
DTYPES = [torch.bool, torch.uint8, torch.uint16, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


def places(tree):
    return [leaf.device for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def odd_tensors(seed):
    torch.manual_seed(seed)
    with torch.device(GPU):
        noise = {
            str(d): torch.randint(2 if d is torch.bool else 256, (6, 32), dtype=torch.uint8).view(d) for d in DTYPES
        }
        flat = torch.rand(100)
        return {
            "dense": noise,
            "strided": {name: tensor.clone().T for name, tensor in noise.items()},
            "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "transposed over several chunks": torch.rand(3000, 1001).T,
            "over many chunks": torch.rand(10_000_001),
            "sliced": torch.rand(10, 10)[1::2, 3:7],
            "expanded": torch.rand(1, 4).expand(3, 4),
            "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
            "negated": torch.rand(3, dtype=torch.complex64).conj().imag,
            "scalar": torch.rand(()),
            "empty": torch.rand(0, 3),
            "views": [flat, flat[1:50], flat[50:].view(5, 10)],
            "sparse": torch.rand(4, 4).round().to_sparse(),
            "on the host": torch.rand(5, device="cpu"),
        }


def test_odd_tensors_keep_every_bit_and_their_device(ckpt):
    saved, state = odd_tensors(1), odd_tensors(2)
    ckpt.save(1, saved).wait()
    ckpt.restore(state)
    assert_same(state, saved)
    assert places(state) == places(saved)
    loaded = ckpt.load()
    assert_same(loaded, saved)
    assert {place.type for place in places(loaded)} == {"cpu"}


@pytest.mark.parametrize("tier", ["spill", "through"])
def test_a_state_that_memory_has_no_room_for(serve, tmp_path, tier):
    sidecar = serve("--buffer-size", "32Mi", *["--spill-dir", tmp_path / "spill"] * (tier == "spill"))
    saved = odd_tensors(1) | {
        "large": torch.rand(50_000_001, device=GPU),
        "turned": torch.rand(3001, 2999, device=GPU).T,
    }
    ckpt = sidecar.client()
    ckpt.save(1, saved).wait()
    assert sidecar.get("/v1/status")["shards"][tier] == 1
    assert_same(ckpt.load(), saved)


OPTIMIZERS = {
    "foreach": (torch.optim.AdamW, {"foreach": True}),
    "fused": (torch.optim.AdamW, {"fused": True}),
    "capturable": (torch.optim.Adam, {"capturable": True}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    "adagrad": (torch.optim.Adagrad, {}),
    "nadam": (torch.optim.NAdam, {}),
    "lbfgs": (torch.optim.LBFGS, {"max_iter": 2}),
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_comes_back_as_from_a_file(connect, name, overlap):
    make, options = OPTIMIZERS[name]

    def build():
        model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 4)).to(GPU)
        return {"model": model, "optimizer": make(model.parameters(), lr=0.01, **options)}

    def compare(state):
        return (found := state_dicts(state)), places(found)

    def step(state):
        return descend(state, torch.rand(8, 4, device=GPU))

    assert_resumes_like_torch(connect(overlap=overlap), build, step, compare=compare)


def test_a_recurrent_layer_keeps_its_weights_in_one_block(connect):
    def build():
        model = nn.LSTM(4, 8, num_layers=2).to(GPU)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(state):
        return descend(state, torch.rand(5, 3, 4, device=GPU))

    ours = assert_resumes_like_torch(connect(overlap=True), build, step)
    assert len({parameter.untyped_storage().data_ptr() for parameter in ours["model"].parameters()}) == 1


def test_generators_and_a_scaler_go_on_where_they_were(ckpt):
    def start(seed):
        state = setup(where=GPU, fused=True)
        torch.manual_seed(seed)
        scaler = torch.amp.GradScaler(GPU, growth_interval=2)
        return state, {"scaler": scaler, "own": torch.Generator(GPU).manual_seed(seed), "rng": ckptd.RNG()}

    def go_on(state, rest):
        for _ in range(3):
            with torch.autocast(GPU, torch.float16, cache_enabled=False):
                advance(state, scaler=rest["scaler"])
        return values(state), rest["scaler"].state_dict(), torch.rand(3, device=GPU, generator=rest["own"])

    state, rest = start(1)
    go_on(state, rest)
    ckpt.save(3, state | rest)
    expected = go_on(state, rest)
    state, rest = start(2)
    ckpt.restore(state | rest)
    assert_same(go_on(state, rest), expected)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("how", ["default stream", "own stream", "default device"])
def test_saves_in_a_row_behind_a_busy_gpu_are_each_exact(connect, transport, overlap, how):
    state, ckpt, expected = setup(where=GPU), connect(overlap=overlap, transport=transport), {}
    torch.cuda.synchronize()
    contexts = {"own stream": torch.cuda.stream(torch.cuda.Stream()), "default device": torch.device(GPU)}
    with contexts.get(how, torch.cuda.stream(None)):
        for step in range(1, 7):
            torch.cuda._sleep(50_000_000)
            advance(state)
            expected[step] = values(state)
            ckpt.save(step, state, metrics={"step": torch.full((), step, device=GPU)})
        advance(state)
        ckpt.flush()
        assert [found.metrics["step"] for found in ckpt.checkpoints()] == list(expected)
        check(connect(transport=transport), expected, where=GPU)


def test_a_restore_lands_behind_the_work_that_is_queued(ckpt):
    saved = {"large": torch.rand(5 << 20, device=GPU), "small": torch.rand(3, device=GPU)}
    ckpt.save(1, saved).wait()
    state = {key: torch.empty_like(tensor) for key, tensor in saved.items()}
    for _ in range(2):
        torch.cuda._sleep(1_000_000_000)
        for tensor in state.values():
            tensor.fill_(7)
        ckpt.restore(state)
        assert_same(state, saved)


@pytest.mark.parametrize("graph_first", [False, True])
def test_a_step_in_a_graph_is_saved_exactly_and_restored_under_it(connect, caplog, graph_first):
    state, ckpt, graph = setup(where=GPU, capturable=True), connect(overlap=True), torch.cuda.CUDAGraph()
    if not graph_first:
        del graph
        ckpt.prepare(state)
        graph = torch.cuda.CUDAGraph()
    model, optimizer, inputs = state["model"], state["optimizer"], torch.rand(4, WIDTH, device=GPU)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph):
        step()
    expected = {}
    for number in (1, 2, 3):
        graph.replay()
        expected[number] = values(state)
        ckpt.save(number, state)
    assert "CUDA graph" in caplog.text
    ckpt.restore(state, 2)
    assert_same(values(state), expected[2])
    graph.replay()
    assert_same(values(state), expected[3])


def test_a_model_that_is_compiled_into_graphs_is_saved_exactly(connect):
    state, ckpt, expected = setup(where=GPU), connect(overlap=True), {}
    ckpt.prepare(state)
    compiled = state | {"model": torch.compile(state["model"], mode="reduce-overhead")}
    for step in range(1, 6):
        compiled["optimizer"].zero_grad()
        loss = compiled["model"](torch.rand(4, WIDTH, device=GPU)).square().mean()
        loss.backward()
        compiled["optimizer"].step()
        expected[step] = values(state), loss.detach().clone()
        ckpt.save(step, compiled, metrics={"loss": loss})
    ckpt.flush()
    assert [found.metrics["loss"] for found in ckpt.checkpoints()] == [loss.item() for _, loss in expected.values()]
    check(connect(), {step: saved for step, (saved, _) in expected.items()}, where=GPU)


def test_a_nan_on_the_gpu_is_found(ckpt):
    state = {"w": torch.rand(1000, device=GPU, dtype=torch.bfloat16)}
    assert not ckpt.save(1, state).wait().findings
    state["w"][7] = math.nan
    assert ckpt.save(2, state).wait().health == "suspect"


def without_a_gpu(address, run):
    assert not torch.cuda.is_available()
    state = setup(fused=True)
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.restore(state | {"rng": ckptd.RNG()})
        assert_same(ckpt.load()["model"], state["model"].state_dict())
    weight = raw(state["model"][0].weight).hex()
    advance(state)
    return weight


def test_a_checkpoint_from_a_gpu_opens_on_a_machine_without_one(connect, shared_sidecar, run, launch, tmp_path):
    state, hidden = setup(where=GPU, fused=True), {"CUDA_VISIBLE_DEVICES": ""}
    advance(state)
    extras = {"rng": ckptd.RNG(), "sparse": torch.eye(3, device=GPU).to_sparse()}
    connect().save(1, state | extras).wait()
    job = launch(without_a_gpu, shared_sidecar.address, run, env=hidden, fresh=True)
    assert job.results() == [raw(state["model"][0].weight).hex()]
    done = cli("export", run, "latest", tmp_path / "all.pt", "--store", shared_sidecar.store, env=hidden)
    assert done.returncode == 0, done.stderr
    assert raw(torch.load(tmp_path / "all.pt")["model"]["0.weight"]) == raw(state["model"][0].weight)


def two_ranks(address, run, how):
    """Over gloo, as NCCL takes one rank for each GPU."""
    torch.cuda.set_device(0)

    def start(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(WIDTH, 7), nn.Dropout(0.2), nn.Linear(7, WIDTH)).to(GPU)
        if how == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh(GPU, (2,)))
        torch.manual_seed(seed + dist.get_rank())
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def go_on(state):
        return [through_a_file(descend(state, torch.rand(4, WIDTH, device=GPU))) for _ in range(3)]

    with ckptd.Checkpointer(run, address=address, overlap=True) as ckpt:
        ckpt.prepare(state := start(0))
        go_on(state)
        saved = ckpt.save(3, state | {"rng": ckptd.RNG()})
        expected = copy.deepcopy(go_on(state))
        findings = saved.wait().findings
        ckpt.restore((state := start(10)) | {"rng": ckptd.RNG()})
        assert_same(go_on(state), expected)
    return len(findings)


@pytest.mark.parametrize("how", ["ddp", "fsdp2"])
def test_two_ranks_on_one_gpu_resume_exactly(shared_sidecar, run, launch, how):
    assert launch(two_ranks, shared_sidecar.address, run, how, ranks=2, fresh=True).results() == [0, 0]
