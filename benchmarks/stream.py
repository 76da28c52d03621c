"""The gRPC transport beside a bare Python gRPC stream that throws its bytes away."""

import asyncio
import multiprocessing
from collections import defaultdict
from pathlib import Path

import grpc

import ckptd
from ckptd_proto import wire

from . import harness, serving


def _sink(address: str) -> None:
    async def drain(messages, context) -> bytes:
        async for _ in messages:
            pass
        return b""

    async def serve() -> None:
        handler = grpc.method_handlers_generic_handler("bare", {"up": grpc.stream_unary_rpc_method_handler(drain)})
        server = grpc.aio.server(handlers=[handler], options=wire.SERVER_OPTIONS)
        server.add_insecure_port(address)
        await server.start()
        await server.wait_for_termination()

    asyncio.run(serve())


def run(folder: Path, repeats: int, tiny: bool) -> None:
    address = f"unix:{folder}/bare.sock"
    sink = multiprocessing.get_context("fork").Process(target=_sink, args=(address,), daemon=True)
    sink.start()
    state = harness.training_state(tiny)
    size, seconds = sum(tensor.nbytes for tensor in harness.tensors_of(state)), defaultdict(list)
    # Nothing is flushed between the first save and the last, so the stream has the machine to itself.
    with (
        serving.sidecar(folder / "store") as sidecar,
        ckptd.Checkpointer("run", address=sidecar.address, transport="stream", persist_every=86400) as ckpt,
        wire.channel(address) as channel,
    ):
        ckpt.prepare(state)
        ckpt.save(0, state).wait()
        grpc.channel_ready_future(channel).result(120)
        for step in range(1, 2 + repeats):
            for megabytes in (1, 4):
                message = bytes(megabytes << 20)
                messages = (message for _ in range(size // len(message)))
                took = harness.timed(lambda messages=messages: channel.stream_unary("/bare/up")(messages))
                seconds[f"bare, {megabytes} MiB messages"].append(took)
            save = ckpt.save(step, state)
            seconds["ckptd, copied to buffered"].append(harness.timed(lambda save=save: save.wait("buffered")))
    sink.kill()
    seconds = {name: some[1:] for name, some in seconds.items()}
    harness.timings(f"Time to stream {size / 1e9:.2f} GB", seconds, harness.best(seconds, list(seconds)[:2]))
