"""Where a restore puts what was on a GPU. There is none here, so the tests watch what is asked for."""

import types

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptd
from ckptd._state.objects import devices, rng
from support.device import pretend_gpu
from support.states import assert_same

LARGE = 1 << 18


@pytest.fixture
def asked(monkeypatch):
    monkeypatch.setattr(devices, "is_on_accelerator", lambda tensor: True)
    return pretend_gpu(monkeypatch)


class Average:
    """It copies what it is given into its own tensors, or keeps that in their place."""

    def __init__(self, shadow, keeps):
        self.shadow, self.keeps = shadow, keeps

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        if self.keeps:
            self.shadow = state["shadow"]
        for own, saved in zip(self.shadow, state["shadow"], strict=True):
            own.copy_(saved)


@pytest.mark.parametrize("keeps", [False, True])
def test_an_object_gets_no_second_copy_of_its_large_tensors(connect, asked, keeps):
    saved = [torch.rand(LARGE), torch.rand(4, LARGE), torch.rand(3)]
    connect().save(1, {"average": Average(saved, keeps)}).wait()
    average = Average(list(map(torch.zeros_like, saved)), keeps)
    connect().restore({"average": average})
    assert_same(average.shadow, saved)
    assert [size for _, size in asked] == [12]


class ResetsFirst(Average):
    def load_state_dict(self, state):
        for own in self.shadow:
            own.zero_()
        super().load_state_dict(state)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex128])
def test_an_object_that_clears_its_tensors_before_it_loads_still_gets_the_saved_ones(connect, asked, keeps, dtype):
    connect().save(1, {"average": ResetsFirst([saved := torch.ones(4 * LARGE, dtype=dtype)], keeps)}).wait()
    connect().restore({"average": (average := ResetsFirst([torch.zeros_like(saved)], keeps))})
    assert_same(average.shadow, [saved])


def restore_wrapped_shards(address):
    """As TorchTitan and DCP's own examples wrap a model."""
    mesh, ckpt = init_device_mesh("cpu", (2,)), ckptd.Checkpointer("run", address=address)
    saved = distribute_tensor(torch.arange(3.0 * LARGE).view(3, LARGE), mesh, [Shard(0)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_on_accelerator", lambda tensor: True)
        pretend_gpu(patch)
        ckpt.save(1, {"wrapper": Average([saved], True)}).wait()
        live = torch.zeros_like(saved)
        ckpt.restore({"wrapper": (wrapper := Average([live], True))})
    assert_same(wrapper.shadow[0].to_local(), saved.to_local())
    return wrapper.shadow[0].to_local().data_ptr() == live.to_local().data_ptr()


def test_an_objects_dtensors_are_filled_where_they_are(serve, launch):
    assert launch(restore_wrapped_shards, serve().address, ranks=2).results() == [True, True]


@pytest.mark.parametrize("sharer", ["a module", "a skipped module", "another object", "itself"])
def test_memory_that_an_object_shares_is_not_written_to(connect, asked, sharer):
    """As when an average begins as the model's own tensors, and is then updated out of place."""

    def state(first, second):
        model = nn.ParameterList([first])
        others = {"another object": Average([first], True), "itself": None}
        shadow = [second, first] if sharer == "itself" else [second]
        return {"average": Average(shadow, True), "other": others.get(sharer, model)}

    first, second, shared = torch.rand(LARGE), torch.rand(LARGE), torch.zeros(LARGE)
    connect().save(1, state(first, second)).wait()
    connect().restore(live := state(shared, shared), skip=["other"] * (sharer == "a skipped module"))
    assert_same(live["average"].shadow, state(first, second)["average"].shadow)
    assert torch.equal(shared, first if sharer == "a module" else torch.zeros(LARGE))
    if sharer == "another object":
        assert_same(live["other"].shadow, [first])


def test_an_object_whose_tensors_have_another_shape_gets_new_ones(connect, asked):
    connect().save(1, {"bank": Average([saved := torch.rand(2, LARGE)], True)}).wait()
    connect().restore({"bank": (bank := Average([torch.zeros(1, LARGE)], True))})
    assert_same(bank.shadow, [saved])


@pytest.mark.parametrize("homes", [["cuda:3"], [], ["cuda:2", "cuda:3"]])
def test_new_tensors_and_pickles_go_to_the_device_that_the_state_is_on(connect, asked, monkeypatch, homes):
    loaded = []
    connect().save(1, {"best": torch.rand(5), "sparse": torch.eye(3).to_sparse()}).wait()
    monkeypatch.setattr(devices, "homes_of", lambda state: set(map(torch.device, homes)))
    monkeypatch.setattr(torch.serialization, "default_restore_location", lambda storage, where: where)

    def load(file, map_location, **options):
        loaded.append(map_location and [map_location("as it is", saved) for saved in ("cpu", "cuda:0")])
        return "loaded"

    monkeypatch.setattr(torch, "load", load)
    connect().restore({"best": None, "sparse": None})
    home = homes[0] if len(homes) == 1 else "cuda"
    assert asked == [(home, 20)]
    assert loaded == [["as it is", home] if len(homes) < 2 else None]


def test_the_devices_of_a_state_are_those_of_its_modules_optimizers_and_tensors(monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(devices, "is_on_accelerator", lambda tensor: tensor.is_meta)
    model = nn.Linear(2, 2, device="meta")
    for holder in (model, torch.optim.SGD(model.parameters()), [{"w": model.bias}], ckptd.Replicated(model)):
        assert devices.homes_of({"host": torch.ones(1), "it": holder}) == {torch.device("meta")}
    assert devices.homes_of({"host": nn.Linear(2, 2)}) == set()


class Gpus:
    """Four generators, and what torch says of the devices."""

    def __init__(self, monkeypatch, current, used, seed):
        self.states = [torch.tensor([seed + number], dtype=torch.uint8) for number in range(4)]
        module = types.SimpleNamespace(
            get_rng_state=self.states.__getitem__,
            set_rng_state=lambda state, number: self.states.__setitem__(number, state),
            memory_stats_as_nested_dict=lambda number: {"reserved_bytes": {"all": {"current": number in used}}},
        )
        monkeypatch.setattr(rng.devices, "accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ((0, [3]), (0, [3]), [10, 51, 52, 13]),
        ((0, [3]), (0, [1]), [10, 13, 52, 53]),
        ((0, [3]), (0, [0]), [13, 51, 52, 53]),
        ((0, [3]), (0, []), [10, 51, 52, 13]),
        ((1, [1]), (2, [2]), [50, 51, 11, 53]),
        ((1, [1]), (0, [3]), [11, 51, 52, 11]),
        ((0, [0, 1]), (2, [2, 3]), [50, 51, 10, 11]),
    ],
    ids=["no set_device", "moved", "moved to the current", "not yet moved", "another rank's", "spread out", "two"],
)
def test_each_gpu_in_use_gets_its_generator_back(connect, monkeypatch, before, after, expected):
    Gpus(monkeypatch, *before, seed=10)
    connect().save(1, {"rng": ckptd.RNG()}).wait()
    gpus = Gpus(monkeypatch, *after, seed=50)
    connect().restore({"rng": ckptd.RNG()})
    assert [int(state) for state in gpus.states] == expected
