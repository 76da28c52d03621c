"""Gives a transformers model's weights the names and forms that they have in memory.

For many models, such as Mixtral, those differ from the files'. Only `from_pretrained` knows how, so it is run.
"""

import collections
import contextlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ckptd_common import text

from .torch_files import UnfitFile
from .weight_files import WeightFiles

# The config may name kernels on the Hub, which are code.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


def as_in_memory(weights: dict[str, Any], folder: Path, config: dict[str, Any], files: WeightFiles) -> dict[str, Any]:
    """`weights` are those in the folder's files. They stay as they are for a model that is not transformers' own."""
    if importlib.util.find_spec("transformers") is None:
        files.notes.append(
            "transformers is not installed, so the weights have the keys of the files. Some models have others."
        )
        return weights
    import transformers

    name = str((config.get("architectures") or [""])[0])
    cls = getattr(transformers, name, None) if name else None
    if getattr(getattr(cls, "config_class", None), "model_type", None) != config["model_type"]:
        return weights
    for extra in getattr(cls.config_class, "extra_files", ()):  # type: ignore[union-attr]
        weights |= files.read(folder / extra) if (folder / extra).is_file() else {}
    try:
        with _quietly_offline():
            return _converted(cls, config, weights, files.notes)
    except Exception as error:
        raise UnfitFile(
            f"transformers could not tell what {name} makes of the weights in {folder}: {error!s:.300} Load it with "
            "from_pretrained and save that model with a Checkpointer, or name the weights' file to take it as it is."
        ) from error


@contextlib.contextmanager
def _quietly_offline() -> Iterator[None]:
    from huggingface_hub import constants
    from transformers.utils import logging

    offline, verbosity, bars = constants.HF_HUB_OFFLINE, logging.get_verbosity(), logging.is_progress_bar_enabled()
    constants.HF_HUB_OFFLINE = True
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = offline
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _converted(cls: Any, settings: dict[str, Any], weights: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    config = cls.config_class.from_dict(settings, **_PLAIN)
    with torch.device("meta"):
        empty = cls(config)
    rules = get_model_conversion_mapping(empty)
    # These may change a tensor's values and keep its name.
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    is_reshaped = any(rule.rename_source_key(key)[1] for rule in converters for key in weights)
    unknown = weights.keys() - empty.state_dict().keys()
    if settings.get("quantization_config"):
        # Loading it may need a GPU, or make floats of the weights.
        if is_reshaped or any(rule.rename_source_key(key)[0] != key for rule in rules for key in unknown):
            raise ValueError("they are quantized, and have other names in memory.")
        return weights
    if not (is_reshaped or unknown):
        return weights

    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in weights.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    model, report = cls.from_pretrained(
        None,
        config=config,
        state_dict=dict(weights),
        dtype=sizes.most_common(1)[0][0],
        output_loading_info=True,
        **_PLAIN,
    )
    # What the files lack has been given random values.
    found = {key: tensor for key, tensor in model.state_dict().items() if key not in report["missing_keys"]}
    for key in found.keys() & weights.keys():
        # It keeps the dtype that it has in the file, as in any other import.
        if found[key].dtype != weights[key].dtype and torch.equal(found[key], weights[key].to(found[key].dtype)):
            found[key] = weights[key]
    if found.keys() - weights.keys() or is_reshaped:
        notes.append(f"the weights have the keys that {cls.__name__} has in memory, which are not those of the files.")
    # The report is silent on those that the class expects to find, such as the layers that predict further tokens.
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if left := {*report["unexpected_keys"], *(key for key in unknown for rule in ignored if re.search(rule, key))}:
        notes.append(f"it leaves out {text.listing(sorted(left))}, which {cls.__name__} has no place for.")
    if report["missing_keys"]:
        notes.append(f"the files lack {text.listing(sorted(report['missing_keys']))}, which {cls.__name__} has.")
    return found
