"""The Trainer and Lightning save on request, and save and stop on SIGTERM, with no code of the user's."""

import itertools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support.processes import FRAMEWORKS, cli, cli_json, eventually
from support.states import raw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
ENDLESS = 10**6
# The last step, by what limits the training.
LAST = {"max_epochs": 8, "max_steps": 7}
ROWS = torch.rand(64, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Linear):
    def __init__(self, folder):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.folder = Path(folder)

    def forward(self, x):
        (self.folder / f"pid-{dist.get_rank()}-{os.getpid()}").touch()
        # So that the unbroken run has few steps to make up.
        time.sleep(0.02 * (not (self.folder / "hurry").exists()))
        return {"loss": super().forward(x).square().mean()}


def trainer(ckpt, net, folder, steps):
    import transformers

    import ckptd.huggingface

    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_backend": "gloo", "save_steps": ENDLESS}
    options |= {"lr_scheduler_type": "constant", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    args = transformers.TrainingArguments(f"{folder}/out", max_steps=steps, **options)
    ckptd.huggingface.Trainer(net, args, train_dataset=[{"x": row} for row in ROWS], checkpointer=ckpt).train(True)


def lightning(ckpt, net, folder, steps, own_callback=True):
    import lightning as L
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    import ckptd.lightning

    class Module(L.LightningModule):
        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    (module := Module()).net = net
    kind = ckptd.lightning.ModelCheckpoint if own_callback else L.pytorch.callbacks.ModelCheckpoint
    options = {"accelerator": "cpu", "devices": dist.get_world_size(), "logger": False, "enable_progress_bar": False}
    options |= {
        "plugins": ckptd.lightning.CheckpointIO(ckpt),
        "callbacks": kind(f"{folder}/out", every_n_epochs=ENDLESS),
    }
    loader = StatefulDataLoader(ROWS, 2, sampler=sampler.StatefulDistributedSampler(ROWS))
    L.Trainer(max_steps=steps, accumulate_grad_batches=2, **options).fit(module, loader, ckpt_path="last")


def stock_callback(*args):
    lightning(*args, own_callback=False)


def train(framework, address, run, folder, steps):
    """Returns the weights, or else the status that it was to exit with."""
    Path(folder).mkdir(exist_ok=True)
    with ckptd.Checkpointer(run, address=address, persist_every="1h") as ckpt:
        try:
            globals()[framework](ckpt, net := Net(folder), folder, steps)
        except SystemExit as exit:
            return exit.code, ckpt.get().status
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return raw(net.weight).hex()


@pytest.mark.parametrize(("framework", "ranks"), [("trainer", 2), ("lightning", 2), ("stock_callback", 1)])
def test_a_request_and_then_sigterm_to_one_rank(shared_sidecar, launch, run, tmp_path, ckpt, framework, ranks):
    def start(run, folder, steps):
        return launch(train, framework, shared_sidecar.address, run, tmp_path / folder, steps, ranks=ranks)

    job, store = start(run, "first", ENDLESS), ("--store", shared_sidecar.store)
    (pid,) = eventually(lambda: list(tmp_path.glob(f"first/pid-{ranks - 1}-*")) or job.process.poll() is not None)
    # It is refused until the store knows that the job listens.
    eventually(lambda: cli("save", run, "--wait", "--tag", "asked", *store).returncode == 0)
    os.kill(int(pid.name.rpartition("-")[2]), signal.SIGTERM)
    assert job.results() == [[143, "durable"]] * ranks
    asked, last = ckpt.get("asked"), ckpt.get()
    assert (asked.status, asked.step < last.step) == ("durable", True)
    assert eventually(lambda: next(one for one in cli_json("ls", *store) if one["name"] == run)["state"] == "stopped")

    for name in ("first", "unbroken"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "hurry").touch()
    resumed = start(run, "first", last.step + 10)
    assert resumed.results() == start(f"{run} unbroken", "unbroken", last.step + 10).results()
    assert f"restored step {last.step} " in resumed.output


def lightning_events(ckpt, folder, events, limit, stop_at):
    import lightning as L
    from torchdata.stateful_dataloader import StatefulDataLoader

    import ckptd.lightning

    class Module(L.LightningModule):
        def training_step(self, batch):
            events.append([self.current_epoch, batch.sum().item(), self.lr_schedulers().get_last_lr()])
            if self.global_step + 1 == stop_at:
                signal.raise_signal(signal.SIGTERM)
            return self.net(batch).mean()

        def validation_step(self, _):
            events.append(["validated", self.global_step])

        def configure_optimizers(self):
            return [optimizer := torch.optim.SGD(self.parameters())], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    (module := Module()).net = nn.Linear(4, 1)
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    options |= {"plugins": ckptd.lightning.CheckpointIO(ckpt), "callbacks": ckptd.lightning.ModelCheckpoint(folder)}
    job = L.Trainer(val_check_interval=2, **{limit: 2 if limit == "max_epochs" else LAST[limit]}, **options)
    job.fit(module, StatefulDataLoader(ROWS, 16), torch.utils.data.DataLoader([0]), ckpt_path="last")


def trainer_events(ckpt, folder, events, limit, stop_at):
    import transformers

    import ckptd.huggingface

    class Noting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            events.append(["step", state.global_step])
            if state.global_step + 1 == stop_at:
                signal.raise_signal(signal.SIGTERM)

        def on_evaluate(self, args, state, control, **_):
            events.append(["evaluated", state.global_step])

    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 16}
    options |= {"num_train_epochs": 2} if limit == "max_epochs" else {"max_steps": LAST[limit]}
    args = transformers.TrainingArguments(folder, eval_strategy="epoch", save_strategy="epoch", **options)
    rows = [{"x": row} for row in ROWS]
    data = {"train_dataset": rows, "eval_dataset": rows[:2]}
    ckptd.huggingface.Trainer(Net(folder), args, **data, callbacks=[Noting()], checkpointer=ckpt).train(True)


