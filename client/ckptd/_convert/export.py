"""Writes a checkpoint as safetensors, as a torch file, or as DeepSpeed's files."""

import contextlib
import importlib.util
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ckptd_proto import text

from .._adapters.deepspeed import classes as deepspeed_classes
from .._checkpointer import Checkpointer
from .._exceptions import StateMismatch, UnsupportedValue
from .._loading.reader import Reader
from .._state.build import Builder
from .._state.merged import MergedTreeBuilder
from .._state.paths import Prefixes, show
from .._state.saved import Cursor, Node, Read, Stored, StoredTree
from .._state.values import dtype_name
from . import safe_globals, safetensors_files

_ADAPTER = "adapter_model.safetensors"
_BATCH_BYTES = 256 << 20
# Is told the bytes done and the bytes in all.
OnProgress = Callable[[int, int], None]


@dataclass
class Exported:
    id: str
    step: int
    files: list[str] = field(default_factory=list)
    nbytes: int = 0
    notes: list[str] = field(default_factory=list)


class _Outputs:
    """Files appear under their names only once all are whole."""

    def __init__(self, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._replaced: list[Path] = []
        self.paths: dict[Path, Path] = {}

    def replace(self, path: Path) -> None:
        """Note a file that must not outlast this export."""
        if path.is_dir() or (path.exists() and not self._overwrite):
            remedy = "Name a file in it." if path.is_dir() else "Pass --force to replace it."
            raise ValueError(f"{path} already exists. {remedy}")
        self._replaced.append(path)

    def add(self, path: Path) -> Path:
        self.replace(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.paths[path] = path.with_name(f".{path.name}.{os.getpid()}.partial")
        return self.paths[path]

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
            for path, partial in self.paths.items():
                with open(partial, "rb") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
            for path in set(self._replaced).difference(self.paths):
                path.unlink(missing_ok=True)
        finally:
            for partial in self.paths.values():
                partial.unlink(missing_ok=True)


def _one_value(cursor: Cursor, rank: int | None) -> Node:
    """Without a rank, never one pipeline stage's layer in place of another's of the same name."""
    try:
        return cursor.agreed(trust_own=rank is not None)
    except StateMismatch:
        raise StateMismatch(
            f"{show(cursor.path)} differs between the ranks that saved it. Choose one with --rank."
        ) from None


def _leaves(builder: MergedTreeBuilder, cursor: Cursor) -> Iterator[Cursor]:
    if cursor.sample.is_container:
        for key in builder.keys(cursor):
            yield from _leaves(builder, cursor.child(key))
    else:
        yield cursor


def export(
    ckpt: Checkpointer,
    ref: str,
    out: Path,
    *,
    format: str,
    key: str | None,
    rank: int | None,
    shard_size: int,
    overwrite: bool,
    on_progress: OnProgress,
) -> Exported:
    checkpoint, client = ckpt.get(ref), ckpt._session().run
    result, outputs = Exported(checkpoint.id, checkpoint.step), _Outputs(overwrite)
    with client.open(checkpoint.id) as reader, outputs.writing():
        builder = MergedTreeBuilder(StoredTree(reader, rank or 0, allow_pickle=client.allow_pickle))
        if format == "files":
            _write_files(reader, builder, out, outputs, on_progress)
        elif format == "torch":
            _write_torch(reader, builder, builder.find(key or ""), rank, outputs.add(out), on_progress)
        else:
            top = builder.find(key) if key is not None else _default_key(builder)
            tensors, notes = _tensors(builder, top, rank)
            adapter = builder.saved.root().child("adapter_config").own
            if adapter and top.path == ("model",) and out.suffix != safetensors_files.SUFFIX:
                # As PEFT lays an adapter out.
                outputs.add(out / "adapter_config.json").write_text(adapter.json)
                for name in (others := builder.saved.root().child("other_adapters")).child_keys():
                    folder, other = out / _plain_name(name), others.child(name)
                    outputs.add(folder / "adapter_config.json").write_text(other.child("config").sample.json)
                    weights = _tensors(builder, other.child("weights"), rank)[0]
                    safetensors_files.write(reader, weights, folder / _ADAPTER, shard_size, outputs.add, on_progress)
                out /= _ADAPTER
            # An earlier export with other shards would shadow this one.
            for earlier in safetensors_files.model_files(out):
                outputs.replace(earlier)
            safetensors_files.write(reader, tensors, out, shard_size, outputs.add, on_progress)
            result.notes += notes + _add_config(top, tensors, out, outputs)
    result.files = [str(path) for path in outputs.paths]
    result.nbytes = sum(path.stat().st_size for path in outputs.paths)
    return result


def _default_key(builder: MergedTreeBuilder) -> Cursor:
    root = builder.saved.root()
    children = [root.child(key) for key in builder.keys(root)]
    models = [c for c in children if c.path == ("model",)] or [c for c in children if "module" in c.sample.roles]
    if ("deepspeed",) in [child.path for child in children]:
        raise ValueError("DeepSpeed saved this checkpoint in partitions. Use --format files, then its zero_to_fp32.py.")
    models = models or [c for c in children if c.path == ("state_dict",)]
    if len(models) == 1:
        return models[0]
    if not any(child.sample.is_container for child in children):
        return root
    raise ValueError(
        f"say what to export with --key. The checkpoint has {text.listing([c.path[0] for c in children])}."
    )


def _tensors(builder: MergedTreeBuilder, top: Cursor, rank: int | None) -> tuple[dict[str, Stored], list[str]]:
    tensors: dict[str, Stored] = {}
    others = []
    for leaf in _leaves(builder, top):
        name = ".".join(map(str, leaf.path[len(top.path) :] or leaf.path[-1:]))
        if leaf.sample.is_made_of_parts:
            raise UnsupportedValue(
                f"{show(leaf.path)} is quantized, or of another tensor subclass, which safetensors can't hold. "
                "Use --format torch."
            )
        if leaf.sample.kind not in ("tensor", "parameter"):
            others.append(name)
        elif name in tensors:
            raise ValueError(
                f"two tensors would both be called {name!r}. Export a narrower --key, or use --format torch."
            )
        elif stored := _one_value(leaf, rank).stored:
            tensors[name] = stored
    if not tensors:
        raise ValueError(
            f"{show(top.path) or 'the checkpoint'} has no tensors. Choose another --key, or --format torch."
        )
    return tensors, [f"safetensors holds only tensors, so it lacks {text.listing(others)}."] if others else []


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model's config keeps the dtype that it was loaded in, however the model was cast afterwards."""
    parts = {
        key: _with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict) and "model_type" in part
    }
    return config | parts | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}


