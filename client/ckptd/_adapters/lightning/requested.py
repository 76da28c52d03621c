"""What each rank adds to a save on request, so that the job goes on as if there had been no break.

The script has not chosen that moment. Within an epoch, Lightning would begin the loaders again, give all ranks the
state of rank 0's, and skip a plateau scheduler's step.
"""

import copy
import functools
from typing import Any

import torch
import torch.distributed as dist

from ckptd import StateMismatch

from ..._log import log
from . import packages
from .finding import TrainerFiles
from .passes import Earlier, Generators, Passes


def passes_of(fit: Any) -> list[Passes]:
    return list(getattr(fit._combined_loader, "ckptd_passes", ()))


def runs_ahead(fit: Any) -> bool:
    """Whether Lightning has taken a batch that it has not trained on, as it does from a loader with no length."""
    return bool(getattr(fit._data_fetcher, "batches", None))


def _lengths(fit: Any) -> list[int | None]:
    return [packages.fabric_part("utilities.data").sized_len(one.loader) for one in passes_of(fit)]


def _generators(fit: Any) -> Generators:
    return Generators(*fit._combined_loader.flattened)


def places(fit: Any) -> dict[str, Any]:
    """Where this rank's loaders are."""
    passes = [
        {"start": one.start, "count": one.count, "state": one.loader.state_dict() if one.has_state else None}
        for one in passes_of(fit)
    ]
    return {
        "lengths": _lengths(fit),
        "passes": copy.deepcopy(passes),
        # Which of several have come to their end and begun again.
        "ended": list(getattr(fit._combined_loader._iterator, "_consumed", ())),
    }


def gather(trainer: Any, own_places: dict[str, Any], *, is_midway: bool) -> dict[str, Any]:
    """What a rank saves: its own record, and on rank 0 all ranks'. Every rank calls it."""
    logged = {
        name: one.detach().cpu().clone() for name, one in trainer.callback_metrics.items() if torch.is_tensor(one)
    }
    own = {"places": own_places, "generators": _generators(trainer.fit_loop).state_dict(), "metrics": logged}
    everyones = [own] * trainer.world_size if trainer.is_global_zero else None
    if trainer.world_size > 1:
        dist.gather_object(own, everyones, dst=0)
    records = dict(enumerate(everyones)) if everyones else {trainer.global_rank: own}
    alike = {"should_stop": bool(trainer.should_stop), "loaders_made_in": trainer.fit_loop._last_train_dl_reload_epoch}
    return alike | {"processes": trainer.world_size, "is_midway": is_midway, "records": records}


def _differs(files: TrainerFiles, step: int) -> None:
    if not files.restart_loaders:
        raise StateMismatch(
            f"step {step} was saved within an epoch, and the training loader does not give that epoch's order again, "
            "so it would skip or repeat samples. Give it the same data, seed and batch size. If it finds its own "
            "place, or the rest of this epoch may come in a new order, pass restart_loaders=True to ckptd's "
            "CheckpointIO or ModelParallelStrategy."
        )
    log.info("after step %d, the training loader gives the epoch in another order than before", step)


class Requested:
    """What `gather` returned, as one rank resumes from it."""

    def __init__(self, fit: Any, saved: dict[str, Any]) -> None:
        self._fit, self._saved, records = fit, saved, saved["records"]
        self._record = records.get(fit.trainer.global_rank) or records[0]
        self.processes: int = saved["processes"]
        self.is_midway: bool = saved["is_midway"]
        self._is_resized = self.processes != fit.trainer.world_size
        # As after early stopping, which the relaunch must not undo.
        fit.trainer.should_stop = saved["should_stop"]

    def _set_generators(self) -> None:
        if not self._is_resized:
            _generators(self._fit).load_state_dict(self._record["generators"])

    def before_epochs(self) -> None:
        fit = self._fit
        fit._last_train_dl_reload_epoch = self._saved["loaders_made_in"]
        if not self.is_midway:
            # Or, with `max_steps`, Lightning would end the epoch again.
            fit._restarting = fit.epoch_loop.restarting = False
            self._set_generators()

    def begin_epoch(self) -> None:
        """After an epoch's end. Lightning then begins the loaders' pass, as in any epoch."""
        passes, saved = passes_of(self._fit), self._record["places"]["passes"]
        if not self._is_resized and len(passes) == len(saved):
            for one, earlier in zip(passes, saved, strict=True):
                if one.has_state and earlier["state"] is not None:
                    one.load_between_passes(earlier["state"])
        self._fit._resuming_from_checkpoint = False

    def find_places(self, files: TrainerFiles) -> None:
        """Within an epoch and on as many ranks as saved, before the loaders' first pass."""
        fit, saved, step = self._fit, self._record["places"], self._fit.trainer.global_step
        if _lengths(fit) != saved["lengths"]:
            _differs(files, step)
            return
        self._set_generators()
        fit._combined_loader_states_to_load, fit._combined_loader.ckptd_ended = [], saved["ended"]
        for one, earlier in zip(passes_of(fit), saved["passes"], strict=True):
            # A stateful loader has a count only if its state would lose samples. It is then read again.
            if earlier["state"] is not None and one.has_state and (files.restart_loaders or not earlier["count"]):
                one.loader.load_state_dict(earlier["state"])
                if earlier["count"]:
                    continue
            elif (earlier["state"] is not None) != one.has_state:
                _differs(files, step)
            one.go_on(Earlier(earlier["count"], earlier["start"], functools.partial(_differs, files, step)))
        if fit.trainer.is_global_zero and any(one["count"] for one in saved["passes"]):
            log.info("passing over the first %d batches of the epoch", fit.epoch_loop.batch_progress.current.ready)

    def carry_on(self) -> None:
        """In place of the epoch loop's reset. Nothing was under way at the save, so nothing is to be made up."""
        fit, device = self._fit, self._fit.trainer.strategy.root_device
        fit._restarting = fit.epoch_loop.restarting = False
        fit.epoch_loop.reset_restart_stage()
        # A scheduler or a callback may watch one that is not logged again before the epoch ends.
        fit.trainer.callback_metrics.update({name: one.to(device) for name, one in self._record["metrics"].items()})
        self._set_generators()
