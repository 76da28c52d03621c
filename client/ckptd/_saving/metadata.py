"""Turns a save's metadata into plain JSON, as it is at the call."""

import argparse
import dataclasses
import datetime
import enum
import functools
import json
import math
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ckptd_common import hiding, text
from ckptd_common.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH
from ckptd_common.names import OWN_KEY

from .._models import Checkpoint
from .._state.tree.values import Json

# Under `OWN_KEY`: how many ranks the job had, if not all of them saved.
RANKS_KEY = "job_ranks"
# So that an ordinary word is never taken for a secret.
_SHORTEST_SECRET = 16
_TOO_LARGE = f"the metadata takes more than {text.size(MAX_METADATA_BYTES)} as JSON. Put large values in the state."


def _as_dict(value: Any) -> Any:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # That of TrainingArguments hides its tokens.
        if callable(to_dict := getattr(value, "to_dict", None)):
            return to_dict()
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value


class _Walk:
    def __init__(self) -> None:
        # Counted on the way, so that a huge value is refused before it has been copied.
        self._left = MAX_METADATA_BYTES
        # Most saves have no text that is long enough to need it.
        self._masker = functools.cache(lambda: hiding.masker(_SHORTEST_SECRET))

    def _charge(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(_TOO_LARGE)

    def _plain(self, value: Any, path: tuple[str, ...]) -> Json:
        if isinstance(value, enum.Enum):
            return self.value(value.value, path)
        if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
            value = value.item()
        if isinstance(value, os.PathLike | torch.dtype | torch.device | datetime.date | datetime.timedelta):
            value = str(value)
        if isinstance(value, str):
            self._charge(len(value))
            value = self._masker()(value) if len(value) >= _SHORTEST_SECRET else value
            # Half of a surrogate pair, as in a file name that is not UTF-8, can't be stored.
            return value.encode(errors="backslashreplace").decode()
        if isinstance(value, float) and not math.isfinite(value):
            return json.dumps(value)
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 1024):
            return value
        raise ValueError(
            f"{'/'.join(('metadata', *path))} is a {type(value).__name__}, which JSON can't hold. "
            "Turn it into text, or put it in the state."
        )

    def value(self, value: Any, path: tuple[str, ...]) -> Json:
        value = _as_dict(value)
        if not isinstance(value, Mapping | Sequence | set | frozenset) or isinstance(value, str | bytes | bytearray):
            return self._plain(value, path)
        if len(path) >= MAX_METADATA_DEPTH:
            raise ValueError(f"the metadata contains itself, or is nested more than {MAX_METADATA_DEPTH} deep.")
        self._charge(len(value))
        if not isinstance(value, Mapping):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return [self.value(item, (*path, str(at))) for at, item in enumerate(items)]
        made = {}
        for key, item in value.items():
            name = plain if isinstance(plain := self._plain(key, (*path, "a key")), str) else json.dumps(plain)
            if name in made:
                raise ValueError(f"{'/'.join(('metadata', *path))} has two keys that are both {name!r} in JSON.")
            made[name] = self.value(item, (*path, name))
        return made


def check_metadata(metadata: Any) -> dict[str, Json]:
    if metadata is None:
        return {}
    if not isinstance(given := _as_dict(metadata), Mapping):
        raise TypeError(f"metadata must be a dict, such as {{'config': config}}, not a {type(metadata).__name__}.")
    if OWN_KEY in given:
        # Another checkpoint's metadata may be passed on as it is.
        if not (isinstance(given[OWN_KEY], Mapping) and "versions" in given[OWN_KEY]):
            raise ValueError(f"the metadata's key {OWN_KEY!r} is for what ckptd records by itself. Choose another.")
        given = {key: value for key, value in given.items() if key != OWN_KEY}
    made: dict[str, Json] = _Walk().value(given, ())
    if size_of(made) > MAX_METADATA_BYTES:
        raise ValueError(_TOO_LARGE)
    return made


def job_size(checkpoint: Checkpoint) -> int:
    """How many ranks the job had that saved it. That is more than its `world_size` if one of them saved alone."""
    own = checkpoint.metadata.get(OWN_KEY)
    ranks = own.get(RANKS_KEY) if isinstance(own, Mapping) else None
    return ranks if type(ranks) is int else checkpoint.world_size


def spelt(metadata: Mapping[str, Json]) -> str:
    return json.dumps(metadata, ensure_ascii=False, separators=(",", ":")) if metadata else ""


def size_of(metadata: Mapping[str, Json]) -> int:
    return len(spelt(metadata).encode())
