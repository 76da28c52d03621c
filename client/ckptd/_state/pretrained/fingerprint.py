"""A value that stays equal for as long as `save_pretrained` would write the same, weights aside.

It is taken at every save, so the loops over a model's modules and tensors run in C.
"""

import enum
import itertools
import operator
import pathlib
from typing import Any

import torch
from torch.nn import Module

from .twin import STOCK_ATTRIBUTES, is_settings

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
# A vocabulary is known by its size. Tokenizers change theirs only by adding to it.
_VOCABULARY = 4096
# Tokenizers fill the first as they work, and write the second anew from their added tokens.
_NOT_SAVED = "cache", "added_tokens_decoder"
_LIBRARIES = "transformers", "peft", "diffusers", "sentence_transformers", "huggingface_hub"
_PARTS = operator.itemgetter("_modules"), operator.itemgetter("_parameters"), operator.itemgetter("_buffers")
_TRAITS, _ZERO_3_TRAITS = (operator.attrgetter(shape, "dtype", "requires_grad") for shape in ("shape", "ds_shape"))
_chain = itertools.chain.from_iterable


def _backend(tokenizer: Any) -> list[Any]:
    """Of a `tokenizers.Tokenizer`."""
    stages = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor, tokenizer.decoder
    added = tokenizer.get_added_tokens_decoder()
    return [
        [None if stage is None else stage.__getstate__() for stage in stages],
        dict(zip(added, map(repr, added.values()), strict=True)),
        (tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.truncation, tokenizer.padding),
    ]


def _settings(value: Any, seen: set[int], *, in_tokenizer: bool = False) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = value.values() if isinstance(value, dict) else value
        if in_tokenizer and len(value) > _VOCABULARY:
            return len(value)
        if _PLAIN.issuperset(map(type, items)):
            return dict(value) if isinstance(value, dict) else list(value)
        if id(value) in seen:
            return kind
        seen.add(id(value))
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        kept = ((key, item) for key, item in pairs if not (in_tokenizer and key in _NOT_SAVED))
        return {key: _settings(item, seen, in_tokenizer=in_tokenizer) for key, item in kept if not _is_code(item)}
    if isinstance(value, enum.Enum | pathlib.PurePath) or kind.__name__ == "AddedToken":
        return repr(value)
    if hasattr(kind, "get_added_tokens_decoder"):
        return _backend(value)
    if not isinstance(value, Module) and (is_settings(value) or hasattr(kind, "save_pretrained")):
        return kind, _settings(vars(value), seen, in_tokenizer=hasattr(kind, "convert_tokens_to_ids"))
    return kind


def _is_code(value: Any) -> bool:
    """Whether it is a function or a module. An adapter replaces methods on an instance while it saves."""
    return callable(value) and (isinstance(value, Module) or not hasattr(type(value), "save_pretrained"))


def of_tokenizer(tokenizer: Any) -> Any:
    return _settings(tokenizer, set())


def _writes_files(kind: type) -> bool:
    # The parts of a SentenceTransformer have `save`.
    return hasattr(kind, "save_pretrained") or hasattr(kind, "save")


def _values(dicts: list[Any]) -> list[Any]:
    return [value for value in _chain(map(operator.methodcaller("values"), filter(None, dicts))) if value is not None]


def of_model(model: Module) -> Any:
    """`None` if it has a `save_pretrained` of its own, which might write anything."""
    modules, level = [], [model]
    while level:
        modules += level
        level = _values(list(map(_PARTS[0], map(vars, level))))
    kinds, own = list(map(type, modules)), list(map(vars, modules))
    writers = set(filter(_writes_files, set(kinds)))
    methods = (kind.save_pretrained for kind in writers if hasattr(kind, "save_pretrained"))
    if any(getattr(method, "__module__", "").partition(".")[0] not in _LIBRARIES for method in methods):
        return None
    children, parameters, buffers = (list(filter(None, map(part, own))) for part in _PARTS)
    tensors = _values(parameters)
    found = [kinds, list(_chain(children + parameters + buffers)), len(set(map(id, tensors)))]
    # Under ZeRO-3 a parameter's own shape tells only whether it is gathered just now.
    traits = _ZERO_3_TRAITS if tensors and hasattr(tensors[0], "ds_shape") else _TRAITS
    found.append(list(map(traits, tensors)))
    # A buffer that is not saved may be a cache, which changes all the time.
    holders = (one for one in own if one["_buffers"])
    saved = (b for one in holders for k, b in one["_buffers"].items() if k not in one["_non_persistent_buffers_set"])
    found.append([buffer is not None and _TRAITS(buffer) for buffer in saved])
    seen: set[int] = set()
    for module in itertools.compress(modules, map(writers.__contains__, kinds)):
        attributes = {k: v for k, v in vars(module).items() if k not in STOCK_ATTRIBUTES and not _is_code(v)}
        if not hasattr(type(module), "save"):
            # These libraries keep their numbers in configs. One on the module is a counter, such as DeepSpeed's.
            attributes = {name: value for name, value in attributes.items() if type(value) not in (int, float)}
        found.append({name: _settings(value, seen) for name, value in attributes.items()})
        if hasattr(type(module), "peft_config"):
            found.append(_settings(module.peft_config, seen))
        elif attributes.get("_hf_peft_config_loaded"):
            found.append(list(module.active_adapters()))  # type: ignore[operator]
    return found
