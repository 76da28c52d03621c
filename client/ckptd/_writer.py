"""Carries out what the lineage decides: restores with the other ranks, begins attempts, and saves in them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from ckptd_common import limits, names, processes
from ckptd_proto.v1 import sidecar_pb2 as pb

from ._capture.overlap import Overlap
from ._exceptions import CkptdError, RunExists, Unavailable
from ._job import JobReports
from ._lineage import Lineage, Need, Start
from ._loading.fallback import Fallback
from ._loading.follow import Follower, Presence
from ._loading.restore import Request, Restore, Restored
from ._loading.run_client import RunClient, is_chosen
from ._loading.tensors import load_tree
from ._log import log
from ._models import Checkpoint, from_message
from ._ranks.discovery import PeerDiscovery
from ._ranks.group import Group
from ._ranks.rendezvous import Moved, Rendezvous
from ._rpc.connection import Sidecar
from ._saving.arguments import Added
from ._saving.attempt import Attempt
from ._saving.checks import Checks
from ._saving.handle import Save
from ._saving.open_attempts import AWAIT_OTHERS, OpenAttempts
from ._saving.saver import Saver
from ._saving.subprocess_saver import SubprocessSaver
from ._saving.tracker import Progress
from ._saving.unscored import Unscored
from ._settings import Settings

# How long a rank that has loaded nothing waits to hear that rank 0 has.
_AWAIT_RANK_0 = 30.0


class RunWriter:
    """Owns a Checkpointer's connection, lineage, attempts, followers and job. Only the user's thread may touch it."""

    def __init__(self, settings: Settings) -> None:
        sidecar = Sidecar(settings.address, settings.store, settings.timeout)
        # A change takes effect at the next save.
        self.settings = settings
        self.run = RunClient(sidecar, settings)
        self.job = JobReports(sidecar, settings.run)
        self.attempts = OpenAttempts(sidecar, settings.transport)
        self.unscored = Unscored(sidecar, settings.run, settings.best)
        # What the ranks last read together.
        self._restored: Restored | None = None
        self._followers: list[Presence] = []
        self._lineage = Lineage(settings.start_over)
        self._checks = Checks()
        self._overlap: Overlap | None = None
        # The current attempt's saver, and the settings that it began with.
        self._saver: Saver | None = None
        self._began_with = settings
        # By the monotonic clock, or 0.
        self.saved_at = 0.0
        # The requests that the next save answers, each with its tag, and whether that save must be flushed.
        self._owed: dict[str, str] = {}
        self._must_persist = False
        self._origin: names.Origin | None = None
        # Kept while a first start fails, so that a rank that tries again still meets the others.
        self._first_meeting: tuple[Settings, Rendezvous] | None = None

    def _meet(self, *, votes: bool = False) -> Rendezvous:
        return Rendezvous(Group.of(self.settings.group), self.run.name, self.settings.timeout, votes=votes)

    # Reading.

    def restore(self, request: Request) -> Checkpoint | None:
        restored = self.read_together(request)
        if request.run in (None, self.run.name):
            if restored.is_glance and restored.is_chosen:
                log.info("run %r stays where it is, as no tensor was restored from %r.", self.run.name, request.ref)
            else:
                self.resume(restored)
        return restored.checkpoint

    def read_together(self, request: Request) -> Restored:
        """Fill the state with all ranks. The run stays where it is, unless `resume` follows."""
        client, rendezvous = self.run.other(request.run), self._meet(votes=True)
        request = dataclasses.replace(request, job=self.job.id if client is self.run else None)

        def on_arrival() -> None:
            self.job.expect(rendezvous.group)
            self.attempts.hand_over()

        def on_choice(reply: pb.ResolveReply) -> None:
            if client is self.run:
                self.job.note_choice(rendezvous.group, reply.attempt, "" if request.quiet else reply.checkpoint.id)

        while True:
            with contextlib.suppress(Moved), contextlib.ExitStack() as on_error:
                on_error.callback((discovery := PeerDiscovery(client.sidecar, rendezvous)).close)
                restored = Restore(client, request, rendezvous, discovery).fill(on_arrival, on_choice)
                on_error.pop_all()
                if self._restored:
                    self._restored.discovery.close()
                self._restored = restored
                if client is not self.run and (found := restored.checkpoint) and not restored.is_glance:
                    self._note_origin(names.Origin(client.name, found.id, found.step), request)
                return restored

    def _note_origin(self, origin: names.Origin, request: Request) -> None:
        """A run starts from what it has restored last, before it has any checkpoint of its own to go on from."""
        if self._lineage.is_at_start and request.state and not request.quiet:
            self._origin = origin

    def _go_on_from(self, reply: pb.ResolveReply) -> None:
        self._checks.go_on_from(reply.baseline if reply.HasField("baseline") else None)
        if reply.checkpoint.id:
            self._origin = from_message(reply.checkpoint).origin

    def resume(self, restored: Restored) -> int:
        """Have the next save go on from what was read. Returns the least step that it may have."""
        run, reply, group = self.run, restored.reply, restored.discovery.group
        start = self._lineage.after_restore(reply.attempt, reply.checkpoint.id, chosen=restored.is_chosen)
        self.attempts.hand_over()
        if start.parent:
            self.job.note_resume(group, start.attempt, start.parent, reply.passed_over if reply.leaves_loop else "")
        elif not start.deliberate and group.rank == 0:
            said = f"run {run.name!r} has no checkpoints, so it starts from nothing. They will go to {run.place}"
            run.once.say(said, level=logging.INFO)
        self._go_on_from(reply)
        self._begin(start, restored.discovery)
        return start.least_step

    def read_alone(self, request: Request) -> Checkpoint:
        """Fill the state as this rank would in a restore, but without the others."""
        run, rendezvous = self.run.other(request.run), Rendezvous(Group.alone(self.settings.group), "", 0)
        restore = Restore(run, request, rendezvous, PeerDiscovery(run.sidecar, rendezvous))
        return cast(Checkpoint, restore.fill(lambda: None, lambda _: None).checkpoint)

    def load(self, ref: str, keys: Iterable[str] | None, rank: int, *, keeps_forms: bool) -> dict[Any, Any]:
        keys = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
        read = functools.partial(load_tree, self.run, keys=keys, rank=rank, keeps_forms=keeps_forms)
        if (last := self._restored) and last.guide and last.reply.checkpoint.id == ref:
            # This node's sidecar may not know of what the ranks have read together, but their guide does.
            with contextlib.suppress(Unavailable):
                return read(ref, last.guide)[0]
        reply, (tree, unread) = Fallback(self.run, ref).first_to_work(read)
        self.note_load(reply.checkpoint.id, ref, reply, unread)
        return tree

    def follow(self, after: str, timeout: float, *, newest_only: bool, buffered: bool) -> Follower:
        self.attempts.hand_over()
        follower = Follower(self.run, after, timeout, newest_only, buffered)
        self._followers = [*(one for one in self._followers if one.thread.is_alive()), follower.presence]
        return follower

    def note_load(self, id: str, ref: str, reply: pb.ResolveReply, unread: frozenset[str] = frozenset()) -> None:
        """Note a load by this process alone, which a first save may go on from. It left the keys `unread` out."""
        if self._lineage.note_load(id, reply.attempt, chosen=is_chosen(ref, reply), unread=unread):
            self._go_on_from(reply)

    def rollback(self, id: str) -> Checkpoint:
        done = self.run.rollback(id)
        self._lineage.note_rollback()
        return done

    # Beginning attempts.

    def _begin(self, start: Start, discovery: PeerDiscovery) -> Saver:
        group, settings, local = discovery.group, self.settings, os.environ.get("LOCAL_WORLD_SIZE", "").strip()
        writer = pb.Writer(
            run=settings.run,
            attempt=start.attempt,
            parent=start.parent,
            deliberate=start.deliberate,
            start_over=settings.start_over,
            world_size=group.size,
            rank=group.rank,
            local_ranks=int(local) if local.isdecimal() else 1,
            client=secrets.token_hex(8),
            process=processes.own_name(),
            timeout=settings.timeout,
            retention=settings.limit,
        )
        writer.MergeFrom(settings.policy)
        attempt = self.attempts.open(writer, discovery)
        if settings.overlap and self._overlap is None:
            self._overlap = Overlap(settings.timeout, speaks=group.rank == 0)
        self._saver = Saver(attempt, settings.allow_pickle, self._checks, self._overlap)
        self._began_with, self._first_meeting = settings, None
        self._lineage.begin(start)
        return self._saver

    def _begin_first(self) -> Saver:
        """Begin without a restore. No rank waits for another, since `save` must not."""
        kept = self._first_meeting
        if kept is None or kept[0] != self.settings or kept[1].group.is_outdated:
            kept = self._first_meeting = self.settings, self._meet()
        run, rendezvous, group = self.run, kept[1], kept[1].group
        self.job.expect(group)
        found = run.begin()
        own = self._lineage.first_start(
            found.attempt, has_checkpoints=found.has_checkpoints, saved_with=found.start_over
        )
        if own.refused and group.rank != 0:
            rendezvous.await_proposal(_AWAIT_RANK_0)
        start = Start(*rendezvous.propose(dataclasses.astuple(own)))
        if found.has_checkpoints and self.settings.start_over and not start.parent and group.rank == 0:
            log.warning("run %r begins again, as start_over is set and nothing was restored.", run.name)
        if own.parent and start.parent and (latest := run.resolve("latest").checkpoint).id not in ("", start.parent):
            log.warning(
                "run %r goes on from step %d, which was loaded, and not from its latest, step %d. "
                "Saving abandons the later checkpoints; they stay readable by id.",
                run.name,
                names.step_of(start.parent),
                latest.step,
            )
        self.job.note_first_start(group, start.attempt, start.parent)
        return self._begin(start, PeerDiscovery(run.sidecar, rendezvous))

    def _successor(self) -> Start:
        self.attempts.hand_over()
        old = self.attempts.current
        leaves_others = old.group.size > 1 and (self.settings.group == "local" or old.group.is_outdated)
        if leaves_others and (newest := old.tracker.newest):
            # The new attempt would fence the other ranks' shards of that save.
            with contextlib.suppress(CkptdError):
                old.wait(newest, "buffered", AWAIT_OTHERS)
        return self._lineage.successor()

    def _begin_at(self, start: Start, *, agree: bool = False) -> Saver:
        rendezvous = self._meet()
        start = Start(*rendezvous.propose(dataclasses.astuple(start))) if agree else start
        return self._begin(start, PeerDiscovery(self.run.sidecar, rendezvous))

    def rejoin(self, from_rank_0: Callable[[Start | None], Start | None]) -> None:
        """Have ranks that have been acting alone all go on from where rank 0 has taken the run."""
        was_alone = self._began_with.group == "local"
        if start := from_rank_0(self._successor() if was_alone and self._lineage.is_saving else None):
            self._begin_at(start)
        elif was_alone:
            self._lineage.leave()

    def current_saver(self) -> Saver:
        """Return the saver for the next save, in a new attempt if the lineage needs one."""
        saver = self._saver
        new_group = saver is not None and saver.attempt.group.is_outdated
        need = self._lineage.needs(new_group=new_group, new_settings=self.settings != self._began_with)
        if need is Need.FIRST_START or saver is None:
            return self._begin_first()
        return saver if need is Need.NOTHING else self._begin_at(self._successor(), agree=new_group)

    # Saving.

    def ready_to_save(self) -> Saver:
        """Return the saver, or raise `RunExists` if a save would bury the run's checkpoints."""
        saver = self.current_saver()
        if refusal := self._lineage.take_refusal():
            raise RunExists(refusal.value.format(run=self.run.name, store=self.run.sidecar.hello.store))
        return saver

    def listen(self) -> None:
        """Hear of requests to save from now on."""
        attempt = self.current_saver().attempt
        self.job.listen(attempt.group, attempt.writer)

    def owe(self, requests: Iterable[tuple[str, str]], *, persist: bool) -> None:
        """Have the next save answer these requests."""
        self._owed.update(requests)
        self._must_persist |= persist

    def _answering(self) -> dict[str, str]:
        """However many requests there are, their tags must leave room for the caller's."""
        return dict(itertools.islice(self._owed.items(), limits.MAX_TAGS // 4))

    def _added(self) -> Added:
        tags = tuple(filter(None, self._answering().values()))
        return Added(tags, self._must_persist or bool(self._owed), self._origin)

    def _note_save(self, attempt: Attempt, id: str) -> None:
        self._lineage.note_save(id)
        self.job.note_save(attempt.group, attempt.writer, names.step_of(id))
        self.saved_at, self._must_persist = time.monotonic(), False
        if answered := self._answering():
            self._owed = {request: tag for request, tag in self._owed.items() if request not in answered}
            self.job.answer(answered, id)

    def save(self, step: int, state: Mapping[Any, Any], **labels: Any) -> Save:
        """Do what `Checkpointer.save` says. `labels` are the arguments of `Labels`."""
        saver, is_first = self.ready_to_save(), not self.attempts.newest_id
        save = saver.save(id := self._lineage.next_id(step), state, **labels, added=self._added())
        self._note_save(saver.attempt, id)
        if saver.attempt.group.rank == 0:
            if is_first:
                log.info("saving step %d of run %r, like all later ones, to %s", step, self.run.name, self.run.place)
            self.unscored.note(labels["metrics"] or (), of_save=True)
        if error := self.attempts.take_failure(but=id):
            raise type(error)(f"{error} (This call did take step {step}.)")
        return save

    def save_in_subprocess(self, step: int) -> SubprocessSaver:
        """Count a save of `step` as this rank's, and return what another process of this host needs to make it."""
        attempt, id = self.ready_to_save().attempt, self._lineage.next_id(step)
        attempt.track(Progress(Checkpoint(id, step, "incomplete", (), {}, attempt.group.size, 0, 0)))
        settings, added = dataclasses.replace(self.settings, group=None), self._added()
        self._note_save(attempt, id)
        return SubprocessSaver(settings, attempt.writer, attempt.group.members, id, self._checks.parent, added)

    def release_alias(self, alias: str) -> None:
        """Tell retention that a framework has removed `alias` from every checkpoint up to the newest."""
        if newest := self.attempts.newest_id or self.run.resolve("latest").checkpoint.id:
            self.attempts.release_alias(alias, newest)

    def close(self) -> None:
        for follower in self._followers:
            follower.end()
        self.attempts.close()
        if self._overlap:
            self._overlap.close()
        if self._restored:
            self._restored.discovery.close()
        self.run.sidecar.close()
        self._saver = None
