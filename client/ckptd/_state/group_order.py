"""A scheduler keeps its rates by the position of each group, so it can't follow groups that have moved."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._exceptions import StateMismatch
from .paths import Path, show
from .saved import Cursor, Node

# What the state dicts of torch's schedulers have.
_MARKS = {"base_lrs", "_last_lr", "min_lrs"}
# Lists of theirs that do not go by group.
_OTHER_LISTS = {"_schedulers", "_milestones", "_schedule_phases"}


class Move(NamedTuple):
    """An optimizer whose groups are not where they were saved."""

    optimizer: Any
    path: Path
    saved_groups: int
    # For each live group, the position that it was saved at.
    sources: list[int]


def _lists(node: Node, path: Path, in_scheduler: bool) -> Iterator[tuple[Path, list[Node]]]:
    in_scheduler = in_scheduler or not _MARKS.isdisjoint(node.children)
    if in_scheduler and node.kind in ("list", "tuple") and path[-1] not in _OTHER_LISTS:
        yield path, list(node.children.values())
    for key, child in node.children.items():
        if child.is_container:
            yield from _lists(child, (*path, key), in_scheduler)


def check_schedulers(move: Move, restored: Sequence[tuple[Any, Cursor]]) -> None:
    """`restored` has the objects and plain values that get their saved tree whole."""
    for live, cursor in restored:
        driven = getattr(live, "optimizer", None) if not isinstance(live, dict) else None
        is_its = driven is not None and getattr(driven, "param_groups", None) is move.optimizer.param_groups
        for path, items in _lists(cursor.sample, cursor.path, is_its) if is_its or driven is None else ():
            if len(items) == move.saved_groups and not (
                len(move.sources) == len(items)
                and all(items[to].same_as(items[at]) for to, at in enumerate(move.sources))
            ):
                raise StateMismatch(
                    f"{show(move.path)} has its parameter groups in another order or number than it was saved with, "
                    f"and {show(path)} goes by their positions. Make the groups as they were, or pass "
                    f"skip=[{show(cursor.path)!r}] and set the schedule up again after the restore."
                )
