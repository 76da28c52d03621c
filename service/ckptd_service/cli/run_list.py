"""`ckptd ls` without a run: the store's runs, side by side."""

import enum
import math
import sys
from collections.abc import Sequence

from ckptd_common import text

from ..core.models import Run
from ..core.records import Best
from ..errors import NotFound
from ..repository import jobs, resuming
from ..repository.catalog import Catalog
from ..repository.history import History
from . import output
from .status import sidecars_view

ORDERS = "Sort the runs: by name, by their best or their latest score, or by when they last saved."


class Order(str, enum.Enum):
    by_name = "name"
    best = "best"
    latest = "latest"
    saved = "saved"


def _rank(run: Run, order: Order) -> tuple[bool, str, float]:
    """The best or the newest comes first. Runs that go by different metrics stay apart."""
    if order is Order.saved:
        saved_at = run.latest and run.latest.saved_at
        return not saved_at, "", -saved_at.timestamp() if saved_at else 0
    if order is Order.by_name or (score := run.score) is None:
        return True, "", 0
    value = (score.best if order is Order.best else score.latest) * (1 if score.mode == "min" else -1)
    return False, f"{score.metric}:{score.mode}", math.inf if math.isnan(value) else value


def _row(run: Run) -> dict[str, object]:
    row: dict[str, object] = {"RUN": run.name, "CHECKPOINTS": run.checkpoint_count, "LATEST": "-"}
    if c := run.latest:
        row |= {"LATEST": c.step, "SIZE": text.size(c.nbytes), "SAVED": output.moment(c.saved_at), "HEALTH": c.health}
    if score := run.score:
        best = f"{score.best:.6g} (step {score.best_step})"
        row |= {"METRIC": score.metric, "BEST SCORE": best, "LATEST SCORE": f"{score.latest:.6g}"}
    if run.origin:
        row["STARTED FROM"] = f"{text.printable(run.origin.run)} (step {run.origin.step})"
    return row | {"LAST JOB": text.printable(jobs.outcome(run.last_job), 80) if run.last_job else run.state}


def _table(runs: Sequence[Run]) -> None:
    rows = list(map(_row, runs))
    optional = [
        name for name in ("METRIC", "BEST SCORE", "LATEST SCORE", "STARTED FROM") if any(name in r for r in rows)
    ]
    headings = ["RUN", "CHECKPOINTS", "LATEST", "SIZE", "SAVED", "HEALTH", *optional, "LAST JOB"]
    output.table(headings, ([row.get(name, "") for name in headings] for row in rows))


def show(catalog: Catalog, order: Order, rule: Best | None, *, json: bool) -> None:
    runs = [resuming.summary_or_problem(History.stored(catalog, name), rule) for name in catalog.run_names()]
    seen = {name: {"state": one.state, "last_job": one.job} for name, one in sidecars_view(catalog.store.url).items()}
    runs = sorted((run.model_copy(update=seen.get(run.name)) for run in runs), key=lambda run: _rank(run, order))
    if runs and (rule or order in (Order.best, Order.latest)) and not any(run.score for run in runs):
        known = sorted({repr(name) for run in runs if run.latest for name in run.latest.metrics})
        lack = f"a number for the metric {rule.metric!r}" if rule else "a score by keep_best"
        raise NotFound(
            f"no run has {lack}. Pass --metric NAME:min or NAME:max. They have: {text.listing(known) or 'none'}."
        )
    if json:
        output.as_json(runs)
    elif not runs:
        print(f"No runs in {catalog.store.url}.")
    else:
        _table(runs)
        for run in runs:
            if run.problem:
                print(f"Run {run.name!r} can't be read: {run.problem.message}", file=sys.stderr)
