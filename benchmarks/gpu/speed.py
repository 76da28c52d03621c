"""How long a save stalls the trainer's stream, beside a plain pinned copy and `dcp.async_save`."""

import shutil
import statistics
import warnings
from collections.abc import Callable

import torch
import torch.distributed.checkpoint as dcp

from .trial import Trial, expect, holds, snapshot, stepped, tensors_of

_REPEATS = 3
Seconds = dict[str, list[float]]


def _plain_copies(trial: Trial, tensors: list[torch.Tensor]) -> Seconds:
    pinned = [torch.empty_like(t, device="cpu", pin_memory=trial.device.type == "cuda") for t in tensors]

    def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[float]:
        def once() -> None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

        return [trial.timed(once) for _ in range(1 + _REPEATS)][1:]

    return {"pinned copy": copy(pinned, tensors), "pinned copy back": copy(tensors, pinned)}


def _dcp(trial: Trial, state: dict) -> Seconds:
    """With pinned memory that it keeps, which is its quickest way. Each save writes it all, so there are only three."""
    # Here, as an older torch lacks it, and the other checks need none.
    from .. import stager

    folder, seconds, started = trial.folder / "dcp", [], []
    reused = stager.reused(on_gpu=trial.device.type == "cuda", shared=False)
    # It knows a tensor's pinned copy by its storage, for as long as that lives.
    saved = {"model": state["model"].state_dict()}
    warnings.simplefilter("ignore")
    for _ in range(3):
        how = {"storage_writer": dcp.FileSystemWriter(folder, sync_files=False), "async_stager": reused}
        seconds.append(trial.timed(lambda how=how: started.append(dcp.async_save(saved, no_dist=True, **how))))
        getattr(started[-1], "upload_completion", started[-1]).result()
        shutil.rmtree(folder)
    return {"dcp.async_save": seconds[1:]}


def _ours(trial: Trial, state: dict, *, overlap: bool) -> Seconds:
    stalls, saves, name = [], [], "ckptd, overlap" if overlap else "ckptd"
    with trial.checkpointer(int(2.1 * trial.size), overlap=overlap, timeout=200) as ckpt:
        ckpt.prepare(state)
        for step in range(1 + _REPEATS):
            state["optimizer"].step()
            stalls.append(trial.timed(lambda step=step: saves.append(ckpt.save(step, state))))
            saves[-1].wait("buffered" if step else "durable")
        expected = snapshot(state)
        state["optimizer"].step()
        restores = [trial.timed(lambda: ckpt.read(state)) for _ in range(1 if overlap else _REPEATS)]
        expect(holds(state, expected), f"with {name}, the checkpoint differs from the state")
    shutil.rmtree(trial.folder / "store")
    return {name: stalls[1:]} | ({} if overlap else {"ckptd, restore from memory": restores})


def speeds(trial: Trial) -> str:
    state = stepped(trial.model(trial.size, count=256))
    ways: list[Callable[[], Seconds]] = [
        lambda: _plain_copies(trial, tensors_of(state)),
        lambda: _ours(trial, state, overlap=False),
        lambda: _ours(trial, state, overlap=True),
        lambda: _dcp(trial, state),
    ]
    seconds = {name: some for way in ways for name, some in way().items()}
    lines = [f"exact, with {trial.size / 1e9:g} GB", "| | median, ms | range, ms | GB/s | ratio to the pinned copy |"]
    lines.append("| --- " * 5 + "|")
    for name, some in seconds.items():
        median = statistics.median(some)
        unit = statistics.median(seconds["pinned copy back" if "back" in name or "restore" in name else "pinned copy"])
        rate = "" if "overlap" in name else f"{trial.size / median / 1e9:.1f}"
        spread = f"{min(some) * 1e3:,.1f} to {max(some) * 1e3:,.1f}"
        lines.append(f"| {name} | {median * 1e3:,.1f} | {spread} | {rate} | {median / unit:.3f} |")
    return "\n".join(lines)
