"""Options that several commands share."""

from typing import Annotated, Any

import typer

from ckptd_proto import places

from .. import config


def setting(flag: str, metavar: str, default: str, help: str) -> Any:
    return typer.Option(f"--{flag}", envvar=config.variable(flag), metavar=metavar, show_default=default, help=help)


Store = Annotated[str | None, setting("store", "URL", places.DEFAULT_STORE, "A folder, or s3://bucket/prefix.")]
Address = Annotated[str | None, setting("address", "ADDRESS", "the store's own socket", "A sidecar's gRPC address.")]
BufferDir = Annotated[str | None, setting("buffer-dir", "DIR", "in /dev/shm", "Where shards wait. Best in memory.")]
BufferSize = Annotated[
    str | None, setting("buffer-size", "SIZE", "half of the memory", "The buffer's budget, such as 64GiB.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, in the shape that REST uses.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
Ref = Annotated[str, typer.Argument(metavar="REF", help="latest, best, a step, a tag or an id.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Only say what would go.")]
