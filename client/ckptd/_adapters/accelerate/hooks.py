"""Runs the user's save and load hooks, and keeps what they write into a checkpoint's folder with the checkpoint."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object

from ckptd import Corrupt
from ckptd.adapter import Agreed

from .folders import MARKER

KEY = "hook_files"


def _survey(folder: Path) -> dict[str, tuple[int, ...]]:
    stats = {
        os.path.relpath(path, folder): path.stat()
        for path in folder.rglob("*")
        if path.is_file() and path.name != MARKER
    }
    return {name: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}


def _mapped(path: Path) -> torch.Tensor:
    size = path.stat().st_size
    return torch.from_file(str(path), size=size, dtype=torch.uint8) if size else torch.empty(0, dtype=torch.uint8)


class Hooks:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        # The last folder, and the hooks' files in it. They may leave one alone the next time, as it is there already.
        self._known: tuple[str, set[str]] = "", set()

    @property
    def _speaks_for_node(self) -> bool:
        return bool(self._accelerator.is_local_main_process)

    def save(self, folder: Path, models: list[Any], *, alone: bool) -> tuple[list[Any], dict[str, Any], list[str]]:
        """Returns what rank 0's hooks have left of `models`, this rank's share of the files, and all their names.

        In place of a model whose weights they have changed, rank 0 gets those, and any other rank `None`.
        A rank that is `alone` waits for no other.
        """
        accelerator = self._accelerator
        if not (hooks := list(accelerator._save_model_state_pre_hook.values())):
            return models, {}, []
        weights = [accelerator.get_state_dict(model, unwrap=False) for model in models]
        given = [(some, dict(some)) for some in weights]
        folder.mkdir(parents=True, exist_ok=True)
        before = _survey(folder) if self._speaks_for_node else {}
        meet = (lambda: None) if alone else accelerator.wait_for_everyone
        meet()
        for hook in hooks:
            hook(accelerator._models, weights, str(folder))
        meet()
        if alone and not accelerator.is_main_process:
            return [], {}, []
        known = self._known[1] if self._known[0] == os.path.abspath(folder) else set()
        after = _survey(folder) if self._speaks_for_node else {}
        written = [name for name, mark in after.items() if name in known or before.get(name) != mark]
        self._known = os.path.abspath(folder), set(written)

        def source(left: Any) -> int | None:
            for number, (some, was) in enumerate(given):
                if left is some and list(left) == list(was) and all(left[key] is was[key] for key in was):
                    return number
            return None

        everyone = [(list(map(source, weights)), written)]
        everyone = everyone if alone else gather_object(everyone)
        # On a shared disk every node sees every file.
        owners = {name: rank for rank, (_, names) in reversed(list(enumerate(everyone))) for name in names}
        files = {name: Agreed(_mapped(folder / name)) for name in written if owners[name] == accelerator.process_index}
        changed = weights if accelerator.is_main_process else [None] * len(everyone[0][0])
        left = [changed[at] if number is None else models[number] for at, number in enumerate(everyone[0][0])]
        return left, {KEY: Agreed(files)} if owners else {}, sorted(owners)

    def load(self, folder: Path, files: Mapping[str, torch.Tensor], models: list[Any]) -> None:
        """Put `files` back, which one rank of each node has, and run the hooks. They may take from `models`."""
        for name, data in files.items():
            if os.path.isabs(name) or os.pardir in Path(name).parts:
                raise Corrupt(
                    f"the checkpoint has a hook's file with the path {name!r}, which leads out of its folder."
                )
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            # Another node may be writing the same file.
            data.numpy().tofile(partial := path.with_name(f".{secrets.token_hex(8)}.partial"))
            partial.replace(path)
        self._known = os.path.abspath(folder), set(files)
        if hooks := list(self._accelerator._load_model_state_pre_hook.values()):
            folder.mkdir(parents=True, exist_ok=True)
        self._accelerator.wait_for_everyone()
        for hook in hooks:
            hook(models, str(folder))
