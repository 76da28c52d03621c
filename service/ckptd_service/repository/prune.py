"""Decides what to delete, and deletes it without losing a race. docs/format.md gives the order and its reasons."""

import contextlib
import functools
import itertools
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace

from ckptd_common.names import attempt_of, step_of

from ..core import retention, tags
from ..core.compaction import RECENT_ATTEMPTS
from ..core.holds import DeleteIntent
from ..core.models import Checkpoint, Removal
from ..core.records import CommitRecord, Retention
from ..errors import Corrupt, NotFound, Protected, StoreError
from ..stores.parallel import each
from . import compact, download, following, holds, sweep
from .catalog import Catalog
from .history import History, Unflushed
from .run import StoredRun
from .view import View

_BATCH = 1000
_TRIES = 5
# Once so many sound checkpoints have been found, the others count as sound unread. A pass then costs few requests.
_SOUND_ENOUGH = 10
_BEING_READ, _LATEST, _TAGGED = "it is being read", "it is the latest", "it has the tag"
FOLLOWED = "a follower has yet to finish with it"
_REMEDIES = {
    _BEING_READ: f"Try again when that has ended, or in {holds.HOLD_SECONDS // 60} min if the reader was killed.",
    _LATEST: "Roll back to an earlier one first, or remove the whole run.",
    _TAGGED: "Move or remove the tag first.",
}


@dataclass(frozen=True)
class Rules:
    # `None` means the policy that the run was last saved with.
    policy: Retention | None = None
    abandoned: bool = False
    # Set by a leader: its newest durable checkpoint, and the earlier ones that may yet be flushed.
    newest: str | None = None
    owed: Set[str] = field(default_factory=frozenset)
    # Set by a leader: see `retention.LineLabels`.
    released: Mapping[str, str] = field(default_factory=dict)
    # Set by a leader: those that are about to get a further path. It may change during a pass.
    awaiting_paths: Collection[str] = ()
    # Set once the user has agreed to a list.
    only: Set[str] | None = None
    # Set on a follower's behalf: delete what the policy does not keep, and leave all else as it is.
    policy_only: bool = False
    # Set where the user has named the checkpoints in `only`. Neither the policy nor a follower keeps those.
    by_name: bool = False

    @property
    def attempt(self) -> str | None:
        return attempt_of(self.newest) if self.newest else None


def _protected(view: View, rules: Rules) -> dict[str, str]:
    """The checkpoints that may not be deleted, and why. With `abandoned`, a tag must be in force to count."""
    history, listing, abandoned = view.history, view.history.listing, rules.abandoned
    followed = () if rules.by_name else view.holds.followed(history.line(history.durable), time.time())
    reasons = dict.fromkeys(() if rules.by_name else following.awaiting_scores(view), following.UNSCORED)
    reasons |= dict.fromkeys(followed, FOLLOWED)
    reasons |= dict.fromkeys(view.holds.bases(view.unfinished), "a flush is building on it")
    reasons |= dict.fromkeys(list(rules.awaiting_paths), "its folder has just been copied or moved")
    reasons |= dict.fromkeys(view.holds.being_read(time.time()), _BEING_READ)
    tagged = tags.protected(listing.tags, history.durable).items()
    reasons |= {id: f"{_TAGGED} {tag!r}" for id, tag in tagged if id in history.durable or not abandoned}
    if latest := next(history.line(history.durable), None):
        reasons[latest] = _LATEST
    return reasons


def _check_is_whole(run: StoredRun, commit: CommitRecord) -> None:
    indexes = each(functools.partial(run.index, commit), range(len(commit.indexes)))
    if lacking := download.lacking(run, {pack for index in indexes for pack in index.packs}):
        raise Corrupt(f"{run.store.name(run.pack_key(min(lacking).name))} is missing or too short.")


def _first_doubtful(history: History, ids: Iterable[str], steps: int) -> Iterator[Checkpoint]:
    """The doubtful ones among `ids`, up to where so many sound steps have been seen. The later ones are not read."""
    sound: set[int] = set()
    unread = iter(ids)
    while some := list(itertools.islice(unread, steps - len(sound))):
        for one in each(history.checkpoint, some):
            if one.status == "failed" or "suspect" in (one.health, history.as_saved(one.id).health):
                yield one
            else:
                sound.add(one.step)


def _check_latest(history: History, rules: Rules, id: str) -> None:
    try:
        commit = history.run.commit(id)
        # A leader has just written it.
        if rules.attempt is None:
            _check_is_whole(history.run, commit)
    except (NotFound, Corrupt) as error:
        if isinstance(error, NotFound) or history.run.is_deleted(id):
            raise sweep.Vanished from None
        raise Corrupt(f"{error} As that is the latest checkpoint, nothing was deleted.") from None


