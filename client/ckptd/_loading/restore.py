"""Fills a state from a checkpoint, in phases. Each ends in a vote, so all ranks go on together or all raise.

1. Arrive: every rank's earlier saves have reached its sidecar, and all have asked for the same ref.
2. Choose: rank 0 resolves the ref.
3. Check: each rank matches its state with the checkpoint. Nothing has changed yet.
4. Claim: keys that one rank has no place for must be another's, as in a pipeline. Skipped if there are none.
5. Read: each rank fetches its tensors, and verifies them. Modules that convert their keys or shapes load first.
6. Apply: each rank assigns the plain values, and calls `load_state_dict`.

If 3 or 5 finds damage, all go back to 2 for the checkpoint before.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptd_common import names, text
from ckptd_proto.v1 import sidecar_pb2 as pb

from .. import _collector
from .._exceptions import Corrupt, Deleted, StateMismatch
from .._log import log
from .._models import Checkpoint, from_message
from .._ranks.discovery import PeerDiscovery
from .._ranks.group import Group
from .._ranks.rendezvous import Rendezvous
from .._settings import flag
from .._state.flatten.walk import check_state
from .._state.restore.build import Builder
from .._state.restore.plan import RestorePlan
from .._state.restore.state_dicts import check_reaches_owners
from .._state.tree.layout import Ranks
from .._state.tree.paths import Prefixes
from .._state.tree.saved import Read, StoredTree
from .fallback import Fallback
from .reader import Reader
from .run_client import Ref, RunClient, is_chosen, ref_text

State = MutableMapping[Any, Any]
# The saved keys that a rank has no place for, and its `Resizing.seeds`.
_Checked = tuple[list[str], dict[str, int]]


@dataclass(frozen=True)
class Request:
    """The arguments of a restore or a read, checked."""

    state: State
    ref: str
    # The run to read from, if the caller has named one.
    run: str | None
    skip: Prefixes
    # Whether to fill floating tensors from those of another dtype.
    cast: bool
    # Whether to add the top-level keys that the state lacks.
    rest: bool = False
    # For `Checkpointer.read`, which asks only its own sidecar, and leaves a dead job's flushes as they are.
    alone: bool = False
    # Whether it is only a look, which is not worth a line in the log, and is not refused a suspect checkpoint.
    quiet: bool = False
    # If the run may be resumed from it: the id of the caller's job, or "" if there is none yet.
    job: str | None = None

    @classmethod
    def of(cls, state: State, ref: Ref, run: str | None, skip: Iterable[str], **flags: bool) -> "Request":
        check_state(state)
        if not isinstance(state, MutableMapping):
            raise TypeError(f"restore assigns into the state, so it must be a dict, not a {type(state).__name__}.")
        checked: dict[str, Any] = {name: flag(name, value) for name, value in flags.items()}
        run = None if run is None else names.run_name(run)
        return cls(state, ref_text(ref), run, Prefixes("skip", skip), **checked)

    @property
    def may_be_new(self) -> bool:
        return self.ref == "latest" and self.run is None and not self.alone


@dataclass(frozen=True)
class Restored:
    """What the ranks have read together, with all that it takes to begin an attempt there."""

    reply: pb.ResolveReply
    # The sidecar that resolved the ref, which knows on which nodes the shards are.
    guide: pb.Contact | None
    discovery: PeerDiscovery
    # Whether it is anything but the plain latest.
    is_chosen: bool
    # `None` in a new run.
    checkpoint: Checkpoint | None = None
    # Whether the ranks took some of the checkpoint's keys, left others, and read no tensor.
    is_glance: bool = False


class Restore:
    """One rank's part in one restore."""

    def __init__(self, run: RunClient, request: Request, rendezvous: Rendezvous, discovery: PeerDiscovery) -> None:
        self._run = run
        self._request = request
        self._rendezvous = rendezvous
        self._discovery = discovery
        self._group = rendezvous.group
        self._fallback = Fallback(run, request.ref, allowed=request.run is None, only_looks=request.quiet)

    def fill(self, on_arrival: Callable[[], None], on_choice: Callable[[pb.ResolveReply], None]) -> Restored:
        """`on_arrival` waits for this rank's earlier saves. `on_choice` hears of each choice before it is read."""
        began, request, vote = time.monotonic(), self._request, self._rendezvous.vote

        def arrive() -> str:
            on_arrival()
            check_reaches_owners(request.state, request.skip)
            return request.ref

        vote(arrive, self._check_refs)
        while True:
            # Rank 0 waits for the others' entries only once it knows that all have made theirs.
            sent = vote(lambda: self._discovery.assemble() if self._group.rank else None, self._choose)
            reply = pb.ResolveReply.FromString(bytes.fromhex(sent[0]))
            guide = pb.Contact.FromString(bytes.fromhex(sent[1])) if sent[1] else None
            on_choice(reply)
            chosen = Restored(reply, guide, self._discovery, is_chosen(request.ref, reply))
            is_new = not reply.HasField("checkpoint")
            if (request.state or request.rest or is_new) and (self._group.rank == 0 or request.alone):
                # First, as the restore itself may be what keeps crashing.
                self._run.once.say(*reply.warnings)
                if is_new and int(reply.attempt[:6]) > 1 and not (self._run.settings.start_over or reply.warnings):
                    log.warning("run %r has been started before, but has no checkpoint to go on from.", self._run.name)
            if is_new:
                return chosen
            try:
                return self._fill_from(chosen, sent[2], began)
            except (Corrupt, Deleted) as error:
                self._fallback.note(reply.checkpoint.id, error)

    def _fill_from(self, chosen: Restored, name: str, began: float) -> Restored:
        vote, checkpoint = self._rendezvous.vote, from_message(chosen.reply.checkpoint)
        with contextlib.ExitStack() as stack:
            filling = _Filling(self._request)

            def check() -> _Checked:
                members, on_progress = self._discovery.members if chosen.guide else (), self._rendezvous.note_progress
                opened = self._run.open(checkpoint.id, on_progress, guide=chosen.guide, restore=name, members=members)
                return filling.check(stack.enter_context(opened), checkpoint.id, self._group, self._run.allow_pickle)

            unclaimed, apart = vote(check, _join_checks)
            elsewhere = vote(lambda: filling.claim(unclaimed), _check_claims) if unclaimed else []
            is_glance = vote(lambda: filling.read(elsewhere), all)
            vote(lambda: filling.apply(apart), lambda _: None)
            reader = filling.reader
            checkpoint = dataclasses.replace(checkpoint, source=reader.source, world_size=reader.world_size)
        self._log(checkpoint, began)
        return dataclasses.replace(chosen, checkpoint=checkpoint, is_glance=is_glance)

    def _check_refs(self, refs: Sequence[str]) -> None:
        for rank, asked in enumerate(refs):
            if asked != refs[0]:
                raise ValueError(
                    f"rank 0 asked for {refs[0]!r} and rank {rank} for {asked!r}. All must restore the same ref."
                )

    def _choose(self, _: object) -> list[str]:
        """Return the sidecar's reply, its contact and a name for this read, as text for the other ranks."""
        request, discovery = self._request, self._discovery
        discovery.assemble()
        if self._run.settings.start_over and request.may_be_new and (attempt := self._attempt_from_nothing()):
            reply = pb.ResolveReply(attempt=attempt)
        else:
            reply = self._fallback.resolve(None if request.alone else discovery.peers, request.job)
        if not (reply.HasField("checkpoint") or request.may_be_new):
            raise self._run.nothing_saved()
        messages = reply, discovery.own or pb.Contact()
        return [
            *(message.SerializeToString().hex() for message in messages),
            "" if request.alone else secrets.token_hex(8),
        ]

    def _attempt_from_nothing(self) -> str | None:
        """An id for the attempt, unless the run has already been started over with this value."""
        run, value = self._run, self._run.settings.start_over
        begun = run.begin(self._discovery.peers)
        argument = f"start_over={value if value == 'True' else repr(value)}"
        if begun.start_over == value:
            said = "run %r was saved with %s, so it goes on. To begin it once more, give start_over a new word."
            log.log(logging.DEBUG if self._request.quiet else logging.INFO, said, run.name, argument)
            return None
        if begun.has_checkpoints:
            run.once.say(f"run {run.name!r} has checkpoints, but {argument}, so nothing is restored.")
        return begun.attempt

    def _log(self, checkpoint: Checkpoint, began: float) -> None:
        if self._request.skip.unused and self._group.size == 1:
            log.warning("skip=%r matched nothing in the state or the checkpoint", sorted(self._request.skip.unused))
        speaks = self._group.rank == 0 and self._request.state and not self._request.quiet
        level = logging.INFO if speaks else logging.DEBUG
        verb = "read" if self._request.alone else "restored"
        log_restore(level, verb, self._run.name, checkpoint.step, checkpoint.source, checkpoint.nbytes, began)


