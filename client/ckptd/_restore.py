"""Finding a checkpoint and reading it: `restore` with all ranks, and `load` alone."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format

from ckptd_proto import names, text
from ckptd_proto.v1 import sidecar_pb2 as pb

from ._exceptions import Corrupt, Deleted, StateMismatch, Unavailable
from ._group import Meeting
from ._log import log
from ._models import Checkpoint, from_message
from ._reader import Reader
from ._source import Source
from ._state.build import Builder
from ._state.layout import Ranks
from ._state.paths import Prefixes
from ._state.plan import Plan
from ._state.saved import Saved
from ._state.whole import WholeBuilder
from ._team import Team

# A ref such as `latest` moves on while retention follows it, but not for ever faster than a reader can hold it.
_MOVES = 20


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint | None
    # The id for an attempt that goes on from here.
    attempt: str
    guide: pb.Contact | None = None


class _Fallback:
    """The damaged checkpoints that a read of `latest` has passed over."""

    def __init__(self, source: Source, ref: str, *, allowed: bool = True) -> None:
        self._source = source
        self._ref = ref
        self._allowed = allowed and ref == "latest"
        self._moves = 0
        self.damaged: dict[str, str] = {}

    def note(self, id: str, error: Corrupt | Deleted) -> None:
        if isinstance(error, Deleted):
            self._moves += 1
            if self._moves > _MOVES:
                raise error
            return
        self.damaged[id] = f"step {names.step_of(id)} of run {self._source.run!r} is damaged: {error}"
        if not self._allowed:
            raise Corrupt(self.damaged[id]) from None
        log.error("%s Falling back to the checkpoint before it.", self.damaged[id])

    def resolve(self, peers: Sequence[pb.Contact] | None = None) -> tuple[pb.Checkpoint | None, str]:
        """The next checkpoint to try, or `None` for a new run, and the id for an attempt that goes on from it."""
        reply = self._source.resolve(self._ref, self.damaged, peers=peers)
        if reply.HasField("lost"):
            self.note(reply.lost.id, Corrupt(reply.lost.error.message))
        if reply.HasField("checkpoint"):
            return reply.checkpoint, reply.attempt
        if self.damaged:
            raise Corrupt(
                f"{next(iter(self.damaged.values()))} There is no sound checkpoint before it, and nothing was "
                "deleted. To begin the run again, pass start_over=True."
            )
        return None, reply.attempt


def _load_tree(source: Source, id: str, keys: list[str] | None, rank: int, guide: pb.Contact | None) -> Any:
    with source.open(id, guide) as reader:
        builder = WholeBuilder(Saved(reader, rank, allow_pickle=source.allow_pickle))
        tree = builder.value(builder.saved.root()) if keys is None else builder.select(Prefixes("keys", keys))
        reader.read(builder.reads)
        return tree


def load(
    source: Source, ref: str, keys: Iterable[str] | None, rank: int, restored: tuple[str, pb.Contact] | None
) -> tuple[Found | None, Any]:
    """`restored` is a checkpoint that this node's sidecar may not know of, with one that does."""
    wanted = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
    if restored and restored[0] == ref:
        with contextlib.suppress(Unavailable):
            return None, _load_tree(source, ref, wanted, rank, restored[1])
    fallback = _Fallback(source, ref)
    while True:
        found, attempt = fallback.resolve()
        if found is None:
            raise source.nothing_saved()
        try:
            return Found(from_message(found), attempt), _load_tree(source, found.id, wanted, rank, None)
        except (Corrupt, Deleted) as error:
            fallback.note(found.id, error)


@dataclass(frozen=True)
class Request:
    ref: str
    skip: Prefixes
    # Only a run's own `latest` may be missing, or fall back from damage.
    lenient: bool
    # Whether to ignore what the run has.
    start_over: bool
    rest: bool


