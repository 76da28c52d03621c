"""Weights as safetensors, and in a folder all that the model's own `save_pretrained` would write."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from ckptd_common import text

from .._exceptions import UnsupportedValue
from .._state.restore.merged import name_below
from .._state.tree import casting, values
from .._state.tree.paths import show
from .._state.tree.saved import Cursor, Stored
from . import archives, earlier_files, safetensors_files
from .archives import Archive
from .outputs import plain_name, plain_path
from .replaying import Misfit, Replaying
from .safetensors_files import FileTensor
from .source import Source

_MODEL, _ADAPTER = "model.safetensors", "adapter_model.safetensors"
_CONFIG, _ADAPTER_CONFIG = earlier_files.CONFIGS
# By a key that tells which library wrote a config: the file beside it that may be cut into shards.
_SHARDED = {"transformers_version": _MODEL, "_diffusers_version": "diffusion_pytorch_model.safetensors"}
_ONLY_WEIGHTS = "To get the weights under the names that they have in memory, export to NAME.safetensors or NAME.pt."
_HOW_TO_SAVE = (
    "Copy the base model's files in, or have later checkpoints hold them: give the Trainer processing_class=, give "
    "Accelerate's attach() tokenizer=, or save ckptd.huggingface.serving_files(model, tokenizer) with the state."
)


def _leaves_below(source: Source, top: Cursor) -> dict[str, Cursor]:
    leaves: dict[str, Cursor] = {}
    for leaf in source.builder.leaves(top):
        if leaves.setdefault(name := name_below(top, leaf), leaf) is not leaf:
            raise ValueError(
                f"two tensors would both be called {name!r}. Export a narrower --key, or use --format torch."
            )
    return leaves


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {
        key: _with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict) and "model_type" in part
    }
    return config | parts | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}


def _as_json(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def _unrecorded_kind(names: list[str], *, has_config: bool, has_tokenizer: bool) -> str | None:
    """ckptd 0.2 recorded too little of these models. Only their weights' names tell them from others."""
    is_peft_model = not has_config and any(name.startswith(("base_model.model.", "prompt_encoder.")) for name in names)
    has_added_adapter = has_config and any(".base_layer." in name for name in names)
    if has_added_adapter or (is_peft_model and names[0].startswith("base_model.")):
        return "a model with PEFT adapters in it"
    if has_tokenizer and names[0].startswith(("0.model.", "0.auto_model.")):
        return "a SentenceTransformer"
    return None


