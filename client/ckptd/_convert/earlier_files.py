"""The files in an export's folder that would make it open as another model."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

CONFIGS = "config.json", "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
# Any of these makes a tokenizer or a processor.
TOKENIZERS = "tokenizer_config.json", "processor_config.json", "preprocessor_config.json"
_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)
_OF_MODELS = *CONFIGS, "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
_OF_TOKENIZERS = (
    *TOKENIZERS,
    *("tokenizer.json", "tokenizer.model", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def of_model(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.name in _OF_MODELS or _WEIGHTS.fullmatch(path.name))


def model_card(folder: Path) -> list[Path]:
    """PEFT and sentence-transformers write one. Beside any other model, it is the user's."""
    is_written = any((folder / name).exists() for name in ("adapter_config.json", "modules.json"))
    return list(folder.glob("README.md")) if is_written else []


def of_tokenizer(folder: Path) -> list[Path]:
    return sorted(path for pattern in _OF_TOKENIZERS for path in folder.glob(pattern))


def _essence(config: Any) -> Any:
    """Without what differs between two exports of one model."""
    if isinstance(config, dict):
        return {key: _essence(value) for key, value in config.items() if key not in ("dtype", "transformers_version")}
    return sorted(map(repr, config)) if isinstance(config, list) else config


def has_another_model(folder: Path, configs: Collection[bytes]) -> bool:
    """Whether the folder has a config that is none of these."""
    try:
        theirs = [json.loads(path.read_bytes()) for name in CONFIGS if (path := folder / name).is_file()]
        ours = [_essence(json.loads(config)) for config in configs]
    except ValueError:
        return True
    return any(_essence(config) not in ours for config in theirs)
