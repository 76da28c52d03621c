"""Notes how a loader begins each pass and how far it gets, so that another process can go on from there.

That process sets the generators as they were, checks that the order is the same, and passes over what was taken.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ckptd import RNG
from ckptd.adapter import replacing

from ..._state.objects import loaders, rng
from .contents import leaves

# Where loaders, samplers and their wrappers keep what they take their order from.
_INNER = "batch_sampler", "sampler", "_sampler", "dataset"
_DEPTH = 4
# What is noted of a pass: the generators in `iter` and in the first `next`, and what came first and last.
_AT_ITER, _AT_NEXT, _FIRST, _LAST = "at_iter", "at_next", "first", "last"


def _generators_in(value: object, path: str, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    for name, one in getattr(value, "__dict__", {}).items():
        if rng.generator_kind(one):
            yield f"{path}.{name}", one
        elif name in _INNER and depth:
            if name == "dataset" and hasattr(one, "set_epoch") and type(getattr(one, "epoch", None)) is int:
                yield f"{path}.epoch", rng.Stateful(functools.partial(getattr, one, "epoch"), one.set_epoch)
            yield from _generators_in(one, f"{path}.{name}", depth - 1)


class Generators:
    """The global ones, and those that these loaders or samplers have of their own. A dataset's epoch counts as one."""

    def __init__(self, *owners: object) -> None:
        own = (found for number, one in enumerate(owners) for found in _generators_in(one, str(number)))
        self._all = {name: access for name, one in [("global", RNG()), *own] if (access := rng.stateful(one))}

    def state_dict(self) -> dict[str, Any]:
        return {name: one.state_dict() for name, one in self._all.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._all.keys():
            self._all[name].load_state_dict(state[name])


def _digest(item: object) -> str:
    found = xxhash.xxh3_64()
    for leaf in leaves(item):
        if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        found.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode())
    return found.hexdigest()


class Earlier(NamedTuple):
    """A pass to go on with."""

    taken: int
    # Empty if the order is known to be the same.
    start: Mapping[str, Any] = {}
    # Is called if the order is another. If it returns, a pass that begins otherwise is taken from its start.
    differs: Callable[[], object] = lambda: None


class _Order:
    """Stands for a sampler or a stream."""

    def __init__(self, source: Any, *, is_for_stateful: bool) -> None:
        self.source, self._is_for_stateful = source, is_for_stateful
        self.start: dict[str, Any] = {}
        self.earlier: Earlier | None = None
        self.passed_over = 0
        # What it gave last, after its number.
        self.last: tuple[int, Any] | None = None

    def __len__(self) -> int:
        return len(self.source)

    @contextlib.contextmanager
    def _drawing(self, moment: str) -> Iterator[None]:
        """The block draws as the earlier pass did, and then leaves the global generators as it found them."""
        generators, found = Generators(self.source), RNG().state_dict() if self.earlier else None
        generators.load_state_dict(self.earlier.start.get(moment, {}) if self.earlier else {})
        before = generators.state_dict()
        yield
        # Only those that were drawn from, as each rank's are saved.
        now = generators.state_dict()
        self.start[moment] = {name: one for name, one in before.items() if _digest(one) != _digest(now[name])}
        if found:
            RNG().load_state_dict(found)

    def _pass_over(self, items: Iterator[Any], first: list[Any], earlier: Earlier) -> list[Any]:
        """Returns what it has had to read beyond what was taken."""
        if earlier.start.get(_FIRST, self.start[_FIRST]) != self.start[_FIRST]:
            earlier.differs()
            return first
        # A loader's workers were ahead, so the last that its sampler gave may come later.
        given, digest = earlier.start.get(_LAST, (0, None))
        read = itertools.islice(itertools.chain(first, items), max(given, earlier.taken, 1))
        last = collections.deque(itertools.islice(read, earlier.taken), maxlen=1)
        last += (ahead := list(read))
        if digest and given >= earlier.taken and _digest(list(last)) != digest:
            earlier.differs()
        self.passed_over = earlier.taken
        return ahead

    def _begin(self, items: Iterator[Any]) -> Iterator[Any]:
        with self._drawing(_AT_NEXT):
            ahead = list(itertools.islice(items, 1))
            self.start[_FIRST] = _digest(ahead)
            if self.earlier:
                ahead = self._pass_over(items, ahead, self.earlier)
        yield from ahead

    def _note(self, given: tuple[int, Any]) -> Any:
        self.last = given
        return given[1]

    def __iter__(self) -> Iterator[Any]:
        self.start, self.passed_over, self.last = {}, 0, None
        with self._drawing(_AT_ITER):
            items: Iterator[Any] = iter(self.source)
        # The loader saves that state itself, and must find it.
        if self._is_for_stateful and hasattr(items, "state_dict"):
            return items
        return map(self._note, enumerate(itertools.chain(self._begin(items), items), 1))


def _is_unordered(loader: Any) -> bool:
    """Whether it gives batches as its workers finish them."""
    return not getattr(loader, "in_order", True) and loader.num_workers > 1


