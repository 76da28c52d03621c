"""Has a Trainer's stateful loader go on at its global position, on any number of ranks."""

import functools
import math
from typing import Any

from ..._state.objects import loaders, seeding
from ..._state.objects.loaders import Place
from .contents import PLACE_KEY
from .finding import TrainerFiles

_COUNTS = "ready", "started", "processed", "completed"


def _only_loader(fit: Any) -> Any:
    """The loader, if it has a global position and an epoch is one whole pass over it."""
    combined = fit._combined_loader
    if combined is not None and len(combined.flattened) == 1 and loaders.is_loader(loader := combined.flattened[0]):
        return loader if loaders.sampler_of(loader) is not None and combined.limits == [len(loader)] else None
    return None


def _save(fit: Any) -> dict[str, Any]:
    state: dict[str, Any] = type(fit).on_save_checkpoint(fit)
    if (loader := _only_loader(fit)) is not None and (place := loaders.place_of(loader, state["combined_loader"][0])):
        state[PLACE_KEY] = {"place": list(place), "processes": fit.trainer.world_size}
    return state


def _load(fit: Any, state: dict[str, Any]) -> None:
    fit.ckptd_saved = state.get(PLACE_KEY)
    type(fit).on_load_checkpoint(fit, state)


def _count_as_done(progress: Any, batches: int) -> None:
    """Lightning ends an epoch by its own count, which must fit the loader's new length."""
    more = batches - progress.current.ready
    for name in _COUNTS:
        setattr(progress.current, name, getattr(progress.current, name) + more)


def _go_on(fit: Any, loader: Any, place: Place) -> None:
    progress, sampler = fit.epoch_loop.batch_progress, (batching := loaders.batching_of(loader)).sampler
    # Lightning begins the first pass before it sets the epoch, and would have the epoch 0's order.
    if progress.is_last_batch or not progress.current.ready:
        sampler.set_epoch(place.epoch + bool(place.taken or progress.is_last_batch))
        _count_as_done(progress, len(loader) if progress.current.ready else 0)
        return
    saved = fit._combined_loader_states_to_load[0] if place.ranks == sampler.num_replicas else None
    loaders.go_on(loader, place, seeding.salt_of(str(place)), saved)
    left = (len(sampler) - loaders.share_of(place, sampler)) / loaders.batch_size_of(loader)
    _count_as_done(progress, len(loader) - (math.floor(left) if batching.drop_last else math.ceil(left)))


def _give_states(files: TrainerFiles, fit: Any) -> None:
    """Once the loaders are made."""
    saved, fit.ckptd_saved = vars(fit).get("ckptd_saved"), None
    if saved and fit.restarting and fit._combined_loader_states_to_load:
        place, loader = Place(*saved["place"]), _only_loader(fit)
        if loader is not None and loaders.fits(loader, place):
            _go_on(fit, loader, place)
            fit._combined_loader_states_to_load = []
        elif saved["processes"] != fit.trainer.world_size:
            files.check_may_restart(fit.trainer.global_step, saved["processes"], fit.trainer.world_size)
            fit._combined_loader_states_to_load = []
    type(fit)._load_combined_loader_states(fit)


def take_over(files: TrainerFiles, fit: Any) -> None:
    fit.on_save_checkpoint, fit.on_load_checkpoint = functools.partial(_save, fit), functools.partial(_load, fit)
    fit._load_combined_loader_states = functools.partial(_give_states, files, fit)
