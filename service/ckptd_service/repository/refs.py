"""Finds the checkpoint that a ref names, or says why there is none."""

import difflib
import itertools
import re
import shlex

from ckptd_common import names, text

from ..core import lineage, retention
from ..core.records import Best
from ..errors import Corrupt, NotFound, Outdated
from .history import History


def resolve(history: History, ref: str, best: Best | None = None, *, prefers_healthy: bool = False) -> str:
    """The id that `ref` names. It may be that of an incomplete checkpoint, unless `ref` is `latest`.

    With `prefers_healthy`, an alias passes over suspect checkpoints, if another will do. `best` always does.
    """
    ref = names.ref_name(ref)
    back = names.steps_back(ref)
    if back or ref == names.HEALTHY:
        _check_is_no_tag(history, ref)
    if ref == "latest":
        found = history.latest()
    elif ref == "best":
        found = _best(history, best)
    elif ref == names.HEALTHY:
        found = _healthy(history)
    elif names.is_checkpoint_id(ref):
        found = ref if ref in history.known else None
    elif ref.isascii() and ref.isdigit():
        found = at_step(history, int(ref))
    elif back:
        found = _before(history, resolve(history, back[0], best), back[1])
    else:
        found = history.tags.get(ref) or _with_alias(history, ref, prefers_healthy)
    if found is None:
        raise history.stale or NotFound(_not_found(history, ref))
    return found


def resolve_complete(history: History, ref: str) -> str:
    if (id := resolve(history, ref)) not in history.complete:
        status = history.local[id].status
        raise NotFound(f"step {names.step_of(id)} of run {history.name!r} is {status}. Choose another.")
    return id


def tagged(history: History, name: str) -> str:
    """As `resolve`, for a tag alone."""
    if name in history.tags:
        return history.tags[name]
    if name not in history.as_saved(id := resolve(history, name)).aliases:
        raise NotFound(f"run {history.name!r} has no tag {name!r}.")
    raise NotFound(f"{name!r} is an alias of step {names.step_of(id)}, not a tag. It goes with its checkpoint.")


def _check_is_no_tag(history: History, ref: str) -> None:
    """Formats 1 and 2 may have a tag that reads as a ref, and nobody can tell which of the two is meant."""
    if tag := next((tag for tag in history.tags if tag == ref or tag.lower() == ref == names.HEALTHY), None):
        raise ValueError(
            f"{ref!r} is a ref, and also an old tag of run {history.name!r}. For the tag's checkpoint, use the id "
            f"{history.tags[tag]}. To end this, give that another tag, and run "
            f"`ckptd tag {shlex.quote(history.name)} {shlex.quote(tag)} --delete`."
        )


def _healthy(history: History) -> str | None:
    if history.stale:
        raise history.stale
    if (found := history.healthy(history.complete)) is None and (latest := history.latest()):
        raise NotFound(
            f"no checkpoint on the line of run {history.name!r} is healthy. "
            f"`ckptd show {history.name}` says what is wrong with the latest, step {names.step_of(latest)}."
        )
    return found


def _before(history: History, id: str, count: int) -> str:
    """Along its own ancestors, even if it is off the line."""
    earlier = list(
        itertools.islice(lineage.on_line(lineage.ancestry(id, history.parent), history.complete - {id}), count)
    )
    if len(earlier) < count:
        raise NotFound(
            f"run {history.name!r} has {text.count(len(earlier), 'checkpoint')} before step {names.step_of(id)}, "
            f"not {count}. `ckptd ls {history.name}` lists them."
        )
    return earlier[-1] if earlier else id


def _with_alias(history: History, name: str, prefers_healthy: bool) -> str | None:
    """Only commits have the aliases."""
    newest = None
    for checkpoint in history.in_turn(history.named, history.line(history.complete)):
        if checkpoint.problem and not history.run.is_deleted(checkpoint.id):
            raise Corrupt(f"{checkpoint.problem.message} It may be the one called {name!r}. Use a step or an id.")
        # A folder that was renamed or copied goes by its new name too.
        gained = set(checkpoint.paths).difference(history.as_saved(checkpoint.id).paths)
        if name in checkpoint.all_aliases or name in (path.rpartition("/")[2] for path in gained if path[0] == "/"):
            if not (prefers_healthy and history.checkpoint(checkpoint.id).health == "suspect"):
                return checkpoint.id
            newest = newest or checkpoint.id
    return newest


