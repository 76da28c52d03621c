"""What each check is given, and how it reports."""

import contextlib
import logging
import os
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import ckptd

from .. import serving


class Failed(Exception):
    """ckptd did not do what the check asks."""


class Skipped(Exception):
    """This node can't run the check."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def tensors_of(state: dict) -> list[torch.Tensor]:
    plain = [value.state_dict() if hasattr(value, "state_dict") else value for value in state.values()]
    found = (leaf for leaf in tree_leaves(plain) if isinstance(leaf, torch.Tensor))
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in found]


def snapshot(state: dict) -> list[torch.Tensor]:
    return [tensor.detach().clone() for tensor in tensors_of(state)]


def holds(state: dict, expected: list[torch.Tensor]) -> bool:
    found = tensors_of(state)
    return len(found) == len(expected) and all(map(torch.equal, found, expected))


@dataclass(frozen=True)
class Trial:
    device: torch.device
    # Of the state whose speed is measured. The other checks use a part of that.
    size: int
    folder: Path
    # In memory. Whoever made the trial removes it, even if the check is killed.
    buffers: Path

    def need_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Skipped("it needs a GPU")

    @contextlib.contextmanager
    def sidecar(self, buffer_size: int) -> Iterator[str]:
        flags = ["--buffer-size", str(buffer_size + (16 << 20))]
        with serving.sidecar(self.folder / "store", flags=flags, within=self.buffers) as sidecar:
            yield sidecar.address

    @contextlib.contextmanager
    def checkpointer(self, buffer_size: int, **options: object) -> Iterator[ckptd.Checkpointer]:
        """It flushes only its first and last saves, unless one is waited for, to spare the disk."""
        options = {"transport": "shm", "timeout": 90, "persist_every": 3600} | options
        with self.sidecar(buffer_size) as address:
            ckpt = ckptd.Checkpointer(secrets.token_hex(4), address=address, **options)
            with ckpt:
                yield ckpt

    def model(self, size: int, count: int = 32) -> torch.nn.Module:
        return torch.nn.ParameterList(torch.rand(size // count // 4, device=self.device) for _ in range(count))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def timed(self, work: Callable[[], object]) -> float:
        """Until the trainer's stream could go on."""
        self.synchronize()
        began = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.perf_counter() - began


def keep_busy(seconds: float) -> torch.cuda.Event:
    """Queue a kernel that takes this long at 2 GHz, and longer on a slower clock. Returns its end."""
    torch.cuda._sleep(int(seconds * 2e9))
    (end := torch.cuda.Event()).record()
    return end


def stepped(model: torch.nn.Module, make: Callable[..., torch.optim.Optimizer] = torch.optim.SGD) -> dict:
    """Its gradients stay, so each further step changes every parameter."""
    optimizer = make(model.parameters(), lr=0.01)
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def report(check: Callable[[Trial], str], trial: Trial, pipe: Connection) -> None:
    """The main function of a check's process."""
    # So that its sidecar and its ranks can be ended with it.
    os.setpgid(0, 0)
    logging.getLogger("ckptd").setLevel(logging.WARNING)
    try:
        pipe.send(("ok", check(trial)))
    except (Failed, Skipped) as error:
        pipe.send(("FAILED" if isinstance(error, Failed) else "skipped", str(error)))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"))
