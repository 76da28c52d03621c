"""Tells a rank what becomes of its saves."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, replace

from ..core.models import Checkpoint
from .attempt import Attempt, Watcher
from .node import Node
from .saves import Writer


@dataclass(frozen=True)
class Progress:
    store_error: str
    store_refusals: int
    duplicate: tuple[str, int] | None
    notice: str
    replicating: bool
    pruning: bool
    prune_error: str
    checkpoints: Sequence[Checkpoint] = ()


def _state(attempt: Attempt) -> Progress:
    trouble, news = attempt.trouble, attempt.announcement
    return Progress(
        store_error=trouble.message if trouble else "",
        store_refusals=trouble.refusals if trouble else 0,
        duplicate=news.duplicate,
        notice=attempt.notice,
        replicating=bool(news.replicate_to),
        # A checkpoint that is being traced may turn out durable, and call for a pass.
        pruning=attempt.upstream is not None and (news.pruning or bool(attempt.lost)),
        prune_error=news.prune_error,
    )


async def watch(
    node: Node, writer: Writer, sealed: Sequence[str], persisting: Iterable[str]
) -> AsyncGenerator[Progress]:
    attempt = writer.attempt
    watcher = Watcher(writer.rank, dict(attempt.checkpoints))
    attempt.watchers.add(watcher)
    try:
        for id in persisting:
            attempt.want(id)
        for id in sealed:
            # An earlier sidecar sealed it, and this one does not have it. It is durable, on another node, or lost.
            if (id, writer.rank) not in attempt.summaries and not attempt.is_settled(id):
                attempt.lost.add((id, writer.rank))
                node.start(attempt)
        attempt.report()
        said = None
        while True:
            if watcher.unsent or _state(attempt) != said:
                checkpoints, watcher.unsent, said = list(watcher.unsent.values()), {}, _state(attempt)
                yield replace(said, checkpoints=checkpoints)
            else:
                await node.changed.wait()
    finally:
        attempt.watchers.discard(watcher)
        attempt.report()
