"""The `ckptd` command."""

import importlib.metadata
import os
import sys
from typing import Annotated, Any

import typer

from .. import flags
from ..errors import ServiceError
from . import convert, doctor, helping, history, removal, runs, save, serve, show, status, stores

# typer does not export it, and only some versions take it from click.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Asynchronous checkpoints for PyTorch: host memory first, then object storage.",
    cls=helping.Group,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(serve.serve, serve.dashboard, doctor.doctor, status.status),
    *(runs.ls, show.show, convert.diff, stores.du, history.tag, history.mark, history.rollback, history.verify),
    *(save.save, removal.prune, removal.rm, stores.cp, convert.export, convert.import_),
):
    app.command(command.__name__.rstrip("_"), cls=helping.Command)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(importlib.metadata.version("ckptd"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _naming_variable(message: str) -> str:
    """A setting that came from a variable is called by that name too."""
    flag = message.partition(": ")[0]
    typed = any(argument.partition("=")[0] == flag for argument in sys.argv)
    if flag.startswith("--") and not typed and flags.variable(flag) in os.environ:
        return f"{flags.variable(flag)} or {message}"
    return message


def main() -> None:
    try:
        # Not standalone, or a mistyped flag would get a box of several lines.
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="ckptd", standalone_mode=False))
    except (ServiceError, ValueError) as error:
        print(f"ckptd: {_naming_variable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "ckptd"
        print(f"ckptd: {' '.join(error.format_message().split())} See `{command} --help`.", file=sys.stderr)
        sys.exit(2)
    except typer.Abort:
        sys.exit(130)
