"""Small states to save, and a comparison that misses no bit and no type."""

import argparse
import collections
import pathlib
import struct
import types

import numpy as np
import torch
from torch import nn


def raw(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    integers = dense.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(dense.element_size(), dense.dtype)
    )
    return integers.contiguous().numpy().tobytes()


def _parts(tensor):
    """What a tensor is made of, unless that is just its bytes."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return {name: getattr(tensor, name) for name in names}, repr(context)
    if tensor.is_quantized:
        return tensor.int_repr(), tensor.dequantize()
    return None if tensor.layout is torch.strided else (str(tensor.layout), tensor.to_dense())


def assert_same(actual, expected, path="state"):
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        if (parts := _parts(expected)) is None:
            assert raw(actual) == raw(expected), path
        else:
            assert_same(_parts(actual), parts, path)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), (
            path
        )
    elif isinstance(expected, argparse.Namespace | types.SimpleNamespace):
        assert_same(vars(actual), vars(expected), path)
    elif isinstance(expected, collections.abc.Mapping):
        assert_same(list(actual), list(expected), f"{path} (keys)")
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(actual) == len(expected), f"{path}: {actual} is not {expected}"
        for position, (left, right) in enumerate(zip(actual, expected, strict=True)):
            assert_same(left, right, f"{path}/{position}")
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), path
    else:
        assert actual == expected, path


def weights(seed, megabytes=1):
    """A state whose every byte depends on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.rand(int(megabytes * 2**18), generator=generator), "seed": seed}


def training(seed=0, optimizer=torch.optim.AdamW, **options):
    """A model with dropout and batch norm, so that resuming needs the generators and the buffers."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.GELU(), nn.Linear(64, 1))
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    return {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def train(state, steps=1):
    for _ in range(steps):
        inputs = torch.randn(8, 16)

        def closure(inputs=inputs):
            state["optimizer"].zero_grad()
            loss = (state["model"](inputs) - inputs[:, :1]).square().mean()
            loss.backward()
            return loss

        state["optimizer"].step(closure)
        state["schedule"].step()


def snapshot(state):
    return {key: state[key].state_dict() for key in ("model", "optimizer", "schedule")}


class AtCopy(torch.overrides.TorchFunctionMode):
    """Calls `action` once, when a save has its slot and is about to copy into it."""

    def __init__(self, action):
        super().__init__()
        self.actions = [action]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._foreach_copy_ and self.actions:
            self.actions.pop()()
        return function(*args, **(kwargs or {}))


class Trap:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)
