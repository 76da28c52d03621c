"""`ckptd prune` and `ckptd rm`."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ckptd_common import names, text

from ..core import retention
from ..core.models import Removal
from ..core.records import Retention
from ..repository import copies, erase, refs
from ..repository import prune as pruning
from . import options, output
from .runs import open_run


def _carry_out(
    act: Callable[[Removal | None], Removal], dry_run: bool, yes: bool, json: bool, whole: bool = False
) -> None:
    """`act` previews when given nothing, and otherwise does what that preview showed."""
    removal = act(None)
    subject = f"run {removal.run!r} with its " if whole else ""
    if not dry_run:
        if (removal.deleted or whole) and not yes:
            output.confirm(
                f"Delete {subject}{output.checkpoints(removal.deleted)}, and free {text.size(removal.freed_bytes)}?"
            )
        done = act(removal)
        removal = done.model_copy(update={"spared": removal.spared | done.spared})
    if json:
        output.as_json(removal)
        return
    for id, reason in removal.spared.items():
        print(f"Step {names.step_of(id)} stays, as {reason}.")
    freed = text.size(removal.freed_bytes)
    if not (removal.deleted or removal.freed_bytes or whole):
        print("Nothing to delete.")
    elif dry_run:
        print(*removal.deleted, sep="\n", end="\n" * bool(removal.deleted))
        print(f"Would delete {subject}{output.checkpoints(removal.deleted)}, and free {freed}.")
    else:
        print(f"Deleted {subject}{output.checkpoints(removal.deleted)}, and freed {freed}.")
    if removal.compacted:
        print(f"Compacted the run's history, which removed {text.count(removal.compacted, 'small object')}.")


def prune(
    run: options.Run,
    keep_last: Annotated[int | None, typer.Option(min=1, max=2**50, metavar="N", help="Keep the newest N.")] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, max=2**50, metavar="N", help="Keep steps that are multiples of N.")
    ] = None,
    keep_best: Annotated[str | None, typer.Option(metavar="METRIC:min|max[:N]", help="Keep the best N.")] = None,
    abandoned: Annotated[bool, typer.Option("--abandoned", help="Also delete what is off the current line.")] = False,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Apply the run's retention policy, or the --keep options in its place, and clear what crashes and history left."""
    given = Retention(
        keep_last=keep_last,
        keep_every=keep_every,
        keep_best=options.best_rule("--keep-best", keep_best) if keep_best else None,
    )
    history = open_run(store, run)
    if given.keep_best:
        # A mistyped metric would keep nothing.
        refs.resolve(history, "best", given.keep_best)
    is_copy = copies.is_copy(history)
    if given.keeps_all and (is_copy or history.retention().keeps_all) and not (json or abandoned):
        what = "is a copy, and so has" if is_copy else "has"
        print(f"Run {history.name!r} {what} no retention policy. --keep-last and the like give one.", file=sys.stderr)
    elif given.keeps_all and (best := history.retention().keep_best):
        scores, _ = history.scores(best.metric, list(history.line(history.durable)))
        if not retention.ranked(best, scores):
            print(f"No checkpoint has the metric {best.metric!r} yet, so keep_best keeps all.", file=sys.stderr)
    rules = pruning.Rules(None if given.keeps_all and not is_copy else given, abandoned)

    def act(shown: Removal | None) -> Removal:
        agreed = dataclasses.replace(rules, only=set(shown.deleted)) if shown else rules
        return pruning.prune(history.catalog, history.name, agreed, dry_run=shown is None)

    _carry_out(act, dry_run, yes, json)


def rm(
    run: options.Run,
    ref: Annotated[
        str | None, typer.Argument(metavar="[REF]", show_default="the whole run", help="What to delete.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Remove a run although a job or a reader seems to use it.")
    ] = False,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Delete one checkpoint, or a whole run. Files that ckptd did not write stay."""
    history = open_run(store, run)
    catalog, name = history.catalog, history.name
    if ref is None:
        _carry_out(
            lambda shown: erase.erase(catalog, name, dry_run=not shown, force=force), dry_run, yes, json, whole=True
        )
    else:
        id = refs.resolve(history, ref)
        _carry_out(lambda shown: pruning.delete(catalog, name, id, dry_run=not shown), dry_run, yes, json)
