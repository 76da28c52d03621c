"""Code written for torch.distributed.checkpoint, with one argument changed."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ckptd
from support import parallel
from support.differential import advance, descend, with_optimizer
from support.processes import cli, eventually
from support.states import assert_same, snapshot, train, training

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class App:
    """As in PyTorch's own recipe."""

    def __init__(self, state):
        self.parts = state["model"], [state["optimizer"], state["biases"]]

    def state_dict(self):
        model, optimizers = get_state_dict(self.parts[0], self.parts[1][0])
        return {"model": model, "optimizer": optimizers, "biases": get_state_dict(self.parts[0], self.parts[1][1])[1]}

    def load_state_dict(self, saved):
        for optimizer, key in zip(self.parts[1], ("optimizer", "biases"), strict=True):
            set_state_dict(self.parts[0], optimizer, model_state_dict=dict(saved["model"]), optim_state_dict=saved[key])


def through_dcp(address, folder):
    state = parallel.start("2x2")
    parallel.train(state, range(2))
    truth = parallel.gather(state)
    with ckptd.Checkpointer("run", address=address) as ckpt:

        def writer(step):
            return {"storage_writer": ckptd.dcp.StorageWriter(ckpt, step, metrics={"n": step}, tags=[f"s{step}"])}

        dcp.save(App(state).state_dict(), **writer(1))
        dcp.async_save({"app": App(state)}, **writer(2)).result()
        # Older torches have no process mode, and always use collectives.
        modes = getattr(state_dict_saver, "AsyncCheckpointerType", None)
        in_process = {"async_checkpointer_type": modes.PROCESS} if modes else {}
        for step in (3, 4):
            dcp.async_save({"app": App(state)}, **in_process, **writer(step)).result()
        alone = {"use_collectives": False} if torch.__version__ >= "2.9" else {}
        dcp.save({"app": App(state)}, **alone, **writer(5))
        ckpt.save(6, state)
    dcp.save(App(state).state_dict(), checkpoint_id=Path(folder, "stock"))
    if dist.get_rank() == 0:
        torch.save(truth, Path(folder, "truth.pt"))

    for layout, ref in [("2x2", 2), ("4x1", 4), ("hsdp", 5), ("ddp", "s3"), ("2x2", 6)]:
        other = parallel.start(layout, seed=1)
        with ckptd.Checkpointer("run", address=address) as ckpt:
            wanted = App(other).state_dict() if ref == 6 else {"app": App(other)}
            dcp.load(wanted, storage_reader=ckptd.dcp.StorageReader(ckpt, ref))
            if ref == 6:
                App(other).load_state_dict(wanted)
        assert_same(parallel.gather(other), truth, f"{ref} as {layout}")

    replica = parallel.start("ddp")
    replica["model"].module.register_buffer("large", torch.rand(2**20))
    with ckptd.Checkpointer("replicas", address=address) as ckpt:
        dcp.save({"app": App(replica)}, storage_writer=ckptd.dcp.StorageWriter(ckpt, 1))


@pytest.mark.slow
def test_a_2d_job(serve, launch, embedded, tmp_path):
    sidecar = serve()
    launch(through_dcp, sidecar.address, tmp_path, ranks=4).results()
    truth, ckpt, store = torch.load(tmp_path / "truth.pt"), sidecar.client(), embedded(sidecar.store)
    listed = [(c.step, c.status, c.world_size, c.tags, c.metrics) for c in ckpt.checkpoints()]
    assert listed[:5] == [(step, "durable", 4, (f"s{step}",), {"n": step}) for step in range(1, 6)]
    assert sidecar.client("replicas").get().nbytes < 1.05 * 2**22

    assert cli("import", "stock", tmp_path / "stock", "--step", 1, "--store", store).returncode == 0
    for run in ("run", "stock"):
        state = parallel.start("plain", seed=1)
        sidecar.client(run).restore(state, 1)
        assert_same(parallel.gather(state), truth, run)
    state = parallel.start("plain", seed=1)
    App(state).load_state_dict(ckpt.load(4)["app"])
    assert_same(parallel.gather(state), truth)
    done = cli("export", "run", 2, tmp_path / "model.pt", "--key", "app/model", "--store", store)
    assert done.returncode == 0, done.stderr
    assert_same(dict(torch.load(tmp_path / "model.pt")), dict(state["model"].state_dict()))


def test_one_process_saves_loads_and_continues(connect):
    saved = training()
    train(saved, 2)
    with connect() as ckpt:
        with pytest.raises(ckptd.NotFound):
            ckptd.dcp.StorageReader(ckpt)
        dcp.save(saved | {"list": [torch.ones(2), 3], "n": 7}, storage_writer=ckptd.dcp.StorageWriter(ckpt, 2))
    state = training(1)
    connect().restore(state)
    assert_same(snapshot(state), snapshot(saved))

    with connect() as ckpt:
        with pytest.raises(ckptd.RunExists):
            ckptd.dcp.StorageWriter(ckpt, 3)
        wanted = {"list": [torch.zeros(2, dtype=torch.bfloat16), 0], "n": 0}
        dcp.load(wanted, storage_reader=ckptd.dcp.StorageReader(ckpt))
        assert_same(wanted, {"list": [torch.ones(2, dtype=torch.bfloat16), 3], "n": 7})
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            dcp.load({"other": 1}, storage_reader=ckptd.dcp.StorageReader(ckpt))
        with pytest.raises(ValueError, match="Leave checkpoint_id out"):
            dcp.save(wanted, checkpoint_id="folder", storage_writer=ckptd.dcp.StorageWriter(ckpt, 3))
        dcp.save(wanted, storage_writer=ckptd.dcp.StorageWriter(ckpt, 3))
    assert [connect().get(ref).step for ref in (2, "latest")] == [2, 3]


