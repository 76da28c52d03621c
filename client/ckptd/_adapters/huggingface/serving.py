"""What a server needs beside the weights, as one value for a state."""

import io
import json
import logging
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

log = logging.getLogger("ckptd")

KEY = "serving_files"
# A tensor of this size has chunks of its own, and the store takes a chunk only once.
_LEAST_BYTES = 256 << 10


def _is_pretrained(model: Any) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def _write_config(model: Any, folder: str) -> None:
    config = json.loads(model.config.to_json_string())
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    # FSDP2 swaps in a subclass of its own.
    config["architectures"] = [next(cls.__name__ for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))]
    Path(folder, "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _renames_on_disk(model: Any) -> bool:
    from transformers.core_model_loading import revert_weight_conversion

    shapes = {name: getattr(tensor, "ds_shape", tensor.shape) for name, tensor in model.named_parameters()}
    stand_ins = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return bool(revert_weight_conversion(model, stand_ins).keys() != shapes.keys())


def _write(model: Any, tokenizer: Any, folder: str) -> list[str]:
    """Returns notes for the export. None of this is worth failing a training run for."""
    notes, writers = [], {}
    if tokenizer is not None:
        writers["tokenizer"] = lambda folder: type(tokenizer).save_pretrained(tokenizer, folder)
    if _is_pretrained(model):
        writers["config"] = lambda folder: _write_config(model, folder)
        if model.can_generate():
            writers["generation config"] = model.generation_config.save_pretrained
        try:
            if _renames_on_disk(model):
                notes.append(
                    "the weights have the names that transformers gives them in memory, and not those of this "
                    "model's published files. For another server, open it with from_pretrained and save_pretrained."
                )
        except Exception as error:
            log.debug("could not tell whether transformers renames the weights: %s", error)
    for what, write in writers.items():
        try:
            write(folder)
        except Exception as error:
            notes.append(f"it lacks the {what}, which could not be saved: {' '.join(str(error).split()):.300}")
            log.warning("an export will have a note that %s", notes[-1])
    return notes


def _archive(folder: str, notes: list[str]) -> bytes:
    """The same bytes for the same files, in any launch."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for file in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
            archive.writestr(zipfile.ZipInfo(os.path.relpath(file, folder)), file.read_bytes(), zipfile.ZIP_DEFLATED)
        archive.comment = json.dumps(notes).encode()
    # An archive is read from its end.
    return data.getvalue().rjust(_LEAST_BYTES, b"\0")


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have save_pretrained(), which a {type(tokenizer).__name__} lacks.")


def serving_files(model: Any = None, tokenizer: Any = None) -> dict[str, torch.Tensor]:
    """The model's configs and code, and the tokenizer or processor with its chat template, for `ckptd export`.

    Call it once, on every rank, and add the result to each state that you save. Only two flushes upload it.
    """
    check_tokenizer(tokenizer)
    while not _is_pretrained(model) and (inner := _wrapped(model)) is not None:
        model = inner
    if (dist.is_available() and dist.is_initialized() and dist.get_rank() != 0) or not (
        _is_pretrained(model) or tokenizer is not None
    ):
        return {}
    with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
        archive = _archive(folder, _write(model, tokenizer, folder))
    return {KEY: torch.frombuffer(bytearray(archive), dtype=torch.uint8)}


class Serving:
    """What a model's and a tokenizer's own `save_pretrained` write, less the weights, as of each call."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        check_tokenizer(tokenizer)
        while not hasattr(type(model), "save_pretrained") and (inner := _wrapped(model)) is not None:
            model = inner
        self._model, self._tokenizer = model, tokenizer

    def state(self) -> dict[str, Any]:
        """To add to each save. Every rank calls it, and it is empty except on rank 0."""
        return serving_files(self._model, self._tokenizer)

    def write_model(self, folder: str | os.PathLike[str]) -> None:
        """Write the files of `model.save_pretrained(folder)`, less the weights."""
        os.makedirs(folder, exist_ok=True)
        _write(self._model, None, os.fspath(folder))
        for name, config in getattr(self._model, "peft_config", {}).items():
            config.save_pretrained(os.path.join(folder, "" if name == "default" else name))

    def write_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        """Write the files of `tokenizer.save_pretrained(folder)`."""
        if self._tokenizer is not None:
            type(self._tokenizer).save_pretrained(self._tokenizer, os.fspath(folder))


def _wrapped(model: Any) -> Any:
    """What DDP, DeepSpeed, FSDP1 or torch.compile has wrapped."""
    parts = getattr(model, "_modules", {})
    return next((parts[name] for name in ("module", "_fsdp_wrapped_module", "_orig_mod") if name in parts), None)
