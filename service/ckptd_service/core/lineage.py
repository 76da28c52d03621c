"""Which checkpoints make up a run's current line. Clocks and step numbers play no part."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from ckptd_common.limits import MAX_ATTEMPT
from ckptd_common.names import attempt_of, is_rollback

from ..errors import Corrupt

ParentOf = Callable[[str], str | None]


def next_attempt(known: Iterable[str], suffix: str) -> str:
    number = int(max(known, default="0")[:6]) + 1
    if number > MAX_ATTEMPT:
        raise ValueError(f"this run has had {MAX_ATTEMPT} attempts, which is the limit. Go on under another name.")
    return f"{number:06d}-{suffix}"


def are_one_job(first: str, second: str) -> bool:
    """A job that changes its settings goes on under the very next id."""
    is_near = (
        not (is_rollback(first) or is_rollback(second)) and abs(int(first[7:], 16) - int(second[7:], 16)) < 1 << 12
    )
    return first[:6] == second[:6] and is_near


def are_twins(first: str, second: str) -> bool:
    """Whether two jobs have attempts of one number, which means that the store had neither when the other began."""
    return first[:6] == second[:6] and not (is_rollback(first) or is_rollback(second) or are_one_job(first, second))


def earlier_twin(attempt: str, stored: Collection[str]) -> str | None:
    """A twin with a lower id that reached the store before the job of `attempt` has. The run is then that one's.

    One with a higher id fences it, as any newer attempt does.
    """
    alike = [other for other in stored if other[:6] == attempt[:6]]
    if any(are_one_job(other, attempt) for other in alike):
        return None
    return next((other for other in alike if other < attempt and are_twins(other, attempt)), None)


def above(attempt: str, rival: str) -> str:
    """`attempt`, or an id as random that is higher than `rival`.

    It takes no new number if it can help it, as a rollback that knows nothing of `rival` must still win.
    """
    if attempt > rival:
        return attempt
    room = 0 if is_rollback(rival) else 0xFFFFFFFF - int(rival[7:], 16)
    if room < 1 << 16:
        return next_attempt([rival], attempt[7:])
    return f"{rival[:7]}{0xFFFFFFFF - int(attempt[7:], 16) % room:08x}"


def stretches(attempts: Iterable[str], complete: Iterable[str], parent_of: ParentOf) -> Iterator[tuple[str, str]]:
    """Yield the line's attempts, newest first, each with the last of its positions that is on the line.

    `parent_of` may cost a store request, so it is asked as late and as rarely as possible.
    """
    fruitful = {attempt_of(checkpoint) for checkpoint in complete}
    # A launch from nothing must not hide the run before it has something to offer in its place.
    attempt = next((a for a in sorted({*attempts, *fruitful}, reverse=True) if a in fruitful or parent_of(a)), None)
    if attempt is not None:
        yield from _back_from(attempt, "~", parent_of)


def ancestry(checkpoint: str, parent_of: ParentOf) -> Iterator[tuple[str, str]]:
    """As `stretches`, for the line that ends at this checkpoint."""
    return _back_from(attempt_of(checkpoint), checkpoint, parent_of)


def _back_from(attempt: str, last: str, parent_of: ParentOf) -> Iterator[tuple[str, str]]:
    yield attempt, last
    while parent := parent_of(attempt):
        if attempt_of(parent) >= attempt:
            raise Corrupt(f"attempt {attempt} claims to continue {parent}, which is not older.")
        attempt = attempt_of(parent)
        yield attempt, parent


def on_line(line: Iterable[tuple[str, str]], checkpoints: Iterable[str]) -> Iterator[str]:
    """Yield those of `checkpoints` that lie on the line, newest first."""
    by_attempt = defaultdict(list)
    for checkpoint in checkpoints:
        by_attempt[attempt_of(checkpoint)].append(checkpoint)
    if not by_attempt:
        return
    oldest = min(by_attempt)
    for attempt, last in line:
        yield from sorted((c for c in by_attempt[attempt] if c <= last), reverse=True)
        if attempt <= oldest:
            return


def predecessors(checkpoints: Iterable[str], parent_of: ParentOf) -> dict[str, str | None]:
    """For each checkpoint, the nearest of the others that it descends from."""
    by_attempt = defaultdict(list)
    for checkpoint in sorted(checkpoints):
        by_attempt[attempt_of(checkpoint)].append(checkpoint)
    before: dict[str, str | None] = {}
    for attempt, ids in by_attempt.items():
        found = None
        while found is None and (parent := parent_of(attempt)) and attempt_of(parent) < attempt:
            attempt = attempt_of(parent)
            found = max((id for id in by_attempt.get(attempt, ()) if id <= parent), default=None)
        before |= zip(ids, [found, *ids], strict=False)
    return before