class _Filling:
    """Phases 3 to 6 on one rank, for one checkpoint."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._state = request.state

    def check(self, reader: Reader, id: str, group: Group, allow_pickle: bool) -> _Checked:
        self.reader = reader
        resized = reader.world_size != group.size
        saved = StoredTree(reader, None if resized else group.rank, allow_pickle=allow_pickle)
        # Even a state that asks for nothing learns whether the checkpoint can be read, and from where.
        saved.tree(saved.rank or 0)
        self._builder = Builder(saved, self._request.skip, Ranks(group.rank, group.members))
        self._builder.casts = self._request.cast
        with _collector.paused():
            self._plan = RestorePlan(self._builder, self._state, id)
        self._rest = self._builder.rest(self._state) if self._request.rest else {}
        # The generators of a process that has been training no longer show how the script seeds them.
        seeds = {} if self._request.job else self._plan.resizing.seeds
        return sorted(self._plan.unclaimed | self._plan.offered), seeds

    def claim(self, unclaimed: list[str]) -> tuple[list[str], list[str]]:
        """Given the keys that any rank has no place for, returns those that it has, and those that another must."""
        return [key for key in unclaimed if key in self._plan.claimed], sorted(self._plan.unclaimed)

    def read(self, elsewhere: list[str]) -> bool:
        """Returns whether this rank has only glanced at the checkpoint."""
        tensors = 0

        def read(reads: Sequence[Read]) -> None:
            nonlocal tensors
            tensors += len(reads)
            self.reader.read(reads)

        self._plan.convert(read, set(elsewhere))
        read(self._builder.reads)
        taken = {*self._state, *self._rest}
        return bool(taken) and not tensors and not taken.issuperset(self._builder.saved.root().child_keys())

    def apply(self, apart: list[str]) -> None:
        self._plan.resizing.apart = apart
        self._plan.apply()
        self._state.update(self._rest)


def _join_checks(checks: Sequence[_Checked]) -> tuple[list[str], list[str]]:
    """Returns the keys that any rank has no place for, and the generators that the ranks have seeded apart."""
    distinct = collections.Counter(path for path, _ in {item for _, seeds in checks for item in seeds.items()})
    return _union([keys for keys, _ in checks]), [path for path, count in distinct.items() if count > 1]


def _check_claims(claims: Sequence[tuple[list[str], list[str]]]) -> list[str]:
    claimed = _union([keys for keys, _ in claims])
    if left := sorted(set(_union([keys for _, keys in claims])).difference(claimed)):
        raise StateMismatch(
            f"the checkpoint has {text.listing(left)}, which the state lacks. "
            f"Pass skip=[{left[0]!r}{', ...' if left[1:] else ''}] to do without."
        )
    return claimed


def _union(lists: Sequence[list[str]]) -> list[str]:
    return sorted(set(itertools.chain(*lists)))


def log_restore(level: int, verb: str, run: str, step: int, source: str | None, nbytes: int, began: float) -> None:
    size, seconds = text.size(nbytes), time.monotonic() - began
    log.log(level, "%s step %d of run %r from %s: %s in %.2f s", verb, step, run, source, size, seconds)
