"""Whatever goes into a state comes back with its bits, types and order."""

import argparse
import collections
import dataclasses
import enum
import math
import pathlib
import random
import types

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ckptd
from support.states import Trap, assert_same, raw

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)


@dataclasses.dataclass
class Config:
    width: int


class Mode(enum.Enum):
    FAST = 1


def plain_values():
    return {
        "none": None,
        "tuple": (1, (2.5, None), [3]),
        "keys": {1: "int", "1": "str", 2.5: "float", None: "none", (1, "a"): "tuple", b"k": "bytes", False: "bool"},
        "a.b": 1,
        "a/b": 2,
        "a": {"b": 3},
        "t": {"t": "tensor", "i": 0},
        "big": [2**127 + 1, -(2**200), 2**53 + 1],
        "floats": [math.nan, -math.nan, math.inf, -0.0, 1e-320, 0.1, 1.0],
        "text": "naïve \x00 \ud800 🙂",
        "complex": complex(1, -0.0),
        "bytes": [b"", b"\xff" * 10, bytes(range(256)) * 9, bytearray(b"abc"), bytearray()],
        "sets": [{1, "a", (2, 3)}, frozenset({None}), set()],
        "path": [pathlib.Path("/a/b"), pathlib.PurePosixPath("c")],
        "args": argparse.Namespace(lr=0.1, sizes=[1, 2]),
        "simple": types.SimpleNamespace(x=1),
        "ordered": collections.OrderedDict(z=1, a=2),
        "default": collections.defaultdict(list, x=[1]),
        "counter": collections.Counter("hello"),
        "chain": collections.ChainMap({"a": 1}, {"a": 2, "b": 3}),
        "deque": collections.deque([1, 2], maxlen=5),
        "range": range(1, 10, 3),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
        "empty": [{}, [], ()],
        "numpy rng": np.random.RandomState(1).get_state(),
        "generator": np.random.default_rng(1).bit_generator.state,
        "scalars": [
            np.float32(1.5),
            np.float64(2),
            np.int8(-3),
            np.bool_(True),
            np.str_("é"),
            np.str_(""),
            np.bytes_(b""),
        ],
        "arrays": [
            np.arange(12.0).reshape(3, 4).T,
            np.arange(5, dtype=">i4"),
            np.array(["a", "bcd"]),
            np.array(7),
            np.empty((0, 3)),
            np.array([(1, 2.0)], dtype=[("a", "i2"), ("b", "f4")]),
            np.array(["2026-01-01"], dtype="datetime64[D]"),
            np.broadcast_to(np.arange(3), (2, 3)),
        ],
    }


@pytest.mark.usefixtures("transport")
def test_plain_values_come_back_from_load_and_restore(ckpt):
    ckpt.save(1, plain_values()).wait()
    assert_same(ckpt.load(), plain_values())
    state = dict.fromkeys(plain_values())
    ckpt.restore(state)
    assert_same(state, plain_values())
    assert state["default"].default_factory is list
    assert state["deque"].maxlen == 5
    state = plain_values()
    ckpt.restore(state)
    assert_same(state, plain_values())


ATOMS = st.none() | st.booleans() | st.integers() | st.text() | st.binary(max_size=300)
TENSORS = st.builds(
    lambda shape, dtype, seed: torch.rand(shape, generator=torch.Generator().manual_seed(seed)).mul(100).to(dtype),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.complex128]),
    st.integers(0, 9),
)
TREES = st.recursive(
    ATOMS | st.floats() | TENSORS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS | st.tuples(ATOMS), inner),
    max_leaves=20,
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(tree=TREES)
def test_any_tree_comes_back(ckpt, tree):
    saved = ckpt.save(1, {"tree": tree}).wait("buffered")
    assert_same(ckpt.load(saved), {"tree": tree})


