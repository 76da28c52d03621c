"""The gRPC service. sidecar.proto says what each call means."""

import asyncio
import contextlib
import contextvars
import dataclasses
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2
from google.protobuf.message import Message

from ckptd_common import limits, names, text
from ckptd_proto import PROTOCOL, wire
from ckptd_proto.v1 import sidecar_pb2 as pb

from ..buffer import tiers
from ..buffer.slot import Slot
from ..core.records import Contact, Mark, MetricsRecord
from ..errors import Unavailable
from ..node.restore.reader import CheckpointReader
from ..node.runs.queries import LOOKS_AT_ONCE, until_current
from ..node.save import advice, receive
from ..node.save.reserve import Wish
from ..node.save.writer import Writer
from ..node.services import Services
from ..repository import beginning, choosing, resuming
from ..repository.history import History
from . import handlers, health_messages, messages

_PAGE = 500
_LONGEST_WAIT = 3600.0


def _digest(given: str) -> str:
    """It becomes part of a key."""
    if not re.fullmatch("[0-9a-f]{32}", given):
        raise ValueError(f"{given[:40]!r} is no digest.")
    return given


# How long the call that is being served may wait, so that it can still say what for.
_patience: contextvars.ContextVar[float] = contextvars.ContextVar("patience")

Introduce = Callable[[str, bool, Contact | None], Awaitable[Contact]]


def _slot(slot: Slot) -> pb.Slot:
    return pb.Slot(
        id=slot.id, file=slot.path.name, capacity=slot.capacity, tier=pb.Tier.Value(f"TIER_{slot.tier.upper()}")
    )


