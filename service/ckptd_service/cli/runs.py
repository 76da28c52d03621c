"""`ckptd ls`, and opening a run for the other commands. They read the store, so they see what is durable."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import typer

from ckptd_common import names, store_names, text

from ..core import lineage
from ..core.jobs import LOOP, times
from ..core.models import Checkpoint, Origin, PastJob
from ..errors import Corrupt, NotFound
from ..repository import jobs, refs
from ..repository.catalog import Catalog
from ..repository.history import History
from ..stores import open_store
from . import graph, options, output, run_list
from .status import sidecars_view

_JOBS_SHOWN = 5


def open_catalog(store: str | None) -> Catalog:
    url = store_names.store_to_read(store)
    if store_names.is_missing_folder(url):
        raise NotFound(f"there is no store at {url}. Check --store or CKPTD_STORE.")
    return Catalog(open_store(url))


def open_run(store: str | None, run: str) -> History:
    name = names.run_name(run)
    return History.stored(open_catalog(store), name).require()


def resolve_to_read(history: History, ref: str) -> str:
    """Raises if `ref` is `latest`, and damage has taken that out of the listing."""
    id = refs.resolve(history, ref)
    if names.ref_name(ref) == "latest" and (lost := history.lost()) and lost.problem:
        raise Corrupt(f"{lost.problem.message} Name an earlier checkpoint.")
    return id


def describe_job(job: PastJob) -> str:
    start = "began the run" if job.resumed_step is None else f"resumed step {job.resumed_step}"
    start += f" in place of {names.step_of(job.instead_of)}" if job.instead_of else ""
    saved = "" if job.last_step is None else f", saved up to step {job.last_step}"
    return f"{output.moment(job.started_at)}{job.host and ' on '}{job.host}: {start}{saved}, {jobs.outcome(job)}"


def as_seen_here(history: History, stored: Iterable[PastJob]) -> list[PastJob]:
    """The jobs, with the one that this host's sidecar has judged in place of what the store says of it."""
    seen = sidecars_view(history.catalog.store.url).get(history.name)
    return list({job.id: job for job in (*stored, seen.job if seen else None) if job}.values())


def ls(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="List this run's checkpoints.")] = None,
    sort: Annotated[
        run_list.Order | None,
        typer.Option(metavar="ORDER", case_sensitive=False, show_default="name", help=run_list.ORDERS),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="METRIC:min|max", show_default="each run's keep_best", help="What to score the runs by."),
    ] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """List the runs in a store, or a run's durable checkpoints and their lineage, newest first."""
    if run is None:
        rule = None if metric is None else options.best_rule("--metric", metric)
        run_list.show(open_catalog(store), sort or run_list.Order.by_name, rule, json=json)
    elif sort or metric:
        raise ValueError("--sort and --metric are for the list of runs. Leave RUN out.")
    else:
        _list_checkpoints(open_run(store, run), json)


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
    if not json:
        try:
            remarks = list(_remarks(history))
        except Corrupt as error:
            remarks = [f"The table may be wrong, as {error}"]
        if remarks:
            print("", *remarks, sep="\n")


def _remarks(history: History) -> Iterator[str]:
    line = list(history.line(history.durable))
    if line and (origin := Origin.of(history.checkpoint(line[0]))):
        yield f"It started from {output.origin(origin)}."
    if line and (latest := history.checkpoint(line[0])).health == "suspect":
        healthy = history.healthy(line)
        way_back = f"The newest healthy one is step {names.step_of(healthy)}." if healthy else "None is healthy."
        yield f"The latest, step {latest.step}, is suspect: {'; '.join(latest.findings)}. {way_back}"
    if line and len(failed := jobs.failed_resumes(history, line[0])) >= LOOP:
        yield f"Step {names.step_of(line[0])} has been resumed {times(len(failed))}, and no later step was saved."
    if followed := history.run.holds().followed(reversed(line), time.time()):
        yield f"A follower has yet to finish with step {text.listing([names.step_of(id) for id in followed])}."
    # A run that has gone well gets only its table.
    recent = jobs.of(history, _JOBS_SHOWN)
    shown = as_seen_here(history, (job for job in recent.all if job in (recent.current, *recent.all[-_JOBS_SHOWN:])))
    if any(job.state not in ("closed", "training") for job in shown):
        yield "The last jobs:"
        yield from (f"  {describe_job(job)}" for job in reversed(shown))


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
            labels.get(refs.resolve(history, "best"), []).append("best")
    for lanes, id in graph.draw(before, line[0] if line else None):
        if id is None:
            yield [lanes]
            continue
        c = by_id[id]
        saved = "damaged" if c.problem else output.moment(c.saved_at)
        sizes = text.size(c.nbytes), text.size(c.stored_bytes)
        tags = [*labels[id], *["(suspect)"] * (c.health == "suspect"), *c.tags, *(f"[{name}]" for name in c.aliases)]
        yield [lanes, c.step, saved, *sizes, ", ".join(tags), output.metrics(c.metrics), id]
