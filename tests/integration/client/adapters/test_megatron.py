"""`ckptd.megatron`, with a real GPTModel and distributed optimizer. Megatron's own `load` says what is right."""

import argparse
import json
import multiprocessing
import runpy
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.processes import MEGATRON, ROOT, cli, die, error_of
from support.states import assert_same, raw

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]
PRELOAD = MEGATRON


class Job:
    def __init__(self, tensor=1, pipeline=1, seed=0, sharding="fully_reshardable", vocabulary=64):
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()
        self.example = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "with_megatron.py")))
        self.model, self.optimizer = self.example.build(tensor, pipeline, seed, vocabulary)
        self.sharding, self.step = sharding, 0

    def state(self, **options):
        from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedObject

        rank = dist.get_rank()
        return self.example.sharded_state_dict(self.model, self.optimizer, sharding=self.sharding, **options) | {
            "iteration": self.step,
            "args": argparse.Namespace(dtype=torch.bfloat16),
            "local": LocalNonpersistentObject(f"rank {rank}"),
            "shared": [ShardedObject("shared", {"seen": self.step}, (1,), (0,), replica_id=rank)],
        }

    def train(self, until):
        while self.step < until:
            self.step += 1
            self.example.train_step(self.model, self.optimizer, self.step)
        return {name: hash(raw(parameter)) for name, parameter in self.model.named_parameters()}

    def resume(self, load):
        loaded = load(self.state(is_loading=True))
        self.model.module.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])
        self.step = loaded["iteration"]
        assert (loaded["local"], loaded["shared"]) == (f"rank {dist.get_rank()}", [{"seen": self.step}])
        return self.train(4)


def through(ckpt):
    return lambda state: ckptd.megatron.load(ckpt, state)


def from_files(folder):
    from megatron.core import dist_checkpointing

    return lambda state: dist_checkpointing.load(state, folder)


def unbroken_then_killed(address, folder, layout):
    from megatron.core import dist_checkpointing

    job, ckpt = Job(**layout), ckptd.Checkpointer("run", address=address)
    assert ckptd.megatron.load(ckpt, job.state(is_loading=True)) is None
    job.train(2)
    whole = 2 * 64 * 16
    assert sum(
        p.numel()
        for name, p in job.model.named_parameters()
        if name.endswith(("word_embeddings.weight", "output_layer.weight"))
    ) == whole // (layout.get("tensor", 1) * layout.get("pipeline", 1))
    Path(folder, "stock").mkdir(exist_ok=True)
    dist_checkpointing.save(job.state(), f"{folder}/stock")
    # With this, torch.empty gives NaN, as new memory may. The optimizer's padding is such memory.
    torch.use_deterministic_algorithms(True)
    state = job.state()
    torch.use_deterministic_algorithms(False)
    save = ckptd.megatron.save(ckpt, 2, state)
    Path(folder, f"report-{dist.get_rank()}").write_text(json.dumps(job.train(4)))
    assert save.wait().findings == ()
    dist.barrier()
    # Megatron's own writer has started a process, which would outlive the job.
    for child in multiprocessing.active_children():
        child.kill()
    die()


def every_way_on(address, folder, layout):
    ours, moved = (ckptd.Checkpointer(run, address=address) for run in ("run", "moved"))
    job = Job(seed=1, **layout)
    results = {
        "from Megatron's files": job.resume(lambda state: through(moved)(state) or from_files(f"{folder}/stock")(state))
    }
    ckptd.megatron.save(moved, 4, job.state()).wait()
    results["resumed"] = Job(seed=1, **layout).resume(through(ours))
    results["from an export"] = Job(seed=1, **layout).resume(from_files(f"{folder}/export"))
    return results


def in_order(tree):
    if isinstance(tree, dict):
        return {key: in_order(tree[key]) for key in sorted(tree, key=str)}
    return (
        list(map(in_order, tree))
        if isinstance(tree, list)
        else tree.detach().clone()
        if torch.is_tensor(tree)
        else tree
    )


def under_other_splits(address, folder, layouts):
    ckpt = ckptd.Checkpointer("run", address=address)
    for layout in layouts:
        job = Job(seed=1, **layout)
        ours = in_order(through(ckpt)(job.state(is_loading=True)))
        assert_same(ours, in_order(from_files(f"{folder}/stock")(Job(seed=2, **layout).state(is_loading=True))))
        Job(seed=1, **layout).resume(through(ckpt))
    return error_of(lambda: through(ckpt)(Job(sharding="dp_reshardable").state(is_loading=True)))


LAYOUTS = {
    "tensor": ({"tensor": 2}, 2),
    "pipeline and data": ({"pipeline": 2}, 4),
    "by data rank": ({"sharding": "dp_reshardable"}, 2),
    "as objects": ({"sharding": "dp_zero_gather_scatter"}, 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_job_comes_from_files_survives_a_kill_and_goes_back(serve, embedded, launch, tmp_path, name):
    sidecar, (layout, ranks) = serve(store=embedded()), LAYOUTS[name]
    first = launch(unbroken_then_killed, sidecar.address, tmp_path, layout, ranks=ranks)
    assert first.wait() != 0
    assert "SIGKILL" in first.output, first.output[-6000:]
    sidecar.restart(wipe=True)
    done = cli("export", "run", 2, tmp_path / "export", "--format", "files", "--store", sidecar.store, preload=PRELOAD)
    assert done.returncode == 0, done.stderr
    for rank, results in enumerate(launch(every_way_on, sidecar.address, tmp_path, layout, ranks=ranks).results()):
        assert results == dict.fromkeys(results, json.loads((tmp_path / f"report-{rank}").read_text()))

    if name == "tensor":
        # A vocabulary is padded to suit the split.
        others = [{"pipeline": 2}, {"tensor": 2, "vocabulary": 160}, {"vocabulary": 56}]
        for said in launch(under_other_splits, sidecar.address, tmp_path, others, ranks=2).results():
            assert 'not saved as "fully_reshardable"' in said