@pytest.mark.usefixtures("transport")
def test_every_dtype_keeps_every_bit(ckpt):
    def state(fill):
        def noise():
            return {str(d): fill((6, 32), 2 if d is torch.bool else 256).view(d) for d in DTYPES}

        return {"dense": noise(), "strided": {name: tensor.T for name, tensor in noise().items()}}

    saved = state(lambda shape, high: torch.randint(high, shape, dtype=torch.uint8))
    saved["dense"]["special"] = torch.tensor([math.nan, -0.0, math.inf], dtype=torch.bfloat16)
    ckpt.save(1, saved).wait()
    assert_same(ckpt.load(), saved)
    target = state(lambda shape, high: torch.zeros(shape, dtype=torch.uint8))
    target["dense"]["special"] = torch.zeros(3, dtype=torch.bfloat16)
    ckpt.restore(target)
    assert_same(target, saved)


def layouts(seed):
    torch.manual_seed(seed)
    return {
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "transposed over several chunks": torch.rand(1500, 1001).T,
        "sliced": torch.rand(10, 10)[1::2, 3:7],
        "column": torch.rand(1, 10)[:, 3],
        "expanded": torch.rand(1, 4).expand(3, 4),
        "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
        "negated": torch.rand(3, dtype=torch.complex64).conj().imag,
        "scalar": torch.rand(()),
        "empty": torch.rand(0, 3),
        "also empty": torch.rand(0, 3),
        "parameter": torch.nn.Parameter(torch.rand(3)),
        "with grad": torch.rand(3, requires_grad=True),
    }


@pytest.mark.usefixtures("transport")
def test_tensors_of_any_layout_are_filled_in_place(ckpt):
    ckpt.save(1, layouts(1)).wait()
    loaded = ckpt.load()
    assert_same(loaded, layouts(1))
    assert loaded["with grad"].requires_grad
    assert loaded["empty"] is not loaded["also empty"]
    state = layouts(2)
    before = dict(state)
    ckpt.restore(state)
    assert_same(state, layouts(1))
    assert [key for key in state if state[key] is not before[key]] == ["expanded"]


def test_tied_tensors_are_stored_once_and_stay_tied(ckpt):
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 256), torch.nn.Linear(256, 1000, bias=False))
    model[1].weight = model[0].weight
    assert ckpt.save(1, {"model": model}).wait().nbytes < 1.01 * model[0].weight.nbytes
    loaded = ckpt.load()["model"]
    assert loaded["0.weight"] is loaded["1.weight"]
    assert raw(loaded["0.weight"]) == raw(model[0].weight)


def test_tensors_that_differ_are_not_restored_into_tied_ones(ckpt):
    ckpt.save(1, {"a": torch.ones(3), "b": torch.zeros(3), "c": torch.ones(3)})
    tied = torch.full((3,), 7.0)
    with pytest.raises(ckptd.StateMismatch, match="a and b are one tensor"):
        ckpt.restore({"a": tied, "b": tied})
    ckpt.restore({"a": tied, "c": tied})
    assert tied.tolist() == [1, 1, 1]


def test_sparse_tensors_go_through_torch_save(ckpt):
    sparse = torch.eye(4).to_sparse()
    ckpt.save(1, {"sparse": sparse}).wait()
    assert_same(ckpt.load()["sparse"].to_dense(), sparse.to_dense())


def test_saving_works_in_any_grad_mode(ckpt):
    with torch.inference_mode():
        state = {"w": torch.ones(3)}
        ckpt.save(1, state).wait()
    ckpt.save(2, {"w": torch.zeros(3, requires_grad=True)}).wait()
    ckpt.restore(state, 2)
    assert state["w"].tolist() == [0, 0, 0]


def test_containers_are_refilled_so_that_other_names_for_them_stay_right(ckpt):
    ckpt.save(1, {"losses": [1.0, 2.0], "args": argparse.Namespace(lr=0.5), "log": {"seen": {3}}, "array": np.ones(2)})
    losses, args, seen, array = [], argparse.Namespace(old=1), set(), np.zeros(2)
    ckpt.restore({"losses": losses, "args": args, "log": {"seen": seen}, "array": array})
    assert (losses, vars(args), seen, array.tolist()) == ([1.0, 2.0], {"lr": 0.5}, {3}, [1, 1])


