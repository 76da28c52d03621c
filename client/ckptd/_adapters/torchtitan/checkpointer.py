"""TorchTitan's own manager, saving to a run. It still reads files as that one does."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components import checkpointer as stock
from torchtitan.tools import filesystem

from ckptd import Checkpointer, CkptdError, NotFound, StateMismatch
from ckptd.adapter import Connector, check_hooks

from . import states
from .states import MODEL, OPTIMIZER

_TESTED = "0.3"
_ALIAS_PREFIX = "step-"
# The alias of every save that training can go on from.
_RESUMABLE = "resumable"
# Under this key rank 0 describes the checkpoint.
_ABOUT = "torchtitan"
# Begins an initial_load_path that names another run's checkpoint.
_SCHEME = "ckptd://"
# What a subclass may override, beside the methods below.
_CALLED = "Config", "close", "maybe_wait_for_saving", "_should_save", "_close"
_Stock: Any = stock.CheckpointManager
_StockConfig: Any = _Stock.Config


def _refuse_overrides(manager: type) -> None:
    """TorchTitan's own saving and loading don't run for a run's checkpoints, so neither would changes to them."""
    for cls in (cls for cls in manager.__mro__ if cls not in CheckpointManager.__mro__):
        is_before = manager.__mro__.index(cls) < manager.__mro__.index(CheckpointManager)
        for name in (name for name in vars(cls) if callable(getattr(_Stock, name, None)) and name[:2] != "__"):
            if name not in _CALLED and not (is_before and name in vars(CheckpointManager)):
                raise CkptdError(
                    f"{cls.__name__} overrides {name}, which ckptd's CheckpointManager does not call. Put what it "
                    "saves into the manager's `states`, or override save() and load()."
                )


