"""Modules that torch itself has rewritten: quantized, parametrized, pruned and scripted."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn.utils import parametrizations, parametrize, prune

from support.differential import assert_resumes_like_torch, descend, vectors, with_optimizer
from support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def images(state):
    return descend(state, torch.rand(4, 2, 4, 4))


def network():
    layers = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())


def for_training(engine, version=1):
    model = quantization.fuse_modules_qat(network(), ["1", "2", "3"])
    model.qconfig = quantization.get_default_qat_qconfig(engine, version)
    return quantization.prepare_qat(model)


def for_calibration():
    model = network().eval()
    model.qconfig = quantization.get_default_qconfig("x86")
    return quantization.prepare(model)


def traced():
    mapping = quantization.get_default_qat_qconfig_mapping("x86")
    return quantize_fx.prepare_qat_fx(network()[1:-1], mapping, (torch.rand(1, 2, 4, 4),))


def converted(model, convert=quantization.convert):
    model(torch.rand(4, 2, 4, 4))
    return {"model": convert(model.eval())}


QUANTIZED = {
    "training": lambda: with_optimizer(for_training("x86")),
    "training, unfused observers": lambda: with_optimizer(for_training("x86", 0)),
    "training, for phones": lambda: with_optimizer(for_training("qnnpack")),
    "training, traced": lambda: with_optimizer(traced()),
    "calibration": lambda: {"model": for_calibration()},
    "static": lambda: converted(for_calibration()),
    "static, traced": lambda: converted(traced(), quantize_fx.convert_fx),
    "dynamic": lambda: {"model": quantization.quantize_dynamic(network())},
    "dynamic, half": lambda: {"model": quantization.quantize_dynamic(network(), dtype=torch.float16)},
}


@pytest.mark.parametrize("build", QUANTIZED.values(), ids=QUANTIZED)
def test_quantization(connect, build):
    assert_resumes_like_torch(connect(), build, images)


def test_every_observer(shared_sidecar, run, subtests):
    bases = quantization.ObserverBase, quantization.FakeQuantizeBase
    found = {cls for cls in vars(quantization).values() if isinstance(cls, type) and issubclass(cls, bases)}
    tried = 0
    for cls in sorted(found, key=lambda cls: cls.__name__):
        try:
            has_state = cls().state_dict()
        except TypeError:
            # Abstract, or with fixed parameters.
            continue
        tried += bool(has_state)
        with subtests.test(cls.__name__), shared_sidecar.client(f"{run}-{cls.__name__}") as ckpt:
            assert_resumes_like_torch(ckpt, lambda cls=cls: {"model": cls()}, images)
    assert tried >= 7


class Symmetric(nn.Module):
    def forward(self, matrix):
        return matrix.triu() + matrix.triu(1).T


def after(rewrite):
    def build():
        layer = nn.Linear(4, 4)
        rewrite(layer)
        return with_optimizer(nn.Sequential(nn.Linear(4, 4), layer))

    return build


REWRITES = {
    **{name: getattr(parametrizations, name) for name in parametrizations.__all__},
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "custom": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
    "pruned": lambda layer: prune.random_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_parametrizations(connect, rewrite):
    assert_resumes_like_torch(connect(), after(rewrite), vectors)


@pytest.mark.parametrize(
    "wrap", [lambda model: model, nn.DataParallel, torch.compile], ids=["bare", "parallel", "compiled"]
)
def test_the_old_weight_norm_loads_into_the_new(connect, wrap):
    def wrapped(build):
        return lambda: (state := build()) | {"model": wrap(state["model"])}

    old, new = wrapped(after(nn.utils.weight_norm)), wrapped(after(parametrizations.weight_norm))
    with torch.compiler.set_stance("force_eager"):
        assert_resumes_like_torch(connect(), old, vectors, into=new)


def test_a_scripted_module(connect):
    assert_resumes_like_torch(connect(), lambda: with_optimizer(torch.jit.script(network()[1:-1])), images)


def test_channels_last(connect):
    def build():
        return with_optimizer(network().to(memory_format=torch.channels_last))

    state = assert_resumes_like_torch(connect(), build, images)
    weight = state["model"][1].weight
    assert state["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()


def test_batch_norm_from_before_it_counted_batches(connect):
    saved = nn.BatchNorm1d(4).state_dict()
    saved["running_mean"].uniform_()
    del saved["num_batches_tracked"]
    saved._metadata[""]["version"] = 1
    ckpt, ours, theirs = connect(), nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    ckpt.save(1, {"model": saved})
    ckpt.restore({"model": ours})
    theirs.load_state_dict(saved)
    assert_same(ours.state_dict(), theirs.state_dict())
