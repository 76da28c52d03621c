"""Tables and JSON for the terminal."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from ckptd_common import names, text

from ..core.models import Origin
from ..core.records import Model
from ..errors import ServiceError

_NUMBERS = {"STEP", "SIZE", "STORED", "OWN", "RANK", "RANKS", "CHECKPOINTS", "LATEST", "RELATIVE", "LARGEST", "CHANGED"}


def _console() -> Console:
    # A pipe gets whole lines.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)


def as_json(value: Model | Sequence[Model]) -> None:
    data = value.model_dump_json() if isinstance(value, Model) else f"[{','.join(v.model_dump_json() for v in value)}]"
    print(json.dumps(json.loads(data), indent=2, ensure_ascii=False))


def _print(table: Table, rows: Iterable[Sequence[object]]) -> None:
    for row in rows:
        # Text, not str: rich would read brackets in users' names as markup.
        table.add_row(*(Text(str(cell)) for cell in row))
    console = _console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(Text(heading), justify="right" if heading in _NUMBERS else "left", overflow="fold")
    _print(result, rows)


def fields(values: Iterable[tuple[str, object]]) -> None:
    result = Table(box=None, pad_edge=False, show_header=False)
    result.add_column(style="bold")
    result.add_column(overflow="fold")
    _print(result, ((name, value) for name, value in values if value not in ("", None)))


@contextlib.contextmanager
def progress(verb: str, *, adds_up: bool = False) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, if that is a terminal. Tell it the bytes done, or to add, and the bytes in all."""
    columns = verb, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: None
        return
    with Progress(*columns, console=console) as bar:
        task = bar.add_task(verb, total=None)
        yield lambda size, total: bar.update(task, total=total, advance=size, completed=None if adds_up else size)


def confirm(question: str) -> None:
    """Asks on standard error, and ends the command unless the answer is yes."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
        raise ValueError("there is nobody to ask, so nothing was changed. Add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise ServiceError("nothing was changed.")


def moment(value: datetime | None) -> str:
    return value.astimezone().strftime("%Y-%m-%d %H:%M:%S") if value else ""


def checkpoints(ids: Sequence[str]) -> str:
    steps = text.listing([names.step_of(id) for id in ids])
    return text.count(len(ids), "checkpoint") + (steps and f" (step {steps})")


def origin(value: Origin) -> str:
    return f"step {value.step} of run {value.run!r} ({value.id})"


def metrics(values: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:.6g}" for name, value in values.items())


def settings(values: Mapping[str, object]) -> list[str]:
    """A line for each value of nested dicts."""
    return [f"{text.printable(path)} = {text.as_json(value)}" for path, value in text.flat(values).items()]
