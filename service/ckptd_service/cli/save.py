"""`ckptd save`."""

import time
from typing import Annotated

import typer

from ckptd_common import names, spelling

from ..core.models import SaveRequest
from ..repository import requests
from ..repository.catalog import Catalog
from ..repository.history import History
from . import options, output
from .runs import open_run


def _await(catalog: Catalog, request: SaveRequest, patience: float) -> SaveRequest:
    waiter, deadline = requests.Waiter(request), time.monotonic() + patience
    while not (answered := waiter.look(History.stored(catalog, request.run))):
        if time.monotonic() >= deadline:
            raise waiter.timeout(patience)
        time.sleep(requests.PAUSE)
    return answered


def save(
    run: options.Run,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="A tag for the new checkpoint.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="End only once the checkpoint is durable.")] = False,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long --wait waits at most.")] = "10m",
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Ask the running job to save at its next step, and to flush that checkpoint."""
    tag = None if tag is None else names.tag_name(tag)
    try:
        patience = spelling.parse_seconds(timeout)
    except ValueError as error:
        raise ValueError(f"--timeout: {error}") from None
    request = requests.ask(history := open_run(store, run), tag)
    if wait:
        request = _await(history.catalog, request, patience)
    if json:
        output.as_json(request)
    elif found := request.checkpoint:
        print(f"Step {found.step} of run {request.run!r} is durable{f', with the tag {tag!r}' * bool(tag)}.")
        if found.findings:
            print(f"It is suspect: {'; '.join(found.findings)}.")
    else:
        print(f"Asked the job of run {request.run!r} to save. Add --wait to see that it does.")
