"""Options that several commands share."""

from typing import Annotated, Any

import typer

from ckptd_common import spelling

from .. import flags
from ..core.records import Best


def _setting(name: str, flag: flags.Flag) -> Any:
    return typer.Option(
        name, envvar=flags.variable(name), metavar=flag.metavar, show_default=flag.default, help=flag.help
    )


def of_sidecar(name: str) -> Any:
    return _setting(name, flags.FLAGS[name])


def best_rule(flag: str, value: str) -> Best:
    if (rule := spelling.best_rule(value)) is None or not 0 < rule[2] < 2**31:
        raise ValueError(f"{flag}: {value!r} is not a rule. Write it like loss:min or accuracy:max:3.")
    return Best(metric=rule[0], mode=rule[1], count=rule[2])


REFS = "latest, best, healthy, a step, a tag or an id. REF~N is N checkpoints before REF."
Store = Annotated[str | None, of_sidecar("--store")]
BufferDir = Annotated[str | None, of_sidecar("--buffer-dir")]
BufferSize = Annotated[str | None, of_sidecar("--buffer-size")]
Address = Annotated[
    str | None, _setting("--address", flags.Flag("ADDRESS", "the store's own socket", "A sidecar's gRPC address."))
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, in the shape that REST uses.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
Ref = Annotated[str, typer.Argument(metavar="REF", help=REFS)]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Only say what would go.")]
