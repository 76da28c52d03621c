"""Accelerate with ckptd. Stop it at any time and start it again.

python examples/with_accelerate.py
accelerate launch --num_processes 2 examples/with_accelerate.py
"""

import argparse
import shutil

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import ckptd


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
steps = parser.parse_args().steps

accelerator = Accelerator(project_config=ProjectConfiguration("output"))
model = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.GELU(), torch.nn.Linear(8, 32))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.register_for_checkpointing(progress := Progress())

with ckptd.Checkpointer("accelerate-example", overlap=True) as ckpt:
    if ckptd.accelerate.attach(accelerator, ckpt):
        accelerator.load_state()
    while progress.step < steps:
        batch = torch.randn(16, 32, device=accelerator.device)
        accelerator.backward((model(batch) - batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        progress.step += 1
        if progress.step % 5 == 0:
            accelerator.save_state(f"output/step_{progress.step}")
            if accelerator.is_main_process:
                # The checkpoint goes with its folder.
                shutil.rmtree(f"output/step_{progress.step - 10}", ignore_errors=True)
accelerator.print(f"done at step {progress.step}")
accelerator.end_training()
