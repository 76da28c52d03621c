"""Other ways to save, each at its best settings. DLRover takes part if it is installed."""

import contextlib
import importlib.util
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ckptd

from . import harness, stager

DCP_PROCESS = "dcp.async_save, process, reused stager"
DLROVER = "DLRover, to memory"


class Pending(NamedTuple):
    """A save's background work."""

    is_done: Callable[[], bool] = lambda: True
    wait: Callable[[], object] = lambda: None


Saver = Callable[[int], Pending]


@contextlib.contextmanager
def one_rank(folder: Path) -> Iterator[None]:
    """DCP's process mode needs a process group, and makes another in its own process."""
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def warm_copy(state: dict) -> Saver:
    tensors = harness.tensors_of(state)
    copies = [tensor.clone() for tensor in tensors]

    def save(step: int) -> Pending:
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor)
        return Pending()

    return save


def torch_save(folder: Path, state: dict) -> Saver:
    def save(step: int) -> Pending:
        torch.save(harness.plain(state), folder / f"{step}.pt")
        return Pending(wait=(folder / f"{step}.pt").unlink)

    return save


def dcp_async(folder: Path, state: dict, *, in_process: bool, staged: list[Future] | None = None) -> Saver:
    """With `staged` it copies in the background, and adds to that list what the next step must wait for."""
    on_gpu = harness.tensors_of(state)[0].is_cuda
    reused = stager.reused(on_gpu=on_gpu, shared=True, in_background=staged is not None)
    options = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS, "async_stager": reused}

    def save(step: int) -> Pending:
        started = dcp.async_save(harness.plain(state), checkpoint_id=folder / "next", **options if in_process else {})
        if staged is not None:
            staged[:] = [started.staging_completion]
        future = getattr(started, "upload_completion", started)
        return Pending(future.done, lambda: (future.result(), shutil.rmtree(folder / "next")))

    return save


@contextlib.contextmanager
def dlrover(folder: Path, state: dict) -> Iterator[Saver]:
    """To memory alone, its quickest way, which leaves it no background work."""
    os.environ["TORCHELASTIC_RUN_ID"] = name = f"benchmark-{secrets.token_hex(4)}"
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    checkpointer = DdpCheckpointer(str(folder / "dlrover"))

    def save(step: int) -> Pending:
        checkpointer.save_checkpoint(step + 1, harness.plain(state), storage_type=StorageType.MEMORY)
        return Pending()

    try:
        yield save
    finally:
        checkpointer._engine.saver_proc.kill()
        del os.environ["TORCHELASTIC_RUN_ID"]
        shutil.rmtree(f"/tmp/ckpt_sock/{name}", ignore_errors=True)
        for segment in Path("/dev/shm").glob(f"*{name}*"):
            segment.unlink()


def asynchronous(stack: contextlib.ExitStack, folder: Path, state: dict) -> dict[str, Saver]:
    savers = {DCP_PROCESS: dcp_async(folder, state, in_process=True)}
    if harness.tensors_of(state)[0].is_cuda:
        staged: list[Future] = []
        stack.enter_context(register_optimizer_step_pre_hook(lambda *_: wait(staged) and None))
        savers["dcp.async_save, process, background staging"] = dcp_async(folder, state, in_process=True, staged=staged)
    if importlib.util.find_spec("dlrover"):
        savers[DLROVER] = stack.enter_context(dlrover(folder, state))
    return savers


def ours(stack: contextlib.ExitStack, address: str, state: dict, **options: object) -> Saver:
    ckpt = stack.enter_context(ckptd.Checkpointer(secrets.token_hex(4), address=address, keep_last=1, **options))
    ckpt.prepare(state)

    def save(step: int) -> Pending:
        handle = ckpt.save(step, state)

        def is_done() -> bool:
            with contextlib.suppress(ckptd.Timeout):
                return bool(handle.wait(timeout=0))
            return False

        return Pending(is_done, lambda: handle.wait("buffered" if step and "persist_every" in options else "durable"))

    return save
