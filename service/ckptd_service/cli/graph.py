"""Draws a run's lineage in lanes, as `git log --graph` does."""

from collections.abc import Iterator, Mapping


def draw(before: Mapping[str, str | None], latest: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield rows, newest first: the lanes, and the id on that row. The first lane is the current line."""
    # Each lane has the id that it leads down to.
    lanes: list[str | None] = [None]
    for id in sorted(before, reverse=True):
        meeting = [at for at, awaited in enumerate(lanes) if awaited == id]
        if id == latest:
            own = 0
        elif meeting:
            own = meeting[0]
        else:
            own = next((at for at in range(1, len(lanes)) if lanes[at] is None), len(lanes))
            lanes += [None] * (own + 1 - len(lanes))
        for at in (at for at in meeting if at != own):
            lanes[at] = None
            row = list("".join("| " if awaited else "  " for awaited in lanes))
            row[2 * own + 1 : 2 * at - 1] = ["_" if char == " " else char for char in row[2 * own + 1 : 2 * at - 1]]
            row[2 * at - 1] = "/"
            yield "".join(row).rstrip(), None
        yield " ".join("*" if at == own else "|" if awaited else " " for at, awaited in enumerate(lanes)).rstrip(), id
        lanes[own] = before[id]