class ModelFolder:
    def __init__(self, source: Source, shard_size: int, dtype: torch.dtype | None = None) -> None:
        self._source = source
        self._shard_size = shard_size
        self._dtype = dtype
        # What is to be written, by path in the folder.
        self._files: dict[str, bytes] = {}
        self._weights: dict[str, safetensors_files.Contents] = {}
        self._torch_files: dict[str, dict[str, FileTensor]] = {}
        # The weights' files whose readers know of shards.
        self._can_be_sharded = {_MODEL}
        # Models of transformers and PEFT do, and those of diffusers don't.
        self._needs_tokenizer = False

    def write_weights(self, top: Cursor, out: Path) -> None:
        """One file, with the names that they were saved under."""
        safetensors_files.write(self._source, self._as_saved(top), out)

    def _as_saved(self, top: Cursor, *, ties_once: bool = True) -> safetensors_files.Contents:
        leaves = _leaves_below(self._source, top)
        kept = casting.of_quantization(leaves)
        contents, others = safetensors_files.Contents({}, {"format": "pt"}, {}), []
        first_names: dict[Stored, str] = {}
        for name, leaf in leaves.items():
            if leaf.sample.is_made_of_parts:
                raise UnsupportedValue(
                    f"{show(leaf.path)} is quantized, or of another tensor subclass, which safetensors can't hold. "
                    "Use --format torch."
                )
            if leaf.sample.kind not in ("tensor", "parameter") or not (stored := self._source.one_value(leaf).stored):
                others.append(name)
            elif ties_once and (first := first_names.setdefault(stored, name)) != name:
                contents.ties[name] = first
            else:
                dtype = casting.target(stored.dtype, None if name in kept else self._dtype)
                contents.tensors[name] = FileTensor(stored, stored.shape, dtype)
        if not contents.tensors:
            raise ValueError(
                f"{show(top.path) or 'the checkpoint'} has no tensors. Choose another --key, or --format torch."
            )
        if others:
            self._source.notes.append(f"safetensors holds only tensors, so it lacks {text.listing(others)}.")
        return contents

    def write(self, top: Cursor, out: Path, *, as_trainer: bool = False) -> None:
        """`as_trainer` is for a folder that the Trainer must be able to resume from, even if nothing can serve it."""
        if out.suffix == safetensors_files.SUFFIX:
            self.write_weights(top, out)
            return
        source, is_main = self._source, top.path == ("model",)
        tokenizer = archives.of_tokenizer(source)
        try:
            is_recorded = self._plan_model(top, tokenizer)
        except UnsupportedValue as error:
            if not as_trainer:
                raise
            is_recorded = False
            source.notes.append(f"it can be resumed from, but not served: {error}")
        if as_trainer and not any(PurePosixPath(name).name in (_MODEL, _ADAPTER) for name in self._weights):
            # The Trainer calls save_pretrained only on models of transformers and PEFT.
            self._weights[_MODEL] = self._as_saved(top)
        if tokenizer and (is_main or self._needs_tokenizer):
            self._files |= {name: content for name, content in tokenizer.files.items() if name != _CONFIG}
            source.notes += tokenizer.notes
        # The small files first, so that a conflict in `out` is refused before the weights are read.
        self._write_small_files(out)
        has_tokenizer = self._replace_earlier_files(out, is_recorded)
        self._write_all_weights(out)
        if self._needs_tokenizer and not has_tokenizer:
            lacks = "tokenizer or chat template" if is_recorded or tokenizer else "tokenizer or generation config"
            source.notes.append(f"the checkpoint has no {lacks}. {_HOW_TO_SAVE}")

    def _plan_model(self, top: Cursor, tokenizer: Archive | None) -> bool:
        """Returns whether `save_pretrained` was recorded."""
        source, is_main = self._source, top.path == ("model",)
        own = archives.of_module(source, top)
        # That one describes the main model, and not another module that happens to have the same names.
        archive = own or (archives.of_main_model(source) if is_main else None)
        if is_main and source.root.child("adapter_config").exists:
            self._plan_adapters(top, archive or Archive())
        elif archive is None:
            self._plan_unrecorded(top, tokenizer if is_main else None)
        elif archive.recipe is None:
            raise UnsupportedValue(f"{' '.join(archive.notes)} {_ONLY_WEIGHTS}")
        else:
            with values.parsing("the recipe for the model's files"):
                self._plan_recorded(top, archive)
        if configs := [content for name, content in self._files.items() if name.endswith(_ADAPTER_CONFIG)]:
            with values.parsing(_ADAPTER_CONFIG):
                base = json.loads(configs[0]).get("base_model_name_or_path") or "its base model"
            self._needs_tokenizer = True
            source.notes.append(f"it is a PEFT adapter, without the weights of {base}.")
            if _ADAPTER_CONFIG not in self._files or configs[1:]:
                source.notes.append("each adapter that is not called 'default' is in a folder of its name.")
        return archive is not None

    def _plan_recorded(self, top: Cursor, archive: Archive) -> None:
        try:
            replaying = Replaying(self._source, archive, _leaves_below(self._source, top), self._dtype)
        except Misfit as misfit:
            raise UnsupportedValue(
                f"the weights in {show(top.path)} are not those of the model whose files were saved: {misfit}. "
                f"Save the model itself. {_ONLY_WEIGHTS}"
            ) from None
        self._files |= archive.files
        self._source.notes += archive.notes
        for name, file in archive.recipe["files"].items():
            entries = replaying.entries(file["tensors"])
            if file["format"] == "torch":
                self._torch_files[name] = entries
            else:
                self._weights[name] = safetensors_files.Contents(entries, dict(file["metadata"]), {})
        self._can_be_sharded.clear()
        for name, content in archive.files.items():
            if (path := PurePosixPath(name)).name == _CONFIG:
                config = json.loads(content)
                self._can_be_sharded |= {str(path.with_name(file)) for key, file in _SHARDED.items() if key in config}
                self._needs_tokenizer |= "model_type" in config
                if replaying.dtype and "model_type" in config:
                    self._files[name] = _as_json(_with_dtype(config, values.dtype_name(replaying.dtype)))

    def _plan_adapters(self, top: Cursor, archive: Archive) -> None:
        """The Trainer has saved each adapter's weights as PEFT names them in its file."""
        source, others = self._source, self._source.root.child("other_adapters")
        adapters = {source.get("adapter_name") or "default": (top, source.get("adapter_config"))}
        for name in others.child_keys():
            adapters[name] = others.child(name).child("weights"), source.value(others.child(name).child("config"))
        for name, (weights, config) in adapters.items():
            folder = "" if name == "default" else plain_name(name) + "/"
            self._files[folder + _ADAPTER_CONFIG] = config.encode()
            # PEFT looks for every name.
            self._weights[folder + _ADAPTER] = self._as_saved(weights, ties_once=False)
        self._files |= archive.files

    def _plan_unrecorded(self, top: Cursor, archive: Archive | None) -> None:
        """Weights that have no `save_pretrained`, or that ckptd 0.2 saved. transformers also reads their names."""
        contents = self._as_saved(top)
        with values.parsing("the model's config"):
            first = json.loads(archive.files.get(_CONFIG, "{}")) if archive else {}
            config = json.loads(top.sample.roles.get("module", {}).get("config", "{}")) or first
            # The one beside the weights is the later, but only the first knows where the model's code has gone.
            config |= {key: first[key] for key in first.keys() & {"auto_map"}}
        if kind := _unrecorded_kind(list(contents.tensors), has_config=bool(config), has_tokenizer=bool(archive)):
            raise UnsupportedValue(
                f"the checkpoint has {kind}, but not what its save_pretrained writes. "
                f"Restore it into such a model, and call that or save it again. {_ONLY_WEIGHTS}"
            )
        self._weights[_MODEL] = contents
        if config:
            kept = casting.of_quantization(_leaves_below(self._source, top))
            dtypes = (entry.dtype for name, entry in contents.tensors.items() if name not in kept)
            # The first parameter's, as in `save_pretrained`.
            if dtype := next((values.dtype_name(d) for d in dtypes if d.is_floating_point and d.itemsize > 1), None):
                config = _with_dtype(config, dtype) | {"dtype": dtype}
            self._files[_CONFIG], self._needs_tokenizer = _as_json(config), True

    def _write_small_files(self, out: Path) -> None:
        for name, content in self._files.items():
            if name.endswith("/"):
                self._source.outputs.add_folder(out / plain_path(name))
            else:
                self._source.outputs.copy(content, out / plain_path(name))

    def _replace_earlier_files(self, out: Path, is_recorded: bool) -> bool:
        """Returns whether the folder will have a tokenizer."""
        outputs, names = self._source.outputs, [*self._weights, *self._torch_files]
        folders = {out, *(out / plain_path(name).parent for name in names)}
        earlier = [path for folder in sorted(folders) for path in earlier_files.of_model(folder)]
        has_tokenizer = any(name.endswith(earlier_files.TOKENIZERS) for name in self._files)
        # What the checkpoint lacks may have been copied in for this very model.
        configs = [self._files[name] for name in earlier_files.CONFIGS if name in self._files]
        is_another = earlier_files.has_another_model(out, configs)
        if has_tokenizer or is_another:
            earlier += earlier_files.of_tokenizer(out)
        if is_recorded or is_another:
            earlier += out.glob(earlier_files.GENERATION_CONFIG)
        if is_another:
            earlier += earlier_files.model_card(out)
        for path in earlier:
            if path not in outputs.paths:
                outputs.replace(path)
        return has_tokenizer or any((out / n).exists() and out / n not in earlier for n in earlier_files.TOKENIZERS)

    def _write_all_weights(self, out: Path) -> None:
        for name, contents in self._weights.items():
            limit = self._shard_size if name in self._can_be_sharded else None
            safetensors_files.write(self._source, contents, out / plain_path(name), limit)
        for name, entries in self._torch_files.items():
            tensors = {key: entry.whole(self._source, key) for key, entry in entries.items()}
            self._source.write_torch(out / plain_path(name), tensors)
