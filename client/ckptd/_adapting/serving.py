"""What a model's and a tokenizer's own `save_pretrained` write, less the weights."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._patching import replacing
from .._state.pretrained.recording import record_model, record_tokenizer


class Serving:
    """Those files as they are at each call. The model may be wrapped or sharded."""

    # The top-level key that it adds to a state.
    KEY = "serving_files"

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise TypeError(f"tokenizer must have save_pretrained(), which a {type(tokenizer).__name__} lacks.")
        is_engine = isinstance(model, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))
        self._model, self._tokenizer = model.module if is_engine else model, tokenizer

    def state(self) -> dict[str, Any]:
        """To add to each save. Every rank calls it, and it is empty except on rank 0."""
        is_first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        return {self.KEY: archives} if is_first and (archives := self.state_dict()) else {}

    def state_dict(self) -> dict[str, Any]:
        found = {"model": record_model(self._model), "tokenizer": record_tokenizer(self._tokenizer)}
        return {key: recording.archive for key, recording in found.items() if recording}

    def load_state_dict(self, saved: Any) -> None:
        """Only an export reads them."""

    @contextlib.contextmanager
    def without_weights(self) -> Iterator[None]:
        """In this block, the model's and the tokenizer's `save_pretrained` write only their small files."""
        with contextlib.ExitStack() as stack:
            for owner, record in (self._model, record_model), (self._tokenizer, record_tokenizer):
                if hasattr(owner, "save_pretrained"):
                    stack.enter_context(replacing(owner, "save_pretrained", functools.partial(_write, record, owner)))
            yield


def _write(record: Any, owner: Any, /, folder: Any, *_: Any, is_main_process: bool = True, **__: Any) -> None:
    if is_main_process and (recording := record(owner)):
        recording.write(folder)


def serving_files(model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """The tokenizer or processor, and the model's configs and code, for `ckptd export`.

    Call it once, on every rank, and add the result to each state that you save. Each save takes them as they are then.
    """
    serving = Serving(model, tokenizer)
    return {Serving.KEY: serving} if serving.state() else {}
