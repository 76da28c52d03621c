"""Lightning's `CheckpointIO` plug-in."""

import functools
import importlib
from typing import Any

import torch

from ckptd import Checkpointer

from . import packages, resuming
from .callback import readers
from .finding import is_scratch
from .saving import SavingFiles

_Stock: Any = packages.fabric_part("plugins.io").TorchCheckpointIO


class CheckpointIO(_Stock):
    """Lightning's plug-in, for a `Trainer` under any strategy, and for `Fabric` on one device or under DDP.

    A note stands where each file would be. The real file is written as well if something may read it, and
    `write_files` decides that by hand. Lightning calls the plug-in on rank 0 alone, so `ckpt` from now on acts for its
    own process alone. Loads, and a Trainer's own saves, are the exception: all ranks take part in those.
    """

    def __init__(self, ckpt: Checkpointer, *, restart_loaders: bool = False, write_files: bool | None = None) -> None:
        super().__init__()
        self.__setstate__({"files": SavingFiles(ckpt, restart_loaders, write_files)})
        self.files.connector.act_alone()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # The script may have imported Lightning's other package since it imported this one.
        resuming.install()
        for fabric in packages.fabrics():
            importlib.import_module(f"{fabric}.plugins.io").CheckpointIO.register(CheckpointIO)
            torch.serialization.add_safe_globals([importlib.import_module(f"{fabric}.utilities.data").AttributeDict])

    @property
    def reader(self) -> str:
        return next(readers(self, self.files.trainer), "")

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        files, write = self.files, functools.partial(super().save_checkpoint, checkpoint)
        if files.is_in_stock or is_scratch(path) or storage_options is not None:
            write(path, storage_options)
        else:
            files.take(checkpoint, path, self.reader, write, None)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        """Every rank calls it. Tensors come back on the CPU."""
        files, connector, state = self.files, self.files.connector, dict[str, Any]()
        # The process that has started the ranks gets their weights through such a file.
        files.is_behind |= is_scratch(path) and files.trainer is None
        if found := files.restore(path, lambda ref: connector.read(state, ref, rest=connector.rank == 0)):
            return dict(files.for_this_job(found, state or connector.load(found.id)))
        return dict(super().load_checkpoint(path, map_location, weights_only))

    def remove_checkpoint(self, path: Any) -> None:
        """It takes effect in the run once the newest save is durable."""
        self.files.remove(path)
        super().remove_checkpoint(path)

    def teardown(self) -> None:
        self.files.finish()
