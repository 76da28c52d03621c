"""Tensor subclasses, torchao's above all, alone and inside DTensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckptd
from support.differential import advance, assert_resumes_like_torch, descend, state_dicts, with_optimizer
from support.parallel import mesh
from support.states import assert_same

PRELOAD = ("torchao.optim", "torchao.float8")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _uncompiled():
    """torchao compiles its steps, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield


def network():
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 64))


def vectors(state):
    return descend(state, torch.rand(32, 128).to(next(state["model"].parameters()).dtype))


@pytest.mark.slow
def test_every_low_bit_optimizer(shared_sidecar, run, subtests):
    import torchao.optim

    found = [cls for name, cls in vars(torchao.optim).items() if name.lstrip("_").startswith("Adam")]
    assert len(found) >= 6
    for cls in found:
        for dtype in (torch.float32, torch.bfloat16):
            with (
                subtests.test(f"{cls.__name__} {dtype}"),
                shared_sidecar.client(f"{run}-{cls.__name__}-{dtype}") as ckpt,
            ):
                assert_resumes_like_torch(ckpt, lambda c=cls, d=dtype: with_optimizer(network().to(d), c), vectors)


@pytest.mark.slow
def test_every_quantization_that_runs_on_a_cpu(shared_sidecar, run, subtests):
    from torchao import quantization
    from torchao.core.config import AOBaseConfig

    def build(config):
        quantization.quantize_(model := network().bfloat16(), config())
        return {"model": model}

    tried = 0
    for name, config in vars(quantization).items():
        if isinstance(config, type) and issubclass(config, AOBaseConfig):
            try:
                state = build(config)
                vectors(state)
                state["model"].load_state_dict(state["model"].state_dict())
            except Exception:
                # It needs a GPU, a kernel library or arguments.
                continue
            tried += type(state["model"][0].weight) is not nn.Parameter
            with subtests.test(name), shared_sidecar.client(f"{run}-{name}") as ckpt:
                assert_resumes_like_torch(ckpt, lambda config=config: build(config), vectors)
    assert tried >= 4


def sharded(layout, kind, seed):
    """`layout` is a mesh's shape, or empty for none. The last weight's rows divide unevenly among two or four ranks."""
    import torchao.optim
    from torchao import float8

    torch.compiler.set_stance("force_eager")
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 65))
    if kind == "float8":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name == "0")
    if layout:
        fully_shard(model, mesh=mesh(tuple(layout), ("replicate", "shard")[-len(layout) :]))
    return with_optimizer(model, getattr(torchao.optim, kind, torch.optim.AdamW))


