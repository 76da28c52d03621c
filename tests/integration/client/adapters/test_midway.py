"""After SIGTERM within an epoch, Lightning goes on as an unbroken run does, whatever its loader."""

import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import ckptd
from support.processes import FRAMEWORKS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PRELOAD = FRAMEWORKS
EPOCHS = 3


class Stream(data.IterableDataset):
    """Each rank has other samples, in an order that `shuffle` decides."""

    def __init__(self, shuffle=random.shuffle, count=12):
        self.shuffle, self.count, self.first = shuffle, count, 100 * dist.get_rank()

    def __iter__(self):
        self.shuffle(samples := list(range(self.first, self.first + self.count)))
        yield from samples


class Cursor(data.IterableDataset):
    def __init__(self):
        self.at = self.first = 100 * dist.get_rank()

    def __iter__(self):
        while self.at < self.first + 12:
            self.at += 1
            yield self.at
        self.at = self.first

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Batches(data.Sampler):
    def __init__(self, chance):
        self.chance, self.first = chance, 12 * dist.get_rank()

    def __len__(self):
        return 6

    def __iter__(self):
        self.chance.shuffle(order := list(range(self.first, self.first + 12)))
        return iter([order[at : at + 2] for at in range(0, 12, 2)])


def from_datasets():
    import datasets

    return datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(3)


def loader_of(kind, launch):
    """Most have 6 batches on each rank."""
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    samples = range(12 * dist.get_world_size())
    weighted = data.WeightedRandomSampler([1 + one for one in samples], len(samples))
    return {
        "48 samples": lambda: data.DataLoader(range(48), 2),
        "larger batches": lambda: data.DataLoader(samples, 3, True),
        "shuffled": lambda: data.DataLoader(samples, 2, True),
        "with a worker": lambda: data.DataLoader(samples, 2, True, num_workers=1, persistent_workers=True),
        "with a generator": lambda: data.DataLoader(samples, 2, True, generator=torch.Generator().manual_seed(launch)),
        "torchdata's sampler": lambda: data.DataLoader(samples, 2, sampler=sampler.RandomSampler(samples)),
        "weighted": lambda: data.DataLoader(samples, 2, sampler=weighted),
        "own batches": lambda: data.DataLoader(samples, batch_sampler=Batches(random.Random(launch))),
        "a stream": lambda: data.DataLoader(Stream(), 2),
        "two": lambda: [data.DataLoader(samples, 2, True), data.DataLoader(samples[::3], 2, True)],
        "two streams": lambda: [data.DataLoader(Stream(), 2), data.DataLoader(Stream(list.sort, 4), 2)],
        "stateful, shuffled": lambda: StatefulDataLoader(samples, 2, True),
        "stateful, weighted": lambda: StatefulDataLoader(samples, 2, sampler=weighted, num_workers=1),
        "stateful, a stream": lambda: StatefulDataLoader(Cursor(), 2),
        "datasets": lambda: data.DataLoader(from_datasets().shuffle(0, buffer_size=5), 2),
        "stateful datasets, shuffled": lambda: StatefulDataLoader(from_datasets().shuffle(0, buffer_size=5), 2),
        "stateful datasets": lambda: StatefulDataLoader(from_datasets(), 2),
        "with persistent workers": lambda: StatefulDataLoader(
            from_datasets(), 2, num_workers=1, persistent_workers=True
        ),
        "partly by chance": lambda: data.DataLoader(
            samples, 2, sampler=[0, 1, *random.Random(launch).sample(samples[2:], 10)]
        ),
        "by chance": lambda: data.DataLoader(samples, batch_sampler=Batches(Hidden(launch))),
        "a stream by chance": lambda: data.DataLoader(Stream(Hidden(launch).shuffle), 2),
    }[kind.removesuffix(", set ahead")]()


class Hidden:
    """Its order changes at each launch, and no generator shows why."""

    def __init__(self, launch):
        self.launch = launch

    def shuffle(self, values):
        random.Random(self.launch).shuffle(values)


