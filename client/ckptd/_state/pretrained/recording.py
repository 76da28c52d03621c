"""Runs `save_pretrained`, and keeps what it wrote as a zip archive in a tensor.

The archive has the small files as they are. In place of the weights' files it has a recipe for them.
"""

import gc
import io
import json
import os
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from ..._log import log
from ..objects import fsdp1, members
from ..objects.modules import local_state_dict, unwrapped
from ..tree.layout import loaded_class
from . import fingerprint, recipe
from .tracer import Tracer, Untraceable
from .twin import Twin
from .writers import Writers

# The archive's own members begin with this.
OWN = ".ckptd/"
RECIPE = OWN + "recipe.json"
# A tensor of this size has chunks of its own, and the store takes a chunk only once.
_OWN_CHUNKS = 256 << 10
# A smaller archive costs less to upload each time than to pad.
_WORTH_PADDING = 16 << 10


@dataclass
class Recording:
    """What one call of `save_pretrained` wrote, less the weights."""

    # By path. That of an empty folder ends in a slash.
    files: dict[str, bytes] = field(default_factory=dict)
    # For whoever exports it.
    notes: list[str] = field(default_factory=list)
    # What it was made of, or `None` if it holds for one save only.
    _fingerprint: Any = None
    # The tensors in it that are not in the state dict: where the model has each, and its values.
    _constants: list[tuple[Any, Any, torch.Tensor]] = field(default_factory=list)

    @cached_property
    def archive(self) -> torch.Tensor:
        """The same bytes for the same files, in any launch."""
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, content in sorted(self.files.items()):
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
            archive.comment = json.dumps(self.notes).encode()
        # An archive is read from its end.
        padded = data.getvalue().rjust(_OWN_CHUNKS if data.tell() > _WORTH_PADDING else 0, b"\0")
        return torch.frombuffer(bytearray(padded), dtype=torch.uint8)

    def write(self, folder: str | os.PathLike[str]) -> None:
        os.makedirs(folder, exist_ok=True)
        for name, content in self.files.items():
            if not name.startswith(OWN):
                os.makedirs(os.path.join(folder, os.path.dirname(name)), exist_ok=True)
                if not name.endswith("/"):
                    Path(folder, name).write_bytes(content)

    def is_current(self, now: Any) -> bool:
        """Whether `save_pretrained` would write the same again, given its owner's fingerprint `now`."""
        if now is None or now != self._fingerprint:
            return False
        try:
            return all(torch.equal(container[key].cpu(), values) for container, key, values in self._constants)
        except (LookupError, AttributeError):
            return False


_lock = threading.RLock()
# By the id of a model or a tokenizer, for as long as that lives.
_last: dict[int, Recording] = {}


def _reason(error: Exception) -> str:
    said = " ".join(str(error).split())[:300].rstrip(".")
    return said if isinstance(error, Untraceable) else f"raised {type(error).__name__}: {said}"


def _files_in(folder: Path, but: Collection[Path] = ()) -> dict[str, bytes]:
    found = {}
    for path in folder.resolve().rglob("*"):
        name = path.relative_to(folder.resolve()).as_posix()
        if path.is_dir() and not any(path.iterdir()):
            found[name + "/"] = b""
        elif path.is_file() and path not in but:
            found[name] = path.read_bytes()
    return found


def _fingerprint(take: Callable[[Any], Any], owner: Any) -> Any:
    try:
        return take(owner)
    except Exception:
        log.debug("it can't be told whether the files have changed, so they are written anew", exc_info=True)
        return None


def _kept(owner: Any, now: Any, record: Callable[[], Recording]) -> Recording:
    with _lock:
        if (last := _last.get(id(owner))) is None:
            weakref.finalize(owner, _last.pop, id(owner), None)
        if last is None or not last.is_current(now):
            log.debug("recording what the save_pretrained of a %s writes", type(owner).__name__)
            _last[id(owner)] = made = record()
            for note in made.notes:
                if last is None or note not in last.notes:
                    log.warning("an export will say that %s", note)
        return _last[id(owner)]


