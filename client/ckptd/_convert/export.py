"""Writes a checkpoint as safetensors, as a torch file, or as its framework's own files."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptd_common import text

from .._checkpointer import Checkpointer, session_of
from .._exceptions import NotFound, StateMismatch, UnsupportedValue
from .._state.objects import subclasses
from .._state.tree import casting
from .._state.tree.saved import Cursor
from .model_folder import ModelFolder
from .outputs import Outputs, plain_name
from .source import OnProgress, Source, number_parameters

_WEIGHTS = ("model", "state_dict", "model_state_dict")


@dataclass
class Exported:
    id: str
    step: int
    files: list[str]
    nbytes: int
    notes: list[str]
    health: str
    findings: tuple[str, ...]


class Part(NamedTuple):
    """What to write, and where."""

    out: Path
    format: str
    key: str | None = None
    rank: int | None = None


def export(
    ckpt: Checkpointer,
    ref: str,
    asked: Part,
    *,
    shard_size: int,
    overwrite: bool,
    on_progress: OnProgress,
    dtype: str | None = None,
) -> Exported:
    checkpoint, client = ckpt.get(ref), session_of(ckpt).run
    wanted: torch.dtype | None = getattr(torch, dtype) if dtype else None
    with client.open(checkpoint.id) as reader:
        source_of = functools.partial(Source, reader, on_progress=on_progress, allow_pickle=client.allow_pickle)
        plans = _plans(source_of(0, Outputs(overwrite)), asked.out) if asked.format == "auto" else [[asked]]
        for plan in plans:
            outputs, notes = Outputs(overwrite), []
            try:
                with outputs.writing():
                    for part in plan:
                        _write(source := source_of(part.rank, outputs), part, shard_size, wanted)
                        notes += source.notes
                    if removed := [path.name for path in outputs.removed]:
                        notes.append(f"{text.listing(removed)} belonged to what was there before, and had to go.")
                break
            except (NotFound, StateMismatch, UnsupportedValue, ValueError):
                if plan is plans[-1]:
                    raise
    nbytes = sum(path.stat().st_size for path in outputs.paths)
    if checkpoint.health == "suspect":
        why = "; ".join(checkpoint.findings)
        notes.append(f"step {checkpoint.step} is suspect: {why}. The ref 'healthy' is the newest that is not.")
    files = [str(path) for path in outputs.paths]
    return Exported(checkpoint.id, checkpoint.step, files, nbytes, notes, checkpoint.health, checkpoint.findings)


def _write(source: Source, part: Part, shard_size: int, dtype: torch.dtype | None) -> None:
    if part.format == "files":
        # It needs torch.distributed.checkpoint, which is slow to import.
        from . import framework_files

        framework_files.write(source, part.out, shard_size)
    elif part.format == "torch":
        _write_torch(source, source.builder.find(part.key or ""), part.out, dtype)
    else:
        top = source.builder.find(part.key) if part.key is not None else _default_key(source)
        ModelFolder(source, shard_size, dtype).write(top, part.out)


def _plans(source: Source, out: Path) -> list[list[Part]]:
    """What `--format auto` tries in turn, until one can hold the checkpoint."""
    children = (source.root.child(key) for key in source.builder.keys(source.root))
    nodes = {str(child.path[0]): child.sample for child in children if child.sample.is_container}
    # What a module's state_dict() returns has its versions as metadata.
    models = [key for key, node in nodes.items() if key in _WEIGHTS or "module" in node.roles or node.metadata]
    each_model = [Part(out / plain_name(key) if models[1:] else out, "safetensors", key) for key in models]
    each_rank = [Part(out / f"rank-{rank}.pt", "torch", rank=rank) for rank in range(source.reader.world_size)]
    return [plan for plan in (each_model, [Part(out, "files")], [Part(out / "state.pt", "torch")], each_rank) if plan]


def _default_key(source: Source) -> Cursor:
    children = [source.root.child(key) for key in source.builder.keys(source.root)]
    models = [c for c in children if c.path == ("model",)] or [c for c in children if "module" in c.sample.roles]
    models = models or [c for c in children if c.path[0] in _WEIGHTS]
    if len(models) == 1:
        return models[0]
    if source.root.child("deepspeed").own:
        raise ValueError("DeepSpeed saved this checkpoint in partitions. Use --format files, then its zero_to_fp32.py.")
    if source.root.child("accelerate").exists and not models:
        raise ValueError("a hook of Accelerate's wrote this model, into files of its own. Use --format files.")
    if source.root.child("megatron").own:
        raise ValueError(
            "Megatron saved this checkpoint with its layers stacked. Use --format files, then its converters."
        )
    if not any(child.sample.is_container for child in children):
        return source.root
    raise ValueError(
        f"say what to export with --key. The checkpoint has {text.listing([c.path[0] for c in children])}."
    )


def _cast(tree: Any, dtype: torch.dtype, name: str, done: dict[int, Any]) -> Any:
    """In place. Tied tensors stay tied."""
    if isinstance(tree, torch.Tensor) and not subclasses.is_subclass(tree):
        if id(tree) not in done:
            done[id(tree)] = tree, casting.cast(tree.detach(), dtype, name)
        return done[id(tree)][1]
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    tensors = {key: tree[key] for key in keys if isinstance(key, str) and isinstance(tree[key], torch.Tensor)}
    kept = casting.quantization_state({key: tensor.dtype for key, tensor in tensors.items()})
    for key in keys:
        if key not in kept:
            tree[key] = _cast(tree[key], dtype, f"{name}/{key}".lstrip("/"), done)
    return tree


def _write_torch(source: Source, top: Cursor, out: Path, dtype: torch.dtype | None) -> None:
    source.outputs.replace(out)
    for leaf in source.builder.leaves(top):
        if leaf.within("module"):
            source.one_value(leaf)
    # Of a whole state, only the weights are cast.
    weights = (top if top.path else _default_key(source)) if dtype else top
    keys = [] if top.path else source.builder.keys(top)
    if "deepspeed" in keys and {"model", "state_dict"}.intersection(keys):
        source.notes.append("it lacks the optimizer, which DeepSpeed has partitioned. --format files has that too.")
        tree: Any = {
            key: source.get(key) for key in keys if str(key).partition("_")[0] not in ("deepspeed", "names", "files")
        }
    else:
        tree = source.value(top)
    if dtype and weights.path == top.path:
        tree = _cast(tree, dtype, "", {})
    elif dtype:
        tree[weights.path[0]] = _cast(tree[weights.path[0]], dtype, str(weights.path[0]), {})
    number_parameters(tree)
    source.write_torch(out, tree)