def fit(ckpt, folder, events, kind, launch, stop_at, *, plans=False, last_epoch=None, restart_loaders=False, **options):
    import lightning as L

    import ckptd.lightning

    class Module(L.LightningModule):
        def training_step(self, batch, number):
            rates = [one.param_groups[0]["lr"] for one in self.trainer.optimizers]
            seen = torch.cat(batch) if isinstance(batch, list) else batch["id"] if isinstance(batch, dict) else batch
            # Those are started once more, which draws a seed.
            drawn = None if kind == "with persistent workers" else torch.rand(1).item()
            events.append(["trained", self.current_epoch, number, seen.tolist(), rates, drawn])
            if self.global_step + 1 == stop_at and self.trainer.is_global_zero:
                signal.raise_signal(signal.SIGTERM)
            # Ranks agree on a stop in the background. However long that takes, they have steps left.
            if stop_at and self.global_step + 1 >= stop_at and self.trainer.world_size > 1:
                time.sleep(0.05 * 2 ** (self.global_step + 1 - stop_at))
            return self.weight * 0

        def validation_step(self, _):
            events.append(["validated", self.global_step, self.trainer.fit_loop.epoch_loop._batches_that_stepped])
            self.log("loss", 1.0, batch_size=1)

        def on_train_epoch_start(self):
            # The first two are in the checkpoint, and the others are not.
            self.weight.data += 1
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.75
            self.began = self.current_epoch
            if kind == "datasets":
                self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

        def on_train_epoch_end(self):
            events.append(["ended", self.global_step, self.began, self.weight.item()])
            if kind == "datasets, set ahead":
                self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + 1)
            self.trainer.should_stop = self.current_epoch == last_epoch

        def on_train_end(self):
            events.append(["finished"])

        def configure_optimizers(self):
            assert not plans or self.trainer.estimated_stepping_batches
            optimizer = torch.optim.SGD(self.parameters(), 1.0)
            halving = [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0) for _ in "ab"]
            when = [{"interval": "epoch"}, {"interval": "step", "frequency": 4}]
            return [optimizer], [{"scheduler": a, "monitor": "loss"} | b for a, b in zip(halving, when, strict=True)]

    # No order may rest on a relaunch's having the same seed.
    torch.manual_seed(launch)
    random.seed(launch)
    (module := Module()).weight = torch.nn.Parameter(torch.ones(()))
    L.Trainer(
        accelerator="cpu",
        devices=(ranks := dist.get_world_size()),
        strategy="ddp" if ranks > 1 else "auto",
        use_distributed_sampler=kind not in ("own batches", "by chance"),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        val_check_interval=4,
        plugins=ckptd.lightning.CheckpointIO(ckpt, restart_loaders=restart_loaders),
        callbacks=ckptd.lightning.ModelCheckpoint(folder, every_n_epochs=99),
        max_epochs=None if "max_steps" in options else EPOCHS,
        **options,
    ).fit(module, loader_of(kind, launch), data.DataLoader([0, 0]), ckpt_path="last")


def launches(address, run, folder, kind, stops, options, first=0):
    """Returns what happened, and how each launch ended: at a step, with a refusal, or with `None`."""
    events, ends = [], []
    for launch, stop_at in enumerate(stops, first):
        with ckptd.Checkpointer(run, address=address) as ckpt:
            try:
                ends.append(fit(ckpt, f"{folder}/{run}", events, kind, launch, stop_at, **options))
            except SystemExit:
                ends.append(ckpt.get().step)
            except ckptd.StateMismatch as error:
                ends.append(str(error))
    return events, ends


def both_ways(address, run, folder, cases):
    return [
        [
            launches(address, f"{run} {number} {len(one)}", folder, kind, one, options)
            for one in ([None], [*stops, None])
        ]
        for number, (kind, stops, options) in enumerate(cases)
    ]


