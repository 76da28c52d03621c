"""Stands in for the functions beneath one call of Accelerate's `save_state` or `load_state`."""

import contextlib
import functools
import os
import pickle
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves

from ckptd import RNG, Replicated, StateMismatch, UnsupportedValue
from ckptd.adapter import Agreed, Connector, Folders, LaidOut, Serving, Verbatim, beneath, replacing, reseed_after

from ..._log import log
from ..._state.objects.loaders import Place
from ..._state.objects.seeding import salt_of
from .folders import ABOUT, SHARDED
from .loaders import go_on, place_of
from .parts import AcceleratorParts, any_sharded, keyed

SAVERS = "save_fsdp_model", "save_fsdp_optimizer", "save_accelerator_state", "save_custom_state"
LOADERS = "load_fsdp_model", "load_fsdp_optimizer", "load_accelerator_state", "load_custom_state"
# Of the state, and neither Accelerate's nor DeepSpeed's.
_SHARED_KEYS = "hook_files", Serving.KEY, *Folders.KEYS


def weight_files(count: int, safe_serialization: bool) -> list[str]:
    name = "model{}.safetensors" if safe_serialization else "pytorch_model{}.bin"
    return [name.format(suffix) for suffix in keyed("", range(count))]


def load_file(file: Path, connector: Connector) -> Any:
    """For a file that may have come from a store."""
    try:
        return accelerate.utils.load(file, "cpu", weights_only=not connector.allow_pickle)
    except pickle.UnpicklingError as error:
        raise UnsupportedValue(f"loading {file} would run code. If you trust it, set allow_pickle.") from error


def _objects(schedulers: list[Any], scaler: Any) -> dict[str, Any]:
    return keyed("scheduler", schedulers) | ({} if scaler is None else {"scaler": scaler})


def _stateful(loaders: list[Any]) -> dict[str, Any]:
    named = keyed("dl_state_dict", loaders)
    return {key: loader for key, loader in named.items() if getattr(loader, "use_stateful_dataloader", False)}


