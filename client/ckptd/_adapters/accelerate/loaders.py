"""Has an Accelerator's stateful loaders go on at their global position, on any number of ranks."""

from typing import Any

from accelerate.data_loader import DataLoaderShard, SeedableRandomSampler
from torch.utils.data import BatchSampler, SequentialSampler

from ..._state.objects import loaders
from ..._state.objects.loaders import Order, Place


def _order_of(loader: Any) -> Order | None:
    """That of a prepared loader, if it deals out batches in an order that is the same at each launch."""
    if type(loader) is not DataLoaderShard or loader.skip_batches or hasattr(loader.dataset, "state_dict"):
        return None
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    if not (isinstance(batches, BatchSampler) and type(batches).__module__.startswith(("torch.", "torchdata."))):
        return None
    sampler: Any = batches.sampler
    if type(sampler) is SeedableRandomSampler:
        return Order(len(sampler), sampler.initial_seed)
    return Order(len(sampler), None) if type(sampler) is SequentialSampler else None


def place_of(one: Any, state: dict[str, Any]) -> Place | None:
    """For a prepared loader or a registered object, with its state dict."""
    if (order := _order_of(one)) is None:
        return loaders.place_of(one, state)
    taken = min(order.samples, loaders.batches_taken(state) * one.total_batch_size)
    return Place(*order, one.iteration, getattr(one.batch_sampler, "num_processes", 1), taken)


def go_on(one: Any, place: Place, salt: int) -> bool:
    """Returns whether it could. A prepared loader counts in batches, so up to one for each rank may repeat."""
    if _order_of(one) == place.order:
        batches = place.taken // one.total_batch_size
        one.load_state_dict(loaders.moved(one.base_dataloader, batches, batches * one.total_batch_size, salt))
    elif loaders.fits(one, place):
        loaders.go_on(one, place, salt)
    else:
        return False
    return True
