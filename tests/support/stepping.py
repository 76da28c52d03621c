"""A small model with buffers and an average, and one step of its training."""

import copy

import torch
from torch import nn

from .states import assert_same

WIDTH = 192


def setup(make=torch.optim.AdamW, where="cpu", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)).to(where)
    return {"model": model, "optimizer": make(model.parameters(), lr=0.01, **options), "ema": copy.deepcopy(model)}


def values(state):
    return copy.deepcopy({key: value.state_dict() for key, value in state.items()})


def advance(state, step=None, micro_batches=1, scaler=None):
    model, optimizer = state["model"], state["optimizer"]
    # The average moves before the step does, while a background copy may still be running.
    with torch.no_grad():
        for average, parameter in zip(state["ema"].parameters(), model.parameters(), strict=True):
            average.lerp_(parameter, 0.1)
    optimizer.zero_grad()
    for _ in range(micro_batches):
        loss = model(torch.randn(4, WIDTH, device=model[0].weight.device)).square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        (step or optimizer.step)()


def check(ckpt, expected, **options):
    for step, wanted in expected.items():
        fresh = setup(**options)
        ckpt.restore(fresh, step)
        assert_same(values(fresh), wanted)
