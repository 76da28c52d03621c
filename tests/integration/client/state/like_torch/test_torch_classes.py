"""Every class of torch.nn and torch.optim that has state. They are found by inspection, so a new torch adds its own."""

import contextlib
import inspect

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from support.differential import assert_resumes_like_torch, descend, with_optimizer


def assert_all_resume_like_torch(ckpt, cases):
    """`cases` has a `build` and a `step` for each name. They share one checkpoint, which is many times quicker."""

    def build_all():
        return {f"{name} {key}": value for name, (build, _) in cases.items() for key, value in build().items()}

    def step_all(state):
        return {
            name: step({key: state[f"{name} {key}"] for key in ("model", "optimizer") if f"{name} {key}" in state})
            for name, (_, step) in cases.items()
        }

    assert_resumes_like_torch(ckpt, build_all, step_all)


def classes_in(*modules, base):
    found = {
        cls for module in modules for name, cls in vars(module).items() if isinstance(cls, type) and name[0] != "_"
    }
    return sorted((cls for cls in found if issubclass(cls, base) and cls is not base), key=lambda cls: cls.__name__)


def construct(cls, *first, table, also=()):
    """Gives each required argument, and those in `also`, a value by its name."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1 + len(first) :]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    wanted = [p.name for p in named if p.default is p.empty or p.name in also]
    assert not set(wanted) - set(table), f"{cls.__name__} is new. Add its arguments to the table."
    return cls(*first, **{name: table[name]() if callable(table[name]) else table[name] for name in wanted})


SIZES = (
    "in_features in1_features in2_features out_features in_channels out_channels num_features num_channels input_size "
    "hidden_size embedding_dim embed_dim d_model normalized_shape dim_feedforward num_embeddings n_classes "
    "num_classes"
)
MODULE_ARGUMENTS = dict.fromkeys(SIZES.split(), 4) | {
    **dict.fromkeys(("kernel_size", "num_layers", "num_encoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("nhead", "num_heads", "num_groups", "output_size", "padding", "size", "dim", "norm_type"), 2),
    **dict.fromkeys(("upscale_factor", "downscale_factor", "threshold", "groups", "value", "output_ratio"), 1),
    **dict.fromkeys(("affine", "track_running_stats", "add_bias_kv"), True),
    "cutoffs": [2],
    "div_value": 2.0,
    "unflattened_size": (2, 2),
    "weight": lambda: torch.rand(4),
    "pos_weight": lambda: torch.rand(4),
    "encoder_layer": lambda: nn.TransformerEncoderLayer(4, 2, 4),
    "decoder_layer": lambda: nn.TransformerDecoderLayer(4, 2, 4),
    "module": lambda: nn.Linear(4, 4),
}
OPTIONAL = "affine track_running_stats add_bias_kv weight pos_weight div_value d_model nhead dim_feedforward"
OPTIONAL += " num_encoder_layers num_decoder_layers"
BY_HAND = {
    nn.RNN: lambda: nn.RNN(4, 4, 2, bidirectional=True),
    nn.GRU: lambda: nn.GRU(4, 4, 2, bidirectional=True),
    nn.LSTM: lambda: nn.LSTM(4, 4, 2, proj_size=2),
    nn.FractionalMaxPool2d: lambda: nn.FractionalMaxPool2d(1, 1, _random_samples=torch.rand(4, 4, 2)),
    nn.FractionalMaxPool3d: lambda: nn.FractionalMaxPool3d(1, 1, _random_samples=torch.rand(4, 4, 3)),
    nn.Sequential: lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()),
    nn.ModuleList: lambda: Using(nn.ModuleList([nn.Linear(4, 4)]), lambda held, x: held[0](x)),
    nn.ModuleDict: lambda: Using(nn.ModuleDict({"a": nn.Linear(4, 4)}), lambda held, x: held["a"](x)),
    nn.ParameterList: lambda: Using(nn.ParameterList([torch.rand(4)]), lambda held, x: held[0] * x),
    nn.ParameterDict: lambda: Using(nn.ParameterDict({"a": torch.rand(4)}), lambda held, x: held["a"] * x),
}
# They can't run by themselves.
BASES = nn.RNNBase, nn.RNNCellBase


class Using(nn.Module):
    def __init__(self, held, use):
        super().__init__()
        self.held, self.use = held, use

    def forward(self, x):
        return self.use(self.held, x)


def make_module(cls):
    if cls.__name__.startswith("LazyInstanceNorm"):
        # One that has not run yet fails after torch's own load.
        (module := cls())(floats(int(cls.__name__[-2]) + 2))
        return module
    return BY_HAND[cls]() if cls in BY_HAND else construct(cls, table=MODULE_ARGUMENTS, also=OPTIONAL.split())


def floats(dimensions):
    return torch.rand((4,) * dimensions)


def labels(*shape):
    return torch.randint(4, shape)


INPUTS = [
    *(lambda n=n: (floats(n),) for n in (2, 3, 4, 5)),
    lambda: (labels(4, 4),),
    lambda: (floats(2), labels(4)),
    lambda: (floats(2), floats(2)),
    lambda: (floats(2), floats(2), floats(2)),
]


def inputs_for(cls):
    for make in INPUTS:
        with contextlib.suppress(Exception):
            make_module(cls)(*make())
            return make
    pytest.fail(f"{cls.__name__} is new, and takes none of the inputs. Add one that it does.")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_module_that_has_state(ckpt):
    stateful = [cls for cls in classes_in(nn, base=nn.Module) if cls not in BASES and make_module(cls).state_dict()]
    assert len(stateful) > 55

    def case(cls):
        make = inputs_for(cls)
        return lambda: with_optimizer(make_module(cls)), lambda state: descend(state, *make())

    assert_all_resume_like_torch(ckpt, {cls.__name__: case(cls) for cls in stateful})


def variants(cls):
    """Its defaults, and then each option that changes what it keeps."""
    known = inspect.signature(cls.__init__).parameters
    options = [{"amsgrad": True}, {"centered": True}, {"momentum": 0.9}, {"foreach": True}, {"fused": True}]
    options += [{"lr": torch.tensor(0.01)}, {"line_search_fn": "strong_wolfe"}, {"nesterov": True, "momentum": 0.9}]
    return [{}, *(option for option in options if option.keys() <= known.keys())]


@pytest.mark.parametrize("cls", classes_in(torch.optim, base=torch.optim.Optimizer), ids=lambda cls: cls.__name__)
def test_every_optimizer(ckpt, cls):
    def build(options):
        # Two dimensions for Muon, and sparse gradients for SparseAdam.
        sparse = cls is torch.optim.SparseAdam
        model = nn.Sequential(nn.Embedding(4, 6, sparse=sparse), *[nn.Linear(6, 3, bias=False)] * (not sparse))
        return with_optimizer(model, cls, **{k: v.clone() if torch.is_tensor(v) else v for k, v in options.items()})

    def step(state):
        return descend(state, labels(8))

    cases = {" ".join(options) or "default": (lambda o=options: build(o), step) for options in variants(cls)}
    assert_all_resume_like_torch(ckpt, cases)


class Decay:
    """A callable with state of its own, which LambdaLR saves."""

    def __init__(self):
        self.rate = 0.5 + torch.rand(()).item() / 2

    def __call__(self, epoch):
        return self.rate**epoch


def make_scheduler(cls, optimizer):
    table = {
        "lr_lambda": lambda: [Decay(), lambda epoch: 0.9],
        "schedulers": lambda: [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)],
        "step_size": 2,
        "milestones": [4],
        "gamma": 0.9,
        "T_max": 7,
        "T_0": 2,
        "total_steps": 20,
        "patience": 0,
        "base_lr": 0.001,
        "max_lr": [0.1, 0.2],
        "swa_lr": [0.05, 0.06],
        "step_size_up": 2,
        "threshold": 0.9,
    }
    first = () if cls is lr_scheduler.ChainedScheduler else (optimizer,)
    return construct(cls, *first, table=table, also=("total_steps", "patience", "step_size_up", "threshold"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "cls", classes_in(lr_scheduler, swa_utils, base=lr_scheduler.LRScheduler), ids=lambda cls: cls.__name__
)
def test_every_scheduler(connect, cls):
    def build():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD([{"params": model.weight, "lr": 0.1}, {"params": model.bias}], 0.01, 0.9)
        return {"model": model, "optimizer": optimizer, "schedule": make_scheduler(cls, optimizer)}

    # Before torch 2.10, SWALR's state has a function.
    ckpt = connect(allow_pickle="anneal_func" in build()["schedule"].state_dict())
    assert_resumes_like_torch(ckpt, build, lambda state: descend(state, floats(2)), after=5)


def test_an_averaged_model_and_a_gradient_scaler(connect):
    def build():
        state = with_optimizer(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        average = swa_utils.AveragedModel(state["model"], use_buffers=True)
        return state | {"average": average, "scaler": torch.amp.GradScaler("cpu", growth_interval=2)}

    def step(state):
        state["scaler"].scale(state["model"](floats(2)).sin().sum()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()
        state["average"].update_parameters(state["model"])

    assert_resumes_like_torch(connect(), build, step)
