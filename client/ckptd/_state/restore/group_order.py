"""A scheduler keeps its rates by the position of each group, so it can't follow groups that have moved."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..._exceptions import StateMismatch
from ..tree.paths import Path, show
from ..tree.saved import Cursor, TreeNode

# What the state dicts of torch's schedulers have.
_MARKS = {"base_lrs", "_last_lr", "min_lrs"}
# Lists of theirs that do not go by group.
_OTHER_LISTS = {"_schedulers", "_milestones", "_schedule_phases"}
# The objects and plain values that get their saved tree whole.
Restored = Sequence[tuple[Any, Cursor]]


def _lists(node: TreeNode, path: Path, in_scheduler: bool) -> Iterator[tuple[Path, list[TreeNode]]]:
    in_scheduler = in_scheduler or not _MARKS.isdisjoint(node.children)
    if in_scheduler and node.kind in ("list", "tuple") and path[-1] not in _OTHER_LISTS:
        yield path, list(node.children.values())
    for key, child in node.children.items():
        if child.is_container:
            yield from _lists(child, (*path, key), in_scheduler)


def check_schedulers(optimizer: Any, where: str, count: int, sources: list[int], restored: Restored) -> None:
    """Refuse a scheduler of an optimizer that was saved with `count` groups, of which it now has `sources`."""
    for live, cursor in restored:
        driven = getattr(live, "optimizer", None) if not isinstance(live, dict) else None
        is_its = driven is not None and getattr(driven, "param_groups", None) is optimizer.param_groups
        for path, items in _lists(cursor.sample, cursor.path, is_its) if is_its or driven is None else ():
            are_same = (items[to].same_as(items[at]) for to, at in enumerate(sources))
            if len(items) == count and not (len(sources) == count and all(are_same)):
                raise StateMismatch(
                    f"{where} has its parameter groups in another order or number than it was saved with, "
                    f"and {show(path)} goes by their positions. Make the groups as they were, or pass "
                    f"skip=[{show(cursor.path)!r}] and set the schedule up again after the restore."
                )
