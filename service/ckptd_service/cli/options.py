"""Options that several commands share."""

from typing import Annotated

import typer

from ckptd_proto import places

Store = Annotated[
    str | None,
    typer.Option(
        "--store",
        envvar="CKPTD_STORE",
        metavar="URL",
        show_default=places.DEFAULT_STORE,
        help="A folder, or s3://bucket/prefix.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, in the shape that REST uses.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
Ref = Annotated[str, typer.Argument(metavar="REF", help="latest, best, a step, a tag or an id.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Only say what would go.")]
