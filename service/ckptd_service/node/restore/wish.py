"""The chunks that one call of Stage wants, the order in which to fetch them, and how far each has got."""

import itertools
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable

from ckptd_common.chunks import offsets

from ...buffer.cache import Window
from ...transfer.engine import MAX_CHUNKS
from .sources import Located, Sources


class Wish:
    """It goes by digests, as equal chunks are fetched once."""

    def __init__(self, chunks: Iterable[Located]) -> None:
        self.copies: dict[str, list[Located]] = defaultdict(list)
        for chunk in chunks:
            self.copies[chunk.digest].append(chunk)
        self.size = sum(copies[0].size for copies in self.copies.values())
        self.homes: dict[str, int] = {}
        # Those that are in no window, in the order in which to fetch them.
        self.missing: OrderedDict[str, None] = OrderedDict()
        # Those that are, and that the client has not heard of.
        self.untold: dict[Window, list[str]] = defaultdict(list)
        # By the number of its reply: the windows that the client is reading.
        self.told: dict[int, Window | None] = {}
        self.heard_at = time.monotonic()
        # What has failed a window that it was waiting for.
        self.error: BaseException | None = None

    async def put_in_order(self, sources: Sources, round_bytes: float) -> None:
        """Each node begins with the chunks whose home it is, so all read different ones from the store at once.

        It turns to the others' after `round_bytes`, so that no node has to keep more for the others than it can.
        """
        team, chunks = await sources.team(), sorted(copies[0] for copies in self.copies.values())
        ranks = list({chunk.rank for chunk in chunks}) if team else []
        sizes = ((chunk.size for chunk in index.chunks) for index in await sources.indexes(ranks))
        starts, before, turns = dict(zip(ranks, map(offsets, sizes), strict=True)), Counter[int](), {}
        for chunk in chunks:
            home = distance = 0
            if team:
                share = starts[chunk.rank][chunk.position] / starts[chunk.rank][-1]
                home = team.roster.home(sources.world_size, chunk.rank, share)
                distance = (home - team.own) % len(team.roster.nodes)
            self.homes[chunk.digest], turns[chunk.digest] = home, (before[home] // round_bytes, distance)
            before[home] += chunk.size
        self.missing = OrderedDict.fromkeys(sorted(turns, key=turns.__getitem__))

    def await_in(self, window: Window, digests: Iterable[str]) -> None:
        for digest in digests:
            if digest in self.missing:
                del self.missing[digest]
                self.untold[window].append(digest)

    def next_batch(self, most: int) -> list[Located]:
        """Missing chunks of one home."""
        batch, home = list[Located](), self.homes[next(iter(self.missing))]
        for digest in itertools.islice(self.missing, MAX_CHUNKS):
            chunk = self.copies[digest][0]
            if self.homes[digest] != home or (most := most - chunk.size) < 0:
                break
            batch.append(chunk)
        return batch
