"""Has a Trainer's loaders go on where they were, and its only loader do so on any number of ranks."""

import functools
import math
from typing import Any

from torch.utils.data import DistributedSampler

from ckptd.adapter import replacing

from ..._adapting.overrides import stand_in_for
from ..._state.objects import loaders, seeding
from ..._state.objects.loaders import Place
from . import hooks, packages, requested
from .contents import PLACE_KEY, REQUESTED_KEY
from .finding import TrainerFiles
from .passes import Earlier, Passes
from .requested import Requested

_COUNTS = "ready", "started", "processed", "completed"


def _only_loader(fit: Any) -> Passes | None:
    """If it has a global position, and an epoch is one whole pass over it."""
    if len(passes := requested.passes_of(fit)) != 1:
        return None
    (one,) = passes
    if one.has_state:
        has_place = loaders.is_loader(one.loader) and loaders.sampler_of(one.loader) is not None
    else:
        has_place = loaders.has_methods_of(one.sampler, DistributedSampler, "__iter__")
    return one if has_place and fit._combined_loader.limits == [len(one)] else None


def _place_of(one: Passes, state: dict[str, Any]) -> Place | None:
    if one.has_state:
        return loaders.place_of(one.loader, state["combined_loader"][0])
    return loaders.place_after(one.sampler, one.count) if state.get(REQUESTED_KEY, {}).get("is_midway") else None


def _save(fit: Any) -> dict[str, Any]:
    state: dict[str, Any] = type(fit).on_save_checkpoint(fit)
    state |= {REQUESTED_KEY: fit.ckptd_requested} if fit.ckptd_requested else {}
    if (one := _only_loader(fit)) is not None and (place := _place_of(one, state)):
        state[PLACE_KEY] = {"place": list(place), "processes": fit.trainer.world_size}
    return state


def _load(fit: Any, state: dict[str, Any]) -> None:
    fit.ckptd_saved = state
    fit.ckptd_resumed = Requested(fit, state[REQUESTED_KEY]) if REQUESTED_KEY in state else None
    type(fit).on_load_checkpoint(fit, state)


def _count_as_done(progress: Any, batches: int) -> None:
    """Lightning ends an epoch by its own count, which must fit the loader's new length."""
    more = batches - progress.current.ready
    for name in _COUNTS:
        setattr(progress.current, name, getattr(progress.current, name) + more)


def _go_on(fit: Any, one: Passes, place: Place) -> None:
    progress, batching = fit.epoch_loop.batch_progress, one.batching
    if progress.is_last_batch or not progress.current.ready:
        _count_as_done(progress, len(one) if progress.current.ready else 0)
        return
    share = loaders.share_of(place, sampler := one.sampler)
    if one.has_state:
        saved = fit._combined_loader_states_to_load[0] if place.ranks == sampler.num_replicas else None
        loaders.go_on(one.loader, place, seeding.salt_of(str(place)), saved)
    else:
        one.go_on(Earlier(share))
    left = (len(sampler) - share) / (batching.batch_size or 1)
    _count_as_done(progress, len(one) - (math.floor(left) if batching.drop_last else math.ceil(left)))


def _find_places(files: TrainerFiles, fit: Any, saved: dict[str, Any], midway: Requested | None) -> None:
    one, now = _only_loader(fit), fit.trainer.world_size
    place = Place(*saved[PLACE_KEY]["place"]) if PLACE_KEY in saved else None
    before = midway.processes if midway else saved.get(PLACE_KEY, {}).get("processes", now)
    # A loader that has gained or lost its state dict since has no place here.
    is_alike = one is not None and one.has_state == bool(fit._combined_loader_states_to_load)
    if one is not None and is_alike and place and loaders.order_of(one.sampler) == place.order:
        _go_on(fit, one, place)
        fit._combined_loader_states_to_load = []
    elif before != now:
        files.check_may_restart(fit.trainer.global_step, before, now)
        fit._combined_loader_states_to_load = []
    elif midway:
        midway.find_places(files)


def _set_epoch(fit: Any) -> None:
    """Lightning begins a resume's first pass before it sets the epoch, so workers would have epoch 0's order."""
    epochs = fit.epoch_progress.current
    is_ending = fit.epoch_loop.batch_progress.is_last_batch and epochs.processed < epochs.started
    for loader in fit._combined_loader.flattened:
        packages.fabric_part("utilities.data")._set_sampler_epoch(loader, epochs.processed + is_ending)


def _give_states(files: TrainerFiles, fit: Any, midway: Requested | None = None) -> None:
    saved, fit.ckptd_saved = fit.ckptd_saved, None
    if fit.is_resuming:
        _set_epoch(fit)
    if saved and fit.restarting:
        _find_places(files, fit, saved, midway)
    type(fit)._load_combined_loader_states(fit)


def _once_made(files: TrainerFiles, fit: Any) -> None:
    """After a save on request, the first pass waits for the hooks of the epoch's start, as it had in that epoch."""
    combined, is_idle = fit._combined_loader, fit.ckptd_resumed is not None
    combined.ckptd_passes = [Passes(loader, is_idle=is_idle) for loader in combined.flattened]
    if not is_idle:
        _give_states(files, fit)


def _reset_fit(files: TrainerFiles, fit: Any) -> None:
    if fit.ckptd_resumed:
        fit.ckptd_resumed.before_epochs()
    elif fit.ckptd_saved is not None:
        # `estimated_stepping_batches` has had the first pass begin before the checkpoint's loops were loaded.
        has_epochs = any(hasattr(one.sampler, "set_epoch") for one in requested.passes_of(fit))
        if has_epochs or fit._combined_loader_states_to_load:
            _give_states(files, fit)
            iter(fit._data_fetcher)
        fit.ckptd_saved = None
    type(fit).reset(fit)


def _reset_epoch(files: TrainerFiles, fit: Any) -> None:
    resumed, fit.ckptd_resumed = fit.ckptd_resumed, None
    for one in requested.passes_of(fit):
        one.is_idle = False
    if resumed and resumed.is_midway:
        hooks.start_epoch_again(fit.trainer)
        _give_states(files, fit, resumed)
        iter(fit._data_fetcher)
        resumed.carry_on()
        return
    if resumed:
        resumed.begin_epoch()
        fit.ckptd_saved = None
    type(fit.epoch_loop).reset(fit.epoch_loop)


def _begin_pass(stock: Any, combined: Any) -> Any:
    passes = vars(combined).get("ckptd_passes", ())
    if [id(one.loader) for one in passes] != [*map(id, combined.flattened)]:
        return stock(combined)
    with replacing(combined, "_flattened", passes):
        stock(combined)
    if ended := vars(combined).pop("ckptd_ended", None):
        combined._iterator._consumed = ended
    return combined


@functools.cache
def _install_in(package: Any) -> None:
    stand_in_for(package.utilities.CombinedLoader, "__iter__", _begin_pass)


def take_over(files: TrainerFiles, fit: Any) -> None:
    _install_in(packages.package_of(fit.trainer))
    fit.ckptd_saved = fit.ckptd_requested = fit.ckptd_resumed = None
    fit.on_save_checkpoint, fit.on_load_checkpoint = functools.partial(_save, fit), functools.partial(_load, fit)
    fit._load_combined_loader_states = functools.partial(_once_made, files, fit)
    fit.reset = functools.partial(_reset_fit, files, fit)
    fit.epoch_loop.reset = functools.partial(_reset_epoch, files, fit)