def best_rule(history: History) -> Best | None:
    """The newest that an attempt on the line has had."""
    rules = (history.attempt(attempt).retention.keep_best for attempt, _ in history.stretches())
    return next(filter(None, rules), None)


def _best(history: History, rule: Best | None) -> str | None:
    if history.stale:
        raise history.stale
    line = list(history.line(history.complete))
    if line and not (rule := rule or best_rule(history)):
        tagged = "".join(f", or use the tag {tag!r}" for tag in sorted(history.tags) if "best" in tag)
        raise NotFound(
            f"run {history.name!r} has no rule for 'best'. "
            f"Make the Checkpointer with keep_best=ckptd.Best(metric, mode=...){tagged}."
        )
    return best_of(history, line, rule) if line and rule else None


def best_of(history: History, line: list[str], rule: Best) -> str:
    scores, unknown = history.scores(rule.metric, line)
    if unknown:
        # It may have been the best, and have made way for one that the listing lacks.
        if history.run.is_deleted(max(unknown)):
            raise Outdated(f"retention changed run {history.name!r} while 'best' was being looked up. Try again.")
        raise Corrupt(
            f"'best' is unknown, as the metrics of step {names.step_of(max(unknown))} are damaged. "
            f"`ckptd verify {history.name}` names the object."
        )
    if not (ranked := retention.ranked(rule, scores)):
        has = text.listing([repr(name) for name in history.checkpoint(line[0]).metrics]) or "none"
        raise NotFound(
            f"no checkpoint of run {history.name!r} has a number for the metric {rule.metric!r}; the latest has "
            f"{has}. Give it to save(metrics=...) or record()."
        )
    # A score may have been taken just before the step that went wrong.
    return history.first_healthy(ranked) or ranked[0]


def at_step(history: History, step: int) -> str | None:
    on_line = next(history.line([id for id in history.complete if names.step_of(id) == step]), None)
    unfinished = (id for id in history.local if names.step_of(id) == step and id not in history.complete)
    return on_line or max(unfinished, default=None)


def _not_found(history: History, ref: str) -> str:
    if not history.complete:
        return f"run {history.name!r} has no checkpoints in {history.catalog.store.url}. `ckptd ls` lists the runs."
    if ref.isascii() and ref.isdigit():
        if abandoned := [id for id in history.complete if names.step_of(id) == int(ref)]:
            return f"step {ref} of run {history.name!r} is not on its current line. Use the id {max(abandoned)}."
        steps = list(dict.fromkeys(names.step_of(id) for id in history.line(history.complete)))
        deleted = history.listing.deleted
        gone = " any more" * any(names.step_of(id) == int(ref) for id in deleted.named)
        paced = not (gone or deleted.names) and any(
            a.persist_every is not None for a in history.unflushed.attempts.values()
        )
        remedy = " Under persist_every, only a save with persist=True is sure to stay." * paced
        return f"run {history.name!r} has no checkpoint at step {ref}{gone}. Its steps: {text.listing(steps)}.{remedy}"
    if ref in history.listing.deleted:
        return f"checkpoint {ref} of run {history.name!r} was deleted. `ckptd ls {history.name}` lists those left."
    if names.is_checkpoint_id(ref):
        return f"run {history.name!r} has no checkpoint {ref}. `ckptd ls {history.name}` lists them."
    if names.is_path(ref):
        return f"nothing on the line of run {history.name!r} was saved to {ref}. `ckptd ls {history.name}` lists it."
    known = (
        f"Its tags: {text.listing(sorted(history.tags))}."
        if history.tags
        else "A ref is 'latest', 'best', 'healthy', a step, a tag, an id, or one of those with ~N for N before it."
    )
    if near := difflib.get_close_matches(ref, names.RESERVED_TAGS, 1, 0.8):
        known = f"Did you mean {near[0]!r}?"
    if back := re.fullmatch(r"(latest|best|healthy)[-^]([0-9]*)", ref):
        known = f"Did you mean '{back[1]}~{back[2] or 1}'?"
    return f"run {history.name!r} has no tag {ref!r}, and no such alias on its line. {known}"
