"""What a save costs a real training loop, on the accelerator if there is one."""

import contextlib
import ctypes
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import harness, peers, serving

TITLE = "Stall in a training loop"
WARM_UP = 2
TOKENS = 128
IN_A_ROW = 4
FLUSHED_ROUNDS = 3
# These figures are noisy, so they get so many times the usual samples.
MORE = 3


def _keep_freed_memory() -> None:
    """As a GPU's allocator does. glibc would return a step's memory at some later `free`, whoever calls that."""
    trim_threshold, most_mappings = -1, -4
    for option, value in ((trim_threshold, -1), (most_mappings, 0)):
        ctypes.CDLL(None).mallopt(option, value)


class Loop:
    def __init__(self, tiny: bool) -> None:
        _keep_freed_memory()
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.model = harness.gpt2(tiny).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self._marks: list[float] = []
        # ckptd's hook comes later than the first of these, and before the second.
        self.hooks = register_optimizer_step_pre_hook(self._mark), self.optimizer.register_step_pre_hook(self._mark)

    def now(self) -> float:
        """Once the device has caught up, so that a wait of its stream counts too."""
        if self.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()
        return time.perf_counter()

    def _mark(self, *_: object) -> None:
        self._marks.append(self.now())

    def step(self) -> tuple[float, float]:
        """The step's time, and how much of it the optimizer was kept waiting."""
        began = self.now()
        tokens = torch.randint(1000, (1 if self.device.type == "cpu" else 32, TOKENS), device=self.device)
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return self.now() - began, self._marks[-1] - self._marks[-2]


def _seconds_a_step(loop: Loop, save: peers.Saver, first: int, steps: int, *, flushes: bool) -> float:
    """With a save after each. One that `flushes` waits for the last to be durable before it saves again."""
    pending = save(first)
    began = loop.now()
    for step in range(first + 1, first + 1 + steps):
        loop.step()
        if flushes:
            pending.wait()
        pending = save(step)
    seconds = loop.now() - began
    pending.wait()
    return seconds / steps


def _every_step(loop: Loop, savers: dict[str, tuple[peers.Saver, bool]], repeats: int) -> None:
    """The ways that only copy differ by less than steps do, so they get more rounds."""
    ways = {"no saves": (lambda _: peers.Pending(), False)} | savers
    seconds, order = {name: [] for name in ways}, random.Random(0)
    for round in range(repeats):
        for name, (save, flushes) in order.sample(list(ways.items()), len(ways)):
            if not flushes or round < FLUSHED_ROUNDS:
                harness.settle()
                seconds[name].append(_seconds_a_step(loop, save, 100 + 10 * round, IN_A_ROW, flushes=flushes))
    unit, rows = statistics.median(seconds["no saves"]), []
    for name, some in seconds.items():
        median, least, most = (f"{1 - unit / pick(some):.1%}" for pick in (statistics.median, min, max))
        rows.append([name, harness.milliseconds(statistics.median(some)), median, f"{least} to {most}"])
    harness.table("With a save at every step", ["", "a step, ms", "throughput lost", "range"], rows)


def run(folder: Path, repeats: int, tiny: bool) -> None:
    loop, repeats = Loop(tiny), repeats * (1 if tiny else MORE)
    for _ in range(WARM_UP):
        loop.step()
    stalls, lost, usual = defaultdict(list), defaultdict(list), []
    with (
        peers.one_rank(folder),
        serving.sidecar(folder / "store", flags=["--buffer-size", "13GB"]) as sidecar,
        contextlib.ExitStack() as stack,
    ):
        savers = peers.asynchronous(stack, folder, loop.state)
        others = list(savers)
        savers["ckptd"] = peers.ours(stack, sidecar.address, loop.state)
        savers["ckptd, overlap"] = peers.ours(stack, sidecar.address, loop.state, overlap=True)
        for step in range(WARM_UP + repeats):
            for name, save in savers.items():
                harness.settle()
                usual.append(loop.step()[0])
                began = loop.now()
                pending = save(step)
                stall, steps = loop.now() - began, [loop.step()]
                while not pending.is_done():
                    steps.append(loop.step())
                pending.wait()
                if step >= WARM_UP:
                    stalls[name].append(stall + steps[0][1])
                    lost[name].append((stall + sum(took for took, _ in steps), len(steps)))
        _report(loop, stalls, lost, usual, others)
        ways = {name: (save, name != peers.DLROVER) for name, save in savers.items() if name != "ckptd"}
        ways["ckptd, overlap, each flushed"] = ways.pop("ckptd, overlap")
        for name, overlap in (("ckptd, to memory", False), ("ckptd, overlap, to memory", True)):
            save = peers.ours(stack, sidecar.address, loop.state, overlap=overlap, persist_every=86400)
            save(0).wait()
            ways[name] = save, False
        _every_step(loop, ways, repeats)
    for hook in loop.hooks:
        hook.remove()


def _report(loop: Loop, stalls: dict, lost: dict, usual: list[float], others: list[str]) -> None:
    unit = statistics.median(usual)
    harness.say(
        f"The state has {harness.describe(loop.state)}. A step takes {unit * 1e3:,.0f} ms on the {loop.device}."
    )
    harness.timings(TITLE, stalls, harness.best(stalls, others))
    beyond = {name: [took - count * unit for took, count in some] for name, some in lost.items()}
    harness.timings("Training time lost per save, background work included", beyond, others[0])