def stopped_everywhere(framework, address, run, folder):
    """An epoch has 4 steps. Returns what happened in an unbroken run, and in one that SIGTERM ends again and again."""

    def events_of(limit, stops):
        events, exits, name = [], [], f"{limit} {len(stops)}"
        Path(folder, name).mkdir()
        for stop_at in (*stops, None):
            with ckptd.Checkpointer(f"{run} {name}", address=address) as ckpt:
                try:
                    globals()[f"{framework}_events"](ckpt, f"{folder}/{name}", events, limit, stop_at)
                except SystemExit:
                    exits.append(ckpt.get().step)
        assert exits == list(stops)
        return events

    return [[events_of(limit, stops) for stops in ((), (1, 2, 4, 5, last))] for limit, last in LAST.items()]


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_sigterm_costs_no_batch_and_no_evaluation(shared_sidecar, launch, run, tmp_path, framework):
    (found,) = launch(stopped_everywhere, framework, shared_sidecar.address, run, tmp_path, ranks=1).results()
    for unbroken, stopped in found:
        assert len(unbroken) > 8 and stopped == unbroken


def with_own_handler(address, run, folder):
    heard, net = [], Net(folder)
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    net.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    with ckptd.Checkpointer(run, address=address) as ckpt:
        trainer(ckpt, net, folder, 3)
        return len(heard), ckpt.get().step


def test_a_script_that_handles_sigterm_is_left_to_it(shared_sidecar, launch, run, tmp_path):
    assert launch(with_own_handler, shared_sidecar.address, run, tmp_path, ranks=1).results() == [[6, 3]]


def own_loop(framework, address, run, folder):
    """Returns the steps that it has saved, by the clock and at last on request."""
    import accelerate
    import lightning as L

    with ckptd.Checkpointer(run, address=address, persist_every="1h") as ckpt:
        net, saved = Net(folder), []
        if framework == "fabric":
            fabric = L.Fabric(
                accelerator="cpu", strategy="ddp", devices=2, plugins=[ckptd.lightning.CheckpointIO(ckpt)]
            )
            fabric.launch()
        else:
            (accelerator := accelerate.Accelerator(cpu=True)).prepare(net)
            ckptd.accelerate.attach(accelerator, ckpt)
        for step in itertools.count(1):
            dist.all_reduce(is_done := torch.tensor(float(Path(folder, "done").exists())))
            if is_done:
                break
            if ckpt.should_save(step, every=0.01 * (1 + 5 * dist.get_rank()) if len(saved) < 3 else None):
                path = f"{folder}/step_{step}"
                fabric.save(path, {"net": net, "step": step}) if framework == "fabric" else accelerator.save_state(path)
                saved.append(step)
                Path(folder, f"saved-{len(saved)}").touch()
    return saved


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
def test_a_loop_of_ones_own_asks_should_save(shared_sidecar, launch, run, tmp_path, ckpt, framework):
    job = launch(own_loop, framework, shared_sidecar.address, run, tmp_path, ranks=2)
    eventually(lambda: (tmp_path / "saved-3").exists() or job.process.poll() is not None)
    ask = "save", run, "--wait", "--tag", "asked", "--store", shared_sidecar.store
    eventually(lambda: job.process.poll() or cli(*ask).returncode == 0)
    (tmp_path / "done").touch()
    first, second = job.results()
    assert first == second and ckpt.get("asked").step in first[3:]
