"""Every metric of torchmetrics' classification, regression, aggregation and clustering, with its state kept."""

import contextlib
import importlib
import inspect

import pytest
import torch
from torch import nn

from support.differential import assert_resumes_like_torch

PRELOAD = ("torchmetrics",)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ARGUMENTS = {"num_classes": 3, "num_labels": 3, "num_groups": 3, "beta": 2.0, "p": 2.0, "threshold": 0.5}
ARGUMENTS |= dict.fromkeys(("min_precision", "min_recall", "min_sensitivity", "min_specificity"), 0.5)
INPUTS = [
    lambda: (torch.rand(9), torch.arange(9) % 2),
    lambda: (torch.rand(9, 3).softmax(1), torch.arange(9) % 3),
    lambda: (torch.rand(9, 3), torch.randint(2, (9, 3))),
    lambda: (torch.rand(9), torch.rand(9)),
    lambda: (torch.rand(9, 3), torch.rand(9, 3)),
    lambda: (torch.randint(3, (9,)), torch.arange(9) % 3),
    lambda: (torch.rand(9), torch.arange(9) % 2, torch.arange(9) % 3),
    lambda: (torch.rand(9),),
]


def make(cls):
    parameters = inspect.signature(cls.__init__).parameters.values()
    metric = cls(
        **{p.name: ARGUMENTS[p.name] for p in parameters if p.default in (p.empty, None) and p.name in ARGUMENTS}
    )
    metric.persistent(True)
    return metric


def inputs_for(cls):
    for inputs in INPUTS:
        with contextlib.suppress(Exception):
            (metric := make(cls)).update(*inputs())
            metric.compute()
            return inputs
    pytest.fail(f"{cls.__name__} takes none of the inputs. Add one that it does.")


@pytest.mark.parametrize("package", ["classification", "regression", "aggregation", "clustering"])
def test_every_metric(shared_sidecar, run, subtests, package):
    members = vars(importlib.import_module(f"torchmetrics.{package}")).values()
    found = [cls for cls in members if isinstance(cls, type) and cls.__module__.startswith(f"torchmetrics.{package}")]
    # The others only choose one of these by task, need another package, or are bases.
    found = [cls for cls in found if "task" not in inspect.signature(cls.__new__).parameters]
    found = [cls for cls in found if cls.__name__ not in ("ClusterAccuracy", "BaseAggregator")]
    assert len(found) > 5
    for cls in found:
        inputs = inputs_for(cls)

        def step(state, inputs=inputs):
            state["model"]["metric"].update(*inputs())
            return state["model"]["metric"].compute()

        def build(cls=cls):
            return {"model": nn.ModuleDict({"layer": nn.Linear(2, 2), "metric": make(cls)})}

        with subtests.test(cls.__name__), shared_sidecar.client(f"{run}-{cls.__name__}") as ckpt:
            assert_resumes_like_torch(ckpt, build, step, before=2, after=1)


def count_on_each_rank(address, run):
    import torchmetrics

    import ckptd

    def build():
        model = nn.Linear(2, 2)
        model.total, model.all = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        for metric in (model.total, model.all):
            metric.persistent(True)
        return nn.parallel.DistributedDataParallel(model)

    saved, model = build(), build()
    for _ in range(1 + torch.distributed.get_rank()):
        for metric in (saved.module.total, saved.module.all):
            metric.update(torch.ones(2))
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, {"model": saved})
        ckpt.restore({"model": model})
    return model.module.total.compute().item(), len(model.module.all.compute())


def test_under_ddp_each_rank_gets_its_own_counts(shared_sidecar, run, launch):
    assert launch(count_on_each_rank, shared_sidecar.address, run, ranks=2).results() == [[6, 6], [6, 6]]
