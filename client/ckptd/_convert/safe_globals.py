"""Classes that other tools' checkpoints often hold, and whose loading runs none of their author's code."""

import argparse
import contextlib
import importlib
import pathlib
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

# Python 3.13 has them in another module, and a WindowsPath can't be made here.
PATHS: dict[str, type] = {
    f"{module}.{name}": getattr(pathlib, "PureWindowsPath" if name == "WindowsPath" else name)
    for module in ("pathlib", "pathlib._local")
    for name in ("PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath")
}

PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    range,
    frozenset,
    *((cls, name) for name, cls in PATHS.items()),
    np.ndarray,
    np.dtype,
    # The functions that rebuild arrays and scalars, whose module differs between NumPy versions.
    *((np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((np.float32(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSUVMm"},
]

DCP_METADATA = {
    *(
        ("torch.distributed.checkpoint.metadata", name)
        for name in (
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "BytesStorageMetadata",
            "ChunkStorageMetadata",
            "TensorStorageMetadata",
            "TensorProperties",
            "_MEM_FORMAT_ENCODING",
        )
    ),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    *(tuple(name.rsplit(".", 1)) for name in PATHS),
    ("collections", "OrderedDict"),
}


def admit_packages(classes: Iterable[str]) -> None:
    """Import torchao if a checkpoint names one of its tensors, as it registers those by itself."""
    for package in {name.split(".")[1].split(":")[0] for name in classes if name.startswith("torchao.")}:
        with contextlib.suppress(ImportError):
            importlib.import_module("torchao" + f".{package}" * (package in ("optim", "float8", "quantization")))