def test_generators_continue_their_streams(ckpt):
    own = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]
    state = {"rng": ckptd.RNG(), "own": own}

    def draw():
        of_own = [torch.rand(1, generator=own[0]).item(), own[1].random(), own[2].randn(), own[3].gauss(0, 1)]
        return [torch.rand(1).item(), np.random.randn(), random.gauss(0, 1), *of_own]

    draw()
    ckpt.save(1, state)
    expected = draw()
    ckpt.restore(state)
    assert draw() == expected


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (Config(3), "test_values.Config, which can't be loaded without running code.*allow_pickle=True"),
        (Mode.FAST, "running code"),
        (np.array([Config(1)]), "running code"),
        (lambda: 0, "can't be pickled"),
        (torch.empty(3, device="meta"), "meta device"),
        ({torch.ones(1)}, "tensor as a key or in a set"),
    ],
)
def test_a_value_that_would_not_load_is_refused_with_its_path(ckpt, value, complaint):
    with pytest.raises(ckptd.UnsupportedValue, match=f"outer/1/inner .*{complaint}"):
        ckpt.save(1, {"outer": [0, {"inner": value}]})
    ckpt.save(1, {"fine": 1}).wait()
    assert [checkpoint.status for checkpoint in ckpt.checkpoints()] == ["durable"]


def test_a_state_that_contains_itself_is_refused(ckpt):
    state = {}
    state["self"] = state
    with pytest.raises(ckptd.UnsupportedValue, match="contains itself"):
        ckpt.save(1, state)


def test_a_zero3_module_is_refused(ckpt):
    model = torch.nn.Linear(2, 2)
    model.weight.ds_id = 0
    with pytest.raises(
        ckptd.UnsupportedValue, match=r"model is partitioned by DeepSpeed ZeRO-3.*ckptd.deepspeed.attach"
    ):
        ckpt.save(1, {"model": model})


def test_loading_runs_code_only_when_allowed(connect, tmp_path):
    marker = tmp_path / "ran"
    connect(allow_pickle=True).save(1, {"trap": Trap(marker), "config": {Mode.FAST: Config(3)}, "n": 1}).wait()
    with pytest.raises(ckptd.UnsupportedValue, match=r"trap holds an object .*allow_pickle=True"):
        connect().load(keys=["trap"])
    assert connect().load(keys=["n"]) == {"n": 1}
    assert not marker.exists()
    assert connect(allow_pickle=True).load()["config"] == {Mode.FAST: Config(3)}
    assert marker.exists()


def test_registered_classes_need_no_allow_pickle(ckpt):
    with torch.serialization.safe_globals([Config]):
        ckpt.save(1, {"config": Config(3)}).wait()
        assert ckpt.load() == {"config": Config(3)}


class ByName(enum.Enum):
    """As every enum is pickled by Python 3.11.2."""

    ONE = 1

    def __reduce_ex__(self, protocol):
        return getattr, (type(self), self.name)


def test_a_registered_enum_needs_no_allow_pickle_on_any_python(ckpt):
    with torch.serialization.safe_globals([ByName]):
        ckpt.save(1, {"stage": ByName.ONE}).wait()
        assert ckpt.load()["stage"] is ByName.ONE


def test_a_state_that_changes_between_saves_is_noticed(ckpt):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    many = {str(number): torch.rand(2, 2) for number in range(20)}
    state = {"first": torch.rand(2, 2), "many": many, "model": model}
    changes = [
        lambda: None,
        lambda: many["3"].add_(1),
        lambda: many.update({"3": many["3"].t()}),
        lambda: many.update({"4": many["4"].view(torch.int32)}),
        lambda: many.update({"5": many["5"].view(4)}),
        lambda: many.update({"6": many["7"]}),
        lambda: state.update(first=many["8"]),
        lambda: state.update(first=torch.rand(5)),
        lambda: many.update({"9": "text"}),
        lambda: many.update({"9": torch.rand(0), 9: many.pop("10")}),
        lambda: setattr(model[2], "weight", model[0].weight),
        lambda: model[1].register_buffer("extra", torch.ones(1)),
        model.half,
        lambda: state.update(late=many["11"]),
    ]
    for step, change in enumerate(changes):
        change()
        # The second save repeats what the first has walked.
        for _ in range(2):
            ckpt.save(step, state).wait("buffered")
            assert_same(ckpt.load(), state | {"model": model.state_dict()})
    loaded = ckpt.load()
    assert (loaded["many"]["6"] is loaded["many"]["7"], loaded["late"] is loaded["many"]["11"]) == (True, True)
