"""`ckptd show`. It reads the store, so it sees what is durable."""

from collections.abc import Iterator
from typing import Annotated

import typer

from ckptd_common import text
from ckptd_common.names import AWAITS_FILES, LINK, ORIGIN_KEY, OWN_KEY, attempt_of

from ..core import trees
from ..core.jobs import times
from ..core.lineage import are_one_job
from ..core.models import Checkpoint, Key, Origin
from ..errors import Corrupt, NotFound
from ..repository import jobs, refs
from ..repository.history import History
from ..repository.keys import keys as read_keys
from . import options, output
from .runs import as_seen_here, describe_job, open_run

_RESUMES_SHOWN = 5


def show(
    run: options.Run,
    ref: options.Ref = "latest",
    keys: Annotated[bool, typer.Option("--keys", help="List what it holds, without reading any tensor.")] = False,
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="As --keys, but only what is at or below this path.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(metavar="RANK", min=0, help="As --keys, but only what this rank has.")
    ] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Describe one durable checkpoint: its health, metrics and metadata, or its keys."""
    history = open_run(store, run)
    try:
        checkpoint = history.checkpoint(refs.resolve(history, ref))
    except NotFound as error:
        if keys and key is None and not (ref.isdigit() or ref == "latest"):
            raise NotFound(f"{error} If that is a key path, write `--key {ref}`.") from None
        raise
    if checkpoint.problem:
        raise Corrupt(checkpoint.problem.message)
    if keys or key is not None or rank is not None:
        everything = read_keys(history.run, checkpoint.id, rank)
        if not (found := trees.below(everything, key or "")) and key:
            tops = list(dict.fromkeys(one.path.partition("/")[0] for one in everything))
            raise NotFound(f"step {checkpoint.step} has no key {key!r}. It has {text.listing(tops)}.")
        (output.as_json if json else _list_keys)(found)
    elif json:
        output.as_json(checkpoint)
    else:
        output.fields(_fields(history, checkpoint))


def _list_keys(keys: list[Key]) -> None:
    def row(key: Key) -> list[str]:
        note = f"tied to {key.tied_to}" if key.tied_to else f"saved by {key.copies} ranks or groups" * (key.copies > 1)
        kind = key.dtype if key.type == "tensor" else " ".join(filter(None, [key.type, key.dtype]))
        shape = "" if key.shape is None else str(list(key.shape))
        return [key.path, kind or "", shape, text.size(key.nbytes) if key.nbytes else "", note]

    output.table(["KEY", "TYPE", "SHAPE", "SIZE", ""], map(row, keys))
    tensors = sum(key.type == "tensor" and not key.tied_to for key in keys)
    print(f"{text.count(len(keys), 'key')}, {text.count(tensors, 'tensor')}, {text.size(sum(k.nbytes for k in keys))}.")


def _fields(history: History, checkpoint: Checkpoint) -> Iterator[tuple[str, object]]:
    mark = checkpoint.mark
    yield "run", history.name
    yield "step", checkpoint.step
    yield "id", checkpoint.id
    yield "status", checkpoint.status
    marked_ok = f", as marked{mark.reason and ': '}{mark.reason}" if mark and mark.health == "ok" else ""
    yield "health", checkpoint.health + marked_ok
    yield from (("", finding) for finding in checkpoint.findings)
    yield from (("note", note) for note in checkpoint.notes)
    yield "saved", output.moment(checkpoint.saved_at)
    yield "ranks", checkpoint.world_size
    yield "size", text.size(checkpoint.nbytes)
    yield "stored", text.size(checkpoint.stored_bytes)
    yield "tags", ", ".join(checkpoint.tags)
    yield "aliases", ", ".join(checkpoint.aliases)
    yield "lacks", "files that were written after its save" * (AWAITS_FILES in checkpoint.paths)
    yield "saved to", ", ".join(path for path in checkpoint.paths if not path.startswith(("./", LINK, AWAITS_FILES)))
    yield "line", "abandoned" if checkpoint.abandoned else ""
    yield "started from", output.origin(origin) if (origin := Origin.of(checkpoint)) else ""
    yield "metrics", output.metrics(checkpoint.metrics)
    parts = ("metadata", checkpoint.metadata, OWN_KEY), ("saved by", checkpoint.metadata.get(OWN_KEY), ORIGIN_KEY)
    for label, values, shown in parts:
        lines = output.settings({k: v for k, v in values.items() if k != shown}) if isinstance(values, dict) else []
        yield from ((label * (number == 0), line) for number, line in enumerate(lines))
    past = as_seen_here(history, jobs.of(history).all)
    own = [job for job in past if are_one_job(job.id, attempt_of(checkpoint.id))]
    yield from (("job", describe_job(job)) for job in own[-1:])
    if resumes := [job for job in past if job.resumed_from == checkpoint.id]:
        yield "resumed", times(len(resumes))
        yield from (("", describe_job(job)) for job in reversed(resumes[-_RESUMES_SHOWN:]))
