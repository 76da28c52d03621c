"""`ckptd export`, `import` and `diff`. They need tensors, so they alone load the client and torch."""

import contextlib
import dataclasses
import enum
import json as jsonlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ckptd_common import names, spelling, store_names, text

from .. import config
from ..errors import ServiceError
from ..repository import choosing
from . import differences, options, output
from .runs import open_run, resolve_to_read

if TYPE_CHECKING:
    from ckptd import Checkpointer

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_DTYPES = {"bfloat16": ("bf16",), "float16": ("fp16", "f16", "half"), "float32": ("fp32", "f32", "float")}
AllowPickle = Annotated[bool, typer.Option("--allow-pickle", help="Admit objects whose loading runs code.")]


class Format(str, enum.Enum):
    safetensors = "safetensors"
    torch = "torch"
    files = "files"
    auto = "auto"


def _dtype(typed: str) -> str:
    name = spelling.unquoted(typed).lower().removeprefix("torch.")
    for dtype, others in _DTYPES.items():
        if name in (dtype, *others):
            return dtype
    raise ValueError(f"--dtype must be bfloat16, float16 or float32, not {typed!r}.")


@contextlib.contextmanager
def _client(run: str, store: str | None, allow_pickle: bool) -> Iterator["Checkpointer"]:
    """Through the store's embedded sidecar, which leaves soon after if this command started it."""
    os.environ.pop("CKPTD_ADDRESS", None)
    os.environ.pop("CKPTD_HTTP", None)
    os.environ.setdefault("CKPTD_IDLE_EXIT", "2")
    try:
        import ckptd
    except ModuleNotFoundError as error:
        raise ServiceError(str(error)) from None
    try:
        with ckptd.Checkpointer(
            run, store=store_names.chosen_store(store), allow_pickle=allow_pickle, process_group="local"
        ) as ckpt:
            yield ckpt
    except ckptd.RunExists:
        raise ServiceError(f"run {run!r} already has checkpoints. Import into a new run.") from None
    except ckptd.CkptdError as error:
        raise ServiceError(str(error).replace("allow_pickle=True", "--allow-pickle")) from None
    except OSError as error:
        raise ServiceError(f"{error.filename or 'the file'}: {error.strerror}.") from None


def export(
    run: options.Run,
    ref: options.Ref,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder, a .safetensors file, or a torch file.")],
    key: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", show_default="the model for safetensors, everything for torch", help="What to export."
        ),
    ] = None,
    format: Annotated[
        Format | None,
        typer.Option(
            metavar="FORMAT",
            case_sensitive=False,
            show_default="by OUT's suffix",
            help="safetensors, torch, files for the trainer's own, or auto for whichever fits, in a new folder.",
        ),
    ] = None,
    rank: Annotated[
        int | None, typer.Option(metavar="RANK", help="Whose values to take where the ranks' differ.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", show_default="as saved", help="Cast the weights: bfloat16, float16 or float32."),
    ] = None,
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that one file of a folder holds.")] = "5GB",
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    allow_pickle: AllowPickle = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Write a durable checkpoint, whatever layout saved it, as safetensors, a torch file or its trainer's files."""
    out = out.expanduser()
    implied = Format.torch if out.suffix.lower() in _TORCH_SUFFIXES else Format.safetensors
    if format and format != implied and out.suffix.lower() in (*_TORCH_SUFFIXES, ".safetensors"):
        raise ValueError(f"{out.name} is a name for {implied.value}, but --format is {format.value}. Change one.")
    if format in (Format.files, Format.auto) and (key or rank is not None or dtype):
        raise ValueError(f"--format {format.value} chooses what to write. Leave --key, --rank and --dtype out.")
    if format is Format.auto and any(path.is_file() for path in out.rglob("*")):
        raise ValueError(f"{out} already has files. --format auto needs a new folder, even with --force.")
    wanted = None if dtype is None else _dtype(dtype)
    limit = config.parse_size(shard_size)
    history = open_run(store, run)
    id = resolve_to_read(history, ref)
    choosing.check_health(history, names.ref_name(ref), id)
    if format is Format.files and names.ref_name(ref) != id and names.AWAITS_FILES in history.named(id).paths:
        raise ValueError(
            f"step {names.step_of(id)} lacks the files that were written after its save. Export an earlier one, "
            f"or this one by its id, {id}."
        )
    url = history.catalog.store.url
    with _client(history.name, url, allow_pickle) as ckpt, output.progress("exporting") as on_progress:
        from ckptd._convert.export import Part, export

        asked = Part(out, (format or implied).value, key, rank)
        done = export(ckpt, id, asked, shard_size=limit, overwrite=force, on_progress=on_progress, dtype=wanted)
    if json:
        print(jsonlib.dumps(dataclasses.asdict(done), indent=2))
        return
    files = text.listing([os.path.relpath(file, out) if out.is_dir() else out.name for file in done.files])
    print(f"Exported step {done.step} to {out}: {files}, {text.size(done.nbytes)}.")
    for note in done.notes:
        print(f"Note: {note}")


def import_(
    run: options.Run,
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A torch file, safetensors, a Hugging Face folder or a DCP folder.")
    ],
    step: Annotated[int, typer.Option(metavar="STEP", min=0, help="The step that the checkpoint was saved at.")],
    key: Annotated[
        str | None,
        typer.Option(metavar="PATH", show_default="'model' for bare weights", help="Where in the state to put it."),
    ] = None,
    allow_pickle: AllowPickle = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Start a new run from another tool's checkpoint."""
    with _client(run, store, allow_pickle) as ckpt:
        from ckptd._convert import foreign

        notes: list[str] = []
        found = foreign.read(path.expanduser(), allow_pickle=allow_pickle, notes=notes)
        state = foreign.as_state(found, key)
        saved = ckpt.save(step, state).wait()
    history = open_run(store, run)
    if json:
        output.as_json(history.checkpoint(saved.id))
    else:
        keys = text.listing(list(state))
        print(f"Imported {keys} as step {step} of run {history.name!r}, {text.size(saved.nbytes)}.")
    for note in notes:
        print(f"Note: {note}", file=sys.stderr if json else sys.stdout)


def diff(
    run: options.Run,
    first: Annotated[str, typer.Argument(metavar="A", help=options.REFS)],
    second: Annotated[str, typer.Argument(metavar="B", help="The one to compare it with.")],
    other_run: Annotated[
        str | None, typer.Option("--run", metavar="OTHER", show_default="RUN", help="The run that B belongs to.")
    ] = None,
    key: Annotated[str, typer.Option(metavar="PATH", show_default="everything", help="What to compare.")] = "",
    rank: Annotated[int, typer.Option(metavar="RANK", min=0, help="Whose values to take where the ranks' differ.")] = 0,
    every: Annotated[bool, typer.Option("--all", "-a", help="List every change, not only the largest.")] = False,
    allow_pickle: AllowPickle = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Show what changed from one durable checkpoint to another, and by how much, whatever layouts saved them."""
    history = open_run(store, run)
    other = history if other_run is None else open_run(store, other_run)
    ids = resolve_to_read(history, first), resolve_to_read(other, second)
    url = history.catalog.store.url
    with _client(history.name, url, allow_pickle) as ckpt, output.progress("comparing") as on_progress:
        from ckptd._convert.diff import compare

        found = dataclasses.asdict(
            compare(ckpt, *ids, other_run=other.name, key=key, rank=rank, on_progress=on_progress)
        )
    if json:
        print(jsonlib.dumps(found, indent=2))
    else:
        differences.show(found, every=every)