# A validation comes after step 4, and the first epoch ends with step 6.
WITHIN, AT_THE_END = [4, 8], [1, 6]
ALONE = [
    *[(kind, WITHIN, {}) for kind in ("with a worker", "own batches", "a stream", "two", "two streams")],
    *[(kind, WITHIN, {}) for kind in ("stateful, weighted", "stateful, a stream")],
    ("shuffled", AT_THE_END, {"max_steps": 6 * EPOCHS - 1}),
    ("with a generator", AT_THE_END, {"plans": True}),
    ("shuffled", WITHIN, {"limit_train_batches": 5, "reload_dataloaders_every_n_epochs": 1}),
    ("stateful, shuffled", [6, 8], {"plans": True}),
    ("datasets", [6, 8], {}),
    *[(kind, [8], {}) for kind in ("datasets, set ahead", "torchdata's sampler")],
    ("stateful datasets", [6, 8], {}),
    ("stateful datasets, shuffled", [1, 3, 8], {}),
    ("with persistent workers", [2], {}),
    ("shuffled", [12], {"last_epoch": 1}),
    ("stateful, a stream", [4], {"limit_train_batches": 4, "max_steps": 6}),
]
TOGETHER = [
    *[(kind, [7], {}) for kind in ("weighted", "stateful, shuffled", "stateful, a stream")],
    ("with a worker", [7], {"plans": True}),
]


@pytest.mark.parametrize(("ranks", "cases"), [(1, ALONE), (2, TOGETHER)])
def test_it_goes_on_as_an_unbroken_run_does(shared_sidecar, launch, run, tmp_path, ranks, cases):
    for found in launch(both_ways, shared_sidecar.address, run, tmp_path, cases, ranks=ranks).results():
        for case, ((unbroken, _), (stopped, ends)) in zip(cases, found, strict=True):
            assert [type(end) for end in ends] == [int] * len(case[1]) + [type(None)], (case, ends)
            assert stopped == unbroken and unbroken[-1] == ["finished"], (case, ends)


def samples_in(events, epoch):
    return [sample for event in events if event[:2] == ["trained", epoch] for sample in event[3]]


def otherwise(address, run, folder):
    def after_a_stop(kind, *later):
        name = f"{run} {kind}"
        return [
            launches(address, name, folder, kind, [2], {}),
            *(launches(address, name, folder, *one) for one in later),
        ]

    return {
        "sampler": after_a_stop("by chance", *[("by chance", [None], {"restart_loaders": one}, 1) for one in (0, 1)]),
        "stream": after_a_stop(
            "a stream by chance", *[("a stream by chance", [None], {"restart_loaders": one}, 1) for one in (0, 1)]
        ),
        "buffer": after_a_stop(
            "stateful datasets, shuffled", ("stateful datasets, shuffled", [None], {"restart_loaders": True})
        ),
        "the rest": after_a_stop("partly by chance", ("partly by chance", [None], {}, 1)),
        "batch size": after_a_stop("shuffled", ("larger batches", [None], {})),
    }


def test_a_loader_that_begins_otherwise_is_refused(shared_sidecar, launch, run, tmp_path):
    (found,) = launch(otherwise, shared_sidecar.address, run, tmp_path, ranks=1).results()
    for name in ("sampler", "the rest", "batch size", "stream"):
        events, (refusal,) = found[name][1]
        assert not events and "restart_loaders=True" in refusal
        # A stream is a batch ahead, so it is saved a step later.
        assert f"step {3 if name == 'stream' else 2} was saved within an epoch" in refusal
    events, ends = found["sampler"][2]
    assert (len(samples_in(events, 0)), ends) == (8, [None])
    events, ends = found["stream"][2]
    assert (sorted(samples_in(events, 0)), ends) == (list(range(12)), [None])
    # It has gone on from its own state, as it was told to, and that has no buffer.
    (first, _), (rest, ends) = found["buffer"]
    assert {*samples_in(first + rest, 0)} < {*range(12)} and ends == [None]


def resized(address, run, folder, stop_at):
    return [launches(address, f"{run} {kind}", folder, kind, [stop_at], {}) for kind in ("48 samples", "weighted")]


def test_a_plain_loader_goes_on_with_another_number_of_ranks(shared_sidecar, launch, run, tmp_path):
    first = launch(resized, shared_sidecar.address, run, tmp_path, 1, ranks=3).results()
    later = launch(resized, shared_sidecar.address, run, tmp_path, None, ranks=2).results()
    for epoch in range(EPOCHS):
        seen = [sample for (events, _), _ in first + later for sample in samples_in(events, epoch)]
        assert sorted(seen) == list(range(48))
    ((_, (step,)), (_, (of_weighted,))), (_, (_, (end,))) = first[0], later[0]
    assert type(step) is int
    # At an epoch's end there is no place to lose.
    assert "would skip or repeat samples" in end if of_weighted % 6 else end is None
