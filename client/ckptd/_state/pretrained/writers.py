"""Takes the place of the functions that write tensors to files, while `save_pretrained` runs on a twin."""

import contextlib
import functools
import logging
import os
import random
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist

from ..tree.values import Json
from .tracer import Tracer, Untraceable

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.\w+$)")
_at_work: list["Writers"] = []


@functools.lru_cache(maxsize=1)
def _names_of(functions: tuple[Any, ...], module_count: int) -> list[tuple[Any, str, Any]]:
    """Each module that has imported one of them by name. The search is repeated only after further imports."""
    wanted, found = set(map(id, functions)), []
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if not wanted.isdisjoint(map(id, list(names.values()))):
            found += [(names, name, value) for name, value in list(names.items()) if id(value) in wanted]
    return found


def _call(method: Callable[..., Any], real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A module that is first imported during a recording keeps this in place of the real function."""
    for writers in _at_work[-1:]:
        return method(writers, real, *args, **kwargs)
    return real(*args, **kwargs)


class Writers:
    """Notes which tensors go to which file. Each method that takes `real` stands in for that function."""

    def __init__(self, tracer: Tracer, folder: Path) -> None:
        self._tracer = tracer
        self._folder = folder.resolve()
        self._thread: int | None = None
        # By path in the folder: the format, any metadata, and a reference for each key.
        self.files: dict[str, Json] = {}
        # The empty files that stand for those in the folder, and the indexes of shards.
        self.left_out: set[Path] = set()

    @property
    def is_caller(self) -> bool:
        return threading.get_ident() == self._thread

    def _is_inside(self, path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and Path(path).resolve().is_relative_to(self._folder)

    def _note(self, path: Any, tensors: Mapping[str, Any], about: dict[str, Any]) -> None:
        if not self.is_caller:
            raise Untraceable("writes tensors from another thread")
        if odd := [key for key, value in tensors.items() if not isinstance(value, torch.Tensor)]:
            raise Untraceable(f"gives safetensors {odd[0]}, which is no tensor")
        (path := Path(path).resolve()).touch()
        # An export cuts its own shards.
        whole = path.with_name(_SHARD.sub("", path.name))
        self.left_out |= {path, whole.with_name(whole.name + ".index.json")}
        name = whole.relative_to(self._folder).as_posix()
        earlier = self.files[name]["tensors"] if whole != path and name in self.files else {}
        with self._tracer.paused():
            self.files[name] = about | {"tensors": earlier | {k: self._tracer.reference(v) for k, v in tensors.items()}}

    def save_file(self, real: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        if self._is_inside(filename):
            self._note(filename, tensors, {"format": "safetensors", "metadata": dict(metadata or {})})
        elif self.is_caller:
            with self._tracer.paused():
                real(self._tracer.with_values(tensors), filename, metadata)
        else:
            real(tensors, filename, metadata)

    def serialize_file(self, real: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Beneath a `save_file` that was kept under some other name. It would write the stand-ins' memory."""
        if self._is_inside(filename) or (self.is_caller and not self._tracer.is_paused):
            raise Untraceable(f"writes {Path(filename).name} in a way that ckptd can't trace")
        return real(tensors, filename, *args, **kwargs)

    def save(self, real: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return real(self._tracer.with_values(tensors) if self.is_caller else tensors, *args, **kwargs)

    def torch_save(self, real: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        is_flat = isinstance(obj, dict) and all(type(k) is str and isinstance(v, torch.Tensor) for k, v in obj.items())
        if is_flat and self._is_inside(f):
            self._note(f, obj, {"format": "torch"})
            return
        if self.is_caller:
            self._tracer.check_has_no_stand_ins(obj := self._tracer.with_values(obj))
        real(obj, f, *args, **kwargs)

    def unwrap_model(self, real: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """A twin has no wrappers. To look for one, transformers would import DeepSpeed, which takes seconds."""
        return model if self.is_caller else real(model, *args, **kwargs)

    def unless_caller(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        return None if self.is_caller else real(*args, **kwargs)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Other threads notice nothing. This one prints nothing, waits for no rank, and keeps its random numbers."""
        ours = _AS_IMPORTED | _replacements()
        with contextlib.ExitStack() as stack:
            _at_work.append(self)
            stack.callback(_at_work.pop)
            for names, name, real in _names_of(tuple(ours), len(sys.modules)):
                if names.get(name) is real:
                    stack.callback(names.__setitem__, name, real)
                    names[name] = functools.partial(_call, ours[real], real)
            stack.callback(setattr, logging.Logger, "handle", handle := logging.Logger.handle)
            logging.Logger.handle = lambda *args: self.unless_caller(handle, *args)  # type: ignore[method-assign]
            stack.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr, self)))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            stack.callback(setattr, self, "_thread", None)
            self._thread = threading.get_ident()
            yield


def _replacements() -> dict[Any, Callable[..., Any]]:
    """By the function that goes by each name now."""
    found = {
        safetensors.torch.save_file: Writers.save_file,
        safetensors.torch.save: Writers.save,
        getattr(safetensors.torch, "serialize_file", None): Writers.serialize_file,
        torch.save: Writers.torch_save,
        getattr(dist, "barrier", None): Writers.unless_caller,
        getattr(sys.modules.get("transformers.modeling_utils"), "unwrap_model", None): Writers.unwrap_model,
    }
    return {real: method for real, method in found.items() if real}  # type: ignore[misc]


# An adapter puts functions of its own under these names while it saves, and other modules still have the real ones.
_AS_IMPORTED = _replacements()


class _Muted:
    """A stream that drops a progress bar, which would tell of files that nobody gets."""

    def __init__(self, stream: Any, writers: Writers) -> None:
        self._stream, self._writers = stream, writers

    def write(self, text: str) -> Any:
        return len(text) if self._writers.is_caller else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
