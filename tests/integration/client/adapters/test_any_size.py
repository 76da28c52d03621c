"""Every adapter saves and resumes a state that the buffer could never hold."""

import os

import pytest

from support import tiny_jobs
from support.processes import FRAMEWORKS, MEGATRON, TITAN

pytestmark = pytest.mark.slow


def stop_and_resume(adapter, addresses, folder):
    ends = []
    for run, address in enumerate(addresses):
        os.makedirs(f"{folder}/{run}")
        os.chdir(f"{folder}/{run}")
        options = {"run": f"run-{run}", "address": address}
        tiny_jobs.train(adapter, 2, options, ballast=600_000)
        # From another seed, only the checkpoint leads to the same weights.
        ends.append(tiny_jobs.train(adapter, 4, options, seed=1, ballast=600_000))
    return ends


@pytest.mark.parametrize(
    ("adapter", "preload"),
    [
        *((name, FRAMEWORKS) for name in ("accelerate", "dcp", "deepspeed", "huggingface", "lightning")),
        pytest.param("torchtitan", TITAN, marks=pytest.mark.xdist_group("torchtitan")),
        pytest.param("megatron", MEGATRON, marks=pytest.mark.xdist_group("megatron")),
    ],
)
def test_each_tier_gives_the_same_result(serve, launch, tmp_path, adapter, preload):
    small = "--buffer-size", "1Mi"
    sidecars = {"memory": serve(), "spill": serve(*small, "--spill-dir", tmp_path / "spill"), "through": serve(*small)}
    addresses = [sidecar.address for sidecar in sidecars.values()]
    ((expected, *others),) = launch(stop_and_resume, adapter, addresses, tmp_path, preload=preload).results()
    assert (expected[0], others) == (2, [expected] * 2)
    for tier, sidecar in sidecars.items():
        assert sidecar.get("/v1/status")["shards"][tier] >= 2
