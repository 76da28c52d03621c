"""Sharded state comes back bit for bit under any other layout, on real gloo ranks."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from support import parallel
from support.processes import Job, cli
from support.states import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resharding")]

# The layouts to try, by the number of ranks.
LAYOUTS = {4: ["2x2", "4x1", "hsdp", "ddp", "zero"], 3: ["3x1"], 2: ["1x2"], 1: ["plain"]}
STAGED = {4: ["pipeline"], 2: ["bare pipeline"]}
TRAINED = [layout for layouts in LAYOUTS.values() for layout in layouts]


def everyones(values):
    if not dist.is_initialized():
        return values
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, values)
    merged = {}
    for part in parts:
        merged |= part
    return dict(sorted(merged.items(), key=lambda item: item[0]))


def save_each(address, folder, layouts):
    for layout in layouts:
        state = parallel.start(layout)
        parallel.train(state, range(3))
        with ckptd.Checkpointer(f"from {layout}", address=address) as ckpt:
            ckpt.save(3, state)
        truth = [everyones(parallel.gather(state))]
        parallel.train(state, range(3, 5))
        truth.append(everyones(parallel.gather(state)))
        if not dist.is_initialized() or dist.get_rank() == 0:
            torch.save(truth, Path(folder, f"from {layout}.pt"))


def check_restore(address, folder, run, layout, transport="auto"):
    saved, continued = torch.load(Path(folder, f"{run}.pt"))
    state = parallel.start(layout, seed=1)
    with ckptd.Checkpointer(run, address=address, transport=transport) as ckpt:
        assert ckpt.restore(state).step == 3
    assert_same(everyones(parallel.gather(state)), saved, f"{run} to {layout}")
    if "pipeline" not in layout:
        parallel.train(state, range(3, 5))
        if run == f"from {layout}":
            assert_same(everyones(parallel.gather(state)), continued, f"{run}, continued")
        else:
            torch.testing.assert_close(everyones(parallel.gather(state)), continued, atol=1e-5, rtol=1e-4)
    return state


def restore_each(address, folder, pairs):
    for number, (source, layout) in enumerate(pairs):
        state = check_restore(address, folder, f"from {source}", layout, ("shm", "stream")[number % 2])
        if "pipeline" in layout and source == "2x2":
            # Stages don't train here, so their checkpoint is made from the restored state.
            with ckptd.Checkpointer(f"from {layout}", address=address) as ckpt:
                ckpt.save(3, state)
            if dist.get_rank() == 0:
                Path(folder, f"from {layout}.pt").symlink_to(Path(folder, "from 2x2.pt"))
    return len(pairs)


def run_on(ranks, function, *args):
    if ranks == 1:
        return [function(*args)]
    with contextlib.closing(Job(function, *args, ranks=ranks)) as job:
        return job.results()


@pytest.fixture(scope="module")
def saved(shared_sidecar, tmp_path_factory):
    """A run for each layout, and beside it what training itself had at that step and two steps on."""
    folder = str(tmp_path_factory.mktemp("truth"))
    for ranks, layouts in LAYOUTS.items():
        run_on(ranks, save_each, shared_sidecar.address, folder, layouts)
    return shared_sidecar.address, folder


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_2d_restores_under_every_layout(saved, ranks):
    pairs = [("2x2", layout) for layout in LAYOUTS[ranks] + STAGED.get(ranks, [])]
    pairs += [(layout, layout) for layout in LAYOUTS[ranks] if layout != "2x2"]
    pairs += [(stages, layout) for stages in STAGED.get(ranks, []) for layout in (stages, LAYOUTS[ranks][0])]
    assert run_on(ranks, restore_each, *saved, pairs) == [len(pairs)] * ranks
    for stages in STAGED.get(ranks, []):
        check_restore(*saved, f"from {stages}", "plain")
        check_load(*saved, f"from {stages}")


def check_load(address, folder, run):
    state = parallel.start("plain", seed=1)
    with ckptd.Checkpointer(run, address=address) as ckpt:
        for key, tree in ckpt.load().items():
            state[key].load_state_dict(tree)
    assert_same(parallel.gather(state), torch.load(Path(folder, f"{run}.pt"))[0], run)


def test_every_layout_restores_as_2d(saved):
    pairs = [(layout, "2x2") for layout in TRAINED] + [("zero", "ddp"), ("plain", "pipeline")]
    assert run_on(4, restore_each, *saved, pairs) == [len(pairs)] * 4


@pytest.mark.parametrize("layout", TRAINED)
def test_one_process_restores_and_loads_every_layout(saved, layout):
    check_restore(*saved, f"from {layout}", "plain")
    check_load(*saved, f"from {layout}")


def test_a_2d_checkpoint_goes_out_as_one_file_and_comes_back_in(saved, shared_sidecar, embedded, tmp_path):
    _, folder = saved
    store = embedded(shared_sidecar.store)
    done = cli("export", "from 2x2", "latest", tmp_path / "whole.pt", "--store", store)
    assert done.returncode == 0, done.stderr
    whole, state = torch.load(tmp_path / "whole.pt"), parallel.start("plain", seed=1)
    assert list(whole["optimizer"]["state"]) == list(range(9))
    for key, tree in whole.items():
        state[key].load_state_dict(tree)
    assert_same(parallel.gather(state), torch.load(Path(folder, "from 2x2.pt"))[0])

    torch.save({key: value.state_dict() for key, value in state.items()}, tmp_path / "stock.pt")
    done = cli("import", "from a file", tmp_path / "stock.pt", "--step", 3, "--store", store)
    assert done.returncode == 0, done.stderr
    Path(folder, "from a file.pt").symlink_to(Path(folder, "from 2x2.pt"))
    assert run_on(4, restore_each, *saved, [("a file", "2x2")]) == [1] * 4


def every_optimizer(address):
    names = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"]
    for name in names:
        optimizer = getattr(torch.optim, name)
        first = parallel.start("2x1", 0, optimizer)
        parallel.train(first, range(2))
        with ckptd.Checkpointer(name, address=address) as ckpt:
            ckpt.save(2, first)
            states = [parallel.start(layout, 1, optimizer) for layout in ("2x1", "1x2", "plain")]
            for state in states:
                ckpt.restore(state)
                assert_same(parallel.gather(state), parallel.gather(first), name)
        for state in (first, *states):
            parallel.train(state, range(2, 4))
        assert_same(parallel.gather(states[0]), parallel.gather(first), name)
        for state in states[1:]:
            torch.testing.assert_close(parallel.gather(state), parallel.gather(first), atol=1e-4, rtol=1e-3)

    # torch can't step these on shards. Their state must still arrive, though Adafactor's has other shapes.
    for name in ("Adafactor", "Rprop"):
        first, sharded = (parallel.start(layout, 0, getattr(torch.optim, name)) for layout in ("plain", "2x1"))
        parallel.train(first, range(2))
        with ckptd.Checkpointer(name, address=address) as ckpt:
            ckpt.save(2, first)
            ckpt.restore(sharded)
        assert_same(parallel.gather(sharded), parallel.gather(first), name)
    return len(names) + 2


def test_every_optimizer_reshards(shared_sidecar):
    assert run_on(2, every_optimizer, shared_sidecar.address) == [10, 10]