def _has_shuffle_buffer(stream: object) -> bool:
    """For a stream of Hugging Face's datasets, whose state leaves that buffer out."""
    parts = getattr(stream, "__dict__", {})
    inner = [parts[name] for name in ("_ex_iterable", "ex_iterable") if name in parts] + [
        *parts.get("ex_iterables", ())
    ]
    return type(stream).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def _home_of_sampler(loader: Any) -> tuple[Any, str] | None:
    """The object and the attribute that have the sampler, if the loader gives just what that names."""
    is_known = loaders.has_methods_of(loader, DataLoader, "__iter__") or loaders.is_stock_loader(loader)
    if not is_known or isinstance(loader.dataset, IterableDataset) or _is_unordered(loader):
        return None
    if loaders.has_methods_of(loader.batch_sampler, BatchSampler, "__iter__"):
        return loader.batch_sampler, "sampler"
    batching = loaders.batching_of(loader)
    return batching, "batch_sampler" if batching is loader and loader.batch_sampler is not None else "sampler"


class Passes:
    """Stands for a loader. Samples are passed over in its sampler if it has one, and are then not loaded."""

    def __init__(self, loader: Any, *, is_idle: bool) -> None:
        # While it is, its passes are empty and the loader is left alone.
        self.is_idle = is_idle
        self.loader, self._home = loader, _home_of_sampler(loader)
        # Such a loader finds its own place, though maybe not its order.
        self.has_state = rng.stateful(loader) is not None
        source = self.sampler if self._home else loader
        self._is_state_enough = self.has_state and not (
            loaders.is_loader(loader) and _has_shuffle_buffer(loader.dataset)
        )
        is_left_alone = self._is_state_enough and rng.stateful(source)
        self._order = None if is_left_alone else _Order(source, is_for_stateful=self._is_state_enough)
        self._earlier: Earlier | None = None
        self._batches: Iterator[Any] = iter(())
        self._taken, self._has_loaded = 0, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": iter(())}

    @property
    def batching(self) -> Any:
        """What has the `sampler`, `batch_size` and `drop_last`: PyTorch's own batch sampler, or else the loader."""
        return self._home[0] if self._home else self.loader

    @property
    def sampler(self) -> Any:
        """`None` for a stream. It may be a batch sampler of the script's own."""
        return getattr(*self._home) if self._home else None

    @property
    def count(self) -> int:
        """How much of what its sampler or its stream gives has been taken."""
        size: int = 1 if self.batching is self.loader else self.batching.batch_size
        # A pass that began at a loaded state can't be read again from its start.
        if self._is_state_enough or self._has_loaded or self._order is None:
            return 0
        return self._order.passed_over + self._taken * size

    @property
    def start(self) -> dict[str, Any]:
        if self._order is None or (self._has_loaded and self._home is None):
            return {}
        if _is_unordered(self.loader):
            return {_FIRST: "unknown"}
        # A stream's later batches may be augmented otherwise, and still have the same samples.
        if self._home is None or self._order.last is None:
            return dict(self._order.start)
        number, last = self._order.last
        return self._order.start | {_LAST: (self._order.passed_over + number, _digest([last]))}

    def load_between_passes(self, state: Any) -> None:
        """Give a stateful loader what outlasts a pass, such as a stream's cursor."""
        if not loaders.is_loader(self.loader):
            self.loader.load_state_dict(state)
        elif isinstance(self.loader.dataset, IterableDataset) and rng.stateful(self.loader.dataset):
            self.loader.load_state_dict(state)
            # This one goes on with the pass that has ended.
            with torch.random.fork_rng(devices=()):
                iter(self.loader)
            self._forget_state()

    def _forget_state(self) -> None:
        """A stream of Hugging Face's datasets would begin each later pass where its loaded state says."""
        if hasattr(self.loader.dataset, "_starting_state_dict"):
            # Persistent workers have their own copy of it.
            self.loader.dataset._starting_state_dict = self.loader._iterator = None

    def go_on(self, earlier: Earlier) -> None:
        """In the next pass."""
        self._earlier = earlier

    def _standing_in(self) -> contextlib.AbstractContextManager[None]:
        """Only while the loader reaches for its sampler, so that the script always finds its own there."""
        if self._home is None or self._order is None:
            return contextlib.nullcontext()
        self._order.source = self.sampler
        # With persistent workers, a loader keeps its iterator.
        if self.batching is self.loader and self.loader._iterator is not None:
            self.loader._iterator._index_sampler = self._order
        return replacing(*self._home, self._order)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_idle:
            return self
        if self._has_loaded:
            self._forget_state()
        self._has_loaded = loaders.is_loader(self.loader) and self.loader.next_iter_state is not None
        if self._order is not None:
            self._order.earlier, self._earlier = self._earlier, None
        with self._standing_in():
            self._batches, self._taken = iter(self.loader if self._home or self._order is None else self._order), 0
        return self

    def __next__(self) -> Any:
        if self._taken:
            batch = next(self._batches)
        else:
            with self._standing_in():
                batch = next(self._batches)
        self._taken += 1
        return batch