def beyond_policy(history: History, rules: Rules, line: list[str]) -> set[str]:
    """Those of the line's durable checkpoints that no rule keeps. A tag or a hold may still spare them."""
    policy = rules.policy or history.retention()
    if policy.keeps_all or not line:
        return set()
    scores, unknown = history.scores(policy.keep_best.metric, line) if policy.keep_best else ({}, set())
    aliases, unread = history.aliases(line) if policy.has_limit else ({}, set())
    labels = retention.LineLabels(scores, aliases, history.tags, rules.released)
    if not (beyond := set(line) - retention.kept(policy, line, labels) - unknown - unread):
        return beyond
    _check_latest(history, rules, line[0])
    enough = min(policy.keep_last or 1, _SOUND_ENOUGH)
    # A framework's limit has had all commits read already.
    doubtful = list(_first_doubtful(history, line, len(line) if policy.has_limit else enough))
    if best := policy.keep_best:
        doubtful += _first_doubtful(history, retention.ranked(best, scores), min(best.count, _SOUND_ENOUGH))
    labels = replace(labels, doubtful={c.id for c in doubtful}, marked={c.id for c in doubtful if c.mark})
    return beyond - retention.kept(policy, line, labels)


def _crash_leftovers(view: View, rules: Rules, latest: str | None) -> set[str]:
    """Checkpoints that left something in the store and never became durable, and that nobody will want."""
    history, listing = view.history, view.history.listing
    scored = history.late_entries.keys() - listing.commits
    unfinished = (view.unfinished | (scored - listing.deleted.among(scored))) - rules.owed
    if not (unfinished and latest):
        return set()
    on_line = set(history.line(unfinished))
    attempts = [attempt for attempt, _ in history.stretches()]
    recent = sorted(history.attempts)[-RECENT_ATTEMPTS:]
    newest_of = {attempt_of(id): id for id in sorted(listing.commits | listing.deleted.named)}
    found = set()
    for id in (id for id in unfinished if id < latest):
        if rules.abandoned or (attempt_of(id) == rules.attempt and id < (rules.newest or "")):
            found.add(id)
        elif id < recent[0] and (id not in on_line or id < newest_of.get(attempt_of(id), "")):
            # A rollback or a drain has passed it over, many jobs ago.
            found.add(id)
        elif id not in on_line:
            following = min(attempt for attempt in attempts if attempt > attempt_of(id))
            if not history.attempt(following).deliberate:
                found.add(id)
    if rules.abandoned:
        # A launch from nothing is off the line until its first commit, so newer attempts are left alone.
        found.update(id for id in unfinished - on_line if attempt_of(id) < attempts[0])
    return found


def _choose(view: View, rules: Rules) -> set[str]:
    history = view.history
    if rules.by_name:
        return set(history.durable).intersection(rules.only or ())
    if rules.attempt and max(history.attempts, default="") != rules.attempt:
        return set()
    line = list(history.line(history.durable))
    chosen = beyond_policy(history, rules, line)
    if rules.policy_only:
        return chosen
    chosen |= _crash_leftovers(view, rules, line[0] if line else None)
    if rules.abandoned and line:
        chosen |= history.durable.difference(line)
    return chosen if rules.only is None else chosen & rules.only


def _condemn(view: View, ids: Collection[str], rules: Rules) -> list[str]:
    """Write the tombstones of those of `ids` that nobody has come to need since `view`."""
    history, run = view.history, view.history.run
    began = time.monotonic()
    intents = [DeleteIntent(id, holds.expiry(), secrets.token_hex(4)) for id in ids]
    doubtful: set[str] = set()
    try:
        each(lambda intent: run.touch(run.intent_key(intent)), intents)
        # Commits are not listed again, as a new one can only lift a protection, unless it is one of `ids`.
        before, held = history.listing, run.holds()
        after = replace(before, attempt_files=run.attempts(), tags=run.tag_entries(), metrics=run.metrics_entries())
        if before.attempt_files != after.attempt_files:
            # The line may have changed.
            return []
        now = History(history.catalog, history.name, after, Unflushed())
        spared = set(_protected(View(held, now), rules))
        spared.update(entry.partition(".")[0] for entry in after.metrics - before.metrics)
        if after.metrics != before.metrics and not rules.by_name:
            # A new mark or score may have changed what the rules keep.
            line = list(now.line(now.durable))
            try:
                spared.update(set(line) - beyond_policy(now, rules, line))
            except sweep.Vanished:
                return []
        spared.update(id for id in ids if id not in before.commits and run.exists(run.commit_key(id)))

        def bury(id: str) -> bool:
            if id in spared or time.monotonic() - began > holds.DECIDE_WITHIN:
                return False
            doubtful.add(id)
            run.touch(run.tombstone_key(id))
            doubtful.discard(id)
            return True

        return [id for id, buried in zip(ids, each(bury, ids), strict=True) if buried]
    finally:
        # A tombstone whose write failed may still land, so its intent stays until it lapses.
        with contextlib.suppress(StoreError):
            run.store.delete([run.intent_key(intent) for intent in intents if intent.checkpoint not in doubtful])