class CheckpointManager(_Stock):
    """Put its `Config` in the place of TorchTitan's. `checkpointer` is the `ckptd.Checkpointer` that it makes."""

    @dataclass(kw_only=True, slots=True)
    class Config(_StockConfig):
        run: str = ""
        """The name of this job's history in the store. Required."""
        store: str | None = None
        """A folder or a bucket's URL. By default, CKPTD_STORE."""
        address: str | None = None
        """A running sidecar. By default CKPTD_ADDRESS, or else an embedded one."""
        overlap: bool = True
        """Whether to copy beside the next forward and backward pass."""
        persist_every: str | None = None
        """Flush only one save in this time, such as 10m."""
        replicas: int = 0
        """How many other nodes keep a copy of a buffered shard."""
        keep_every: int | None = None
        """Also keep the checkpoints of steps that are multiples of this."""
        compress: bool = False
        """Whether to compress what is stored."""
        allow_pickle: bool = False
        """Whether to admit objects whose loading runs code."""
        skip_unhealthy: bool = False
        """Whether to resume from the newest healthy checkpoint, if the latest is suspect."""
        timeout: str = "10m"
        """For every wait."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        check_hooks("torchtitan", _TESTED, _Stock, "_should_save", "_save_last_step", "_close")
        _refuse_overrides(type(self))
        # TorchTitan 0.4 has no such switch, and makes no manager instead.
        self._is_on: bool = getattr(config, "enable", True)
        if self._is_on:
            if not config.run:
                raise ValueError('ckptd\'s CheckpointManager needs the name of a run, such as Config(run="llama3-8b").')
            options = {name: getattr(config, name) for name in CheckpointManager.Config.__annotations__}
            # Alone, that rule would delete what TorchTitan keeps.
            options["keep_every"] = config.keep_every if config.keep_latest_k else None
            self.checkpointer = Checkpointer(**options)
            self._connector = Connector(self.checkpointer)
            self._connector.keep_newest(config.keep_latest_k or None, _ALIAS_PREFIX)
        super().__init__(config, **kwargs)

    def _choose(self, step: int) -> str | None:
        if step != -1:
            return f"{_ALIAS_PREFIX}{step}" if self._connector.look_up(f"{_ALIAS_PREFIX}{step}") else None
        if (latest := self._connector.look_up("latest")) is None:
            return None
        # Where it can be, the ref is "latest", as only that falls back from damage.
        return _RESUMABLE if _RESUMABLE not in latest.aliases and self._connector.look_up(_RESUMABLE) else "latest"

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """The run's checkpoint. A run without one starts as TorchTitan would: from its folder, or the initial path."""
        if not self._is_on:
            return False
        if (ref := self._choose(step)) is not None:
            self._restore(ref, None, model_only=False)
            loaded = True
        else:
            loaded = self._load_from_elsewhere(step)
            if self._connector.look_up("latest"):
                self._connector.go_back(None)
            else:
                self._connector.find().resume()
        if not self.load_only:
            # The container's own state_dict() would take a step, if it has no state yet.
            optimizers = list(self.states[OPTIMIZER].optimizers)
            self._connector.prepare({MODEL: states.weights(self.states), OPTIMIZER: optimizers})
        return loaded

    def _load_from_elsewhere(self, step: int) -> bool:
        if step != -1 and not filesystem.isdir(self._create_checkpoint_id(step)):
            run = self._connector.run
            raise NotFound(f"neither run {run!r} nor {self.folder} has step {step}. `ckptd ls {run}` lists the run's.")
        path: str = self.initial_load_path or ""
        if not path.startswith(_SCHEME) or self._find_load_step() != -1:
            return bool(super().load(step))
        run, _, ref = path.removeprefix(_SCHEME).partition("/")
        self._restore(ref.strip("/") or "latest", run, model_only=self.initial_load_model_only)
        return True

    def _restore(self, ref: str, run: str | None, *, model_only: bool) -> None:
        described: dict[str, Any] = {_ABOUT: None}
        if (found := self._connector.read(described, ref, run=run, quiet=True).checkpoint) is None:
            raise NotFound(f"run {run or self._connector.run!r} has no checkpoints.")
        about = described[_ABOUT]
        # Step 0 is a seed.
        model_only = model_only or (found.step == 0 and run is None)
        if about["model_only"] and not (model_only or self.load_only):
            raise StateMismatch(
                f"step {found.step} has the model alone, so training can't go on from it. To start from its weights, "
                f'name a new run and set initial_load_path="{_SCHEME}{run or self._connector.run}/{found.step}".'
            )
        if model_only or about["model_only"]:
            dtype = getattr(torch, about["dtype"]) if about["dtype"] else None
            state = {MODEL: states.place_for(states.weights(self.states, dtype))}
        else:
            state = states.to_fill(self.states, self.exclude_from_loading)
        try:
            read = self._connector.read(state, ref, run=run)
        except StateMismatch as error:
            raise StateMismatch(
                f"{error} In TorchTitan, exclude_from_loading takes the place of skip. With another number of data "
                'ranks, it must have "dataloader".'
            ) from None
        states.apply(self.states, state)
        if run is None:
            read.resume()

    @torch.no_grad()
    def save(self, curr_step: int, last_step: bool = False) -> bool:
        if not (self._is_on and self._should_save(curr_step, last_step)):
            return False
        self._connector.check_can_save("Leave create_seed_checkpoint out")
        model_only = last_step and self.last_save_model_only
        state = states.to_save(self.states, self.export_dtype if model_only else None)
        if dist.get_rank() == 0:
            dtype = str(self.export_dtype).removeprefix("torch.") if model_only else None
            state[_ABOUT] = {"model_only": model_only, "dtype": dtype}
        name, is_exempt = f"{_ALIAS_PREFIX}{curr_step}", getattr(self, "purge_exempt", None)
        self.checkpointer.save(
            curr_step,
            state,
            tags=[f"kept-{curr_step}"] if is_exempt and is_exempt(curr_step) else [],
            aliases=[name, *[_RESUMABLE] * (curr_step == 0 or not model_only)],
        )
        self._put_aside(curr_step)
        if last_step:
            self._connector.finish()
            if self.last_save_in_hf:
                # Rank 0 has put the earlier files aside.
                dist.barrier()
                self._save_last_step(curr_step)
        return True

    def _put_aside(self, step: int) -> None:
        """Files that TorchTitan would have overwritten must not pass for this save's."""
        if dist.get_rank() == 0 and os.path.isdir(stale := self._create_checkpoint_id(step)):
            # TorchTitan takes any name with step-N in it for a checkpoint.
            os.renames(stale, os.path.join(self.folder, ".replaced-by-ckptd", f"{step}-{os.urandom(4).hex()}"))

    def maybe_wait_for_staging(self) -> None:
        """The trainer calls it before each step of the optimizer, which waits for the copy by itself."""

    def close(self) -> None:
        super().close()
        # While an error is on its way up, that comes first, and the exit hook does what can be done.
        if self._is_on and sys.exc_info()[0] is None:
            self.checkpointer.close()

    def __del__(self) -> None:
        """The collector is no place to wait for a flush. The script's end does that."""