def whole(tensor):
    """Its values in float32, by the subclass's own account."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    local = local.dequantize() if hasattr(local, "codes") else getattr(local, "_tensor", local)
    if isinstance(tensor, DTensor):
        where = tensor.device_mesh, tensor.placements
        local = DTensor.from_local(local.detach(), *where, shape=tensor.shape, stride=tensor.stride()).full_tensor()
    return local.detach().float()


def values(state):
    saved = state_dicts(state)
    return [whole(t) for t in torch.utils._pytree.tree_leaves([saved["model"], saved["optimizer"]["state"]])]


def local_parts(state):
    leaves = torch.utils._pytree.tree_leaves([state["model"].state_dict(), state["optimizer"].state_dict()["state"]])
    return [leaf._local_tensor if isinstance(leaf, DTensor) else leaf for leaf in leaves]


def save_and_resume(address, run, layout, kind, file):
    state = sharded(layout, kind, 0)
    advance(vectors, state, 2, seed=1)
    expected = values(state)
    if dist.get_rank() == 0:
        torch.save(expected, file)
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(2, state)
        ckpt.restore(resumed := sharded(layout, kind, 1))
    assert_same(advance(vectors, resumed, 2, seed=2), advance(vectors, state, 2, seed=2))
    assert_same(local_parts(resumed), local_parts(state))
    return sorted({type(part).__name__ for part in local_parts(resumed)})


def reshard(address, run, layout, kind, file):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.restore(state := sharded(layout, kind, 1))
    assert_same(values(state), torch.load(file))
    first = state["optimizer"].state[state["model"][0].weight]["exp_avg"]
    advance(vectors, state, 1, seed=2)
    return type(first._local_tensor if layout else first).__name__


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cls", "layout", "others"),
    [
        ("AdamW8bit", "OptimState8bit", [2], [[4], []]),
        ("AdamW4bit", "OptimState4bit", [4], [[2]]),
        ("AdamWFp8", "OptimStateFp8", [2, 2], [[2]]),
        ("float8", "WeightWithDynamicFloat8CastTensor", [2], [[4], []]),
    ],
)
def test_fsdp2_resumes_and_reshards(shared_sidecar, run, launch, tmp_path, kind, cls, layout, others):
    def on(function, shape):
        ranks = torch.Size(shape).numel() if shape else None
        return launch(function, shared_sidecar.address, run, shape, kind, tmp_path / "values", ranks=ranks).results()

    assert all(cls in names for names in on(save_and_resume, layout))
    for other in others:
        assert set(on(reshard, other)) == {"Tensor" if kind == "float8" else cls}


class Scaled(torch.Tensor):
    """Whole numbers with one scale for each shard. It can't be sliced."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Scaled(inner["codes"], inner["scale"])

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            return Scaled(args[0].codes, args[0].scale)
        if function is torch.ops.aten.copy_.default and all(isinstance(arg, Scaled) for arg in args[:2]):
            args[0].codes.copy_(args[1].codes)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        raise NotImplementedError(function)


class Copying(Scaled):
    """It does not keep the very tensors that it is made from."""

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Copying(inner["codes"].clone(), inner["scale"].clone())


def scaled(cls=Scaled, rows=4):
    return cls(torch.randint(100, (rows, 2), dtype=torch.int8), torch.rand(()))


def test_a_subclass_needs_a_live_one_or_to_be_registered(connect):
    def build():
        model = nn.Module()
        model.register_buffer("table", scaled())
        return {"model": model}

    ckpt = connect()
    assert_resumes_like_torch(ckpt, build, lambda state: None)
    with pytest.raises(ckptd.UnsupportedValue, match=r"model/table .*Scaled.*add_safe_globals"):
        ckpt.load()
    with pytest.raises(ckptd.UnsupportedValue, match=r"loose is a tensor of the class Scaled.*add_safe_globals"):
        ckpt.save(4, {"loose": scaled()})


@pytest.mark.parametrize("cls", [Scaled, Copying])
def test_a_registered_subclass_is_filled_in_place_or_made(connect, cls):
    saved, live, ckpt = scaled(cls), scaled(cls), connect()
    with torch.serialization.safe_globals([cls]):
        ckpt.save(1, {"filled": saved, "made": saved})
        ckpt.restore(state := {"filled": live, "made": None})
        assert_same(ckpt.load(), {"filled": saved, "made": saved})
    assert state["filled"] is live
    assert_same(state, {"filled": saved, "made": saved})


def scaled_shards(address, run, saves):
    torch.serialization.add_safe_globals([Scaled])
    size = dist.get_world_size()

    def build(seed):
        torch.manual_seed(10 * seed + dist.get_rank())
        return {"table": DTensor.from_local(scaled(rows=12 // size), mesh((size,), ("data",)), [dist.tensor.Shard(0)])}

    with ckptd.Checkpointer(run, address=address) as ckpt:
        if saves:
            ckpt.save(1, build(0))
        try:
            ckpt.restore(state := build(1))
        except ckptd.StateMismatch as error:
            return str(error)
    assert_same(state["table"]._local_tensor, build(0)["table"]._local_tensor)
    return "restored"


def test_a_subclass_that_cannot_be_cut_restores_only_under_its_layout(shared_sidecar, run, launch):
    assert launch(scaled_shards, shared_sidecar.address, run, True, ranks=2).results() == ["restored"] * 2
    for message in launch(scaled_shards, shared_sidecar.address, run, False, ranks=3).results():
        assert "table is a sharded Scaled, which can't be cut for this layout" in message
