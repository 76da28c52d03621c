"""A framework that has nothing but the rules which all adapters share."""

import os
from pathlib import Path

import torch

import ckptd
from ckptd.adapter import Folders

NOTE = "saved-by-ckptd.txt"


class Framework:
    def __init__(self, ckpt, **options):
        self.ckpt, self.folders = ckpt, Folders(ckpt, ["weights.pt"], **options)
        self.weight = torch.nn.Parameter(torch.zeros(4))
        self.optimizer = torch.optim.SGD([self.weight], lr=1)
        self.folders.put_back()

    def train(self):
        self.weight.grad = -torch.ones(4)
        self.optimizer.step()

    def save(self, path, step=None, reader="", files=()):
        with self.folders.holding_back(writing := self.folders.begin(path, reader=reader)):
            os.makedirs(path, exist_ok=True)
            torch.save(self.weight.data, Path(path, "weights.pt"))
            torch.save(rank := self.folders.connector.rank, Path(path, f"rank-{rank}.pt"))
            for name, data in dict(files).items():
                (file := Path(path, name)).parent.mkdir(exist_ok=True)
                file.write_bytes(data)
        return self.folders.save(writing, step, {"weight": ckptd.Replicated(self.weight.data)})

    def load(self, path):
        """Returns the weight, or `None` for a missing folder."""
        if ref := self.folders.find(path):
            state = {"weight": ckptd.Replicated(self.weight.data)}
            to = None if str(path).startswith("ckptd:") else path
            self.folders.load(ref, to, lambda laid: laid.check(self.folders.connector.read(state, laid.ref)))
            return self.weight[0].item()
        self.folders.go_on_from(None)
        return torch.load(Path(path, "weights.pt"))[0].item() if self.folders.has_files(path) else None

    def run(self, *paths):
        for path in paths:
            self.train()
            self.save(path)
        self.folders.connector.finish()
        return self


def kept(ckpt):
    return [
        " ".join(path[2:] for path in one.paths if path[0] == ".") for one in ckpt.checkpoints() if not one.abandoned
    ]


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
