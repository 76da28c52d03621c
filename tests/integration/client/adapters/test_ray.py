"""Real Ray Train and Tune. Ray calls on outside addresses as it starts, so it runs where there is only loopback."""

import contextlib
import os
import re
import runpy
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.cluster import Namespace, Network
from support.processes import ROOT, cli_json, die, error_of
from support.states import raw

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Network.is_possible(), reason="needs network namespaces")]
PRELOAD = ("ray.train.torch", "ray.tune")
EXAMPLE, EPOCHS = ROOT / "examples" / "with_ray.py", 5


def example(folder):
    os.chdir(folder)
    return runpy.run_path(str(EXAMPLE))


def weights_of(model):
    return [raw(parameter).hex() for parameter in model.parameters()]


def dying_once(folder, name, step, is_reported):
    """Ends this process after that step's report. Unless it `is_reported`, Ray misses that and the one before."""
    report, restore, died = ckptd.ray.report, ckptd.ray.restore, Path(folder, f"{name} died")
    written = threading.Event()

    def report_and_die(save, metrics):
        if save.checkpoint.step == step - 1 and not (is_reported or died.exists()):
            stop_hearing(written)
        report(save, metrics)
        if save.checkpoint.step == step and not died.exists():
            save.wait("buffered")
            assert is_reported or written.wait(300)
            died.touch()
            die()

    def note_source(*args):
        if (found := restore(*args)) and died.exists():
            Path(folder, f"{name} resumed").write_text(f"{found.step} {found.source}")
        return found

    ckptd.ray.report, ckptd.ray.restore = report_and_die, note_source
    return lambda: vars(ckptd.ray).update(report=report, restore=restore)


def stop_hearing(written):
    """The next pointer is written, and then its report hangs."""
    from ray.train.v2._internal.execution.context import TrainContext, get_train_context

    stock, heard = TrainContext._wait_then_report, get_train_context().report_call_index

    def hang(self, report, index):
        if index > heard:
            written.set()
            threading.Event().wait()
        stock(self, report, index)

    TrainContext._wait_then_report = hang


def in_ray(folder):
    import ray

    def worker(config):
        import ckptd.ray

        if dist.get_rank() == 0:
            with ckptd.Checkpointer("stray", process_group="local") as stray:
                Path(folder, "refusal").write_text(error_of(lambda: ckptd.ray.restore(stray, {})))
            dying_once(folder, "worker", EPOCHS - 1, is_reported=False)
        example(folder)["worker"](config)

    def trial(config):
        import ckptd.ray  # noqa: F401

        # The process goes on to the next trial.
        with contextlib.ExitStack() as stack:
            stack.callback(dying_once(folder, "trial", 3, is_reported=True))
            example(folder)["trial"](config)

    names = example(folder)
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    try:
        results = {"train": names["fit"](EPOCHS, worker), "tune": names["tune"](EPOCHS, trial)}
        return {
            name: {
                "weights": weights_of(names["open_model"](result)),
                "metrics": {key: result.metrics[key] for key in ("loss", "epoch")},
                "epochs": [metrics["epoch"] for _, metrics in result.best_checkpoints],
                "pointers": [ckptd.ray.pointer(one.path)._asdict() for one, _ in result.best_checkpoints],
            }
            for name, result in results.items()
        }
    finally:
        ray.shutdown()


def without_ray(folder):
    names = example(folder)
    model = torch.nn.parallel.DistributedDataParallel(names["new_model"]())
    if dist.get_world_size() > 1:
        torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    losses = [names["train_epoch"](model, optimizer) for _ in range(EPOCHS)]
    return weights_of(model), losses[-1]


@pytest.mark.timeout(900)
def test_train_and_tune_go_on_after_a_kill_and_their_pointers_open(launch, cleanup, embedded, tmp_path):
    store, alone = embedded(tmp_path / "checkpoints"), cleanup.enter_context(contextlib.closing(Namespace("127.0.0.1")))
    # Its sockets need a short path.
    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True))
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": scratch, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}
    job = launch(in_ray, tmp_path, prefix=alone.prefix, env=env)
    job.process.wait(800)
    (found,) = job.results()
    for name, ranks in (("train", 2), ("tune", 1)):
        (weights, loss), *_ = launch(without_ray, tmp_path, ranks=ranks).results()
        assert (found[name]["weights"], found[name]["metrics"]) == (weights, {"loss": loss, "epoch": EPOCHS})
        # Ray's retention has applied to the run too.
        kept = cli_json("ls", found[name]["pointers"][0]["run"], "--store", store)
        assert [(one["id"], one["step"]) for one in kept] == [(p["id"], p["step"]) for p in found[name]["pointers"]]
        assert [one["step"] for one in kept] == found[name]["epochs"] == [EPOCHS - 1, EPOCHS]
    assert (tmp_path / "worker resumed").read_text() == f"{EPOCHS - 1} memory"
    assert (tmp_path / "trial resumed").read_text() == "3 memory"
    refused = re.search("the store (.*) is in Ray's temporary folder", (tmp_path / "refusal").read_text())
    # So that its sidecar's folder is cleared away too.
    embedded(Path(refused[1]))
    ranked = cli_json("ls", "--store", store, "--metric", "loss:min", "--sort", "latest")
    assert next(run["name"] for run in ranked if "sweep" in run["name"]) == found["tune"]["pointers"][0]["run"]
