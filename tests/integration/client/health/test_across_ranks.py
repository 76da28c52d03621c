"""Health where several ranks save: whose tensor has NaN, and replicas that have drifted apart."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support import cluster, parallel
from support.states import weights


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def spoil_each_layout(address):
    found = {}
    for layout, options in (("ddp", {}), ("ddp", {"overlap": True}), ("hsdp", {"transport": "stream"}), ("2x2", {})):
        name, state = f"{layout} {list(options)}", parallel.start(layout)
        with ckptd.Checkpointer(name, address=address, **options) as ckpt:
            parallel.train(state, [1, 2])
            sound = ckpt.save(2, state).wait()
            weight = local(next(p for key, p in state["model"].named_parameters() if key.endswith("second.up.weight")))
            if dist.get_rank() == 3:
                weight[0, 0] = math.nan if layout == "2x2" else weight[0, 0] + 1e-6
            spoilt = ckpt.save(3, state).wait()
            if not (spoilt.findings or spoilt.notes):
                # The tensors take turns to be sampled, and two saves cover all of this model's.
                spoilt = ckpt.save(4, state).wait()
            found[name] = sound.health, spoilt.findings, spoilt.notes
    return found


@pytest.mark.slow
def test_the_tensor_and_the_ranks_are_named(serve, launch):
    job = launch(spoil_each_layout, serve().address, ranks=4)
    drifted = (
        "model/blocks.second.up.weight has drifted: it differs between {} and rank 3, and the first rank's was saved"
    )
    expected = {
        "ddp []": ["ok", [], [drifted.format("ranks 0, 1 and 2")]],
        "ddp ['overlap']": ["ok", [], [drifted.format("ranks 0, 1 and 2")]],
        "hsdp ['transport']": ["ok", [], [drifted.format("rank 1")]],
        "2x2 []": ["ok", ["model/blocks.second.up.weight has NaN on rank 3"], []],
    }
    assert job.results() == [expected] * 4
    # Only rank 0 speaks.
    assert job.output.count("step 3 is suspect: model/blocks.second.up.weight") == 1


def drift_in_a_deep_model(address):
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), *(nn.Linear(8, 8) for _ in range(40)), nn.Linear(1024, 1024)]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    # As in DDP, where each rank's batch norms have seen other data.
    model[1].running_mean += dist.get_rank()
    state = {"model": ckptd.Replicated(model), "copy": ckptd.Replicated(model[:2].state_dict())}
    with ckptd.Checkpointer("run", address=address) as ckpt:
        before = [ckpt.save(step, state).wait("buffered").health for step in range(4)]
        local(model[-1].weight).add_(dist.get_rank() * 1e-4)
        during = [ckpt.save(step, state).wait("buffered") for step in range(4, 8)]
        dist.broadcast(local(model[-1].weight), 0)
        return before, [(c.health, len(c.notes)) for c in during], ckpt.save(12, state).wait().notes


def test_drift_in_one_of_many_tensors_is_found_at_once_and_noted_for_as_long_as_it_lasts(serve, launch):
    (before, during, after), _ = launch(drift_in_a_deep_model, serve().address, ranks=2).results()
    assert (before, during, after) == (["ok"] * 4, [["suspect", 0], *[["ok", 1]] * 3], [])


def save_with_faults(me):
    own = {"weight": torch.full([4], math.inf if me.rank else 0.0)}
    state = {"own": own, "shared": ckptd.Replicated(weights(me.rank)["w"])}
    me.saves[1] = me.ckpt.save(1, state, metadata={"rank": me.rank})


@pytest.mark.parametrize("replicas", [0, 1])
def test_findings_cross_nodes(serve, cleanup, replicas):
    ranks = cleanup.enter_context(contextlib.closing(cluster.Ranks([serve(), serve()], replicas=replicas)))
    ranks(save_with_faults)
    expected = "own/weight has Inf on rank 1", "shared has drifted: it differs between rank 0 and rank 1"
    assert [(c.findings, c.metadata["rank"]) for c in ranks(cluster.wait, 1)] == [(expected, 0)] * 2
