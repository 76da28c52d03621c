"""Gets chunks from the store or from another node: into a window through the engine, or into this process."""

import asyncio
import dataclasses
import functools
from collections.abc import Sequence

from ...buffer.chunk_file import ChunkFile, Span
from ...core import records
from ...core.records import Contact, IndexRecord
from ...errors import Corrupt, NoBulk, PeerError
from ...repository import download
from ...repository.run import StoredRun
from ...transfer.engine import MAX_CHUNKS
from ...transfer.jobs import GetRange, Receive
from ...transfer.together import wait_for_all
from ..runtime.context import NodeContext
from ..runtime.peer_protocol import LEND, Question, Ticket, dump, parse


async def store_to_window(
    context: NodeContext,
    run: StoredRun,
    index: IndexRecord,
    positions: Sequence[int],
    window: ChunkFile,
    spans: Sequence[Span],
) -> None:
    """`spans` lie end to end. What the store lacks is left as it was."""
    engine, jobs, done = context.engine, [], 0
    for group in download.plan_ranges(index.chunks, positions, engine.range_bytes, MAX_CHUNKS):
        chunks = tuple(index.chunks[position] for position in group)
        jobs.append(GetRange(run.name, index.packs[chunks[0].pack].name, chunks, window.path, spans[done].offset))
        done += len(group)

    async def get(job: GetRange) -> None:
        with await engine.download_turn(job) as turn:
            await engine.download(job, window.fd, turn)

    await wait_for_all(map(get, jobs))


async def store_to_memory(
    context: NodeContext, run: StoredRun, index: IndexRecord, positions: Sequence[int]
) -> list[bytes]:
    """Verified chunks. Raises `Corrupt`, naming the damage."""

    def fetch(group: list[int]) -> list[bytes]:
        scratch = memoryview(bytearray(sum(index.chunks[position].stored_size for position in group)))
        return list(map(bytes, download.fetch(run, index, group, scratch)))

    engine, fetched = context.engine, []
    for group in download.plan_ranges(index.chunks, positions):
        with await engine.downloads.enter(sum(index.chunks[at].stored_size for at in group), 0, engine.inward):
            fetched += await context.pools.transfers.run(functools.partial(fetch, group))
    return fetched


async def peer_to_memory(context: NodeContext, peer: Contact, asked: Question, spans: Sequence[Span]) -> list[bytes]:
    """Verified chunks, over gRPC. Only the sizes and digests of `spans` count."""
    await context.engine.inward.wait(sum(span.size for span in spans))
    parts = await context.peers.read(peer, asked, context.waits.peer_read)
    digests = await context.pools.cpu.run(lambda: list(map(records.digest, parts)))
    if digests != [span.digest for span in spans]:
        raise Corrupt(f"a chunk of rank {asked.rank} changed on its way from {peer.host}.")
    return parts


async def peer_to_window(
    context: NodeContext, peer: Contact, asked: Question, window: ChunkFile, spans: Sequence[Span]
) -> None:
    failure = None
    if context.bulk.is_worth_trying(peer):
        try:
            with context.peers.call(peer, LEND, dump(asked)) as call:
                ticket = parse(Ticket, await asyncio.wait_for(call.read(), context.waits.peer_read))
                await context.bulk.carry(peer, ticket, Receive, window, spans)
            return
        except asyncio.TimeoutError:
            raise PeerError(f"the sidecar on {peer.host} ({peer.address}) does not answer.") from None
        except NoBulk as error:
            failure = error
        except Corrupt:
            # Over gRPC the other node checks its slot, and can say whether the damage is there.
            pass
    for position, span in zip(asked.positions, spans, strict=True):
        (data,) = await peer_to_memory(context, peer, dataclasses.replace(asked, positions=(position,)), [span])
        await context.pools.cpu.run(functools.partial(window.write, span.offset, data))
    if failure:
        context.bulk.note_detour(peer, failure)
