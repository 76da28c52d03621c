"""`--format files`: the folder that the framework which saved a checkpoint would have written by itself."""

import functools
import importlib.util
import io
import json
import random
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._adapting import beside, folder_files
from .._state.objects import rng
from .._state.tree.saved import Cursor
from . import dcp_files
from .model_folder import ModelFolder
from .outputs import plain_name, plain_path
from .source import Source, number_parameters

_NO_FRAMEWORK = "--format files is for checkpoints that a framework's adapter saved. Use safetensors or torch."
_ONE_FILE = "Lightning's own format for this checkpoint is one file. Export to NAME.ckpt, with no --format."


def _numbered(source: Source, name: str) -> dict[str, Cursor]:
    """`name`, `name_1` and so on, by what follows the name."""
    matches = (re.fullmatch(rf"{name}(_[0-9]+)?", str(key)) for key in source.builder.keys(source.root))
    return {match[1] or "": source.root.child(match[0]) for match in matches if match}


def _deepspeed(source: Source, out: Path) -> None:
    """One file at a time."""
    if (package := importlib.util.find_spec("deepspeed")) is None or package.origin is None:
        raise ValueError("these files hold DeepSpeed's own classes. Export where it is installed.")
    from .._adapters.deepspeed import classes

    classes.admit()
    for suffix, about in _numbered(source, "deepspeed").items():
        tag, seen = str(plain_path(source.value(about)["tag"])), set()
        for _, files in source.of_each_rank("files" + suffix):
            for name in files.child_keys():
                if name not in seen:
                    seen.add(name)
                    source.write_torch(out / tag / plain_name(name), source.own_value(files.child(name)))
    for script in sorted(Path(package.origin).with_name("utils").glob("zero_to_*.py")):
        shutil.copy(script, source.outputs.add(out / script.name))
    source.outputs.add(out / "latest").write_text(tag)
    # Only a script that calls the engine itself has this.
    if "offset" in source.value(about) and "time" in source.value(about):
        inside = f"{beside.NAME}/"
        _folder(source, out, lambda name: name.removeprefix(inside) if name.startswith(inside) else f"{tag}/{name}")


def _generators(source: Source, devices: int) -> dict[int, tuple[Any, Any, Any, dict[str, Any]]]:
    """For each rank: Python's, NumPy's and torch's, and by kind of device a list with one for each device."""
    found = {}
    for rank, cursor in source.of_each_rank("rng"):
        saved = source.own_value(cursor)
        python: random.Random = rng.new_generator("python", saved["python"], None)
        numpy = np.random.RandomState()
        numpy.set_state(rng.numpy_form(saved["numpy"]))
        on_devices = {kind: [state] * max(1, devices) for kind, state in saved.get("accelerator", {}).items()}
        found[rank] = python.getstate(), numpy.get_state(), saved["torch"], on_devices
    return found


def _optimizer(source: Source, cursor: Cursor, path: Path) -> None:
    number_parameters(tree := source.value(cursor))
    source.write_torch(path, tree)


def _fsdp(source: Source, out: Path, kind: str, name: str, cursor: Cursor, keys: Any = None) -> None:
    """A model or an optimizer, as Accelerate saves it for that state_dict_type. `keys` renames its parameters."""

    def rename(saved: Any) -> Any:
        if not keys:
            return saved
        if name == "model":
            return {keys[key]: value for key, value in saved.items()}
        groups = [group | {"params": [keys[n] for n in group["params"]]} for group in saved["param_groups"]]
        return {"state": {keys[n]: entry for n, entry in saved["state"].items()}, "param_groups": groups}

    number = str(cursor.path[0]).removeprefix(name)
    file = "pytorch_model_fsdp" if name == "model" else name
    if kind == "FULL_STATE_DICT":
        source.write_torch(out / f"{file}{number}.bin", rename(source.value(cursor)))
        return
    if kind != "SHARDED_STATE_DICT" and name == "model":
        source.notes.append("to load it, set FSDP's state_dict_type to SHARDED_STATE_DICT.")
    skeleton = dcp_files.Skeleton(source)
    skeleton.write(out / f"{file}{number or '_0'}", {name: rename(skeleton.value(cursor))})


def _folder(source: Source, out: Path, place: Callable[[str], str] = str) -> None:
    """The files that were in the framework's own folder. Write them last, as they take the place of any others."""
    added, files = source.reader.added, source.root.child(folder_files.KEY)
    saved = dict.fromkeys(json.loads(source.get(folder_files.SIZES_KEY) or "{}"), ())
    for name, parts in {**saved, **(late := added.files())}.items():
        if parts is None:
            continue
        path = out / plain_path(place(name))
        if folder_files.is_folder(name):
            source.outputs.add_folder(path)
        elif name in late:
            added.write(parts, source.outputs.add(path))
        else:
            source.value(files.child(name)).numpy().tofile(source.outputs.add(path))


