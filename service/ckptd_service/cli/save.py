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
    tags: Annotated[list[str] | None, typer.Option("--tag", metavar="NAME", help="A tag for the checkpoint.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="End only once the checkpoint is durable.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="The limit of --wait. Default: 10m.")] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Ask the running job to save at its next step, and to flush that checkpoint."""
    if tags and tags[1:]:
        raise ValueError("a request takes one --tag. Add more with `ckptd tag` once it has saved.")
    if timeout is not None and not wait:
        raise ValueError("--timeout limits --wait. Add --wait, or leave --timeout out.")
    tag = names.tag_name(tags[0]) if tags else None
    try:
        patience = spelling.parse_seconds("10m" if timeout is None else timeout)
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
