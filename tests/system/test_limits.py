"""Each limit that docs/reliability.md states is reached, and what is past it is refused with its figure."""

import contextlib
import functools
import resource
import socket

import grpc
import httpx
import psutil
import pytest

import ckptd
from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub
from support.processes import eventually
from support.states import assert_same, weights


def nested(depth, wrap, core=1):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), core)


def test_the_most_that_is_allowed_comes_back(shared_sidecar):
    name = "é" * 100
    state = {"deep": nested(100, lambda inner: {"a": inner}), nested(100, lambda inner: (inner,)): 1}
    state["both"] = nested(99, lambda inner: [inner], {nested(100, lambda inner: (inner,)): weights(1)["w"]})
    metrics, tags = {f"{n:0200}": n for n in range(1000)}, [f"t{n:0199}" for n in range(64)]
    with shared_sidecar.client(name) as ckpt:
        saved = ckpt.save(10**12 - 1, state, metrics=metrics, tags=tags, aliases=tags).wait()
        assert (saved.metrics, list(saved.tags)) == (metrics, tags)
        assert_same(ckpt.load(), state)
        assert ckpt.restore(state).id == saved.id


@pytest.mark.parametrize(
    ("figure", "arguments"),
    [
        ("100 deep", lambda: {"state": {"deep": nested(101, lambda inner: {"a": inner})}}),
        ("100 deep", lambda: {"state": {nested(101, lambda inner: (inner,)): 1}}),
        ("10,000,000 keys", lambda: {"state": {"order": [0] * 10**7}}),
        ("256.0 MiB", lambda: {"state": {"text": "x" * 2**28}}),
        ("1000 metrics", lambda: {"metrics": {str(n): n for n in range(1001)}}),
        ("64 tags", lambda: {"tags": [f"t{n}" for n in range(65)]}),
        ("200 bytes", lambda: {"tags": ["é" * 101]}),
        ("200 bytes", lambda: {"metrics": {"m" * 201: 1}}),
        ("control character", lambda: {"tags": ["\uffff"]}),
        ("999999999999", lambda: {"step": 10**12}),
    ],
)
def test_a_save_past_a_limit_is_refused_and_the_next_one_works(connect, figure, arguments):
    ckpt = connect()
    with pytest.raises((ValueError, ckptd.UnsupportedValue), match=figure):
        ckpt.save(**{"step": 1, "state": {}} | arguments())
    assert ckpt.save(2, {"n": 1}).wait().status == "durable"


def test_the_last_attempt(shared_sidecar, connect, run):
    connect().save(1, {}).wait()
    (shared_sidecar.run_folder(run) / "attempts" / "999999-00000000.json").touch()
    with pytest.raises(ValueError, match="999999 attempts"):
        connect(start_over=True).restore({})


def test_messages_and_world_sizes(shared_sidecar, run):
    writer = pb.Writer(run=run, attempt="000001-0123abcd", world_size=2**20 + 1, client="test")
    with wire.channel(shared_sidecar.address) as channel:
        with pytest.raises(grpc.RpcError, match=str(32 * 2**20)):
            SidecarStub(channel).Begin(pb.BeginRequest(run="x" * 32 * 2**20))
        with pytest.raises(grpc.RpcError, match=str(2**20)):
            SidecarStub(channel).Leave(writer)
    assert shared_sidecar.request("POST", "/v1/flush", content=bytes(2**16 + 1)).status_code == 413


@pytest.mark.slow
def test_connections(serve):
    sidecar = serve()
    saved = sidecar.client().save(1, {"n": 1}).wait()
    with wire.channel(sidecar.address) as channel, contextlib.ExitStack() as stack:
        opened = 0
        with pytest.raises(grpc.RpcError, match="4096 calls open"):
            for opened in range(5000):  # noqa: B007
                call = SidecarStub(channel).Open(pb.Reading(run="run", checkpoint=saved.id))
                stack.callback(call.cancel)
                next(call)
        # The client that saved has two open: for its job, and for the news of its saves.
        assert opened == 4094
    with contextlib.ExitStack() as stack:
        for _ in range(1000):
            stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(sidecar.url).port)))
        eventually(lambda: sidecar.request("GET", "/v1/status").status_code == 503)
    eventually(lambda: sidecar.request("GET", "/v1/status").status_code == 200)
    assert sidecar.client().load() == {"n": 1}


def swell(address, run, kind):
    ckpt = ckptd.Checkpointer(run, address=address)
    ckpt.save(1, {"value": None})
    value = {
        "text": lambda: ["a" * 2**20] * 5000,
        "escapes": lambda: ["\0" * 2**20] * 200,
        "keys": lambda: [{"a" * 2**20: 1}] * 5000,
        "list": lambda: nested(40, lambda inner: [inner, inner]),
        "dict": lambda: nested(40, lambda inner: {"a": inner, "b": (inner,)}),
        "set": lambda: nested(30, lambda inner: frozenset([(inner, 1), (inner, 2)])),
        "bytes": lambda: [bytes(2**20)] * 5000,
    }[kind]()
    limit = psutil.Process().memory_info().vms + 600 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    ckpt.restore({"value": value if kind == "list" else None})
    value = nested(40, lambda inner: [inner, inner]) if kind == "list" else value
    try:
        return ckpt.save(2, {"value": value}).wait().nbytes < 2**21
    except ckptd.UnsupportedValue as error:
        return "limit" in str(error) and str(error).startswith("value")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "escapes", "keys", "list", "dict", "set", "bytes"])
def test_a_small_value_that_unfolds_into_a_huge_one_costs_no_memory(shared_sidecar, run, launch, kind):
    """It is refused, except that bytes are stored once."""
    assert launch(swell, shared_sidecar.address, run, kind).results() == [True]


@pytest.mark.slow
@pytest.mark.parametrize("value", [lambda: [0.5] * 200_000, lambda: ["a" * 2**20] * 12, lambda: [{"a": 1}] * 60_000])
def test_plain_values_that_slow_a_save_down_are_named_once(connect, caplog, value):
    ckpt, state = connect(), {"log": {"step": 1, "history": value()}, "w": weights(1, 10)}
    for step in (1, 2):
        ckpt.save(step, state)
    assert [m.partition(" has so many")[0] for m in caplog.messages if "slows each save" in m] == ["log/history"]
    assert ckpt.load(keys="log") == {"log": state["log"]}
