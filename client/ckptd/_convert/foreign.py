"""Reads a torch file, safetensors, a Hugging Face folder or a DCP folder into a state.

No code from it runs unless that is allowed.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.utils._pytree import tree_leaves

from ckptd_common import text

from .._adapting import notes
from .._exceptions import CkptdError, UnsupportedValue
from .._state.tree import layout
from . import dcp_folder, pretrained
from .torch_files import UnfitFile
from .weight_files import WeightFiles, is_index, is_shard

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# Configs, tokenizers and model cards. Any other file that an import does not read is named.
_STATELESS_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".md", ".jinja", ".py", ".model", ".png", ".jpg", ".gif")


def read(path: Path, *, allow_pickle: bool, notes: list[str] | None = None) -> Any:
    """What the user should know about the result, such as which files were left out, is added to `notes`."""
    if not path.exists():
        raise ValueError(f"there is no file or folder {path}.")
    if path.name == ".metadata" or path.suffix == ".distcp":
        path = path.parent
    files = WeightFiles(allow_pickle)
    try:
        found = _read_folder(path, files) if path.is_dir() else files.read(path)
    except (CkptdError, UnfitFile):
        raise
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        raise ValueError(f"{path} {'lacks a part' if missing else 'cannot be read'}: {error}") from None
    except (Exception, CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        if isinstance(cause, UnsupportedValue | UnfitFile):
            raise cause from None
        said = str(cause).partition("\n")[0][:200] or type(cause).__name__
        raise ValueError(f"{path} is damaged or incomplete: {said}") from error
    if any(map(layout.is_dtensor, tree_leaves(found))):
        raise ValueError(f"{path} has only one rank's shards of DTensors. Import a DCP folder or a full state dict.")
    if notes is not None:
        notes += [*files.notes, *(_left_out(path, files.taken) if path.is_dir() else ())]
    return found


def _read_folder(folder: Path, files: WeightFiles) -> Any:
    if dcp_folder.is_one(folder):
        return dcp_folder.read(folder, files)
    if (found := pretrained.read(folder, files)) is not None:
        return found
    if any(folder.glob("*_model_states.pt")) or any(folder.glob("*/*_model_states.pt")):
        raise UnfitFile(
            f"{folder} is DeepSpeed's. Load it with engine.load_checkpoint after ckptd.deepspeed.attach, "
            "or import what its zero_to_fp32.py writes."
        )
    if note := notes.read(folder / notes.NAME):
        raise UnfitFile(
            f"{folder} lacks its weights, which run {note.run!r} has. To start another run from them, use "
            f"`ckptd cp {note.run} {note.id} --as NAME`."
        )
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    choices = [path for path in entries if path.suffix in _WEIGHT_SUFFIXES or is_index(path) or path.is_dir()]
    indexes = list(filter(is_index, choices))
    choices = [path for path in choices if not (indexes and is_shard(path))]
    if len(choices) == 1 and choices[0].is_file():
        return files.read(choices[0])
    some = f" It has {text.listing([path.name for path in choices])}." if choices else ""
    raise UnfitFile(f"{folder} holds neither one model nor a DCP checkpoint. Name a file or folder in it.{some}")


def _left_out(folder: Path, taken: set[Path]) -> list[str]:
    """Notes on the files that may hold state and were not read. A folder of which none was read is named once."""
    used = {parent for path in taken for parent in path.parents}
    left: dict[str, None] = {}
    for here, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(here, name) for name in sorted(names) if not name.startswith(".")):
            if path not in taken and (is_index(path) or path.suffix not in ("", *_STATELESS_SUFFIXES)):
                unused = [parent for parent in path.parents if parent not in used]
                left[f"{unused[-1].relative_to(folder)}/" if unused else str(path.relative_to(folder))] = None
    notes = [f"it leaves out {', '.join(left)}."] if left else []
    if (folder / "trainer_state.json").is_file():
        notes.append("that is only the weights. To go on training, give ckptd's Trainer the folder in a new run.")
    return notes


def as_state(found: Any, key: str | None) -> Mapping[Any, Any]:
    """Bare weights go under "model", where a training script would have them."""
    if key is None and isinstance(found, Mapping) and not all(isinstance(v, torch.Tensor) for v in found.values()):
        return found
    for part in reversed((key or "model").strip("/").split("/")):
        found = {part: found}
    return dict(found)
