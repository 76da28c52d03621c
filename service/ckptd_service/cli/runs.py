"""`ckptd ls`, and opening a run for the other commands. They read the store, so they see what is durable."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import typer

from ckptd_common import names, store_names, text

from ..core import lineage
from ..core.jobs import LOOP, times
from ..core.models import Checkpoint, PastJob, Run
from ..errors import Corrupt, NotFound
from ..repository import jobs, refs, resuming
from ..repository.catalog import Catalog
from ..repository.history import History
from ..stores import open_store
from . import graph, options, output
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
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """List the runs in a store, or a run's durable checkpoints and their lineage, newest first."""
    if run is None:
        _list_runs(open_catalog(store), json)
    else:
        _list_checkpoints(open_run(store, run), json)


def _run_row(run: Run) -> list[object]:
    c, job = run.latest, text.printable(jobs.outcome(run.last_job), 80) if run.last_job else run.state
    latest = [c.step, text.size(c.nbytes), output.moment(c.saved_at), c.health] if c else ["-", "", "", ""]
    return [run.name, run.checkpoint_count, *latest, job]


def _list_runs(catalog: Catalog, json: bool) -> None:
    runs = [resuming.summary_or_problem(History.stored(catalog, name)) for name in catalog.run_names()]
    seen = {name: {"state": one.state, "last_job": one.job} for name, one in sidecars_view(catalog.store.url).items()}
    runs = [run.model_copy(update=seen.get(run.name)) for run in runs]
    if json:
        output.as_json(runs)
    elif not runs:
        print(f"No runs in {catalog.store.url}.")
    else:
        output.table(["RUN", "CHECKPOINTS", "LATEST", "SIZE", "SAVED", "HEALTH", "LAST JOB"], map(_run_row, runs))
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
    if not json:
        try:
            remarks = list(_remarks(history))
        except Corrupt as error:
            remarks = [f"The table may be wrong, as {error}"]
        if remarks:
            print("", *remarks, sep="\n")


def _remarks(history: History) -> Iterator[str]:
    line = list(history.line(history.durable))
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
