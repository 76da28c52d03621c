"""Malformed messages, forks, tokens and other hazards of gRPC."""

import contextlib
import multiprocessing
import random
import re
import sys
import tempfile
import threading
from pathlib import Path

import grpc
import pytest
import torch

import ckptd
from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub
from support.processes import cli
from support.states import assert_same, train, training, weights

METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["Sidecar"].methods]
QUIET_LOADERS = {"PYTHONWARNINGS": "ignore:This DataLoader will create"}
# The channel is kept, as gRPC stops with its last one.
START_GRPC = "import grpc; grpc.kept = grpc.insecure_channel('unix:/dev/shm/nobody.sock')"
ATTEMPT = "000001-0123abcd"
ID = f"{ATTEMPT}-000000000001-0000"


def raw_call(channel, method, data):
    """Returns the status. Every kind of call looks like this one on the wire."""
    call = channel.unary_stream(f"/ckptd.v1.Sidecar/{method}")(data, timeout=30)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_garbage_is_refused_and_costs_no_checkpoint(shared_sidecar, connect):
    ckpt = connect()
    save = ckpt.save(1, weights(1))
    noise = random.Random(0)
    with wire.channel(shared_sidecar.address) as channel:
        for method in METHODS:
            assert raw_call(channel, method, b"\xff" * 20) == grpc.StatusCode.INVALID_ARGUMENT
            if method in ("Stay", "Attend", "Hello"):
                # To a request that parses, two never answer, and Hello says that it is of another release.
                continue
            for data in [b"", *(noise.randbytes(size) for size in range(1, 20))]:
                assert raw_call(channel, method, data) in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)
    assert_same(ckpt.load(save.wait()), weights(1))


def test_well_formed_nonsense_is_refused(shared_sidecar, run):
    def writer(**changes):
        return pb.Writer(**{"run": run, "attempt": ATTEMPT, "world_size": 1, "client": "test"} | changes)

    def refused(complaint, call, request):
        with pytest.raises(grpc.RpcError) as caught:
            call(request, timeout=30)
        assert re.search(complaint, caught.value.details())

    with wire.channel(shared_sidecar.address) as channel:
        stub = SidecarStub(channel)
        for complaint, changes in {
            "slash": {"run": "../escape"},
            "not an attempt id": {"attempt": "../../x"},
            "does not fit": {"rank": 1},
            "not older": {"parent": ID},
        }.items():
            refused(complaint, stub.Reserve, pb.ReserveRequest(writer=writer(**changes), checkpoint=ID, size=1))
        refused("not a checkpoint id", stub.Reserve, pb.ReserveRequest(writer=writer(), checkpoint="../x", size=1))
        refused("not a shard's size", stub.Reserve, pb.ReserveRequest(writer=writer(), checkpoint=ID, size=2**63))
        refused("already rank 0", stub.Reserve, pb.ReserveRequest(writer=writer(client="b"), checkpoint=ID, size=1))
        refused(
            "the id of an attempt",
            lambda *given, **options: next(stub.Attend(*given, **options)),
            pb.Job(run=run, id="../up"),
        )
        refused("a job ends as", stub.JobEnded, pb.JobEndedRequest(start=pb.Job(run=run, id=ATTEMPT), ending="../up"))
        refused(
            "not a checkpoint id",
            stub.Index,
            pb.IndexRequest(reading={"run": run, "checkpoint": "../../../etc/passwd"}),
        )

        slot = stub.Reserve(pb.ReserveRequest(writer=writer(), checkpoint=ID, size=10)).slot.id
        refused("longer than", stub.Write, iter([pb.WriteRequest(writer=writer(), slot=slot, data=bytes(11))]))
        refused("not reserved", stub.Write, iter([pb.WriteRequest(writer=writer(), slot="../ckptd.lock")]))
        sound = {"writer": writer(), "checkpoint": ID, "slot": slot, "chunks": [pb.Chunk(size=10)]}
        for complaint, changes in {
            "reserved for 10 bytes": {"chunks": [pb.Chunk(size=11)]},
            "a chunk has": {"chunks": [pb.Chunk(size=0)]},
            "outside the shard": {"tree": pb.Range(offset=5, size=6)},
            "slash": {"tags": ["../escape"]},
            "changed on its way": {"chunks": [pb.Chunk(size=10, digest=bytes(16))]},
        }.items():
            refused(complaint, stub.Seal, pb.SealRequest(**sound | changes))
    assert shared_sidecar.client(run).checkpoints() == []


