"""The `ckptd` command."""

import sys
from typing import Annotated

import typer

from ..errors import ServiceError
from . import convert, history, removal, runs, serve, status

app = typer.Typer(
    help="Asynchronous checkpoints for PyTorch: host memory first, then object storage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(serve.serve, status.status, runs.ls, runs.show, history.tag, history.rollback, history.verify),
    *(removal.prune, removal.rm, convert.export, convert.import_),
):
    app.command(command.__name__.rstrip("_"))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from ..node.status import version

        print(version())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="ckptd")
    except (ServiceError, ValueError) as error:
        print(f"ckptd: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