def _remove(catalog: Catalog, name: str, rules: Rules, *, thorough: bool) -> tuple[Removal, View]:
    """Returns the run as it is left, too."""
    deleted: list[str] = []
    freed = setbacks = 0
    view = View.of(catalog, name, thorough=thorough)
    run, strays = view.history.run, view.strays
    # Later ones are for the next pass, or beside a job that saves quickly this one would never end.
    newest = max(view.mentioned, default="")
    while setbacks < _TRIES:
        try:
            unswept, damage = view.unswept, None
            # An unreadable commit stops the sweep of its own attempt, but not its own deletion.
            for _, group in itertools.groupby(sorted(unswept), attempt_of):
                try:
                    freed += sweep.sweep(run, ids := set(group), view.history.listing, view.holds)
                    strays -= ids
                except Corrupt as error:
                    damage = error
            protected, chosen = _protected(view, rules), {id for id in _choose(view, rules) if id <= newest}
        except sweep.Vanished:
            setbacks += 1
        else:
            doomed = sorted(chosen - protected.keys())[:_BATCH]
            if not doomed:
                _drop_void_holds(view)
                if damage:
                    raise damage
                spared = {id: protected[id] for id in sorted(chosen)}
                return Removal(run=name, deleted=tuple(sorted(deleted)), spared=spared, freed_bytes=freed), view
            buried = _condemn(view, doomed, rules)
            setbacks += not buried
            deleted += buried
        view = View.of(catalog, name)
        view = View(view.holds, view.history, strays)
    raise StoreError(f"run {name!r} kept changing, so its pruning is unfinished. Try again.", "busy")


def _drop_void_holds(view: View) -> None:
    run, keys = view.history.run, following.void_holds(view)
    keys += [run.hold_key(hold) for hold in view.holds.flushes if hold.holder in view.history.listing.commits]
    run.store.delete(keys)


def _foresee(view: View, rules: Rules) -> Removal:
    history, listing, chosen = view.history, view.history.listing, _choose(view, rules)
    # A base is free once the unfinished flush that holds it is gone.
    doomed: set[str] = set()
    while True:
        flushes = frozenset(hold for hold in view.holds.flushes if hold.holder not in doomed)
        protected = _protected(View(view.holds._replace(flushes=flushes), history), rules)
        if doomed == (doomed := chosen - protected.keys()):
            break
    deleted = replace(listing.deleted, tombstones=listing.deleted.tombstones | doomed)
    objects = sweep.unused(history.run, doomed | view.unswept, deleted, listing.commits - doomed)
    return Removal(
        run=history.name,
        deleted=tuple(sorted(doomed)),
        spared={id: protected[id] for id in sorted(chosen - doomed)},
        freed_bytes=sum(item.size for item in objects),
        dry_run=True,
    )


def _preview(catalog: Catalog, name: str, rules: Rules) -> Removal:
    for _ in range(_TRIES):
        with contextlib.suppress(sweep.Vanished):
            return _foresee(View.of(catalog, name, thorough=True), rules)
    raise StoreError(f"run {name!r} keeps changing. Try again.", "busy")


def prune(catalog: Catalog, name: str, rules: Rules, *, dry_run: bool = False) -> Removal:
    """Apply retention and compact. Unless a leader asks, it also looks for what interrupted deleters left."""
    if dry_run:
        return _preview(catalog, name, rules)
    thorough = rules.attempt is None and not rules.policy_only
    done, view = _remove(catalog, name, rules, thorough=thorough)
    catalog.save_scores(name)
    return done.model_copy(update={"compacted": compact.compact(view, rules.owed, thorough=thorough)})


def delete(catalog: Catalog, name: str, id: str, *, dry_run: bool = False) -> Removal:
    """Delete one durable checkpoint. Raises `Protected`."""
    rules = Rules(only={id}, by_name=True)
    if dry_run:
        done = _preview(catalog, name, rules)
    else:
        done, view = _remove(catalog, name, rules, thorough=False)
        # The deletion has worked, and the next one tries again.
        with contextlib.suppress(StoreError):
            compact.compact(view, rules.owed, thorough=False)
    if reason := done.spared.get(id):
        remedy = next((_REMEDIES[why] for why in _REMEDIES if reason.startswith(why)), "Try again when that has ended.")
        raise Protected(f"step {step_of(id)} of run {name!r} was not deleted, as {reason}. {remedy}")
    return done
