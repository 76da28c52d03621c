"""Brings chunks into a window: from another node's slot, from their owner's cache, or from the store."""

import asyncio
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ...buffer.cache import Source, Window
from ...buffer.chunk_file import ChunkFile, Span
from ...core.records import Contact, IndexRecord
from ...errors import Corrupt, NotFound, PeerError
from ...repository import download
from ...transfer.engine import MAX_CHUNKS
from ...transfer.kinds import GetRange, Receive
from ...transfer.together import wait_for_all
from ...typed_json import dump, parse
from ..node import Node
from ..peers.protocol import LEND, SHARE, VERIFY, Loan, Loans, Question, Ticket
from .sources import Located, Sources, at_positions
from .team import Team

# A bulk connection may fail once for a reason that passes, such as the end of a worker.
_BULK_TRIES = 2
# After so many owners have failed to give a chunk, the node reads it from the store for itself.
_OWNERS_TRIED = 2


def _by_rank(chunks: Iterable[Located]) -> list[list[Located]]:
    return [list(some) for _, some in itertools.groupby(chunks, operator.attrgetter("rank"))]


def _silent(peer: Contact) -> PeerError:
    return PeerError(f"the sidecar on {peer.host} ({peer.address}) does not answer.")


class Fetch:
    """The filling of one window. `on_change` is called when chunks have arrived, or are no longer promised."""

    def __init__(
        self, node: Node, sources: Sources, window: Window, file: ChunkFile, on_change: Callable[[], None]
    ) -> None:
        self._node = node
        self._sources = sources
        self._window = window
        self._file = file
        self._on_change = on_change
        self._patience = node.waits.peer_read

    def _spans(self, chunks: Iterable[Located]) -> list[Span]:
        return [self._window.chunks[chunk.digest].span for chunk in chunks]

    def _mark(self, chunks: Iterable[Located], source: Source | None = None, *, is_promised: bool = False) -> None:
        for chunk in chunks:
            cached = self._window.chunks[chunk.digest]
            cached.source, cached.is_promised = source, is_promised
        self._on_change()

    async def shared(self, chunks: Sequence[Located], home: int) -> None:
        """For chunks of one home, which other nodes may need too. Those from the store may arrive damaged."""
        team, held, stored = await self._sources.team(), [], []
        for some in _by_rank(chunks):
            if team is None or await self._sources.is_on_a_peer(some[0].rank):
                held.append(some)
            else:
                stored += some
        work = [self.alone(some, verify=False) for some in held]
        await wait_for_all([*work, self._from_owners(team, home, stored)] if team and stored else work)

    async def _from_owners(
        self, team: Team, home: int, chunks: list[Located], passed_over: int | None = None, tries: int = _OWNERS_TRIED
    ) -> None:
        self._mark(chunks, is_promised=True)
        owners = await team.claim(home, [c.digest for c in chunks], passed_over) if tries else [team.own] * len(chunks)
        by_owner = defaultdict(list)
        for chunk, owner in zip(chunks, owners, strict=True):
            by_owner[owner].append(chunk)

        async def from_one(owner: int, some: list[Located]) -> None:
            if owner == team.own:
                self._window.is_for_others = True
                await wait_for_all(self.alone(part, verify=False) for part in _by_rank(some))
                return
            self._mark(some)
            try:
                await self._from_cache(team.roster.nodes[owner], some)
            except (NotFound, PeerError) as error:
                team.note_failure(owner, error)
            if left := [chunk for chunk in some if self._window.chunks[chunk.digest].source is None]:
                await self._from_owners(team, home, left, owner, tries - 1)

        await wait_for_all(itertools.starmap(from_one, by_owner.items()))

    async def _from_cache(self, owner: Contact, chunks: list[Located], tries: int = _BULK_TRIES) -> None:
        """Take those that the owner has. It is waited for while it reads the store, as its own ranks must wait too."""
        by_digest = {chunk.digest: chunk for chunk in chunks}

        async def take(loan: Loan) -> None:
            lent = [by_digest[digest] for digest in loan.digests]
            try:
                await self._node.bulk.carry(owner, loan.ticket, Receive, self._file, self._spans(lent))
            except Corrupt:
                return
            except PeerError:
                if tries == 1:
                    raise
                await self._from_cache(owner, lent, tries - 1)
            else:
                self._mark(lent, "store" if loan.is_new else "peer")

        asked = Question(self._window.run, self._sources.id, restore=self._sources.restore, digests=tuple(by_digest))
        with self._node.peers.call(owner, SHARE, dump(asked)) as call:
            try:
                while (loans := parse(Loans, await asyncio.wait_for(call.read(), self._patience)).loans) is None:
                    pass
            except asyncio.TimeoutError:
                raise _silent(owner) from None
            await wait_for_all(map(take, loans))

    async def alone(self, chunks: list[Located], *, verify: bool) -> None:
        """For chunks of one shard, from its nearest copy. Only with `verify` does a download name any damage."""
        engine, spans = self._node.engine, self._spans(chunks)
        rank, positions = chunks[0].rank, [chunk.position for chunk in chunks]

        async def from_peer(peer: Contact) -> Source:
            self._mark(chunks)
            await self._from_slot(peer, self._sources.question(rank, positions), spans)
            return "peer"

        async def from_store(index: IndexRecord) -> Source:
            stored = at_positions(index.chunks, positions)
            self._mark(chunks, is_promised=True)

            async def get(group: list[int]) -> None:
                some, offset = tuple(stored[at] for at in group), spans[group[0]].offset
                pack = index.packs[some[0].pack].name
                request = GetRange(self._window.run, pack, some, self._file.path, offset, verify)
                with await engine.turn(request) as turn:
                    await engine.download(request, self._file.fd, turn)

            runs = (download.plan_ranges(stored, run, engine.range_bytes, MAX_CHUNKS) for run in _end_to_end(spans))
            await wait_for_all(map(get, itertools.chain.from_iterable(runs)))
            return "store"

        self._mark(chunks, await self._sources.from_nearest(rank, from_peer, from_store))

    async def _from_slot(self, peer: Contact, asked: Question, spans: Sequence[Span]) -> None:
        """Raises `Corrupt` only if the other node's slot is damaged, and not for a fault on the way."""
        for _ in range(_BULK_TRIES):
            with self._node.peers.call(peer, LEND, dump(asked)) as call:
                try:
                    ticket = parse(Ticket, await asyncio.wait_for(call.read(), self._patience))
                    return await self._node.bulk.carry(peer, ticket, Receive, self._file, spans)
                except asyncio.TimeoutError:
                    raise _silent(peer) from None
                except (Corrupt, PeerError) as error:
                    failure = error
            await self._sources.ask(peer, VERIFY, asked)
        raise PeerError(f"rank {asked.rank}'s shard can't be fetched from {peer.host}: {failure}")


def _end_to_end(spans: Sequence[Span]) -> list[range]:
    """The stretches of `spans` that have no gap, as one download fills one stretch."""
    cuts = [at for at in range(1, len(spans)) if spans[at].offset != spans[at - 1].offset + spans[at - 1].size]
    return list(itertools.starmap(range, itertools.pairwise([0, *cuts, len(spans)])))
