"""Processes that die while a real GPU has the buffer's memory pinned."""

import signal

import pytest
import torch

import ckptd
from support.processes import die
from support.states import assert_same, raw
from support.stepping import advance, check, setup, values

GPU = "cuda"


def train(store, run, last, dies_after):
    """CUDA is running before the embedded sidecar is started, as in most scripts."""
    state = setup(where=GPU, fused=True) | {"rng": ckptd.RNG()}
    with ckptd.Checkpointer(run, store=store, overlap=True) as ckpt:
        found = ckpt.restore(state)
        for step in range(found.step + 1 if found else 1, last + 1):
            if step == dies_after + 1:
                # So this step's copy is still queued when the process dies.
                torch.cuda._sleep(20_000_000_000)
            advance(state)
            save = ckpt.save(step, state)
            if step == dies_after + 1:
                die()
            save.wait("buffered")
    return found and [found.step, found.source], raw(state["model"][0].weight).hex()


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_trainer_that_is_killed_in_a_copy_resumes_from_memory(embedded, launch, allocator):
    store, options = embedded(), {"fresh": True, "env": {"PYTORCH_CUDA_ALLOC_CONF": allocator}}
    unbroken = launch(train, store, "unbroken", 6, 6, **options)
    assert launch(train, store, "run", 6, 3, **options).wait() == -signal.SIGKILL
    [(found, weight)] = launch(train, store, "run", 6, 6, **options).results()
    assert found == [3, "memory"]
    assert unbroken.results() == [[None, weight]]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("wipe", [False, True])
def test_saves_go_on_through_a_restart_of_the_sidecar(serve, overlap, wipe):
    sidecar, state, expected = serve(), setup(where=GPU), {}
    ckpt = sidecar.client(overlap=overlap)
    for step in range(1, 7):
        advance(state)
        expected[step] = values(state)
        ckpt.save(step, state).wait()
        if step == 3:
            sidecar.restart(wipe=wipe)
    check(sidecar.client(), expected, where=GPU)


def test_a_save_right_after_a_restore_from_the_store_is_exact(serve):
    sidecar, saved = serve(), {"large": torch.rand(40 << 20, device=GPU), "small": torch.rand(3, device=GPU)}
    sidecar.client().save(1, saved).wait()
    sidecar.restart(wipe=True)
    ckpt, state = sidecar.client(), {key: torch.empty_like(tensor) for key, tensor in saved.items()}
    assert ckpt.restore(state).source == "store"
    ckpt.save(2, state).wait()
    assert_same(ckpt.load(), saved)
