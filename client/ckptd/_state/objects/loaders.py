"""A loader's place in its epoch, counted over all ranks, so that any number of ranks can go on from it.

A distributed sampler shuffles alike on all ranks, and deals the samples out in turn. So once each of 3 ranks has taken
8, the first 24 are done. The keys here are those of torchdata's state dicts.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

_PACKAGE = "torchdata.stateful_dataloader"
FINISHED = "_iterator_finished"
_SNAPSHOT, _SINCE = "_snapshot", "_steps_since_snapshot"
_METHODS = "__iter__", "state_dict", "load_state_dict"

State = dict[str, Any]


class Order(NamedTuple):
    """With the epoch, it decides the order of the samples."""

    samples: int
    # `None` if they are not shuffled.
    seed: int | None

    def __str__(self) -> str:
        return f"{self.samples} samples {'in order' if self.seed is None else f'shuffled with the seed {self.seed}'}"


class Place(NamedTuple):
    """It is saved beside the loader's state dict."""

    samples: int
    seed: int | None
    epoch: int
    # How many ranks shared the samples, and how many they had taken in all.
    ranks: int
    taken: int

    @property
    def order(self) -> Order:
        return Order(self.samples, self.seed)


def _torchdatas(module: str, name: str) -> Any:
    """A class of torchdata's. If that has not been imported, nothing can be of the class."""
    return getattr(sys.modules.get(_PACKAGE + module), name, ())


def is_loader(value: object) -> bool:
    return isinstance(value, _torchdatas("", "StatefulDataLoader"))


def has_methods_of(value: object, cls: Any, *names: str) -> bool:
    return isinstance(value, cls) and all(getattr(type(value), name) is getattr(cls, name) for name in names)


def is_stock_loader(value: object) -> bool:
    return has_methods_of(value, _torchdatas("", "StatefulDataLoader"), *_METHODS)


def batching_of(loader: Any) -> Any:
    """What has the loader's `sampler`, `batch_size` and `drop_last`. Lightning remakes one around its batch sampler."""
    is_known = has_methods_of(loader.batch_sampler, _torchdatas(".sampler", "BatchSampler"), "__iter__")
    return loader.batch_sampler if is_known else loader


def batch_size_of(loader: Any) -> int:
    return batching_of(loader).batch_size or 1


def sampler_of(value: Any) -> DistributedSampler[Any] | None:
    """The distributed sampler that a loader or a sampler goes by, if that alone decides its place."""
    if is_stock_loader(value):
        if hasattr(value.dataset, "state_dict") or not getattr(value, "in_order", True):
            return None
        value = batching_of(value).sampler
        if has_methods_of(value, DistributedSampler, "__iter__") and not hasattr(value, "state_dict"):
            return value  # type: ignore[no-any-return]
    return value if has_methods_of(value, _torchdatas(".sampler", "StatefulDistributedSampler"), *_METHODS) else None


def order_of(sampler: Any) -> Order:
    return Order(len(sampler.dataset), int(sampler.seed) if sampler.shuffle else None)


def _of_samplers(state: State) -> State:
    """With workers the samplers run ahead, so the state has them as they were at an earlier batch."""
    return state[_SNAPSHOT]["_main_snapshot"] if _SNAPSHOT in state else state


def batches_taken(state: State) -> int:
    return 0 if state[FINISHED] else int(_of_samplers(state)["_sampler_iter_yielded"] + state.get(_SINCE, 0))


def _samples_counted(state: State) -> int:
    part = _of_samplers(state)
    batches = part["_sampler_iter_state"]
    return int(batches["samples_yielded"] if batches else part["_sampler_iter_yielded"])


def place_of(value: Any, state: State) -> Place | None:
    """`state` is the state dict of `value`."""
    if (sampler := sampler_of(value)) is None:
        return None
    if value is sampler:
        own = state["yielded"]
    else:
        own = 0 if state[FINISHED] else _samples_counted(state) + state.get(_SINCE, 0) * batch_size_of(value)
    return place_after(sampler, own)


def place_after(sampler: DistributedSampler[Any], own: int) -> Place:
    """Once each rank has taken `own` samples."""
    order, ranks = order_of(sampler), int(sampler.num_replicas)
    return Place(*order, int(sampler.epoch), ranks, min(order.samples, own * ranks))


def share_of(place: Place, sampler: DistributedSampler[Any]) -> int:
    """How many of its samples this rank passes over. It rounds down, so a few may repeat and none is skipped."""
    return len(sampler) if place.taken == place.samples else min(len(sampler), place.taken // sampler.num_replicas)


def _counters(state: State) -> Iterator[State]:
    """The state of the sampler itself, if it has one."""
    part = _of_samplers(state)
    found = (part["_sampler_iter_state"] or {}).get("sampler_state"), part["_index_sampler_state"]
    return (one for one in found if one and "yielded" in one)


def _mended(state: State) -> State:
    """Set the sampler's count to the loader's.

    The sampler resets its count only as it gives a sample. So after an epoch's end it would skip all of the next.
    """
    for counter in _counters(state):
        counter["yielded"] = 0 if state[FINISHED] else _samples_counted(state)
    return state


def moved(loader: Any, batches: int, samples: int, salt: int) -> State:
    """The loader's own state, but so far into its epoch. `salt` keeps its workers from drawing old numbers again."""
    state: State = copy.deepcopy(loader.state_dict()) | {FINISHED: False}
    (part := _of_samplers(state))["_sampler_iter_yielded"] = batches
    if _SNAPSHOT in state:
        state[_SNAPSHOT]["_snapshot_step"], state[_SINCE] = batches, 0
        part["_base_seed"] ^= salt % 2**62
    else:
        state["_num_yielded"] = batches
    if part["_sampler_iter_state"]:
        part["_sampler_iter_state"]["samples_yielded"] = samples
    return _mended(state)


def fits(value: Any, place: Place) -> bool:
    """Whether a loader or a sampler goes through the same samples in the same order."""
    return (sampler := sampler_of(value)) is not None and order_of(sampler) == place.order


def go_on(value: Any, place: Place, salt: int, saved: State | None = None) -> None:
    """Have a loader or a sampler go on from `place`. `saved` is its state dict, if as many ranks shared the samples."""
    sampler = batching_of(value).sampler if is_loader(value) else value
    # Before the script does, as a loader with workers shuffles as soon as it is asked for its state.
    sampler.set_epoch(place.epoch)
    own = share_of(place, sampler)
    if value is sampler:
        value.load_state_dict(saved or {"yielded": own})
    else:
        value.load_state_dict(_mended(saved) if saved else moved(value, own // batch_size_of(value), own, salt))
