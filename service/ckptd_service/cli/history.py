"""`ckptd tag`, `mark`, `rollback` and `verify`."""

from collections import defaultdict
from typing import Annotated

import typer

from ckptd_common import names, text

from ..core.models import Verification
from ..core.records import Mark
from ..errors import Corrupt
from ..repository import edits, effects, refs
from ..repository.history import History
from ..repository.verify import verify as check
from . import options, output
from .runs import open_run


def _report(history: History, id: str, json: bool, done: str) -> None:
    if json:
        output.as_json(History.stored(history.catalog, history.name).checkpoint(id))
    else:
        print(done)


def tag(
    run: options.Run,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tag.")],
    ref: Annotated[
        str | None, typer.Argument(metavar="[REF]", show_default="latest", help="What it is to name.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", "-d", help="Remove the tag.")] = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Set, move or remove a tag. Retention never deletes a tagged checkpoint."""
    name = names.stored_tag_name(name) if delete else names.tag_name(name)
    if delete and ref:
        raise ValueError("--delete takes no REF. Leave one of them out.")
    history = open_run(store, run)
    id = refs.tagged(history, name) if delete else refs.resolve(history, ref or "latest")
    if delete:
        edits.untag(history, name)
        _report(history, id, json, f"Removed the tag {name!r} from step {names.step_of(id)}.")
        return
    edits.tag(history, name, id)
    was = f" (it was on step {names.step_of(old)})" if (old := history.tags.get(name, id)) != id else ""
    _report(history, id, json, f"Tagged step {names.step_of(id)} as {name!r}{was}.")


def mark(
    run: options.Run,
    ref: options.Ref,
    health: Annotated[str, typer.Argument(metavar="ok|suspect", help="Your verdict.")],
    reason: Annotated[
        str, typer.Option("--reason", "-m", metavar="TEXT", show_default=False, help="Why, for those who come after.")
    ] = "",
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Say that a checkpoint is ok or suspect, whatever the checks have found."""
    verdict, history = Mark.of(health, reason), open_run(store, run)
    id = refs.resolve(history, ref)
    edits.mark(history, id, verdict)
    _report(history, id, json, f"Marked step {names.step_of(id)} as {verdict.health}.")


def rollback(
    run: options.Run,
    ref: options.Ref,
    yes: options.Yes = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Make a checkpoint the latest, and fence the running job. Later checkpoints stay until `prune --abandoned`."""
    history = open_run(store, run)
    id = refs.resolve(history, ref)
    step = names.step_of(id)
    if not yes:
        change = effects.Change(kind="rollback", id=id)
        agreed = effects.of(history, change, None)
        output.confirm("\n".join([*agreed, f"Roll run {history.name!r} back to step {step}?"]))
        effects.confirm(history := open_run(store, run), change, None, agreed)
    said = f"Rolled run {history.name!r} back. Its next restore gets step {step}."
    if history.checkpoint(id).health == "suspect":
        said = f"Rolled run {history.name!r} back to step {step}. It is suspect, so to resume from it, mark it as ok."
    edits.rollback(history, id)
    _report(history, id, json, said)


def _verdict(found: Verification) -> str:
    if found.suspect and not found.damage:
        return f" Nothing is damaged, but it has {text.count(len(found.suspect), 'suspect checkpoint')}."
    return "" if found.damage else " All are sound."


def verify(
    run: options.Run,
    ref: Annotated[str | None, typer.Argument(metavar="[REF]", show_default="all", help="Check only this one.")] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Read every stored byte of a run's checkpoints, and name what is damaged or suspect."""
    history = open_run(store, run)
    only = refs.resolve(history, ref) if ref else None
    with output.progress("verifying", adds_up=True) as on_progress:
        found = check(history, only, on_progress)
    if json:
        output.as_json(found)
    else:
        for damage in found.damage:
            print(damage.message)
            for id in damage.checkpoints:
                print(f"  affects step {names.step_of(id)} ({id})")
        read = f"{text.count(found.checkpoints, 'checkpoint')}: {text.count(found.objects, 'object')}"
        alike = defaultdict(list)
        for id, findings in sorted(found.suspect.items()):
            alike[findings].append(names.step_of(id))
        for findings, steps in alike.items():
            which = f"Steps {text.listing(steps)} are" if steps[1:] else f"Step {steps[0]} is"
            print(f"{which} suspect: {'; '.join(findings)}.")
        print(f"Read {read}, {text.size(found.nbytes)}.{_verdict(found)}")
    if found.damage:
        affected = text.count(len({id for damage in found.damage for id in damage.checkpoints}), "checkpoint")
        raise Corrupt(f"found {text.count(len(found.damage), 'damaged object')}, affecting {affected}.")
