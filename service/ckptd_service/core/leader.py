"""The leader of one attempt: it decides what is buffered, what to flush, what to drop and when to commit.

It stores nothing: a new leader that is given the same reports comes to the same decisions. A report costs
it time in proportion to that report, and only a change of stage costs time in proportion to the ranks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptd_common import text
from ckptd_common.names import families, step_of

from . import retention
from .events import Began, Begin, Event, Gone, LookUp, Merge, Merged, NotStored, Settled, Team, Tick
from .messages import Announcement, Commit, Flush, Layout, Report, Trouble
from .models import Checkpoint, Problem, Status
from .records import AttemptRecord, CommitRecord
from .tally import STORE, Tally

_VERDICTS_KEPT = 1024
_DIFFERING_KEPT = 8
# To build on an earlier flush takes three round trips, so it must spare at least this much.
_WORTH_A_BASE = 256 << 10
# So many uploaded checkpoints may wait for their commits before the next upload does too.
_UPLOADED_AHEAD = 2


@dataclass
class _Pending:
    tally: Tally
    # Ranks whose shard will never come, each with whether that is because it was lost.
    passed: dict[int, bool]
    problem: Problem | None = None
    shown: Checkpoint | None = None
    outdated: bool = True
    layout: Layout | None = None
    began: Began | None = None
    # The commit, written or not, of the flush that it builds on.
    base: CommitRecord | None = None
    not_stored: bool = False
    # The kinds of preparation that have been ordered for it.
    asked: set[type] = field(default_factory=set)

    @property
    def buffered(self) -> bool:
        return self.shown is not None and self.shown.status == "buffered"


class Leader:
    """Owns the verdicts on one attempt's checkpoints. `attempt/leading.py` feeds it, on the event loop."""

    def __init__(self, attempt: AttemptRecord) -> None:
        self.reports: dict[str, Report] = {}
        # Members of the team that have not reported.
        self.away: set[str] = set()
        self.newest_durable = ""
        # The work that it has ordered, until an event answers it. The kinds go on side by side, so flushes overlap.
        self.merge: Merge | None = None
        self.preparations: list[Begin | LookUp] = []
        self._commits: dict[str, Commit] = {}
        self._attempt = attempt
        self._team = Team(frozenset(), 0)
        # Until rank 0 has said who takes part, other nodes may have copies of what this one has lost.
        self._knows_team = attempt.world_size == 1
        self._pending: dict[str, _Pending] = {}
        self._verdicts: dict[str, Checkpoint] = {}
        self._reached: dict[int, str] = {}
        self._draining: set[str] = set()
        self._hurried: set[str] = set()
        self._troubles: dict[str, Trouble] = {}
        # Layouts rarely change within an attempt, so the last one is kept.
        self._last_merge = Merged(())
        self._duplicate: tuple[str, int] | None = None
        self._differing: tuple[str, ...] = ()
        # The checkpoint that is being uploaded, and the commit of the newest that has been.
        self._flush: str | None = None
        self._uploaded: CommitRecord | None = None
        # The scores of this leader's best checkpoints under `keep_best`, which `persist_every` may not pass over.
        self._best: dict[str, float] = {}
        # The newest durable checkpoint of each family of paths.
        self._durable_of: dict[str, str] = {}
        self._flush_is_last = False
        self._flush_chosen_at = float("-inf")
        self._news = False

    @property
    def unsettled(self) -> set[str]:
        return set(self._pending)

    @property
    def next_commit(self) -> Commit | None:
        """In the order of saving, except that a drain has time for the newest above all."""
        return self._commits[(max if self._draining else min)(self._commits)] if self._commits else None

    def is_checking(self, id: str) -> bool:
        """Whether the checkpoint has all its shards, and only waits for a `Merge` to be buffered."""
        pending = self._pending.get(id)
        return pending is not None and pending.tally.whole and not pending.buffered

    def handle(self, event: Event, now: float) -> bool:
        """Take in an event. Returns whether there is news for the nodes, or new work."""
        if isinstance(event, Report):
            self._take(event)
            self.reports[event.node] = event
            self._news |= event.node in self.away
            self.away.discard(event.node)
        elif isinstance(event, Gone):
            self._take(Report(event.node))
            for rank in self.reports.pop(event.node, Report(event.node)).reached:
                self._reached.pop(rank, None)
            self.away.add(event.node)
            self._news = True
        elif isinstance(event, Team):
            self._knows_team = True
            self._team, self.away, self._news = event, set(event.nodes - self.reports.keys()), True
            for pending in self._pending.values():
                pending.tally.set_replicas(event.replicas)
        elif isinstance(event, Merged):
            self._last_merge, self.merge, self._news = event, None, True
        elif isinstance(event, Settled):
            self._settle(event.checkpoint)
        elif not isinstance(event, Tick) and (known := self._pending.get(event.checkpoint)):
            if isinstance(event, Began):
                known.began, self._news = event, True
            else:
                self._take_from_store(known, event)
            answered = (Begin if isinstance(event, Began) else LookUp), event.checkpoint
            self.preparations = [one for one in self.preparations if (type(one), one.checkpoint) != answered]
        self._decide(now, refresh=isinstance(event, Tick) or not self._team.nodes)
        news, self._news = self._news, False
        return news

    def postpone(self) -> None:
        """Put the first preparation last, as one that keeps failing must not starve the others."""
        self.preparations = self.preparations[1:] + self.preparations[:1]

    def _open(self, id: str) -> _Pending | None:
        if id not in self._pending and id not in self._verdicts:
            passed = {rank: False for rank, last in self._reached.items() if last > id}
            self._pending[id] = _Pending(Tally(id, self._attempt, self._team.replicas), passed)
        return self._pending.get(id)

    def _take_from_store(self, pending: _Pending, answer: NotStored) -> None:
        for holding in answer.found:
            pending.tally.add(STORE, shard := holding.shards[0], holding.piece_lists)
            pending.passed.pop(shard.rank, None)
        if answer.found:
            # Another node may yet lose track of its shard too.
            pending.asked.discard(LookUp)
        pending.not_stored, pending.outdated = not answer.found, True

    def _take_through(self, before: Report, report: Report) -> None:
        """A rank that writes its shard through is neither missing nor past that save, whatever else it has done."""
        for id, rank in before.through - report.through:
            if pending := self._pending.get(id):
                pending.tally.coming.discard(rank)
                pending.outdated = True
        for id, rank in report.through - before.through:
            if pending := self._open(id):
                pending.tally.coming.add(rank)
                pending.tally.must_flush = pending.outdated = True
                pending.passed.pop(rank, None)

    def _take(self, report: Report) -> None:
        node, before = report.node, self.reports.get(report.node) or Report(report.node)
        held = {(shard.checkpoint, shard.rank) for shard in report.shards}
        for shard in before.shards:
            if (shard.checkpoint, shard.rank) not in held and (pending := self._pending.get(shard.checkpoint)):
                pending.tally.remove(node, shard.rank)
                # Another node may have to upload it now.
                pending.outdated = self._news = True
        self._reached |= report.reached
        self._take_through(before, report)
        for shard in report.shards:
            if pending := self._open(shard.checkpoint):
                pending.outdated |= shard.rank not in pending.tally.copies
                pending.tally.add(node, shard, report.piece_lists)
                pending.passed.pop(shard.rank, None)
        for id, problem in report.failures.items():
            if pending := self._open(id):
                pending.problem = problem
        for id in report.wanted:
            if pending := self._open(id):
                pending.tally.must_flush = True
        for id, rank in report.lost:
            if (pending := self._open(id)) and rank not in pending.tally.copies:
                pending.passed[rank] = True
        for id, pending in self._pending.items():
            for rank, last in report.reached.items():
                if last > id and rank not in pending.tally.copies and rank not in pending.tally.coming:
                    pending.passed.setdefault(rank, False)
        for nodes, is_in in ((self._draining, report.draining), (self._hurried, report.hurry)):
            (nodes.add if is_in else nodes.discard)(node)
        shown = self._trouble
        if report.trouble:
            self._troubles[node] = report.trouble
        else:
            self._troubles.pop(node, None)
        self._news |= shown != self._trouble

    @property
    def _trouble(self) -> Trouble | None:
        return next(iter(self._troubles.values()), None)

    def _decide(self, now: float, *, refresh: bool) -> None:
        # The whole ones first, as one of them may supersede an older one that is not.
        for id in sorted(self._pending, key=lambda id: (not self._pending[id].tally.whole, id)):
            self._judge(self._pending[id], refresh)
        self._choose(now)
        while (pending := self._pending.get(self._flush or "")) and pending.began and pending.tally.is_uploaded:
            commit = self._commits[pending.tally.id] = pending.tally.commit(pending.layout)
            if self._uploaded is None or self._uploaded.id < commit.checkpoint:
                self._uploaded = commit.record
            self._choose(now)
        for id in self._owed():
            if id != self._flush and self._is_outdone(self._pending[id]):
                self._pass_over(self._pending[id])
        if self._flush:
            self._prepare_flushes(self._pending[self._flush])

    def _prepare_flushes(self, current: _Pending) -> None:
        """Begin the chosen flush, and then the next, so that its round trips pass while this one is uploaded."""
        uploaded = self._uploaded
        if current.began is None:
            self._begin(current, uploaded.id if uploaded else None)
            return
        if current.base is None and uploaded and current.began.base == uploaded.id:
            current.base, self._news = uploaded, True
        if (after := next((id for id in self._due() if id > current.tally.id), None)) and not self._draining:
            self._begin(self._pending[after], current.tally.id)

    def _begin(self, pending: _Pending, base: str | None) -> None:
        if Begin not in pending.asked:
            tally, layout = pending.tally, pending.layout
            spared = tally.repeated + (len(layout.data) if layout else 0)
            is_worth_it = base and base < tally.id and spared >= _WORTH_A_BASE
            self._order_once(pending, Begin(tally.id, base if is_worth_it else None, layout, bool(tally.uploaded)))

    def _order_once(self, pending: _Pending, order: Begin | LookUp) -> None:
        if type(order) not in pending.asked:
            pending.asked.add(type(order))
            self.preparations.append(order)
            self._news = True

    def _show(self, pending: _Pending, status: Status, problem: Problem | None = None) -> None:
        pending.shown, pending.outdated, self._news = pending.tally.describe(status, problem), False, True
        if problem:
            self._settle(pending.shown)

    def _judge(self, pending: _Pending, refresh: bool) -> None:
        tally = pending.tally
        if problem := pending.problem:
            # Ranks that never came leave it incomplete. Anything else went wrong.
            self._show(pending, "incomplete" if problem.error == "timeout" and not tally.whole else "failed", problem)
        elif not tally.whole:
            if pending.buffered or (pending.outdated and refresh):
                self._show(pending, "incomplete")
            # A node that is away may have a copy.
            if pending.passed and not (self.away or self.merge):
                self._give_up(pending)
        elif not pending.buffered:
            self._check_layout(pending)
        elif pending.shown and pending.shown.replicated != tally.replicated:
            self._show(pending, "buffered")

    def _give_up(self, pending: _Pending) -> None:
        """Fail a checkpoint that lacks a shard for good, once it is certain that it was never committed."""
        id, lost = pending.tally.id, tuple(rank for rank, is_lost in pending.passed.items() if is_lost)
        # Its shards may be missing only because their nodes have heard that it is durable.
        if (lost or self._team.nodes) and not pending.not_stored:
            self._order_once(pending, LookUp(id, lost))
        elif lost and not self._knows_team:
            return
        elif self._is_outdone(pending):
            self._pass_over(pending)
        elif lost:
            message = f"step {step_of(id)} was lost with the sidecar's buffer before it was flushed."
            self._show(pending, "failed", Problem(error="unavailable", message=message))
        else:
            message = f"step {step_of(id)} will never be buffered: {text.silent(pending.passed)}"
            self._show(pending, "incomplete", Problem(error="timeout", message=message))

    def _check_layout(self, pending: _Pending) -> None:
        """Call a whole checkpoint buffered once its pieces are known to leave no gap."""
        tally = pending.tally
        if self.merge:
            # Later ones wait too, so that checkpoints are buffered in the order of saving.
            return
        digests = tuple(shard.pieces for shard in tally.shards())
        if digests != self._last_merge.digests:
            if any(lists := tuple(tally.piece_lists[name] for name in digests)):
                self.merge, self._news = Merge(digests, lists), True
                return
            self._last_merge = Merged(digests)
        if error := self._last_merge.error:
            message = f"step {step_of(tally.id)} was not saved: {error}"
            self._show(pending, "failed", Problem(error="state_mismatch", message=message))
        else:
            pending.layout = self._last_merge.layout
            self._show(pending, "buffered")
            self._look_for_duplicate(tally)
            self._differing = tuple(dict.fromkeys(self._differing + tally.verdict.differing))[:_DIFFERING_KEPT]
            if tally.verdict.health == "suspect":
                self._keep_last_sound(before=tally.id)
            else:
                self._rank(tally)

    def _rank(self, tally: Tally) -> None:
        """It knows no scores from before its time, so a new leader flushes a few saves that are not the run's best."""
        rule, metrics = self._attempt.retention.keep_best, tally.shards()[0].metrics
        if rule and rule.metric in metrics:
            scores = self._best | {tally.id: metrics[rule.metric]}
            self._best = {id: scores[id] for id in retention.ranked(rule, scores)[: rule.count]}

    def _must_flush(self, id: str) -> bool:
        return self._attempt.persist_every is None or self._pending[id].tally.must_flush or id in self._best

    def _keep_last_sound(self, before: str) -> None:
        """Have the checkpoint before a suspect one flushed, whatever `persist_every` says."""
        whole = (p.tally for id, p in self._pending.items() if id < before and p.tally.whole)
        if sound := [tally for tally in whole if tally.verdict.health != "suspect"]:
            max(sound, key=lambda tally: tally.id).must_flush = True

    def _look_for_duplicate(self, tally: Tally) -> None:
        if self._duplicate is None and len(shards := tally.shards()) > 1:
            common = set(shards[0].sample)
            for shard in shards:
                if not (common := common & shard.sample.keys()):
                    return
            self._duplicate = tally.id, min(shards[0].sample[name] for name in common)

    def _owed(self) -> list[str]:
        return sorted(id for id, pending in self._pending.items() if pending.buffered and id not in self._commits)

    def _due(self) -> list[str]:
        """Those of them that `persist_every` does not hold back."""
        return [id for id in self._owed() if self._must_flush(id)]

    def _flush_families(self, before: str) -> None:
        """Have the newest save of each family flushed ahead of that one, unless that is of the family itself."""
        seen: set[str] = set()
        for id in reversed([id for id in self._owed() if id <= before]):
            own = families(self._pending[id].tally.aliases)
            if id < before and own - seen:
                self._pending[id].tally.must_flush = self._pending[before].tally.must_flush = True
            seen |= own

    def _choose(self, now: float) -> None:
        """Choose the checkpoint to upload next, unless an upload is under way."""
        owed = self._owed()
        # A drain turns to the newest once only, or a trainer that saves on would keep every flush from ending.
        if self._flush in owed and (self._flush_is_last or not self._draining):
            return
        pace, chosen = self._attempt.persist_every, None
        if owed and self._draining:
            chosen = owed[-1]
        elif len(self._commits) >= _UPLOADED_AHEAD:
            chosen = None
        elif due := self._due():
            self._flush_families(before=due[-1])
            chosen = self._due()[0]
        elif owed and pace is not None and (self._hurried or now >= self._flush_chosen_at + pace):
            self._flush_families(before=owed[-1])
            chosen = next(iter(self._due()), owed[-1])
        self._news |= chosen != self._flush
        self._flush, self._flush_is_last = chosen, bool(self._draining)
        if chosen:
            self._flush_chosen_at = now

    @property
    def _newest_safe(self) -> str:
        return max([self.newest_durable, *(id for id, p in self._pending.items() if p.buffered and p.tally.safe)])

    def _is_outdone(self, pending: _Pending) -> bool:
        """Whether `persist_every` lets a newer checkpoint take its place."""
        id = pending.tally.id
        if self._must_flush(id) or id >= self._newest_safe:
            return False
        # A framework's save gives way only to a newer one of its own family.
        newer = (p.tally for p in self._pending.values() if p.tally.id > id and p.buffered and p.tally.safe)
        outdone = {family for tally in newer for family in families(tally.aliases)}
        return not pending.buffered or all(
            family in outdone or self._durable_of.get(family, "") > id for family in families(pending.tally.aliases)
        )

    def _pass_over(self, pending: _Pending) -> None:
        message = (
            f"step {step_of(pending.tally.id)} was passed over for step {step_of(self._newest_safe)}, as "
            "persist_every allows. Save with persist=True to have a step flushed for certain."
        )
        self._show(pending, "failed", Problem(error="superseded", message=message))

    def _settle(self, checkpoint: Checkpoint) -> None:
        self._pending.pop(checkpoint.id, None)
        self._commits.pop(checkpoint.id, None)
        self.preparations = [one for one in self.preparations if one.checkpoint != checkpoint.id]
        self._verdicts[checkpoint.id] = checkpoint
        if len(self._verdicts) > _VERDICTS_KEPT:
            del self._verdicts[next(iter(self._verdicts))]
        if checkpoint.status == "durable":
            self.newest_durable = max(checkpoint.id, self.newest_durable)
            for family in families(checkpoint.paths):
                self._durable_of[family] = max(checkpoint.id, self._durable_of.get(family, ""))
            if checkpoint.health == "suspect":
                self._keep_last_sound(before=checkpoint.id)
        else:
            self._best.pop(checkpoint.id, None)
        self._news = True

    def verdicts_for(self, node: str) -> Mapping[str, Checkpoint]:
        """The settled checkpoints that the node's last report still mentions, so that it has yet to hear of them."""
        mentioned = self.reports[node].mentions if node in self.reports else ()
        return {id: self._verdicts[id] for id in mentioned if id in self._verdicts}

    def view(self, node: str) -> Announcement:
        checkpoints = {id: pending.shown for id, pending in self._pending.items() if pending.shown}
        flush = None
        if self._flush and self._pending[self._flush].began and node in self.reports:
            tally = self._pending[self._flush].tally
            held = (shard.rank for shard in self.reports[node].shards if shard.checkpoint == tally.id)
            flush = Flush(tally.id, tuple(rank for rank in held if tally.uploader(rank) == node))
            if base := self._pending[self._flush].base:
                flush = Flush(tally.id, flush.ranks, base.id, {rank: base.indexes[rank] for rank in flush.ranks})
        checkpoints |= self.verdicts_for(node)
        return Announcement(checkpoints, flush, self._duplicate, trouble=self._trouble, differing=self._differing)