def start_loaders(address, transport, count):
    with ckptd.Checkpointer("run", address=address, transport=transport) as ckpt:
        for step in range(count):
            ckpt.save(step, weights(step, 16))
            loader = torch.utils.data.DataLoader(range(8), num_workers=4, multiprocessing_context="fork")
            assert sum(int(batch) for batch in loader) == 28
        ckpt.flush()
        for step in range(count):
            assert_same(ckpt.load(step), weights(step, 16))


@pytest.mark.slow
def test_forking_data_loaders_during_uploads(serve, launch, transport):
    sidecar = serve()
    job = launch(start_loaders, sidecar.address, transport, 20, env=QUIET_LOADERS, fresh=True)
    said = f"ckptd: saving step 0 of run 'run', like all later ones, to the folder {sidecar.store}\n"
    assert (job.wait(), job.output) == (0, said)


def save_and_load(address):
    with ckptd.Checkpointer("run", address=address, transport="stream") as ckpt:
        assert_same(ckpt.load(ckpt.save(1, weights(1)).wait()), weights(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "warned"),
    [
        pytest.param(START_GRPC, True, id="started"),
        pytest.param("import grpc", False, id="only-imported"),
        pytest.param(f"os.environ['GRPC_ENABLE_FORK_SUPPORT'] = '0'; {START_GRPC}", False, id="variable-set"),
    ],
)
def test_a_warning_if_another_library_started_grpc_with_its_fork_handlers(serve, launch, prelude, warned):
    job = launch(save_and_load, serve().address, prelude=f"import os; {prelude}")
    assert job.wait() == 0, job.output
    assert ("Import ckptd first, or set GRPC_ENABLE_FORK_SUPPORT=0" in job.output) == warned


def fork_during_saves(address):
    """Returns the steps that were reported as saved, up to the first error."""
    with (
        contextlib.suppress(ckptd.CkptdError, ValueError),
        ckptd.Checkpointer("run", address=address, transport="stream", timeout=60) as ckpt,
        contextlib.ExitStack() as children,
    ):
        saved = [ckpt.save(0, weights(0, 16)).wait().step]
        for step in range(1, 6):
            save = ckpt.save(step, weights(step, 16))
            for _ in range(4):
                child = multiprocessing.get_context("fork").Process()
                child.start()
                children.callback(child.join)
                children.callback(child.kill)
            saved.append(save.wait().step)
    return saved


@pytest.mark.slow
def test_forking_after_another_library_started_grpc(serve, launch):
    """gRPC's handlers may crash a child or fail a save, which ckptd can't prevent. They must not alter one."""
    sidecar = serve()
    job = launch(fork_during_saves, sidecar.address, prelude=START_GRPC)
    [saved] = job.results()
    assert "Import ckptd first" in job.output
    with sidecar.client("run") as ckpt:
        readable = [found.step for found in ckpt.checkpoints() if found.status in ("buffered", "durable")]
        for step in {*saved, *readable}:
            assert_same(ckpt.load(step), weights(step, 16))


def use_in_child(ckpt, answers):
    ckpt.close()
    for client in (ckpt, ckptd.Checkpointer("other")):
        try:
            client.get()
        except ckptd.CkptdError as error:
            answers.put(str(error))


