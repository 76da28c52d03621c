"""Finds the weights that `from_pretrained` would load from a folder.

That covers transformers, PEFT, diffusers and sentence-transformers, none of which has to be installed.
"""

import json
import re
from pathlib import Path
from typing import Any

from ckptd_common import text

from . import transformers_names
from .torch_files import UnfitFile
from .weight_files import WeightFiles, check_not_one_ranks, inside, is_shard

# Each library's names, in the order in which it looks for them.
_TRANSFORMERS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
_PEFT = ("adapter_model.safetensors", "adapter_model.bin")
_DIFFUSERS_LORA = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
# The modules of sentence-transformers that can't be loaded without a file of weights.
_WITH_WEIGHTS = {
    "CNN",
    "Dense",
    "LSTM",
    "LayerNorm",
    "SparseAutoEncoder",
    "StaticEmbedding",
    "WeightedLayerPooling",
    "WordEmbeddings",
}


def read(folder: Path, files: WeightFiles) -> Any:
    """`None` if the folder is not one of those libraries'."""
    if (folder / "model_index.json").is_file():
        return _read_pipeline(folder, files)
    if (folder / "modules.json").is_file():
        weights: dict[str, Any] = {}
        for module in json.loads((folder / "modules.json").read_bytes()):
            weights |= _read_module(inside(folder, module["path"]), module["name"], module["type"], files)
        return weights
    return _read_model(folder, files)


def _config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    found = json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}
    return found if isinstance(found, dict) else {}


def _read_pipeline(folder: Path, files: WeightFiles) -> dict[str, Any]:
    """Each of a diffusers pipeline's models under its name."""
    models = {}
    for name, entry in _config(folder, "model_index.json").items():
        if name.startswith("_") or not isinstance(entry, list) or None in entry[:2]:
            continue
        if not (part := inside(folder, name)).is_dir():
            raise UnfitFile(
                f"{folder} lacks {name}, which its model_index.json lists. Copy that in, or name one model's folder."
            )
        # A tokenizer or a scheduler has none.
        if (weights := _read_model(part, files)) is not None:
            models[name] = weights
    if not models:
        raise UnfitFile(f"{folder} has the model_index.json of a pipeline, but no weights. Copy or download it again.")
    return models


def _read_module(folder: Path, name: str, kind: str, files: WeightFiles) -> dict[str, Any]:
    """One module of a SentenceTransformer, under the keys that the whole has for it."""
    config = _config(folder, "router_config.json") or _config(folder)
    if config.keys() >= {"types", "structure"}:
        weights: dict[str, Any] = {}
        for route, parts in config["structure"].items():
            for at, part in enumerate(parts):
                place = f"{name}.sub_modules.{route}.{at}"
                weights |= _read_module(inside(folder, part), place, config["types"][part], files)
        return weights
    if (found := _read_model(folder, files)) is None:
        if (kind := kind.rpartition(".")[2]) in _WITH_WEIGHTS or kind.endswith("Transformer"):
            raise UnfitFile(f"{folder} lacks the weights of a {kind} module. Copy or download the model again.")
        return {}
    is_wrapped = "model_type" in config or (folder / "adapter_config.json").is_file()
    return {f"{name}.{'model.' * is_wrapped}{key}": value for key, value in found.items()}


def _read_model(folder: Path, files: WeightFiles) -> Any:
    config = _config(folder)
    # transformers looks for these first.
    for piece in sorted(folder.glob("shard-*.safetensors")):
        check_not_one_ranks(piece)
    names = _DIFFUSERS if "_class_name" in config else _TRANSFORMERS
    named = config.get("transformers_weights")
    model = inside(folder, named) if named else _find(folder, names if config else _TRANSFORMERS + _DIFFUSERS, files)
    adapter = _find(folder, _PEFT, files)
    if model and adapter and (folder / "adapter_config.json").is_file():
        raise UnfitFile(
            f"{folder} has both a model and an adapter for it. Name {model.name} or {adapter.name}, or load the "
            "folder with from_pretrained and save that model with a Checkpointer."
        )
    if model and "model_type" in config and "_class_name" not in config:
        return transformers_names.as_in_memory(files.read(model), folder, config, files)
    if adapter and not model:
        base = _config(folder, "adapter_config.json").get("base_model_name_or_path") or "its base model"
        files.notes.append(
            f"it is a PEFT adapter, without the weights of {base}. Give them to peft.set_peft_model_state_dict."
        )
    if found := model or adapter or _find(folder, _DIFFUSERS_LORA, files):
        return files.read(found)
    if "model_type" in config or "_class_name" in config or (folder / "adapter_config.json").is_file():
        others = sorted(path.name for path in folder.iterdir() if path.suffix not in (".json", ".md", ".txt"))
        raise UnfitFile(
            f"{folder} has a model's config, but lacks its weights, such as {names[0]} or {names[1]}. "
            + (f"To import something else, name it: there is {text.listing(others)}." if others else "Copy them in.")
        )
    return None


def _find(folder: Path, names: tuple[str, ...], files: WeightFiles) -> Path | None:
    """The first of `names` that is there. If none is, the same for the folder's only variant, such as fp16."""
    if found := next((folder / name for name in names if (folder / name).is_file()), None):
        return found
    variants: dict[str, Path] = {}
    for name in names:
        parts = name.split(".")
        # Versions of diffusers differ in where an index has the variant.
        places = [[*parts[:at], "([^.]+)", *parts[at:]] for at in range(1, len(parts))]
        for path in sorted(folder.glob(f"{parts[0]}.*")):
            for pattern in places:
                if (match := re.fullmatch(r"\.".join(pattern), path.name)) and not is_shard(path):
                    variants.setdefault(match[1], path)
    if len(variants) > 1:
        choices = text.listing([path.name for path in variants.values()])
        raise UnfitFile(f"{folder} has several variants of a model, and no {names[0]}: {choices}. Name one file.")
    for variant, path in variants.items():
        files.notes.append(f"{folder.name} has only the variant {variant}, so that is taken.")
        return path
    return None
