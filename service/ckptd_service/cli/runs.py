"""`ckptd ls` and `ckptd show`. They read the store, so they see what is durable."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import typer

from ckptd_proto import names, places, text

from ..core import lineage
from ..core.models import Checkpoint
from ..errors import Corrupt, NotFound
from ..repository.catalog import Catalog
from ..repository.history import History
from ..stores import open_store
from . import graph, options, output


def open_catalog(store: str | None) -> Catalog:
    url = places.chosen_store(store)
    if places.is_missing_folder(url):
        raise NotFound(f"there is no store at {url}. Name one with --store or CKPTD_STORE.")
    return Catalog(open_store(url))


def open_run(store: str | None, run: str) -> History:
    name = names.run_name(run)
    return History.stored(open_catalog(store), name).require()


def ls(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="List this run's checkpoints.")] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """List the runs in a store, or a run's durable checkpoints and their lineage, newest first."""
    if run is None:
        _list_runs(open_catalog(store), json)
    else:
        _list_checkpoints(open_run(store, run), json)


def _list_runs(catalog: Catalog, json: bool) -> None:
    runs = [History.stored(catalog, name).overview() for name in catalog.run_names()]
    if json:
        output.as_json(runs)
    elif not runs:
        print(f"No runs in {catalog.store.url}.")
    else:
        output.table(
            ["RUN", "CHECKPOINTS", "LATEST", "SIZE", "SAVED"],
            (
                [run.name, run.checkpoint_count]
                + ([c.step, text.size(c.nbytes), output.moment(c.saved_at)] if (c := run.latest) else ["-", "", ""])
                for run in runs
            ),
        )
        for run in runs:
            if run.problem:
                print(f"Run {run.name!r} can't be read: {run.problem.message}", file=sys.stderr)


def _list_checkpoints(history: History, json: bool) -> None:
    checkpoints = history.checkpoints()
    if json:
        output.as_json(checkpoints)
    elif not checkpoints:
        # It raises if there are signs that some have gone missing.
        history.latest()
        print(f"Run {history.name!r} has no durable checkpoints yet.")
    else:
        output.table(["", "STEP", "SAVED", "SIZE", "STORED", "TAGS", "METRICS", "ID"], _rows(history, checkpoints))


def _rows(history: History, checkpoints: Sequence[Checkpoint]) -> Iterator[Sequence[object]]:
    by_id = {checkpoint.id: checkpoint for checkpoint in checkpoints}
    labels: dict[str, list[str]] = {id: [] for id in by_id}
    line: list[str] = []
    before: Mapping[str, str | None] = dict.fromkeys(by_id)

    def parent(attempt: str) -> str | None:
        return history.parent(attempt) if attempt in history.attempts else None

    # With the lineage broken, the ids are what the user needs most.
    with contextlib.suppress(Corrupt):
        line = list(history.line(by_id))
        labels |= {id: ["(abandoned)"] for id in by_id.keys() - set(line)} | {id: ["latest"] for id in line[:1]}
        before = lineage.predecessors(by_id, parent)
        with contextlib.suppress(NotFound):
            labels.get(history.resolve("best"), []).append("best")
    for lanes, id in graph.draw(before, line[0] if line else None):
        if id is None:
            yield [lanes]
            continue
        c = by_id[id]
        saved = "damaged" if c.problem else output.moment(c.saved_at)
        sizes = text.size(c.nbytes), text.size(c.stored_bytes)
        yield [
            lanes,
            c.step,
            saved,
            *sizes,
            ", ".join([*labels[id], *c.tags, *(f"[{alias}]" for alias in c.aliases)]),
            output.metrics(c.metrics),
            id,
        ]


def show(
    run: options.Run, ref: options.Ref = "latest", store: options.Store = None, json: options.Json = False
) -> None:
    """Describe one durable checkpoint."""
    history = open_run(store, run)
    checkpoint = history.checkpoint(history.resolve(ref))
    if checkpoint.problem:
        raise Corrupt(checkpoint.problem.message)
    if json:
        output.as_json(checkpoint)
        return
    output.fields(
        [
            ("run", history.name),
            ("step", checkpoint.step),
            ("id", checkpoint.id),
            ("status", checkpoint.status),
            ("saved", output.moment(checkpoint.saved_at)),
            ("ranks", checkpoint.world_size),
            ("size", text.size(checkpoint.nbytes)),
            ("stored", text.size(checkpoint.stored_bytes)),
            ("tags", ", ".join(checkpoint.tags)),
            ("aliases", ", ".join(checkpoint.aliases)),
            ("line", "abandoned" if checkpoint.abandoned else ""),
            ("metrics", output.metrics(checkpoint.metrics)),
        ]
    )
