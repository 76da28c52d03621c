"""Makes every change to an attempt on a node: events go in, and actions come out."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from ckptd_common import text
from ckptd_common.names import step_of

from ...errors import Corrupt, Fenced
from ...waits import Waits
from ..events import Event, Gone, Settled, Tick
from ..messages import LEFT, Announcement, Report, Trouble, Upload
from ..models import Checkpoint, Problem
from ..records import AttemptRecord, Contact, Member, SealRecord, TeamRecord
from ..tally import Tally
from . import stuck
from .actions import Announce, AttemptAction, KeepTeam, ReleaseSlot, Wake
from .leading import Leading
from .ranks import RankCall
from .shards import Replica, Stored
from .state import Activity, AttemptState


class AttemptMachine(AttemptState):
    """Owns an attempt's state on one node, and does no I/O. Each public method is an event.

    Actions go to `act` in the order in which they are to be done, and `act` calls no event. News goes round one
    loop. A change on this node ends in a report to the leader. The leader's announcement says which shards to
    upload, which makes that work due. An upload that ends is the next change.
    """

    def __init__(
        self,
        run: str,
        record: AttemptRecord,
        own: Contact,
        waits: Waits,
        clock: Callable[[], float],
        act: Callable[[AttemptAction], None],
        *,
        is_old: bool = False,
    ) -> None:
        """It leads until another node's leader calls. `Leading` says what `is_old` is for."""
        super().__init__(run, record, own, clock())
        self._waits, self._clock, self._act, self._is_old = waits, clock, act, is_old
        self._take_role(record.id)

    # From this node's ranks.

    def admit(self, number: int, call: RankCall) -> None:
        """Note a rank's call. A second process is refused, as shards of two launches must never meet."""
        if not self.ranks.admit(number, call, self._clock()):
            attempt = f"attempt {self.record.id} of run {self.run!r}"
            raise Fenced(f"another process is already rank {number} of {attempt}. Start all ranks again together.")

    def connect(self, rank: int, sealed: Iterable[str] = (), persisting: Iterable[str] = ()) -> None:
        """A rank begins to watch. It names the saves that it has sealed, and those that it waits to see durable."""
        self.ranks.watchers.append(rank)
        self.ranks.were_connected = True
        self.shards.wanted |= {id for id in persisting if not self.checkpoints.is_settled(id)}
        self.note_sealed(rank, sealed)

    def note_sealed(self, rank: int, ids: Iterable[str]) -> None:
        """An earlier sidecar may have sealed these. Each that this one lacks is durable, on another node, or lost."""
        unsettled = {(id, rank) for id in ids if not self.checkpoints.is_settled(id)}
        self.shards.lost |= unsettled - self.shards.summaries.keys() - self.shards.through
        self._report()

    def disconnect(self, rank: int) -> None:
        self.ranks.watchers.remove(rank)
        self.ranks.last_seen = self._clock()
        self._report()

    def begin_save(self, rank: int, id: str, nbytes: int) -> None:
        self.check_not_fenced()
        self.ranks.note_save(rank, id, nbytes)
        # The trainer is waiting. Only a leader on another node needs a report, to show how far it has got.
        if not self.leading:
            self._report()

    def note_starving(self, *, is_waiting: bool) -> None:
        """A save has long been waiting for room, or has stopped waiting."""
        self.ranks.starved += 1 if is_waiting else -1
        self._report()

    def add_shard(self, seal: SealRecord, piece_list: bytes) -> None:
        summary = self.shards.add(seal, piece_list)
        if not seal.replica:
            self.ranks.note_save(summary.rank, summary.checkpoint, summary.nbytes)
            self.ranks.note_reached(summary.rank, summary.checkpoint)
        # A report of half of an earlier sidecar's shards would make the rest look skipped.
        if self.started:
            self._report()

    def begin_through(self, rank: int, id: str) -> None:
        """A rank begins to write its shard through to the store."""
        self.shards.through.add((id, rank))
        self._report()

    def end_through(self, rank: int, id: str, stored: Stored | None) -> None:
        """The store has all of that shard, or else no more of it is coming."""
        self.shards.through.discard((id, rank))
        if stored:
            self.shards.add(stored.seal, stored.piece_list)
            self.shards.note_upload(id, rank, stored.upload)
            self.ranks.note_reached(rank, id)
        self._report()

    def abandon(self, rank: int, id: str, error: str, message: str) -> None:
        """A rank will send no shard for this checkpoint."""
        self.ranks.note_reached(rank, id)
        self.ranks.note_save(rank, id, 0)
        self.ranks.note_error(rank, message)
        self.fail(id, error, f"step {step_of(id)} was not saved, as it failed on rank {rank}: {message}")

    def leave(self, rank: int) -> None:
        """A rank will seal nothing more."""
        self.ranks.note_reached(rank, LEFT)
        self._report()

    def want(self, id: str) -> None:
        """Have a checkpoint flushed, whatever `persist_every` says."""
        if not self.checkpoints.is_settled(id):
            self.shards.wanted.add(id)
            self._report()

    def note_mark(self, marked: Checkpoint) -> None:
        """A person has overridden a checkpoint's health."""
        self.checkpoints.note_mark(marked)

    # From the node.

    def start(self) -> None:
        """The first save has come, or all shards of an earlier sidecar's are in."""
        self.started = True
        self._report()

    def fence(self, by: str) -> None:
        """Refuse further saves, as this attempt or rollback has taken the run over."""
        if not self.fenced_by:
            self.fenced_by = by
            self._announce()

    def drain(self) -> None:
        self.draining = True
        self._report()

    def tick(self) -> list[str]:
        """Time has passed. Returns why each member that has just begun to count as gone does not answer."""
        gone = self.leading.members.take_gone(self._clock() - self._waits.peer_gone) if self.leading else []
        self.tell_leader(*(Gone(link.contact.node) for link in gone), Tick())
        return [link.error for link in gone]

    def tidy(self, around: stuck.Surroundings, *, may_return: bool = False) -> None:
        """Let go of what is of no more use. It comes only while no client has an unsealed slot for this attempt."""
        absence = 0 if self.ranks.watchers else self._clock() - self.ranks.last_seen
        fate = stuck.fate(self, around, is_deserted=absence > self._waits.deserted, may_return=may_return)
        for id in fate.give_up:
            self._give_up(id)
        if fate.upload != self.uploads_unasked:
            self.uploads_unasked = fate.upload
            self._act(Wake())
        if self.team and not self.is_finished:
            self._act(KeepTeam(self.team))
        elif self.team and absence > self._waits.hang_up:
            self._act(KeepTeam(None))
            if self.leading and self.leading.members.links:
                self.leading.members.hang_up()
                self._announce()

    # From the tasks of any node.

    def note_upload(self, id: str, rank: int, upload: Upload) -> None:
        self.shards.note_upload(id, rank, upload)
        self._report()

    def note_replica(self, replica: Replica, error: str = "", *, is_done: bool = True) -> None:
        """A try to send a replica has ended. Unless it `is_done`, it is still due."""
        if error:
            self.ranks.note_error(replica.rank, error)
        if is_done:
            self.shards.replicated.add(replica)
        if error != self.shards.replica_errors.get(replica.rank, ""):
            self.shards.replica_errors[replica.rank] = error
            self._report()

    def note_trouble(self, activity: Activity, trouble: Trouble | None) -> None:
        """The store has failed some work again, or the trouble is over."""
        self.troubles[activity] = trouble
        if activity == "prepare" and trouble and self.leading:
            self.leading.leader.postpone()
        self._report()

    def note_damage(self, id: str, rank: int, message: str) -> bool:
        """A shard can't be read. Returns whether the checkpoint may survive, as another node may have a copy."""
        self.ranks.note_error(rank, message)
        if not (self.team and (self.record.replicas or self.is_leaderless)):
            self.fail(id, Corrupt.kind, f"step {step_of(id)} is lost: {message}")
            return False
        self.shards.discard(id, rank)
        self._act(ReleaseSlot(id, rank))
        self._report()
        return True

    def note_deleted(self, id: str) -> None:
        """The store has a tombstone for a checkpoint that no leader was seeing to."""
        self.shards.deleted.add(id)

    def settle(self, checkpoint: Checkpoint) -> None:
        """Take in a verdict that did not come from a leader."""
        self._learn([checkpoint])
        self._release_settled()
        self._report()

    def fail(self, id: str, error: str, message: str) -> None:
        """A checkpoint can never be durable."""
        self.shards.failures[id] = Problem(error=error, message=message)
        self._report()

    # From the leader's tasks. Any other node ignores them.

    def tell_leader(self, *events: Event) -> None:
        if self._handle(*events):
            self._announce()

    def hear_member(self, report: Report) -> None:
        # A member that is back may have lost its replicas, so all nodes hear of that.
        is_back = self.leading is not None and self.leading.members.note_report(report)
        if self._handle(report) or is_back:
            self._announce()

    def note_break(self, node: str, error: str) -> None:
        """The call to a member has ended, or could not be made."""
        if self.leading:
            self.leading.members.note_break(node, error, self._clock())

    def note_registration(self, twin: str | None) -> None:
        """The store has the attempt's record. `twin` is another job that began from the same place, and came first."""
        if self.leading:
            self.leading.is_registered, self.leading.is_refused = True, twin is not None
            self.fenced_by = self.fenced_by or twin
            self._announce()

    def prune_again(self) -> None:
        """Something other than a commit has changed what retention keeps."""
        if self.leading and self.leading.leader.newest_durable and not self.fenced_by:
            self.leading.ask_for_pass()
            self._announce()

    def note_pass(self, served: int, error: str = "") -> None:
        """A pass of retention has ended, and has served the requests up to this number."""
        if self.leading:
            self.leading.note_pass(served, error)
            self._announce()

    # Changes of role.

    def rejoin(self, team: TeamRecord) -> None:
        """An earlier sidecar in this place was part of this team."""
        self.team = team
        self._take_role(None if team.leader else team.term, is_leaderless=team.leader is not None)
        self._lead(team.members)

    def lead(self, own: Contact, members: Sequence[Member]) -> None:
        """Rank 0 has said which nodes take part. The list grows as the ranks check in."""
        if self.leading and not self.leading.adopted:
            if len(members) > 1:
                self._set_team(self.record.id, own, None, members)
            self._lead(members)

    def adopt(self, term: str, own: Contact, holders: Sequence[Contact], stored: Report) -> bool:
        """Lead an attempt whose job is gone, unless it keeps its leader. `stored` is what only the store has."""
        # The restore has just found a use for its shards, so it does not count as deserted.
        self.ranks.last_seen = self._clock()
        if not self._accepts_leader(term):
            return False
        contacts = {contact.node: contact for contact in (own, *holders)}
        members = [Member(contact=contact, ranks=()) for contact in contacts.values()]
        self._set_team(term, own, None, members)
        self._take_role(term)
        self._lead(members, stored)
        return True

    def accept_leader(self, term: str, own: Contact, leader: Contact) -> None:
        """Become a member, as another node's sidecar has called. Raises `Fenced` if the present leader stays."""
        if not self._accepts_leader(term):
            raise Fenced(f"attempt {self.record.id} of run {self.run!r} has another leader.")
        if self.team is None:
            # So far this node has judged alone, and the leader must come to the same verdicts.
            self.shards.failures |= {
                c.id: c.problem for c in self.checkpoints.values() if c.problem and not c.superseded
            }
        self._set_team(term, own, leader, self.team.members if self.team else ())
        self._take_role(None)
        self._report()

    def hear(self, announcement: Announcement) -> None:
        """Take in the leader's view."""
        self.announcement, team = announcement, self.team
        if announcement.acquaintances and team and team.leader:
            members = [Member(contact=contact, ranks=()) for contact in announcement.acquaintances]
            self._set_team(team.term, team.own, team.leader, members)
        self.fenced_by = self.fenced_by or announcement.fenced_by
        self.checkpoints.keep_unsettled(self.shards.ids | announcement.checkpoints.keys())
        self._learn(announcement.checkpoints.values())
        self._release_settled()
        self._act(Wake())

    def lose_leader(self) -> None:
        """The leader's call has ended."""
        self._take_role(None, is_leaderless=True)
        self.announcement = dataclasses.replace(self.announcement, flush=None, trouble=None, pruning=False)
        self._report()

    def _accepts_leader(self, term: str) -> bool:
        """Of two leaders the one with the higher term wins, except that a running job keeps the one that it has."""
        if self.team is None or self.is_leaderless or term == self.team.term:
            return True
        return term > self.team.term and (not self.ranks.watchers or self.fenced_by is not None)

    def _take_role(self, term: str | None, *, is_leaderless: bool = False) -> None:
        """With a `term` it leads."""
        self.leading = Leading(self.record, self.node, term, is_old=self._is_old) if term else None
        self.is_leaderless = is_leaderless
        self.troubles = {"flush": self.troubles.get("flush"), "through": self.troubles.get("through")}

    def _set_team(self, term: str, own: Contact, leader: Contact | None, members: Sequence[Member]) -> None:
        self.team = TeamRecord(
            run=self.run, attempt=self.record, own=own, leader=leader, members=tuple(members), term=term
        )
        self._act(KeepTeam(self.team))

    def _lead(self, members: Sequence[Member], *stored: Report) -> None:
        if self.leading:
            self.tell_leader(self.leading.members.set(members, with_replicas=not self.leading.adopted), *stored)
        self._report()

    # The loop of news.

    def _report(self) -> None:
        """Tell the leader how things stand here. A member's link does so once it is woken."""
        if self.leading and self._handle(self.report()):
            self._announce()
        elif self.leading:
            self.hear(self.view(self.node))
        else:
            self._learn(self._described_alone() if self.is_leaderless else ())
            self._act(Wake())

    def _handle(self, *events: Event) -> bool:
        leading, now, is_fenced = self.leading, self._clock(), self.fenced_by is not None
        return leading is not None and sum(leading.handle(event, now, is_fenced=is_fenced) for event in events) > 0

    def _announce(self) -> None:
        """As the leader, give every node its view, this one included."""
        if leading := self.leading:
            # A refused job's first commit could take the run from the other one.
            while leading.is_refused and leading.leader.preparations:
                id = leading.leader.preparations[0].checkpoint
                self._handle(Settled.as_failed(id, Fenced.kind, f"step {step_of(id)} was not saved: {self.refusal}"))
            self._act(Announce())
            self.hear(self.view(self.node))

    def _described_alone(self) -> list[Checkpoint]:
        """With no leader to tell, each new checkpoint is known by this node's shards alone."""
        tallies = {id: Tally(id, self.record) for id in sorted(self.shards.ids)}
        for (id, _), summary in self.shards.summaries.items():
            tallies[id].add(self.node, summary, self.shards.piece_lists)
        return [tally.describe("incomplete") for id, tally in tallies.items() if not self.checkpoints.is_complete(id)]

    def _learn(self, checkpoints: Iterable[Checkpoint]) -> None:
        for learned in filter(None, map(self.checkpoints.learn, checkpoints)):
            self._act(learned)

    def _release_settled(self) -> None:
        for id, rank in self.shards.summaries:
            known = self.checkpoints.get(id)
            # Any other failure keeps its seals, for a restore to judge.
            if known and (known.status == "durable" or known.superseded or _was_refused(known)):
                self._act(ReleaseSlot(id, rank, is_durable=known.status == "durable"))
        self.shards.forget(self.checkpoints.is_settled)

    def _give_up(self, id: str) -> None:
        """Fail a checkpoint whose other shards are not going to come, or are of no more use."""
        # A leader that has just started may not have described it yet.
        checkpoint = self.checkpoints.get(id) or Tally(id, self.record).describe("incomplete")
        why = "the run went on without it" if self.team else f"{text.ranks(checkpoint.missing_ranks)} never saved it"
        problem = Problem(error="timeout", message=f"step {checkpoint.step} is incomplete: {why}.")
        if self.is_leaderless and not checkpoint.settled:
            self.settle(checkpoint.model_copy(update={"status": "incomplete", "problem": problem}))
        elif not (checkpoint.settled or id in self.shards.failures):
            self.fail(id, problem.error, problem.message)


def _was_refused(checkpoint: Checkpoint) -> bool:
    return checkpoint.problem is not None and checkpoint.problem.error == Fenced.kind