def record_tokenizer(tokenizer: Any) -> Recording | None:
    """Of a tokenizer or a processor, as it is now. It is saved again only once it has changed."""
    if tokenizer is None:
        return None

    def record() -> Recording:
        with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
            try:
                type(tokenizer).save_pretrained(tokenizer, folder)
            except Exception as error:
                return Recording({}, [f"it lacks the tokenizer, whose save_pretrained {_reason(error)}."], now)
            return Recording(_files_in(Path(folder)), [], _fingerprint(fingerprint.of_tokenizer, tokenizer))

    return _kept(tokenizer, now := _fingerprint(fingerprint.of_tokenizer, tokenizer), record)


def record_model(model: Any) -> Recording | None:
    """Of a model as it is now, or `None` if it has no `save_pretrained`. It may be wrapped or sharded.

    It makes no collective, and leaves the model as it was. None of this is worth failing a training run for, so a
    failure is recorded too.
    """
    inner = unwrapped(model)
    if not (hasattr(type(inner), "save_pretrained") and isinstance(inner, Module)):
        return None

    def record() -> Recording:
        try:
            has_grad = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(has_grad), torch.autocast("cpu", enabled=False):
                return _record(inner, now)
        except Exception as error:
            log.debug("save_pretrained failed", exc_info=True)
            note = f"the model's files can't be written, as its save_pretrained {_reason(error)}."
            return Recording({RECIPE: b"null"}, [note], now)

    return _kept(inner, now := _fingerprint(fingerprint.of_model, inner), record)


def _state_dict(model: Module) -> dict[str, Any]:
    if hasattr(next(members.parameters(model), None), "ds_id"):
        # Under ZeRO-3 only the parameters themselves know their shapes.
        return model.state_dict(keep_vars=True)
    if "_flat_param" in model._parameters:
        # Only the FSDP1 unit around it knows its parameters.
        kind = loaded_class(fsdp1.MODULE, "FullyShardedDataParallel")
        model = next(one for one in gc.get_objects() if issubclass(type(one), kind) and unwrapped(one) is model)
    return local_state_dict(model)


def _without_unfit_generation_configs(model: Module) -> list[str]:
    """transformers refuses to save one that contradicts itself, as many published ones do. The rest is still needed."""
    notes = set()
    for module in model.modules():
        if hasattr(config := vars(module).get("generation_config"), "save_pretrained"):
            with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
                try:
                    config.save_pretrained(folder)  # type: ignore[union-attr]
                except ValueError as error:
                    vars(config)["save_pretrained"] = lambda *args, **kwargs: None
                    if module is model:
                        notes.add(f"it lacks the generation config, whose save_pretrained {_reason(error)}.")
    return sorted(notes)


def _record(model: Module, now: Any) -> Recording:
    tracer = Tracer()
    twin = Twin(model, _state_dict(model), tracer)
    # Each name of the state dict, with the first one that has the same tensor.
    steps = {name: tracer.step_of(value) for name, value in twin.saved.items()}
    names = {name: name if step is None else tracer.steps[step]["saved"][0] for name, step in steps.items()}
    with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
        writers = Writers(tracer, Path(folder))
        with writers.in_place(), tracer.tracing():
            notes = _without_unfit_generation_configs(twin.model)
            type(twin.model).save_pretrained(twin.model, folder)
        files = _files_in(Path(folder), but=writers.left_out)
    references = [reference for file in writers.files.values() for reference in file["tensors"].values()]
    needed = {number for reference in references for number in recipe.needed_for(tracer.steps, reference)}
    for number in needed:
        if "constant" in tracer.steps[number]:
            files[f"{OWN}{number}"] = tracer.original(number).reshape(-1).view(torch.uint8).numpy().tobytes()
    kept = [step if number in needed else None for number, step in enumerate(tracer.steps)]
    files[RECIPE] = json.dumps({"names": names, "steps": kept, "files": writers.files}).encode()
    if any("saved" in tracer.steps[number] for number in tracer.read):
        return Recording(files, notes)
    constants = [(*twin.places[n], tracer.original(n).clone()) for n in tracer.read if n in twin.places]
    return Recording(files, notes, now, constants)
