"""Gives generators new seeds, for ranks that have no saved generators of their own."""

import random
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils._pytree import tree_leaves

from ..._models import Checkpoint
from . import devices
from .rng import RNG


def salt_of(checkpoint_id: str) -> int:
    return xxhash.xxh3_64_intdigest(checkpoint_id.encode())


def digest(state: Any, salt: int = 0) -> int:
    """Of a generator's state, in 64 bits."""
    found = xxhash.xxh3_64(seed=salt)
    for leaf in tree_leaves(state):
        is_array = isinstance(leaf, torch.Tensor | np.ndarray)
        found.update(np.asarray(leaf).tobytes() if is_array else f"{leaf!r},".encode())
    return found.intdigest()


def _seed_devices(kind: torch.device, salt: int) -> None:
    module = torch.get_device_module(kind)
    for number in {torch.accelerator.current_device_index(), *devices.in_use(kind)}:
        seed = digest(module.get_rng_state(number), salt)
        module.set_rng_state(torch.Generator(torch.device(kind.type, number)).manual_seed(seed).get_state(), number)


def _seed_numpy(generator: Any, salt: int) -> None:
    seed = digest(generator.get_state(legacy=False), salt)
    kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
    generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))


def reseed(generator: Any, salt: int, *, on_devices: bool = False) -> None:
    """Seed it from its present state and `salt`. So generators that are alike stay alike, and others stay apart.

    For an `RNG`, `on_devices` says whether the job uses the accelerators' generators.
    """
    if isinstance(generator, RNG):
        reseed(torch.default_generator, salt)
        random.seed(digest(random.getstate(), salt))
        _seed_numpy(np.random, salt)
        if on_devices and (kind := devices.accelerator()):
            _seed_devices(kind, salt)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(digest(generator.get_state(), salt))
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(digest(bits.state, salt)).state
    elif isinstance(generator, np.random.RandomState):
        _seed_numpy(generator, salt)
    else:
        generator.seed(digest(generator.getstate(), salt))


def reseed_after(checkpoint: Checkpoint) -> None:
    """Reseed the global generators, as a restore of this checkpoint's `RNG()` on another number of ranks does."""
    kind = devices.accelerator()
    is_in_use = kind is not None and getattr(torch.get_device_module(kind), "is_initialized", lambda: True)()
    reseed(RNG(), salt_of(checkpoint.id), on_devices=is_in_use)
