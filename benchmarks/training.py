"""What a save costs a real training loop, on the accelerator if there is one."""

import contextlib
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


class Loop:
    def __init__(self, tiny: bool) -> None:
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


def run(folder: Path, repeats: int, tiny: bool) -> None:
    loop = Loop(tiny)
    for _ in range(WARM_UP):
        loop.step()
    stalls, lost, usual = defaultdict(list), defaultdict(list), []
    with peers.one_rank(folder), serving.sidecar(folder / "store") as sidecar, contextlib.ExitStack() as stack:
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
    for hook in loop.hooks:
        hook.remove()
    unit = statistics.median(usual)
    harness.say(
        f"The state has {harness.describe(loop.state)}. A step takes {unit * 1e3:,.0f} ms on the {loop.device}."
    )
    harness.timings(TITLE, stalls, harness.best(stalls, others))
    beyond = {name: [took - count * unit for took, count in some] for name, some in lost.items()}
    harness.timings("Training time lost per save, background work included", beyond, others[0])