def _add_config(top: Cursor, tensors: dict[str, Stored], out: Path, outputs: _Outputs) -> list[str]:
    config = top.sample.roles.get("module", {}).get("config")
    if config is None or out.suffix == safetensors_files.SUFFIX:
        return []
    if (out / "config.json").exists():
        return [f"kept the config.json that was already in {out}."]
    config = json.loads(config)
    # The first parameter's, as in `save_pretrained`.
    if dtype := next(
        (dtype_name(t.dtype) for t in tensors.values() if t.dtype.is_floating_point and t.dtype.itemsize > 1), None
    ):
        config = _with_dtype(config, dtype) | {"dtype": dtype}
    outputs.add(out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return []


def _write_torch(
    reader: Reader, builder: MergedTreeBuilder, top: Cursor, rank: int | None, file: Path, on_progress: OnProgress
) -> None:
    for leaf in _leaves(builder, top):
        if leaf.within("module"):
            _one_value(leaf, rank)
    builder.keeps_forms = True
    safe_globals.admit_packages(node.json["class"] for node in top.sample.walk() if node.kind == "subclass")
    tree = builder.value(top)
    total, done = sum(read.tensor.nbytes for read in builder.reads), 0
    batch: list[Read] = []
    for read in builder.reads:
        batch.append(read)
        before, done = done, done + read.tensor.nbytes
        if read is builder.reads[-1] or done // _BATCH_BYTES > before // _BATCH_BYTES:
            reader.read(batch)
            on_progress(done, total)
            batch = []
    _number_parameters(tree)
    # Through a file object, whose errors say what went wrong.
    with open(file, "wb") as stream:
        torch.save(tree, stream)


def _write_files(
    reader: Reader, builder: MergedTreeBuilder, out: Path, outputs: _Outputs, on_progress: OnProgress
) -> None:
    """The folder that DeepSpeed would have written, one file at a time."""
    if (about := builder.saved.root().child("deepspeed")).own is None:
        raise ValueError("--format files is for checkpoints that DeepSpeed saved. Use safetensors or torch.")
    if (package := importlib.util.find_spec("deepspeed")) is None or package.origin is None:
        raise ValueError("these files hold DeepSpeed's own classes. Export where it is installed.")
    deepspeed_classes.admit()
    tag, seen = _plain_name(builder.value(about)["tag"]), set()
    for rank in range(reader.world_size):
        saved = StoredTree(reader, rank, allow_pickle=builder.saved.allow_pickle)
        for name in saved.root().child("files").child_keys():
            if name not in seen:
                seen.add(name)
                one = Builder(saved, Prefixes("skip", ()))
                one.keeps_forms = True
                tree = one.value(saved.root().child("files").child(name))
                reader.read(one.reads)
                with open(outputs.add(out / tag / _plain_name(name)), "wb") as stream:
                    torch.save(tree, stream)
        written = sum(path.stat().st_size for path in outputs.paths.values())
        on_progress(written, written * reader.world_size // (rank + 1))
    shutil.copy(Path(package.origin).with_name("utils") / "zero_to_fp32.py", outputs.add(out / "zero_to_fp32.py"))
    outputs.add(out / "latest").write_text(tag)


def _plain_name(name: object) -> str:
    """A checkpoint must not choose where its files go."""
    text = str(name).replace(os.sep, "_")
    return text if text.strip(".") else "_"


def _number_parameters(tree: Any) -> None:
    """Give every optimizer's state the integer keys that its own state_dict() has."""
    if isinstance(tree, dict) and isinstance(tree.get("state"), dict) and isinstance(tree.get("param_groups"), list):
        keys = [key for group in tree["param_groups"] for key in group.get("params", ())]
        numbers = {key: number for number, key in enumerate(keys)} | {str(key): n for n, key in enumerate(keys)}
        if tree["state"].keys() <= numbers.keys():
            tree["state"] = {numbers[key]: tree["state"][key] for key in sorted(tree["state"], key=numbers.__getitem__)}
            for group in tree["param_groups"]:
                group["params"] = [numbers[key] for key in group["params"]]
    elif isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            _number_parameters(child)