class Calls:
    """One method for each call of the service, under the same name."""

    def __init__(
        self, services: Services, hello: Callable[[pb.HelloRequest], pb.HelloReply], introduce: Introduce
    ) -> None:
        self._node = services.node
        self._runs = services.runs
        self._reads = services.reads
        self._reservations = services.reservations
        self._sealer = services.sealer
        self._through = services.through
        self._edits = services.edits
        self._recovery = services.recovery
        self._job_notes = services.job_notes
        self._requests = services.requests
        self._followers = services.followers
        self._status = services.status
        self._outlooks = services.outlooks
        self._store_wait = services.node.settings.waits.listing
        self._hello = hello
        self._introduce = introduce

    async def Hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        reply = self._hello(request)
        # A client that is turned away from an embedded sidecar starts one of its own release.
        if request.protocol != PROTOCOL and not reply.occupied:
            raise Unavailable(wire.other_release("the sidecar", "the client", request.protocol))
        reply.protocol = PROTOCOL
        return reply

    async def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        if request.check_store and (looks := self._outlooks.refresh(only_if_due=False)):
            await asyncio.wait(looks, timeout=self._node.settings.waits.dashboard + 1)
        return pb.StatusReply(json=self._status().model_dump_json(), protocol=PROTOCOL)

    async def Stay(self, request: pb.Empty) -> pb.Empty:
        self._node.open_stays += 1
        try:
            return await asyncio.Future[pb.Empty]()
        finally:
            self._node.open_stays -= 1

    async def Begin(self, request: pb.BeginRequest) -> pb.BeginReply:
        run = names.run_name(request.run)
        if request.fresh:
            history, _ = await self._gather(run, request.peers)
            found = await self._node.pools.records.run(lambda: beginning.of(history))
        else:
            found = await self._runs.read(run, beginning.of)
        return pb.BeginReply(**found._asdict())

    async def _gather(self, run: str, peers: Iterable[pb.Contact]) -> tuple[History, Sequence[str]]:
        return await self._recovery.gather(run, list(map(messages.contact, peers)), _patience.get())

    async def Watch(self, request: pb.WatchRequest) -> AsyncIterator[pb.Progress]:
        writer = messages.writer(self._node, request.writer)
        sealed = [messages.own_checkpoint(writer, id) for id in request.sealed]
        persisting = [messages.own_checkpoint(writer, id) for id in request.persisting]
        attempt, said = writer.attempt, None
        with attempt.watching(writer.rank, sealed, persisting) as unsent:
            if attempt.shards.lost:
                self._node.start(attempt)
            while True:
                if messages.progress(writer) == said and not unsent:
                    await attempt.changed.wait()
                else:
                    said, news = messages.progress(writer), messages.progress(writer, unsent.values())
                    unsent.clear()
                    yield news

    def _filler(self, request: pb.PrepareRequest | pb.ReserveRequest) -> Writer:
        numa_node = request.numa_node if request.HasField("numa_node") else None
        return dataclasses.replace(messages.writer(self._node, request.writer), numa_node=numa_node)

    async def Prepare(self, request: pb.PrepareRequest) -> pb.PrepareReply:
        writer = self._filler(request)
        slots = await self._reservations.prepare(writer, messages.size(request.size), request.growth)
        return pb.PrepareReply(slots=map(_slot, slots or ()), is_too_large=slots is None)

    async def Reserve(self, request: pb.ReserveRequest) -> pb.ReserveReply:
        writer = self._filler(request)
        id = messages.own_checkpoint(writer, request.checkpoint)
        patience = request.wait_seconds if request.wait_seconds > 0 else 0.0
        size, spill_error = messages.size(request.size), text.printable(request.spill_error, 300)
        wish = Wish(id, size, request.label_bytes, request.memory_only, spill_error)
        slot = await self._reservations.reserve(writer, wish, patience)
        kept = [kept.id for kept in self._node.buffer.owned_by(writer.owner)]
        reply = pb.ReserveReply(slot=_slot(slot), kept=kept, chunk_bytes=limits.MAX_CHUNK)
        if slot.is_window:
            reply.chunk_bytes = tiers.chunk_bytes(size, slot.capacity, writer.attempt.own_seats)
            reply.notice = self._through.notice(writer.attempt, advice.on_writing_through(self._node, writer.attempt))
        return reply

    async def Write(self, requests: AsyncIterator[bytes]) -> pb.Empty:
        first = pb.WriteRequest.FromString(await anext(requests, b""))

        async def parts() -> AsyncIterator[tuple[int, bytes | memoryview]]:
            yield first.offset, first.data
            async for message in requests:
                data, rest = wire.unframe(pb.WriteRequest.DATA_FIELD_NUMBER, message) or (b"", message)
                others = pb.WriteRequest.FromString(rest)
                yield others.offset, others.data or data

        writer, floats = messages.writer(self._node, first.writer), health_messages.floats(first.floats)
        through = self._through.find(writer, first.slot)
        slot, claim = (through.slot, through.claim) if through else self._reservations.claimed_slot(writer, first.slot)
        if through or first.HasField("offset"):
            await receive.fill_places(self._node, slot, parts())
        else:
            in_order = (data async for _, data in parts())
            await receive.fill(self._node, slot, claim.size, in_order, list(first.chunk_sizes), floats)
        return pb.Empty()

    async def Advance(self, request: pb.AdvanceRequest) -> pb.AdvanceReply:
        writer = messages.writer(self._node, request.writer)
        id, batch = messages.own_checkpoint(writer, request.checkpoint), messages.batch(request)
        return pb.AdvanceReply(offsets=await self._through.advance(writer, request.slot, id, batch, _patience.get()))

    async def Seal(self, request: pb.SealRequest) -> pb.SealReply:
        writer = messages.writer(self._node, request.writer)
        shard, checks, has_ended = messages.shard(writer, request), health_messages.checks(request), True
        if request.tier == pb.TIER_THROUGH:
            checked, has_ended = await self._sealer.seal_through(writer, request.slot, shard, checks, _patience.get())
        else:
            checked = await self._sealer.seal(writer, request.slot, shard, messages.chunks(request), checks)
        baseline = health_messages.baseline(checked.baseline if checked else None)
        return pb.SealReply(baseline=baseline, is_unfinished=not has_ended)

    async def Abandon(self, request: pb.SaveRequest) -> pb.Empty:
        writer = messages.writer(self._node, request.writer)
        id = messages.own_checkpoint(writer, request.checkpoint)
        self._sealer.abandon(writer, id, request.error[: handlers.DETAIL_BYTES])
        return pb.Empty()

    async def Leave(self, request: pb.Writer) -> pb.Empty:
        self._sealer.leave(messages.writer(self._node, request))
        return pb.Empty()

    async def Persist(self, request: pb.SaveRequest) -> pb.Empty:
        writer = messages.writer(self._node, request.writer)
        writer.attempt.want(messages.own_checkpoint(writer, request.checkpoint))
        return pb.Empty()

    async def Release(self, request: pb.ReleaseRequest) -> pb.Empty:
        writer = messages.writer(self._node, request.writer)
        if pruner := writer.attempt.pruner:
            pruner.release(messages.released(request))
            if request.wait:
                await pruner.finish()
        return pb.Empty()

    async def Introduce(self, request: pb.IntroduceRequest) -> pb.Contact:
        previous = messages.contact(request.previous) if request.HasField("previous") else None
        return pb.Contact(**(await self._introduce(request.toward, request.remote, previous)).model_dump())

    async def Join(self, request: pb.JoinRequest) -> pb.Empty:
        writer = messages.writer(self._node, request.writer)
        writer.attempt.lead(self._node.peers.own, messages.members(writer, request))
        return pb.Empty()

    async def Tag(self, request: pb.TagRequest) -> pb.Checkpoint:
        run, name = names.run_name(request.run), names.tag_name(request.name)
        return messages.checkpoint(await self._edits.tag(run, name, request.ref, _patience.get()))

    async def Untag(self, request: pb.TagRequest) -> pb.Checkpoint:
        run, name = names.run_name(request.run), names.stored_tag_name(request.name)
        return messages.checkpoint(await self._edits.untag(run, name))

    async def Record(self, request: pb.RecordRequest) -> pb.Checkpoint:
        run, metrics = names.run_name(request.run), dict(request.metrics)
        await self._reads.released(self._store_wait)
        return messages.checkpoint(await self._edits.record(run, request.ref, metrics))

    async def Mark(self, request: pb.MarkRequest) -> pb.Checkpoint:
        run, verdict = names.run_name(request.run), Mark.of(request.health, request.reason)
        return messages.checkpoint(await self._edits.mark(run, request.ref, verdict, _patience.get()))

    async def Add(self, request: pb.AddRequest) -> pb.Empty:
        paths, gone = (names.tag_names(some, names.alias_name) for some in (request.paths, request.gone))
        files = {file.name: None if file.is_removed else tuple(map(_digest, file.parts)) for file in request.files}
        run, id = messages.checkpoint_of(request)
        if request.is_notice:
            self._edits.expect_paths(run, id, paths)
        else:
            await self._edits.add(run, id, MetricsRecord(metrics={}, paths=paths, gone=gone, files=files))
        return pb.Empty()

    async def Added(self, request: pb.CheckpointRequest) -> pb.AddedReply:
        run, id = messages.checkpoint_of(request)
        found = await self._runs.read(run, lambda history: history.added_files(id))
        return pb.AddedReply(
            files=[pb.AddedFile(name=name, parts=parts, is_removed=parts is None) for name, parts in found.items()]
        )

    async def PutPart(self, request: pb.Part) -> pb.Empty:
        await self._edits.put_part(*messages.checkpoint_of(request), request.digest, request.data)
        return pb.Empty()

    async def GetPart(self, request: pb.Part) -> pb.Part:
        return pb.Part(data=await self._edits.part(*messages.checkpoint_of(request), _digest(request.digest)))

    async def Attend(self, request: pb.Job) -> AsyncIterator[pb.SaveWanted]:
        with self._job_notes.attending(job := health_messages.job(request, self._node.settings.store)):
            if job.record.listens and job.rank == 0:
                async for id, tag in self._requests.for_job(job):
                    yield pb.SaveWanted(id=id, tag=tag or "")
            await asyncio.Event().wait()

    async def JobEnded(self, request: pb.JobEndedRequest) -> pb.Empty:
        job = health_messages.job(request.start, self._node.settings.store)
        await self._job_notes.end(job, *health_messages.job_end(request))
        return pb.Empty()

    async def Follow(self, request: pb.FollowRequest) -> pb.Empty:
        with self._followers.calling(*health_messages.follower(request)):
            return await asyncio.Future[pb.Empty]()

    async def Next(self, request: pb.NextRequest) -> pb.NextReply:
        run, id, process, position = health_messages.follower(request.follower)
        await self._reads.released(self._store_wait)
        with self._followers.calling(run, id, process, position) as follower:
            if not position.after:
                after = await self._followers.start(follower, request.start and names.ref_name(request.start))
                return pb.NextReply(after=after, warning=follower.warning)
            patience = min(request.wait_seconds, _patience.get()) if request.wait_seconds > 0 else 0.0
            found = await self._followers.next(follower, position, patience, buffered=request.buffered)
            return pb.NextReply(checkpoint=messages.checkpoint(found) if found else None, warning=follower.warning)

    async def Unfollow(self, request: pb.FollowRequest) -> pb.Empty:
        with self._followers.calling(*health_messages.follower(request)) as follower:
            # Its last read must not keep that checkpoint from the pass.
            await self._reads.released(self._store_wait)
            await self._followers.leave(follower)
        return pb.Empty()

    async def Rollback(self, request: pb.CheckpointRequest) -> pb.Checkpoint:
        return messages.checkpoint(await self._edits.rollback(*messages.checkpoint_of(request), _patience.get()))

    async def Delete(self, request: pb.CheckpointRequest) -> pb.Empty:
        await self._reads.released(self._store_wait)
        await self._edits.delete(*messages.checkpoint_of(request), _patience.get())
        return pb.Empty()

    async def Runs(self, request: pb.RunsRequest) -> AsyncIterator[pb.Run]:
        rule = messages.best(request.best) if request.HasField("best") else None

        def describe(history: History) -> pb.Run:
            run = resuming.summary_or_problem(history, rule)
            return messages.run(run, history.checkpoint(run.score.best_id) if run.score else None)

        found = await self._runs.ask_store(self._node.catalog.run_names)
        for start in range(0, len(found), LOOKS_AT_ONCE):
            some = found[start : start + LOOKS_AT_ONCE]
            for run in await asyncio.gather(*(self._runs.read(name, describe) for name in some)):
                yield run

    async def List(self, request: pb.ListRequest) -> AsyncIterator[pb.ListReply]:
        found = await self._runs.read(names.run_name(request.run), History.checkpoints, patience=self._store_wait)
        for start in range(0, len(found), _PAGE):
            yield pb.ListReply(checkpoints=map(messages.checkpoint, found[start : start + _PAGE]))

    async def Resolve(self, request: pb.ResolveRequest) -> pb.ResolveReply:
        run, ref = names.run_name(request.run), names.ref_name(request.ref)
        best = messages.best(request.best) if request.HasField("best") else None
        wish = choosing.Wish(
            ref,
            best,
            request.skip,
            request.skip_unhealthy,
            request.to_resume,
            request.job,
            request.fresh,
            request.unless_followed,
            request.only_looks,
        )

        def question(history: History) -> pb.ResolveReply:
            chosen = choosing.choose(history, wish) if request.to_read else choosing.as_named(history, wish)
            lost = history.lost(request.skip) if ref == "latest" and request.to_read else None
            found = history.checkpoint(chosen.id) if chosen.id else None
            return pb.ResolveReply(
                checkpoint=messages.checkpoint(found) if found else None,
                attempt=history.next_attempt(),
                lost=messages.checkpoint(lost) if lost else None,
                warnings=chosen.warnings,
                baseline=health_messages.baseline(found.baseline if found else None),
                passed_over=chosen.passed_over,
                leaves_loop=chosen.leaves_loop,
            )

        async def ask() -> pb.ResolveReply:
            if request.fresh:
                history, warnings = await self._gather(run, request.peers)
                reply = await self._node.pools.records.run(lambda: question(history))
                reply.warnings.extend(warnings)
                return reply
            if request.to_read and self._recovery.is_in_doubt(run):
                history = await self._recovery.look_around(run)
                return await self._node.pools.records.run(lambda: question(history))
            return await self._runs.read(run, question, patience=self._store_wait)

        if request.to_resume:
            await self._job_notes.written(run)
        reply = await until_current(ask)
        if request.to_read and reply.HasField("checkpoint") and not self._node.store_is_near:
            # They start while the checkpoint is opened and the ranks plan.
            self._node.engine.workers.expect(reply.checkpoint.nbytes // max(1, reply.checkpoint.world_size))
        return reply

    async def Open(self, request: pb.Reading) -> AsyncIterator[pb.OpenReply]:
        async with self._reading(request, is_opening=True) as reader:
            header = await reader.header()
            yield pb.OpenReply(layout=header.layout, world_size=header.world_size)
            await asyncio.Event().wait()

    def _reading(
        self, request: pb.Reading, *, is_opening: bool = False
    ) -> contextlib.AbstractAsyncContextManager[CheckpointReader]:
        return self._reads.open(
            *messages.checkpoint_of(request), request.restore, messages.company(request, is_opening)
        )

    async def Index(self, request: pb.IndexRequest) -> pb.IndexReply:
        async with self._reading(request.reading) as reader:
            return pb.IndexReply(shards=map(messages.index, await reader.sources.indexes(request.ranks)))

    async def Read(self, request: pb.ReadRequest) -> AsyncIterator[bytes]:
        async with self._reading(request.reading) as reader:
            for chunk in await reader.sources.locate(request.ranks, request.positions):
                data, source = await reader.read(chunk)
                view, rest = memoryview(data), pb.ReadReply(source=source).SerializeToString()
                for start in range(0, len(view), wire.MESSAGE_BYTES):
                    yield wire.frame(pb.ReadReply.DATA_FIELD_NUMBER, view[start : start + wire.MESSAGE_BYTES], rest)

    async def Stage(self, requests: AsyncIterator[bytes]) -> AsyncIterator[pb.StageReply]:
        wanted = pb.StageRequest.FromString(await anext(requests, b"")).wanted
        done = (pb.StageRequest.FromString(request).done async for request in requests)
        async with self._reading(wanted.reading) as reader:
            chunks = await reader.sources.locate(wanted.ranks, wanted.positions)
            async with contextlib.aclosing(self._reads.staging.stage(reader.sources, chunks, done)) as batches:
                async for file, staged in batches:
                    yield pb.StageReply(file=file, chunks=[pb.StagedChunk(**one._asdict()) for one in staged])


def _serialized(reply: Message | bytes) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def handler(calls: Calls, admit: Callable[[str, Mapping[str, Any]], None]) -> grpc.GenericRpcHandler:
    service = pb.DESCRIPTOR.services_by_name["Sidecar"]
    described = descriptor_pb2.ServiceDescriptorProto()
    service.CopyToProto(described)

    def wrap(method: descriptor_pb2.MethodDescriptorProto) -> "grpc.RpcMethodHandler[Any, Any]":
        parse = getattr(pb, service.methods_by_name[method.name].input_type.name).FromString

        def call(request: Any, context: handlers.Context) -> Any:
            _patience.set(0.9 * min(context.time_remaining() or _LONGEST_WAIT, _LONGEST_WAIT))
            return getattr(calls, method.name)(request if method.client_streaming else parse(request))

        kind = "_".join("stream" if many else "unary" for many in (method.client_streaming, method.server_streaming))
        return handlers.method(method.name, kind, admit, call, _serialized)

    return grpc.method_handlers_generic_handler(service.full_name, {m.name: wrap(m) for m in described.method})