def take_locks_in_threads(address):
    """What ckptd's threads do under a lock that a forked child would need too."""
    found, usual, transport = [], tempfile.gettempdir, ("shm", "stream")[torch.distributed.get_rank()]

    def note(what):
        if threading.current_thread() is not threading.main_thread():
            found.append(f"{threading.current_thread().name}: {what}")

    tempfile.gettempdir = lambda: note("gettempdir") or usual()
    state = training()
    train(state)
    sys.addaudithook(lambda event, args: event == "import" and note(f"import {args[0]}"))
    with ckptd.Checkpointer("run", address=address, transport=transport, overlap=True) as ckpt:
        ckpt.restore(state)
        for step in (1, 2):
            ckpt.should_stop(step)
            ckpt.save(step, state | {"large": weights(step, 9)}, metrics={"loss": 1.0}, metadata={"a": 1}).wait()
        ckpt.restore(state | {"large": weights(0, 9)})
    return found


@pytest.mark.slow
def test_no_background_thread_takes_a_lock_that_a_forked_worker_would_wait_for(serve, launch):
    assert launch(take_locks_in_threads, serve().address, ranks=2, fresh=True).results() == [[], []]


@pytest.mark.usefixtures("transport")
def test_a_forked_child_neither_uses_nor_closes_its_parents_client(ckpt):
    save = ckpt.save(1, weights(1, 20))
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=use_in_child, args=(ckpt, answers))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert ["'spawn'" in answers.get() for _ in range(2)] == [True, True]
    assert save.wait().status == ckpt.save(2, {}).wait().status == "durable"


@pytest.mark.slow
def test_many_clients_at_once(shared_sidecar, run):
    steps = {}

    def work(number):
        with shared_sidecar.client(f"{run}-{number}") as ckpt:
            ckpt.restore({})
            ready.wait()
            steps[number] = ckpt.save(number, weights(number)).wait().step

    ready = threading.Barrier(24)
    threads = [threading.Thread(target=work, args=(number,)) for number in range(24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert steps == {number: number for number in range(24)}


def test_tcp_with_a_token_and_a_proxy_variable(serve, monkeypatch):
    sidecar = serve("--listen", "127.0.0.1:0", env={"CKPTD_TOKEN": "secret\n"})
    address = re.search(r" (127\.0\.0\.1:\d+) ", sidecar.log)[1]
    with wire.channel(address) as channel:
        assert {raw_call(channel, method, b"") for method in METHODS} == {grpc.StatusCode.UNAUTHENTICATED}
    with pytest.raises(ckptd.Unavailable, match="CKPTD_TOKEN"):
        sidecar.client().get()
    assert "CKPTD_TOKEN" in cli("status", "--address", address).stderr
    paths = ["/healthz", "/readyz", "/v1/status", "/v1/runs", "/v1/runs/run", "/openapi.json"]
    assert [sidecar.request("GET", path).status_code for path in paths] == [200, 200, 401, 401, 401, 401]
    for token, code in (("wrong", 401), ("secret", 200)):
        assert sidecar.request("GET", "/v1/runs", headers={"Authorization": f"Bearer {token}"}).status_code == code

    monkeypatch.setenv("CKPTD_TOKEN", "secret")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    with ckptd.Checkpointer("run", address=f"grpc://{address}/") as ckpt:
        assert ckpt.save(1, weights(1)).wait().status == "durable"


def test_auto_streams_when_the_buffer_is_out_of_sight(serve):
    sidecar = serve()
    (sidecar.buffer / "ckptd.probe").write_text("another host's file at the same path")
    with pytest.raises(ckptd.Unavailable, match="transport='shm' needs the sidecar's buffer"):
        sidecar.client(transport="shm").save(1, {})
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    assert str(sidecar.buffer) not in Path("/proc/self/maps").read_text()
    assert_same(ckpt.load(), weights(1))


def test_auto_maps_the_buffer_when_it_can(serve):
    sidecar = serve()
    sidecar.client().save(1, weights(1)).wait()
    assert str(sidecar.buffer) in Path("/proc/self/maps").read_text()
