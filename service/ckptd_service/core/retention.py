"""Which checkpoints a policy keeps, and which is the best."""

import itertools
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from ckptd_common.names import AWAITS_FILES, LINK, families, is_path, step_of

from .records import Best, KeepNamed, KeepNewest, Retention


@dataclass(frozen=True)
class LineLabels:
    """What the rules need to know of a run's checkpoints."""

    # By id: the policy's metric, for those that have it, and the aliases.
    scores: Mapping[str, float] = field(default_factory=dict)
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The id that each tag names.
    tags: Mapping[str, str] = field(default_factory=dict)
    # Aliases that a framework has removed, each with the id of its newest save at the time.
    released: Mapping[str, str] = field(default_factory=dict)
    # The checkpoints that the checks or a mark call suspect, or that can't be read, and those of them with a mark.
    doubtful: Set[str] = frozenset()
    marked: Set[str] = frozenset()


def ranked(best: Best, scores: Mapping[str, float]) -> list[str]:
    """The ids, best first. NaN takes no part, and of equal scores the earlier wins."""
    sign = 1 if best.mode == "min" else -1
    return sorted((id for id in scores if not math.isnan(scores[id])), key=lambda id: (sign * scores[id], id))


def kept(policy: Retention, line: Sequence[str], labels: LineLabels) -> set[str]:
    """`line` has the durable checkpoints, newest first.

    The rules are applied to all of them, and again to the sound ones alone, so a suspect save pushes no sound one out.
    A marked one stays for as long as it would if it were sound, so that a mark never has anything deleted.
    """
    if policy.keep_best and not ranked(policy.keep_best, labels.scores):
        # The metric's name may be wrong, and then any of them may be the best.
        return set(line)
    keep = _by_rules(policy, line, labels)
    if labels.doubtful:
        keep |= _by_rules(policy, [id for id in line if id not in labels.doubtful], labels)
    for one in labels.marked - keep:
        keep |= {one} & _by_rules(policy, [id for id in line if id == one or id not in labels.doubtful], labels)
    return keep


def _by_rules(policy: Retention, line: Sequence[str], labels: LineLabels) -> set[str]:
    """Beside the user's rules, a framework's can only keep more. Alone, it keeps all but what it drops."""
    if not line:
        return set()
    protected: set[str] = set()
    dropped: set[str] = set()
    if policy.keep_newest:
        protected, dropped = _by_count(policy.keep_newest, line, labels)
    elif policy.keep_named:
        protected, dropped = _by_name(policy.keep_named, line, labels)
    by_user = _by_users_rules(policy, line, labels.scores) if policy.has_users_rules else set(line) - dropped
    keep = by_user | protected | _newest_of_families(line, labels, dropped) | {line[0]}
    return keep | _stand_ins(line, labels, keep)


def _stand_ins(line: Sequence[str], labels: LineLabels, keep: Set[str]) -> set[str]:
    """For each that awaits files, the one before it in its family that has all of its own."""
    found, wanted = set(), set[str]()
    for id in line:
        if AWAITS_FILES in (aliases := labels.aliases.get(id, ())):
            wanted |= families(aliases) if id in keep else set()
        elif wanted and wanted & (own := families(aliases)):
            found.add(id)
            wanted -= own
    return found


def _newest_of_families(line: Sequence[str], labels: LineLabels, dropped: Set[str]) -> set[str]:
    """So many saves to `step_N` never push out the one in `best`."""
    left = (id for id in reversed(line) if id not in dropped)
    return set({family: id for id in left for family in families(labels.aliases.get(id, ()))}.values())


def _by_users_rules(policy: Retention, line: Sequence[str], scores: Mapping[str, float]) -> set[str]:
    keep = set(line[: policy.keep_last or 1])
    last_of_step = {step_of(id): id for id in reversed(line)}
    # Or a job that keeps crashing, and saves the same step each time, would push all others out.
    keep.update(sorted(last_of_step.values(), reverse=True)[: policy.keep_last or 1])
    if policy.keep_every:
        keep.update(id for step, id in last_of_step.items() if step % policy.keep_every == 0)
    if best := policy.keep_best:
        keep.update(ranked(best, {id: scores[id] for id in line if id in scores})[: best.count])
        keep.update([id for id in line if id not in scores][: best.pending])
    return keep


def _by_count(rule: KeepNewest, line: Sequence[str], labels: LineLabels) -> tuple[set[str], set[str]]:
    """What the rule protects, and what it drops."""
    counted = [id for id in line if any(alias.startswith(rule.prefix) for alias in labels.aliases.get(id, ()))]

    def within_limit(ids: Sequence[str]) -> set[str]:
        oldest_first = [id for id in reversed(ids[1:]) if id != labels.tags.get(rule.counting)]
        return set(ids).difference(oldest_first[: max(0, len(ids) - rule.count)])

    # A framework writes over a folder that it saves again, which pushes no other out.
    last_of_name = {tuple(itertools.filterfalse(is_path, labels.aliases[id])): id for id in reversed(counted)}
    protected = within_limit(counted) | within_limit(sorted(last_of_name.values(), reverse=True))
    # The limit does not count a copy that the script has made under another name.
    paths = {path: id for id in reversed(counted) for path in filter(_is_whole, labels.aliases[id])}
    copies = {path: id for path, id in paths.items() if not path.rpartition("/")[2].startswith(rule.prefix)}
    protected.update(id for path, id in copies.items() if not id <= labels.released.get(path, "") <= line[0])
    return protected, set(counted) - protected


def _is_whole(alias: str) -> bool:
    return is_path(alias) and not alias.startswith(("./", LINK, AWAITS_FILES))


def _by_name(rule: KeepNamed, line: Sequence[str], labels: LineLabels) -> tuple[set[str], set[str]]:
    """What the rule protects, and what it drops."""
    holders = {alias: id for id in reversed(line) for alias in labels.aliases.get(id, ()) if alias != rule.marker}
    # A checkpoint that has whole paths stays for those alone. Its other names are only ways to find it.
    holders = {
        alias: id for alias, id in holders.items() if _is_whole(alias) or not any(map(_is_whole, labels.aliases[id]))
    }
    # A removal counts once the save that came before it is durable, and not if the alias has been used again since.
    named = {id for alias, id in holders.items() if not id <= labels.released.get(alias, "") <= line[0]}
    dropped = {id for id in line[1:] if labels.aliases.get(id) and id not in named}
    if any(map(_is_whole, holders)):
        # Among paths, a plain alias may be used again for another folder. So only a removal drops what has no path.
        dropped = {id for id in dropped if any(_is_whole(one) or one in labels.released for one in labels.aliases[id])}
    return {id for id in named if rule.marker in labels.aliases[id]}, dropped
