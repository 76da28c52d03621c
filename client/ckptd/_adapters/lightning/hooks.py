"""Runs the hooks of an epoch's start again, in a process that resumes within that epoch.

They set what no checkpoint has, such as a dataset's epoch or a timer. What the checkpoint has is not to change twice.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from ckptd.adapter import own_code, replacing

from .callback import KNOWN

_HOOK = "on_train_epoch_start"


def _saved_tensors(module: torch.nn.Module) -> dict[tuple[str, str], torch.Tensor]:
    return {
        (path, name): one
        for path, part in module.named_modules()
        for name, one in (*part._parameters.items(), *part._buffers.items())
        if one is not None and name not in part._non_persistent_buffers_set
    }


@contextlib.contextmanager
def _keeping_state(trainer: Any) -> Iterator[None]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [copy.deepcopy({key: one for key, one in group.items() if key != "params"}) for group in groups]
    schedulers = [(one.scheduler, copy.deepcopy(one.scheduler.state_dict())) for one in trainer.lr_scheduler_configs]
    # The copies fit where the gradients will be. Those of frozen weights might not.
    kept = {
        key: one.detach().clone()
        for key, one in _saved_tensors(trainer.lightning_module).items()
        if one.requires_grad or not isinstance(one, torch.nn.Parameter)
    }
    yield
    for scheduler, state in schedulers:
        scheduler.load_state_dict(state)
    for group, before in zip(groups, settings, strict=True):
        group.update(before)
    for key, one in _saved_tensors(trainer.lightning_module).items():
        if key in kept and one.shape == kept[key].shape:
            one.detach().copy_(kept[key])


def start_epoch_again(trainer: Any) -> None:
    # A callback with a state has got back what its hook did.
    module, callbacks = trainer.lightning_module, [one for one in trainer.callbacks if not one.state_dict()]
    is_known = not any(own_code(one, [_HOOK], KNOWN) for one in (module, *callbacks))
    # By that name Lightning knows how to log.
    with (
        contextlib.nullcontext() if is_known else _keeping_state(trainer),
        replacing(module, "_current_fx_name", _HOOK),
    ):
        for callback in callbacks:
            callback.on_train_epoch_start(trainer, module)
        module.on_train_epoch_start()