def test_a_planner_changes_what_is_saved_or_is_refused(connect):
    class Doubling(dcp.DefaultSavePlanner):
        def lookup_object(self, index):
            return 2 * super().lookup_object(index)

    def save(state, **options):
        dcp.save(state, storage_writer=ckptd.dcp.StorageWriter(ckpt, 1), planner=Doubling(), **options)

    with connect() as ckpt:
        for state, options in (({"n": 1}, {}), ({"w": torch.ones(1)}, {"use_collectives": False})):
            with pytest.raises((dcp.CheckpointException, ckptd.UnsupportedValue), match="Doubling may change"):
                save(state, **options)
        save({"w": torch.ones(1), "same": 0})
    assert_same(connect().load(), {"w": torch.full([1], 2.0), "same": 0})


class Inner:
    """It has a state dict, but DCP asks only top-level objects for theirs."""

    count = 0

    def state_dict(self):
        return {}

    def load_state_dict(self, saved):
        pass


def with_odd_values(address, run, folder, kind):
    import torchao.optim
    from torchao import float8

    torch.compiler.set_stance("force_eager")

    def start(seed, ranks):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(128, 128))
        if kind == "float8":
            config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
            float8.convert_to_float8_training(model, config=config)
        fully_shard(model, mesh=parallel.mesh((2 // ranks, ranks), ("replicate", "shard")))
        return with_optimizer(model, getattr(torchao.optim, kind, torch.optim.AdamW))

    def step(state):
        return descend(state, torch.rand(16, 128))

    def parts(state):
        model, optimizer = get_state_dict(state["model"], state["optimizer"])
        return {"model": model, "optimizer": optimizer, "odd": {"inner": Inner()}}

    advance(step, saved := start(0, 2), 2, seed=1)
    (tree := parts(saved))["odd"]["inner"].count = 5
    with ckptd.Checkpointer(run, address=address, allow_pickle=True) as ckpt:
        dcp.save(tree, checkpoint_id=folder)
        dcp.save(tree, storage_writer=ckptd.dcp.StorageWriter(ckpt, 2))
        for ranks in (2, 1):
            outcomes = []
            for source in ({"checkpoint_id": folder}, {"storage_reader": ckptd.dcp.StorageReader(ckpt)}):
                dcp.load(tree := parts(state := start(1, ranks)), **source)
                set_state_dict(*state.values(), model_state_dict=tree["model"], optim_state_dict=tree["optimizer"])
                outcomes.append([tree["odd"]["inner"].count, advance(step, state, 3, seed=2)])
            assert_same(*outcomes)
    return outcomes[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AdamW8bit", "float8"])
def test_subclasses_and_objects_load_as_from_files(shared_sidecar, run, launch, tmp_path, kind):
    assert launch(with_odd_values, shared_sidecar.address, run, tmp_path, kind, ranks=2).results() == [5, 5]


def test_a_restore_of_what_dcp_saved_converts_no_version(connect):
    class Converting(torch.nn.Linear):
        def _load_from_state_dict(self, saved, prefix, metadata, *rest):
            versions.append(metadata.get("version"))
            super()._load_from_state_dict(saved, prefix, metadata, *rest)

    versions, ckpt = [], connect()
    dcp.save({"model": Converting(2, 2)}, storage_writer=ckptd.dcp.StorageWriter(ckpt, 1))
    ckpt.restore({"model": Converting(2, 2)})
    dcp.load({"model": Converting(2, 2)}, storage_reader=ckptd.dcp.StorageReader(ckpt))
    assert versions == [1, 1]


def test_health_metadata_and_jobs_go_through_dcp(connect, shared_sidecar, run):
    def save(ckpt, step, value):
        writer = ckptd.dcp.StorageWriter(ckpt, step, metadata={"value": value})
        dcp.save({"stats": torch.tensor([value])}, storage_writer=writer)

    def load(ckpt):
        dcp.load(state := {"stats": torch.zeros(1)}, storage_reader=ckptd.dcp.StorageReader(ckpt))
        return float(state["stats"])

    with connect() as ckpt:
        save(ckpt, 1, 0.5)
    with connect() as ckpt:
        load(ckpt)
        save(ckpt, 2, torch.nan)
    with connect(skip_unhealthy=True) as ckpt:
        assert load(ckpt) == 0.5
        assert [(c.health, c.metadata["value"]) for c in ckpt.checkpoints()] == [("ok", 0.5), ("suspect", "NaN")]
    eventually(lambda: [job["resumed_step"] for job in shared_sidecar.get(f"/v1/runs/{run}/jobs")] == [None, 1, 1])