def restore(
    source: Source,
    meeting: Meeting,
    team: Team,
    state: MutableMapping[Any, Any],
    request: Request,
    settle: Callable[[], None],
) -> Found:
    """All ranks get the same. `settle` hands over this rank's earlier saves, so that they count."""
    began, ref, skip = time.monotonic(), request.ref, request.skip
    fallback = _Fallback(source, ref, allowed=request.lenient)

    def arrive() -> str:
        settle()
        return ref

    def check_refs(refs: Sequence[str]) -> None:
        for rank, asked in enumerate(refs):
            if asked != ref:
                raise ValueError(
                    f"rank 0 asked for {ref!r} and rank {rank} for {asked!r}. All must restore the same ref."
                )

    def check_in() -> None:
        # Rank 0 waits for the others' entries only once it knows that all have made theirs.
        if meeting.group.rank != 0:
            team.assemble(source.sidecar.timeout)

    def choose(_: object) -> list[Any]:
        team.assemble(source.sidecar.timeout)
        if request.start_over:
            begun = source.begin()
            if begun.has_checkpoints:
                log.warning("run %r has checkpoints, but start_over=True, so nothing is restored.", source.run)
            return [begun.attempt, None, None]
        found, attempt = fallback.resolve(team.peers)
        if found is None and not request.lenient:
            raise source.nothing_saved()
        return [attempt, *(message and json_format.MessageToDict(message) for message in (found, team.own))]

    meeting.vote(arrive, check_refs)
    while True:
        attempt, chosen, guide = meeting.vote(check_in, choose)
        if chosen is None:
            if int(attempt[:6]) > 1 and meeting.group.rank == 0 and not request.start_over:
                log.warning("run %r has been started before, but has no checkpoint to go on from.", source.run)
            return Found(None, attempt)
        checkpoint = from_message(json_format.ParseDict(chosen, pb.Checkpoint()))
        guide = guide and json_format.ParseDict(guide, pb.Contact())
        try:
            checkpoint = _read(source, meeting, checkpoint, guide, state, request)
        except (Corrupt, Deleted) as error:
            fallback.note(checkpoint.id, error)
            continue
        if skip.unused and meeting.group.size == 1:
            log.warning("skip=%r matched nothing in the state or the checkpoint", sorted(skip.unused))
        level = logging.INFO if meeting.group.rank == 0 and state else logging.DEBUG
        log_restore(level, source.run, checkpoint.step, checkpoint.source, checkpoint.nbytes, began)
        return Found(checkpoint, attempt, guide)


def log_restore(level: int, run: str, step: int, source: str | None, nbytes: int, began: float) -> None:
    seconds = time.monotonic() - began
    log.log(level, "restored step %d of run %r from %s: %s in %.2f s", step, run, source, text.size(nbytes), seconds)


def _read(
    source: Source,
    meeting: Meeting,
    checkpoint: Checkpoint,
    guide: pb.Contact | None,
    state: MutableMapping[Any, Any],
    request: Request,
) -> Checkpoint:
    group, skip = meeting.group, request.skip
    rest: dict[Any, Any] = {}
    planned: list[tuple[Reader, Builder, Plan]] = []
    with contextlib.ExitStack() as stack:

        def check() -> list[str]:
            reader = stack.enter_context(source.open(checkpoint.id, guide))
            resized = reader.world_size != group.size
            saved = Saved(reader, None if resized else group.rank, allow_pickle=source.allow_pickle)
            # Even a state that asks for nothing learns whether the checkpoint can be read, and from where.
            saved.tree(saved.rank or 0)
            builder = Builder(saved, skip, Ranks(group.rank, group.members))
            planned.append((reader, builder, Plan(builder, state, resized)))
            if request.rest:
                rest.update(builder.rest(state))
            return sorted(planned[0][2].unclaimed)

        # No rank changes anything until all have found that the checkpoint fits.
        unclaimed = meeting.vote(check, lambda lists: sorted(set(itertools.chain(*lists))))
        reader, builder, plan = planned[0]
        if unclaimed:
            meeting.vote(
                lambda: [key for key in unclaimed if key in plan.claimed],
                lambda lists: _check_claimed(unclaimed, lists),
            )
        meeting.vote(lambda: reader.read(builder.reads))
        meeting.vote(plan.apply)
    state.update(rest)
    return dataclasses.replace(checkpoint, source=reader.source, world_size=reader.world_size)


def _check_claimed(keys: Sequence[str], claims: Sequence[Sequence[str]]) -> None:
    if left := sorted(set(keys).difference(*claims)):
        raise StateMismatch(
            f"the checkpoint has {text.listing(left)}, which the state lacks. "
            f"Pass skip=[{left[0]!r}{', ...' if left[1:] else ''}] to do without."
        )
