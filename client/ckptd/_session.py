"""A Checkpointer's attempts: how each begins, and waiting for their saves."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Container

from ckptd_proto import names

from ._capture.overlap import Overlap
from ._exceptions import CkptdError, RunExists
from ._job import Job
from ._loading.choice import Choice
from ._loading.follow import Presence
from ._loading.restore import Request, Restore, State
from ._loading.run_client import RunClient
from ._log import log
from ._models import Checkpoint
from ._ranks.discovery import PeerDiscovery
from ._ranks.group import Group, GroupChoice
from ._ranks.rendezvous import Moved, Rendezvous
from ._saving.attempt import Attempt
from ._saving.checks import Checks
from ._saving.handle import Save
from ._saving.released import ReleasedAliases
from ._saving.saver import Saver
from ._saving.unscored import Unscored
from ._settings import Policy
from ._starts import Agreement, FirstSave, Position, Start, agree
from ._state.paths import Prefixes

# When the program is failing anyway: how long the other ranks get to complete a save.
_AWAIT_OTHERS = 5.0


class Session:
    """All that a Checkpointer has once it is in use. Only the user's thread may touch it."""

    def __init__(self, run: RunClient, policy: Policy, start_over: str, overlap: bool, group: GroupChoice) -> None:
        self.run = run
        self.saver: Saver | None = None
        # All with saves that may not be durable yet. A restore starts another.
        self.attempts: list[Attempt] = []
        # What the ranks last read together.
        self.restored: Choice | None = None
        self.job = Job(run)
        self.checks = Checks()
        self.followers: list[Presence] = []
        # An adapter's calls that look what has become of its folders. Whatever asks after the saves runs them first.
        self.looks: list[Callable[[float | None], None]] = []
        self._policy = policy
        self._group = group
        self._start_over = start_over
        self._overlaps = overlap
        self._overlap: Overlap | None = None
        self._timeout = run.sidecar.timeout
        self._released = ReleasedAliases()
        self.unscored = Unscored(policy.keep_best, run.find_best)
        self._has_saved = self._said_new = False
        # The policy and the group that the saver's attempt was started with.
        self._started_with = policy, group
        # For a first save without a restore: the ranks' rendezvous, where it goes on from, and why it may not go ahead.
        self._rendezvous: Rendezvous | None = None
        self._first_save = FirstSave(run, start_over)
        self._refusal: RunExists | None = None

    def _meet(self, *, votes: bool = False) -> Rendezvous:
        return Rendezvous(Group.of(self._group), self.run.name, self._timeout, votes=votes)

    # Starting attempts.

    def _start(self, start: Start, discovery: PeerDiscovery, least_step: int) -> Saver:
        group, run = discovery.group, self.run
        writer = self._policy.writer(
            run=run.name,
            attempt=start.attempt,
            parent=start.parent or "",
            deliberate=start.deliberate,
            start_over=self._start_over,
            world_size=group.size,
            rank=group.rank,
            client=secrets.token_hex(8),
            timeout=self._timeout,
        )
        attempt = Attempt(run.sidecar, writer, group, run.transport, discovery, self._released)
        self._retire_attempts()
        self.attempts.append(attempt)
        if self._overlaps and self._overlap is None:
            self._overlap = Overlap(self._timeout, speaks=group.rank == 0)
        self.saver = Saver(attempt, least_step, run.allow_pickle, self.checks, self._overlap)
        self._refusal, self._rendezvous, self._started_with = None, None, (self._policy, self._group)
        return self.saver

    def _retire_attempts(self) -> None:
        """Close those that have nothing more to tell. The last that has saved stays, for `flush` and retention."""
        saved = [attempt for attempt in self.attempts if attempt.tracker.newest]
        kept = [attempt for attempt in saved if attempt is saved[-1] or not attempt.tracker.is_finished]
        retired, self.attempts = self.attempts, kept
        for attempt in retired:
            attempt.leave()
            attempt.transport.close()
            if attempt not in kept:
                attempt.close()

    def _start_without_restore(self) -> Saver:
        """No rank waits for another, since `save` must not."""
        # Kept across failures, so that a rank that tries again still meets the others.
        if self._rendezvous is None or self._rendezvous.group.is_outdated:
            self._rendezvous = self._meet()
        (start, least_step), refusal = self._first_save.decide(self._rendezvous)
        saver = self._start(start, PeerDiscovery(self.run.sidecar, self._rendezvous), least_step)
        self._refusal = refusal
        return saver

    def _start_in_new_group(self, saver: Saver) -> Saver:
        """The process group has been made again, so this process may have another rank, and other companions."""
        own, rendezvous = self._successor(saver), self._meet()
        (start, least_step), refused = agree(rendezvous, own)
        saver = self._start(start, PeerDiscovery(self.run.sidecar, rendezvous), least_step)
        if refused:
            self._refusal = RunExists(
                f"a new process has joined the job of run {self.run.name!r}, and has restored nothing. "
                "Call restore(state) on all ranks after making the process group."
            )
        return saver

    def _successor(self, saver: Saver) -> Position:
        """Where to go on from the last save in a new attempt, as an attempt's settings never change."""
        self.hand_over()
        old, newest = saver.attempt.writer, saver.attempt.tracker.newest
        if newest and old.world_size > 1 and (self._group == "local" or saver.attempt.group.is_outdated):
            # The new attempt would fence the other ranks' shards of it.
            with contextlib.suppress(CkptdError):
                saver.attempt.waiter.wait(newest, "buffered", _AWAIT_OTHERS)
        parent, deliberate = (newest.checkpoint.id, False) if newest else (old.parent or None, old.deliberate)
        return Start(names.attempt_after(old.attempt), parent, deliberate), saver.least_step

    def _start_at(self, position: Position) -> Saver:
        return self._start(position[0], PeerDiscovery(self.run.sidecar, self._meet()), position[1])

    def rejoin(self, from_rank_0: Callable[[Position | None], Position | None]) -> None:
        """For ranks that have been acting alone: have all go on from where rank 0 has taken the run."""
        alone = self.saver if self._started_with[1] == "local" else None
        if position := from_rank_0(self._successor(alone) if alone and not self._refusal else None):
            self._start_at(position)
        elif alone:
            self.saver = None

    def change_settings(self, policy: Policy, group: GroupChoice) -> None:
        """They take effect at the next save."""
        if (policy, group) != (self._policy, self._group):
            self._policy, self._group, self._rendezvous = policy, group, None

    def current_saver(self) -> Saver:
        """Start an attempt if there is none to save in."""
        # `prepare` may have found that the run exists before the user loaded from it.
        if self.saver is None or (self._refusal and (self._first_save.loaded or self.saver.attempt.group.is_outdated)):
            return self._start_without_restore()
        if self.saver.attempt.group.is_outdated:
            return self._start_in_new_group(self.saver)
        is_outdated = self._started_with != (self._policy, self._group)
        return self._start_at(self._successor(self.saver)) if is_outdated and not self._refusal else self.saver

    def ready_to_save(self) -> Saver:
        """As `current_saver`, but raises `RunExists` if a save would bury the run's checkpoints."""
        saver = self.current_saver()
        if self._refusal:
            self.saver = None
            raise self._refusal
        return saver

    def note_loaded(self, id: str, choice: Choice, *, deliberate: bool, unread: frozenset[str] = frozenset()) -> None:
        """A first save continues from the newest checkpoint that was loaded. `unread` are the keys left out."""
        counts = self._first_save.note_loaded(id, choice, unread, deliberate=deliberate)
        if counts and (self.saver is None or self._refusal):
            self.checks.go_on_from(choice.baseline)

    def note_rollback(self) -> None:
        """Forget what was loaded before it, which no longer says where to go on from."""
        self._first_save.loaded = None

    # Reading.

    def _client_for(self, run: str | None) -> RunClient:
        return dataclasses.replace(self.run, name=run, best=None) if run and run != self.run.name else self.run

    def read_together(
        self,
        state: State,
        ref: str,
        run: str | None,
        skip: Prefixes,
        rest: bool,
        *,
        quiet: bool = False,
        cast: bool = False,
    ) -> Agreement:
        """Fill `state` with all ranks. The run stays where it is, unless `resume` follows."""
        own_latest = ref == "latest" and run is None
        request = Request(
            ref,
            skip,
            rest,
            own_latest,
            own_latest,
            start_over=self._start_over if own_latest else "",
            quiet=quiet,
            cast=cast,
            job=self.job.id if run in (None, self.run.name) else None,
        )
        client, rendezvous = self._client_for(run), self._meet(votes=True)
        while True:
            with contextlib.suppress(Moved), contextlib.closing(PeerDiscovery(client.sidecar, rendezvous)) as discovery:
                restore = Restore(client, request, rendezvous, discovery, self.attempts)
                with discovery.reminding():
                    self.restored = choice = restore.fill(state)
                break
        parent = choice.checkpoint.id if choice.checkpoint else None
        deliberate = bool(request.start_over and parent is None) or choice.is_deliberate(ref)
        return Agreement(choice, Start(choice.attempt, parent, deliberate), discovery, restore.is_glance)

    def resume(self, agreed: Agreement) -> int:
        """Have the next save continue from what was read. Returns the least step that it may have."""
        self.hand_over()
        if agreed.checkpoint is None and not agreed.start.deliberate and agreed.discovery.group.rank == 0:
            self._say_new_once()
        choice, group = agreed.choice, agreed.discovery.group
        self.checks.go_on_from(choice.baseline)
        saver = self._start(agreed.start, agreed.discovery, choice.checkpoint.step if choice.checkpoint else 0)
        if choice.checkpoint:
            instead_of = choice.passed_over if choice.leaves_loop else ""
            self.job.note_resume(agreed.start.attempt, choice.checkpoint.id, group.rank, group.size, instead_of)
        return saver.least_step

    def _say_new_once(self) -> None:
        if not self._said_new:
            self._said_new = True
            log.info("run %r has no checkpoints, so it starts from nothing. They will go to %s", *self.run.place)

    def read_alone(self, state: State, ref: str, run: str | None, skip: Prefixes, *, cast: bool) -> Checkpoint:
        """Fill `state` as this rank would in a restore, but without the others."""
        client, rendezvous = self._client_for(run), Rendezvous(Group.alone(self._group), "", self._timeout)
        request = Request(ref, skip, falls_back=run is None, alone=True, cast=cast)
        choice = Restore(client, request, rendezvous, PeerDiscovery(client.sidecar, rendezvous), self.attempts).fill(
            state
        )
        if choice.checkpoint is None:
            raise client.nothing_saved()
        return choice.checkpoint

    # Waiting for saves.

    def hand_over(self) -> None:
        """Wait until pending saves reach the sidecar, so that reads see them."""
        for attempt in self.attempts:
            attempt.await_handover(self._timeout)

    def await_leader(self) -> None:
        """Wait until rank 0's sidecar knows the other nodes, so that it takes none of their saves for an orphan."""
        attempt = self.saver.attempt if self.saver else None
        if attempt and attempt.tracker.newest and attempt.discovery:
            attempt.discovery.assemble(self._timeout)

    def catch_up(self, ref: str) -> None:
        """Wait until the sidecar has all ranks' shards of this process's saves that `ref` could name."""
        self.hand_over()
        base = (names.steps_back(ref) or [ref])[0]
        for attempt in self.attempts:
            for progress in attempt.tracker.unsettled:
                own = progress.checkpoint
                refs = *names.RESERVED_TAGS, own.id, str(own.step), *own.tags, *own.aliases, *own.paths
                if own.status == "incomplete" and (ref in refs or base in refs):
                    attempt.waiter.wait(progress, "buffered", None)

    def release_alias(self, alias: str) -> None:
        """Tell retention that a framework has removed `alias` from every checkpoint up to the newest."""
        saved = [attempt.tracker.newest.checkpoint.id for attempt in self.attempts if attempt.tracker.newest]
        newest = saved[-1] if saved else self.run.resolve("latest").checkpoint.id
        if newest:
            self._released.add(alias, newest)
            # After a restore, the attempt before applies retention until the new one has saved.
            for attempt in self.attempts[-2:]:
                attempt.sender.release_alias(alias, newest)

    def note_save(self, save: Save, metrics: Container[str]) -> None:
        if self.saver is None:
            return
        self.job.note_save(self.saver.attempt.writer, save.checkpoint.step)
        if self.saver.attempt.group.rank != 0:
            return
        if not self._has_saved:
            self._has_saved = True
            log.info("saving step %d of run %r, like all later ones, to %s", save.checkpoint.step, *self.run.place)
        self.unscored.note(metrics, of_save=True)

    def raise_earlier_failure(self, save: Save) -> None:
        """A failure of `save` itself is left for its `wait` or the next save, however soon it comes."""
        for attempt in self.attempts:
            error = attempt.tracker.take_failure(but=save.checkpoint.id)
            if error is None and self.saver and attempt is self.saver.attempt:
                error = attempt.tracker.take_store_failure(self._timeout) or attempt.waiter.refusal
            if error:
                raise type(error)(f"{error} (This call did take step {save.checkpoint.step}.)")

    def look_at_folders(self, timeout: float | None = None) -> None:
        """With a `timeout`, it raises unless their changes reach the store."""
        for look in self.looks:
            look(timeout)

    def flush(self, timeout: float) -> None:
        self.look_at_folders()
        began = time.monotonic()
        newest = [(attempt, attempt.tracker.newest) for attempt in self.attempts if attempt.tracker.newest]
        for attempt, progress in newest:
            attempt.waiter.persist(progress)
        for attempt in self.attempts:
            for progress in attempt.tracker.unsettled:
                attempt.waiter.pause(progress, "durable", began, timeout)
        # The earliest failure is the likeliest to be the cause of the others.
        for attempt in self.attempts:
            if error := attempt.tracker.take_failure():
                raise error
        for attempt, progress in [*newest[-1:], *((a, p) for a in self.attempts for p in a.tracker.unsettled)]:
            attempt.waiter.check(progress, "durable", timeout)
        self.look_at_folders(began + timeout - time.monotonic())

    def flush_and_prune(self, timeout: float) -> None:
        began = time.monotonic()
        self.flush(timeout)
        for attempt in self.attempts:
            attempt.await_retention(began + timeout - time.monotonic())

    def finish(self, timeout: float) -> None:
        handling = self.job.error_on_its_way()
        self._end_job(handling, only_if_crashed=True)
        try:
            self.look_at_folders()
            self.leave(timeout)
            self.flush_and_prune(timeout)
        except BaseException as error:
            handling = error
            raise
        finally:
            self._end_job(handling)

    def _end_job(self, error: BaseException | None, *, only_if_crashed: bool = False) -> None:
        if not (self.saver and self.saver.attempt.tracker.silence):
            self.job.end(error, only_if_crashed=only_if_crashed)

    def leave(self, timeout: float) -> None:
        """Call it before waiting for flushes, or ranks that ended at different steps would wait for each other."""
        for attempt in self.attempts:
            attempt.await_handover(timeout)
            attempt.leave()

    def salvage(self, error: BaseException) -> None:
        """Flush what can be flushed without holding a failing program up for long. Its own error comes first."""
        self._end_job(error)
        try:
            self.look_at_folders()
            self.leave(self._timeout)
            for attempt in self.attempts if isinstance(error, Exception) else ():
                unsettled = attempt.tracker.unsettled
                for progress in unsettled[-1:] if attempt.writer.HasField("persist_every") else unsettled:
                    attempt.waiter.wait(progress, "buffered", _AWAIT_OTHERS)
                    if not attempt.store_is_failing:
                        attempt.waiter.wait(progress, "durable", None)
        except CkptdError as failure:
            log.error("%s", failure)

    def close(self) -> None:
        for follower in self.followers:
            follower.end()
        for attempt in self.attempts:
            attempt.close()
        if self._overlap:
            self._overlap.close()
        self.run.sidecar.close()
        self.saver = None