class SaveCall:
    """Collects the state. Accelerate writes its small files all the same, and the bulk too if `writes_files`."""

    def __init__(self, parts: AcceleratorParts, folder: Path, writes_files: bool) -> None:
        self._parts, self._folder, self._writes_files = parts, folder, writes_files
        self.state: dict[str, Any] = {}
        # Patterns for the files that the state stands for.
        self.bulk: list[str] = [*SHARDED] if parts.is_fsdp or parts.is_deepspeed else []
        # What the hooks have left to save. For each, the number of the model whose own unchanged weights they are.
        self.weights: list[Any] = []
        self.sources: list[int | None] = []
        # By key, for the loaders that have a global position.
        self.places: dict[str, list[Any]] = {}
        self._taken: list[tuple[Any, Any, dict[str, Any]]] = []

    def run(self, save_state: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            enter, accelerator = stack.enter_context, self._parts.accelerator
            enter(beneath(accelerate.Accelerator, "get_state_dict", accelerator, self._take_weights))
            stand_ins: list[Any] = [self._shards, self._shards, self._most, self._registered]
            for name, own in zip(SAVERS, stand_ins, strict=True):
                enter(beneath(accelerate.accelerator, name, self._folder, own))
            for suffix, one in self._parts.engines.items():
                enter(replacing(one.engine, "save_checkpoint", self._engines_save(suffix, one)))
            return save_state()

    def _take_weights(self, stock: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        weights = stock(accelerator, model, *args, **kwargs)
        self._taken.append((model, weights, dict(weights or {})))
        return weights

    def _source(self, left: Any) -> int | None:
        for model, weights, were in self._taken:
            if left is weights and list(left) == list(were) and all(left[key] is were[key] for key in were):
                return next((number for number, one in enumerate(self._parts.models) if one is model), None)
        return None

    def _shards(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        if self._writes_files:
            stock(*args, **kwargs)

    def _engines_save(self, suffix: str, partitions: Any) -> Callable[..., None]:
        stock = partitions.engine.save_checkpoint

        def save(folder: Any, tag: str, **kwargs: Any) -> None:
            self._shards(stock, folder, tag, **kwargs)
            files, frozen = partitions.capture({"tag": tag}, **kwargs), not kwargs.get("exclude_frozen_parameters")
            self.state |= self._parts.weights.of(partitions.engine, f"model{suffix}", frozen=frozen) | files

        return save

    def _add(self, key: str, saved: Any) -> None:
        if self._parts.accelerator.is_main_process or any_sharded(tree_leaves(saved)):
            self.state[key] = Agreed(Verbatim(saved))

    def _note_place(self, key: str, one: Any, saved: Any) -> None:
        if place := place_of(one, saved):
            self.places[key] = list(place)

    def _most(self, stock: Any, folder: Any, weights: Any, optimizers: Any, *rest: Any, **options: Any) -> Any:
        schedulers, loaders, rank, step, scaler = rest
        self.weights, self.sources = weights, [self._source(left) for left in weights]
        self.bulk += weight_files(len(weights), options["safe_serialization"])
        self.bulk += [f"{key}.bin" for key in self._parts.optimizers]
        for key, one in _objects(schedulers, scaler).items():
            self._add(key, one.state_dict())
        for key, one in _stateful(loaders).items():
            self.state[key] = Verbatim(saved := one.state_dict())
            self._note_place(key, one, saved)
        self.state["rng"] = RNG()
        # Accelerate would have all ranks write a loader's one file at once.
        loaders = loaders if self._parts.accelerator.is_local_main_process else []
        bulk = (weights, optimizers) if self._writes_files else ([], [])
        return stock(folder, *bulk, schedulers, loaders, rank, step, scaler, **options)

    def _registered(self, stock: Any, registered: Any, folder: Any, number: int, **options: Any) -> None:
        self._add(key := f"custom_checkpoint_{number}", saved := registered.state_dict())
        self._note_place(key, registered, saved)
        # Such as an average of the model.
        if has_weights := any(isinstance(leaf, torch.Tensor) and leaf.dim() for leaf in tree_leaves(saved)):
            self.bulk.append(f"{key}.pkl")
        if self._writes_files or not has_weights:
            stock(types.SimpleNamespace(state_dict=lambda: saved), folder, number, **options)


class LoadCall:
    """Fills from the state all that Accelerate would read from its files, so none of those is unpickled."""

    def __init__(self, parts: AcceleratorParts, connector: Connector, laid_out: LaidOut, restart_loaders: bool) -> None:
        self._parts, self._connector, self._laid_out = parts, connector, laid_out
        self._restart_loaders, self._stack = restart_loaders, contextlib.ExitStack()
        self._step, self._about = laid_out.checkpoint.step, connector.peek(laid_out.ref, ABOUT)
        if self._about is None:
            raise StateMismatch(f"run {connector.run!r} has a checkpoint there that save_state() did not make.")
        if self._about["deepspeed"] != parts.is_deepspeed:
            raise StateMismatch(
                f"step {self._step} was saved with{'out' * parts.is_deepspeed} DeepSpeed, and can be resumed "
                "only so. For its weights alone, call ckpt.read({'model': model}) before prepare()."
            )
        if self._about["registered"] != len(parts.registered):
            raise StateMismatch(
                f"step {self._step} has {self._about['registered']} registered objects, and this Accelerator has "
                f"{len(parts.registered)}. Call register_for_checkpointing with the same ones first."
            )

    def run(self, load_state: Callable[[str], Any]) -> Any:
        parts, folder = self._parts, self._laid_out.folder
        with self._stack as stack:
            for name in LOADERS:
                own = self._most if name == "load_accelerator_state" else lambda *_, **__: None
                stack.enter_context(beneath(accelerate.accelerator, name, folder, own))
            # Hooks find a sharded model already loaded.
            if parts.is_fsdp:
                self._read(keyed("model", parts.models) | parts.optimizers, quiet=False)
            if engines := parts.engines:
                loaders, ref = keyed("dl_state_dict", parts.accelerator._dataloaders), self._laid_out.ref
                leaving = [*keyed("model", engines), *parts.registered, *loaders, *_SHARED_KEYS]
                found, state = parts.partitions.read(self._connector, ref, leaving=leaving, suffixes=list(engines))
                self._laid_out.check(found)

                def load(one: Any, folder: Any, tag: Any, **options: Any) -> Any:
                    return one.apply(found.checkpoint, state, **options)

                for one in engines.values():
                    stack.enter_context(replacing(one.engine, "load_checkpoint", functools.partial(load, one)))
            return load_state(str(folder))

    def _read(self, state: dict[str, Any], own: dict[str, Any] | None = None, *, quiet: bool) -> dict[str, Any]:
        """If another number of ranks saved `state`, all take the first one's. `own` is read as it is."""
        if self._laid_out.checkpoint.world_size != self._parts.accelerator.num_processes:
            state = {key: Replicated(value) for key, value in state.items()}
        state |= own or {}
        self._laid_out.check(self._connector.read(state, self._laid_out.ref, quiet=quiet, cast=True))
        return state

    def _most(self, stock: Any, folder: Any, models: Any, optimizers: Any, *rest: Any, **options: Any) -> Any:
        (schedulers, loaders, rank, scaler, *rest), parts = rest, self._parts  # type: ignore[assignment]
        is_resized = self._about["ranks"] != parts.accelerator.num_processes
        own: dict[str, Any] = {}
        if is_resized:
            reseed_after(self._laid_out.checkpoint)
        elif self._laid_out.checkpoint.world_size > 1:
            own["rng"] = RNG()
        elif rank == 0:
            # It saved alone, which must not pass for a resize.
            own["rng"] = Replicated(RNG())
        else:
            # Rank 0 saved alone, but the folder may have a file with this rank's generators.
            stock(folder, [], [], [], [], rank, None, *rest)
        saved = keyed("model", models[: self._about.get("models")])
        # A loader that was not stateful at the save starts its epoch again, as with files.
        places = parts.registered | {key: one for key, one in _stateful(loaders).items() if self._has(key)}
        state = ({} if options else saved) | (parts.optimizers if optimizers else {}) | _objects(schedulers, scaler)
        own |= dict.fromkeys(saved if options else ())
        read = self._read(state | ({} if is_resized else places), own, quiet=parts.is_fsdp or parts.is_deepspeed)
        for key, model in keyed("model", models).items():
            if key not in saved:
                _load_hooks_file(model, Path(folder), key, options)
            elif options:
                model.load_state_dict(read[key], **options)
        for key, one in places.items() if is_resized else ():
            self._read_if_it_fits(key, one)
        for key, one in (_objects(schedulers, scaler) | parts.registered).items():
            name = key + (".pkl" if key in parts.registered else ".pt" if key == "scaler" else ".bin")
            if name in self._laid_out.edited and (file := Path(folder, name)).exists():
                one.load_state_dict(load_file(file, self._connector))
        # Accelerate goes on to count the registered objects' files, and only some are there.
        files = [name for name in os.listdir(folder) if re.fullmatch(r"custom_checkpoint_\d+\.pkl", name)]
        self._stack.enter_context(replacing(parts.accelerator, "_custom_objects", files))
        return {"step": self._about["step"]}

    def _has(self, key: str) -> bool:
        with contextlib.suppress(StateMismatch):
            return bool(self._connector.read({key: Replicated(None)}, self._laid_out.ref, quiet=True))
        return False

    def _read_if_it_fits(self, key: str, one: Any) -> None:
        place = self._about.get("places", {}).get(key)
        if place and not self._restart_loaders and go_on(one, Place(*place), salt_of(self._laid_out.checkpoint.id)):
            return
        try:
            self._laid_out.check(self._connector.read({key: one}, self._laid_out.ref, quiet=True))
        except StateMismatch as error:
            if not self._restart_loaders:
                ranks, now = self._about["ranks"], self._parts.accelerator.num_processes
                raise StateMismatch(
                    f"step {self._step} was saved by {ranks} processes, and its {key} does not fit "
                    f"{now}: a place in the data would skip or repeat samples. Resume "
                    f"on {ranks}, or pass restart_loaders=True to load_state() to start the epoch's data again."
                ) from error
            log.info("the number of ranks has changed, so %s starts again", key)


def _load_hooks_file(model: Any, folder: Path, key: str, options: dict[str, Any]) -> None:
    """A hook has taken the weights off the list, and written them under Accelerate's name for them."""
    if (file := folder / f"{key}.safetensors").exists():
        safetensors.torch.load_model(model, file, **options)
    else:
        model.load_state_dict(accelerate.utils.load(folder / f"pytorch_{key}.bin", "cpu"), **options)