def _trainer(source: Source, out: Path, shard_size: int) -> None:
    if not isinstance(about := source.get("trainer"), str) and not source.root.child(folder_files.SIZES_KEY).exists:
        raise ValueError(_NO_FRAMEWORK)
    layout, root = json.loads(source.get("stock_layout") or "{}"), source.root
    if root.child("model").exists and (isinstance(about, str) or not about["files"]):
        ModelFolder(source, shard_size).write(root.child("model"), out, as_trainer=True)
    optimizer = root.child("optimizer")
    if root.child("deepspeed").exists:
        _deepspeed(source, out)
    elif optimizer.exists and (kind := layout.get("fsdp")):
        # Of a PEFT model, the optimizer was saved by position, and the weights under PEFT's keys.
        weight_names = layout.get("weight_names") if kind == "FULL_STATE_DICT" else None
        _fsdp(source, out, kind, "model", root.child("model"), weight_names)
        _fsdp(source, out, kind, "optimizer", optimizer, layout.get("optimizer_names"))
    elif optimizer.exists:
        _optimizer(source, optimizer, out / "optimizer.pt")
    _folder(source, out)
    if not isinstance(about, str):
        return
    # Format 2's adapter kept the small files' contents as values.
    source.outputs.add(out / "trainer_state.json").write_text(about)
    for key in ("scheduler", "scaler"):
        if root.child(key).exists:
            source.write_torch(out / f"{key}.pt", source.get(key))
    is_alone = source.reader.world_size == 1
    for rank, (python, numpy, cpu, devices) in _generators(source, layout.get("devices", 0)).items():
        states = {"python": python, "numpy": numpy, "cpu": cpu}
        states |= {kind: some[0] if is_alone else some for kind, some in devices.items()}
        source.write_torch(out / ("rng_state.pth" if is_alone else f"rng_state_{rank}.pth"), states)


def _accelerate(source: Source, out: Path, shard_size: int) -> None:
    about = source.get("accelerate")
    if about["deepspeed"]:
        _deepspeed(source, out)
    for suffix, model in () if about["deepspeed"] else _numbered(source, "model").items():
        if about["fsdp"]:
            _fsdp(source, out, about["fsdp"], "model", model)
        elif all(leaf.sample.kind in ("tensor", "parameter") for leaf in source.builder.leaves(model)):
            ModelFolder(source, shard_size).write_weights(model, out / f"model{suffix}.safetensors")
        else:
            source.write_torch(out / f"pytorch_model{suffix}.bin", source.value(model))
    for suffix, optimizer in _numbered(source, "optimizer").items():
        if about["fsdp"]:
            _fsdp(source, out, about["fsdp"], "optimizer", optimizer)
        else:
            _optimizer(source, optimizer, out / f"optimizer{suffix}.bin")
    endings = {"scheduler": "bin", "dl_state_dict": "bin", "scaler": "pt", "custom_checkpoint": "pkl"}
    for name, ending in endings.items():
        for suffix, cursor in _numbered(source, name).items():
            source.write_torch(out / f"{name}{suffix}.{ending}", source.value(cursor))
    for rank, (python, numpy, cpu, devices) in _generators(source, about.get("devices", 0)).items():
        states = {"step": about["step"], "random_state": python, "numpy_random_seed": numpy, "torch_manual_seed": cpu}
        states |= {f"torch_{kind}_manual_seed": some for kind, some in devices.items()}
        source.write_torch(out / f"random_states_{rank}.pkl", states)
    # Format 2's adapter kept only these of the folder's files.
    files = source.root.child("hook_files")
    for key in source.builder.keys(files) if files.exists else ():
        source.value(files.child(key)).numpy().tofile(source.outputs.add(out / plain_path(str(key))))
    _folder(source, out)


def _lightning(source: Source, out: Path) -> None:
    skeleton, optimizers = dcp_files.Skeleton(source), source.root.child("optimizer_states")
    weights, left_out = skeleton.value(source.root.child("state_dict")), source.get("ckptd_left_out") or ()
    tree = {source.get("ckptd_sharded"): {name: one for name, one in weights.items() if name not in left_out}}
    tree |= {f"optimizer_{n}": one for n, one in enumerate(skeleton.value(optimizers) if optimizers.exists else ())}
    skeleton.write(out, tree)
    keys = (key for key in source.root.child_keys() if key not in ("state_dict", "optimizer_states"))
    rest = [key for key in keys if not str(key).startswith("ckptd_")]
    source.write_torch(out / "meta.pt", {key: source.get(key) for key in rest})


def _torchtitan(source: Source, out: Path) -> None:
    skeleton = dcp_files.Skeleton(source)
    tree = {str(key): skeleton.value(source.root.child(key)) for key in source.builder.keys(source.root)}
    del tree["torchtitan"]
    weights = tree.pop("model")
    skeleton.write(out, tree | weights)


def _megatron(source: Source, out: Path) -> None:
    """In its torch_dist format."""
    if importlib.util.find_spec("megatron"):
        # It tells torch which of its own classes are safe to load.
        importlib.import_module("megatron.core")
    skeleton, tree = dcp_files.Skeleton(source), {}
    for key in map(str, dict.fromkeys(key for node in source.root.everyone for key in node.children)):
        if "/shard_" in key:
            tree[key] = io.BytesIO()
            torch.save([source.get(key)], tree[key])
        elif key != "megatron" and not key.endswith(" shape"):
            tree[key] = skeleton.value(source.root.child(key))
    skeleton.write(out, tree, is_flat=True)
    source.write_torch(out / "common.pt", source.get("megatron"))
    versions = {"sharded_backend_version": 1, "common_backend": "torch", "common_backend_version": 1}
    source.outputs.add(out / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"} | versions))


def write(source: Source, out: Path, shard_size: int) -> None:
    """Each framework is known by a key of its checkpoints. A trainer's may have DeepSpeed's too."""
    # Where each rank has a buffer of its own, a framework saves rank 0's.
    source.rank = 0
    keys = set(source.root.child_keys())
    writers: dict[str, Callable[[Source, Path], None]] = {
        "accelerate": functools.partial(_accelerate, shard_size=shard_size),
        "trainer": functools.partial(_trainer, shard_size=shard_size),
        "deepspeed": _deepspeed,
        "ckptd_sharded": _lightning,
        "torchtitan": _torchtitan,
        "megatron": _megatron,
    }
    if not (writer := next((one for key, one in writers.items() if key in keys), None)):
        raise ValueError(_ONE_FILE if "pytorch-lightning_version" in keys else _NO_FRAMEWORK)
    writer(source, out)
