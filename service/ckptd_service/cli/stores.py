"""`ckptd du` and `ckptd cp`."""

import sys
from typing import Annotated

import typer

from ckptd_common import names, store_names, text

from ..core.models import Copied, Usage
from ..errors import Corrupt, Deleted, NewerFormat
from ..repository import copying
from ..repository.catalog import Catalog
from ..repository.history import History
from ..repository.usage import usage
from ..stores import open_store
from . import options, output
from .runs import open_catalog, open_run, resolve_to_read

_TRIES = 5


def du(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Break this run down by checkpoint.")] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Show the bytes that runs take in a store. What several checkpoints share counts once."""
    if run is not None:
        found = usage(open_run(store, run))
        (output.as_json if json else _of_run)(found)
        return
    catalog, runs = open_catalog(store), []
    for name in catalog.run_names():
        try:
            runs.append(usage(History.stored(catalog, name, with_jobs=False)))
        except NewerFormat as error:
            print(f"Run {name!r} can't be read: {error}", file=sys.stderr)
    if json:
        output.as_json(runs)
    elif not runs:
        print(f"No runs in {catalog.store.url}.")
    else:
        groups = [(one.run, [one]) for one in runs] + [("(all)", runs)] * (len(runs) > 1)
        output.table(["RUN", "CHECKPOINTS", "SIZE", "STORED"], ([name, *_sums(some)] for name, some in groups))


def _sums(runs: list[Usage]) -> tuple[int, str, str]:
    nbytes, stored = sum(one.nbytes for one in runs), sum(one.stored_bytes for one in runs)
    return sum(len(one.checkpoints) for one in runs), text.size(nbytes), text.size(stored)


def _of_run(found: Usage) -> None:
    rows = [(c.step, text.size(c.nbytes), text.size(c.own_bytes), c.id) for c in reversed(found.checkpoints)]
    if rows:
        output.table(["STEP", "SIZE", "OWN", "ID"], rows)
        print()
    unused = f"{text.size(found.unused_bytes)} of unfinished flushes, which `ckptd prune` clears if they were cut off"
    output.fields(
        [
            ("own", f"{text.size(sum(c.own_bytes for c in found.checkpoints))}, which one checkpoint alone uses"),
            ("shared", f"{text.size(found.shared_bytes)}, which several use"),
            ("unused", unused if found.unused_bytes else ""),
            ("other", f"{text.size(found.other_bytes)} of records and other files"),
            ("stored", f"{text.size(found.stored_bytes)} in all, for {text.size(found.nbytes)} of checkpoints"),
        ]
    )


def cp(
    run: options.Run,
    ref: Annotated[
        str | None, typer.Argument(metavar="[REF]", show_default="the whole run", help="Copy only this checkpoint.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(metavar="STORE", show_default="the same store", help="The store to copy to.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", show_default="RUN", help="The copy's name there.")
    ] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Copy a run or one checkpoint, with its tags and metrics. Run it again to finish, or to add what is new."""
    if ref and ("/" in ref or to is name is None):
        raise ValueError(f"{ref!r} is in the place of a REF. Name the store to copy to with --to, or a name with --as.")
    source = open_run(store, run)
    try:
        url = source.catalog.store.url if to is None else store_names.store_url(to)
    except ValueError as error:
        raise ValueError(f"--to: {error}") from None
    copy_name = source.name if name is None else names.run_name(name)
    if (url, copy_name) == (source.catalog.store.url, source.name):
        raise ValueError("that is the run itself. Name another store with --to, or another name with --as.")
    if f"{url}/".startswith(f"{source.catalog.store.url}/{source.name}/"):
        raise ValueError("--to lies inside the run itself. It names a store, in which the copy gets its own folder.")
    done = _copy(source, ref, History.stored(Catalog(open_store(url)), copy_name))
    (output.as_json if json else _report)(done)
    if done.damaged:
        raise Corrupt(f"{text.count(len(done.damaged), 'checkpoint')} could not be copied, because of damage.")


def _copy(source: History, ref: str | None, target: History, tries: int = _TRIES) -> Copied:
    only = resolve_to_read(source, ref) if ref else None
    try:
        with output.progress("copying", adds_up=True) as on_progress:
            return copying.copy(source, target, only, on_progress)
    except Deleted:
        if tries == 1:
            raise
    # The run is training, and its retention was quicker.
    source, target = (History.stored(one.catalog, one.name) for one in (source, target))
    return _copy(source, ref, target, tries - 1)


def _report(done: Copied) -> None:
    for id, reason in done.left_out.items():
        print(f"Step {names.step_of(id)} was left out, as {reason}.")
    for id, message in done.damaged.items():
        print(f"Step {names.step_of(id)} was not copied: {message}")
    what = output.checkpoints(done.copied)
    before = f" It had {len(done.present)} already." if done.present else ""
    print(f"Copied {what} to run {done.run!r} in {done.store}, and wrote {text.size(done.written_bytes)}.{before}")
    if done.latest:
        print(f"Its latest is step {names.step_of(done.latest)}.")
