"""The nodes of a restore share what they fetch, and keep it. The bytes and requests are counted at the store."""

import contextlib
import os
import re
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckptd
from ckptd._transports import fetch
from support.cluster import Ranks
from support.processes import cli, eventually
from support.s3 import Proxy
from support.states import assert_same, weights

PACKS = r"^GET .*\.pack$"
MEGABYTES = 16


class Meter:
    """Counts what leaves the store through some proxies."""

    def __init__(self, *proxies):
        self._proxies, self._sizes = proxies, []
        for proxy in proxies:
            proxy.inject("^GET ", answer=self._count)

    def _count(self, request, status, headers, body):
        self._sizes.append(len(body))
        return status, headers, body

    @contextlib.contextmanager
    def counting(self):
        self._sizes.clear()
        for proxy in self._proxies:
            proxy.requests.clear()
        yield
        self.bytes, lines = sum(self._sizes), [line for proxy in self._proxies for line in proxy.requests]
        self.packs = [line for line in lines if re.search(PACKS, line)]
        self.others = [line for line in lines if not re.search(PACKS, line)]


def _state(kind, seed, megabytes):
    """Gives the state, and its large tensors."""
    torch.manual_seed(seed)
    size = dist.get_world_size()
    if kind == "ddp":
        layers = [torch.nn.Linear(1024, 1024) for _ in range(megabytes // 4)]
        model = torch.nn.Sequential(*layers)
        return {"model": torch.nn.parallel.DistributedDataParallel(model)}, list(model.parameters())
    tensors = [torch.randn(megabytes // 2 * 256, 512) for _ in range(4)]
    if kind == "replicated":
        return {"w": ckptd.Replicated(tensors)}, tensors
    shape, placements = {
        "hsdp": ((2, size // 2), [Replicate(), Shard(0)]),
        "rows": ((size,), [Shard(0)]),
        "columns": ((size,), [Shard(1)]),
    }[kind]
    mesh = init_device_mesh("cpu", shape)
    tensors = [distribute_tensor(tensor, mesh, placements, src_data_rank=None) for tensor in tensors]
    return {"w": tensors}, [tensor.to_local() for tensor in tensors]


def save(me, kind="replicated", megabytes=MEGABYTES, step=1):
    return me.ckpt.save(step, _state(kind, step, megabytes)[0] | {"step": step}).wait().nbytes


def restore(me, kind="replicated", megabytes=MEGABYTES, ref="latest"):
    """Returns the step and the source, having checked every bit."""
    state, tensors = _state(kind, 0, megabytes)
    found = me.ckpt.restore(state | {"step": 0}, ref)
    assert_same(tensors, _state(kind, found.step, megabytes)[1])
    return found.step, found.source


@pytest.fixture
def meter(proxy):
    return Meter(proxy)


@pytest.fixture
def job(cleanup):
    return lambda sidecars, **options: cleanup.enter_context(contextlib.closing(Ranks(sidecars, **options)))


def wipe(sidecars):
    for sidecar in sidecars:
        sidecar.kill(wipe=True)
        sidecar.spawn()
    for sidecar in sidecars:
        sidecar.await_ready()


def cold(job, sidecars, *arguments, savers=None, **options):
    """A job on sidecars that have nothing of what was saved, and the checkpoint's size."""
    with contextlib.closing(Ranks(savers or sidecars, **options)) as ranks:
        size = ranks(save, *arguments)[0]
    wipe(dict.fromkeys(sidecars))
    return job(sidecars, **options), size


@pytest.mark.parametrize(
    ("nodes", "saved_as", "restored_as", "options"),
    [
        (4, "ddp", "ddp", {}),
        pytest.param(4, "hsdp", "hsdp", {"transport": "stream"}, marks=pytest.mark.slow),
        pytest.param(4, "rows", "columns", {"compress": True}, marks=pytest.mark.slow),
        pytest.param(8, "replicated", "replicated", {}, marks=pytest.mark.slow),
        pytest.param(16, "replicated", "replicated", {}, marks=pytest.mark.slow),
    ],
)
def test_a_cold_restore_reads_each_byte_once(serve_s3, job, meter, nodes, saved_as, restored_as, options):
    sidecars = [serve_s3() for _ in range(nodes)]
    ranks, size = cold(job, sidecars, saved_as, **options)
    with meter.counting():
        assert ranks(restore, restored_as) == [(1, "store")] * nodes
    assert 0.8 * size < meter.bytes < 1.1 * size
    assert len([line for line in meter.others if re.search(r"^GET .*/data/.*json$", line)]) == nodes + 1
    assert len(meter.others) < 8 * nodes + 20
    assert not any("WARNING" in sidecar.log for sidecar in sidecars)
    with meter.counting():
        assert ranks(restore, restored_as) == [(1, "memory")] * nodes
    assert not meter.packs


@pytest.mark.slow
def test_another_number_of_ranks_and_a_node_that_is_replaced(serve_s3, job, meter):
    sidecars = [serve_s3() for _ in range(3)]
    ranks, size = cold(job, [sidecars[at] for at in (0, 1, 1, 2)], "rows", savers=sidecars[:1] * 2)
    with meter.counting():
        assert ranks(restore, "replicated") == [(1, "store")] * 4
    assert size <= meter.bytes < 1.1 * size
    ranks.close()
    wipe(sidecars[1:2])
    with meter.counting():
        assert {step for step, _ in job(sidecars)(restore, "replicated")} == {1}
    assert not meter.packs


def _is_large(request):
    first, _, last = request.headers.get("Range", "bytes=0-0")[6:].partition("-")
    return int(last or 0) - int(first) > 1 << 19


def _in_windows(sidecar):
    """Bytes, in the buffer and in the sidecar's own memory."""
    private = {}
    for fd in Path(f"/proc/{sidecar.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if re.match("/memfd:.*window", os.readlink(fd)):
                found = fd.stat()
                private[found.st_ino] = found.st_size
    return sum(private.values()) + sum(map(os.path.getsize, sidecar.windows()))


@pytest.mark.slow
@pytest.mark.parametrize("buffer", ["1Mi", "56Mi"])
def test_buffers_that_are_smaller_than_the_checkpoint_share_it_too(serve_s3, job, meter, proxy, buffer):
    sidecars = [serve_s3("--buffer-size", buffer) for _ in range(4)]
    ranks, size = cold(job, sidecars, "replicated", 68, savers=[serve_s3()] * 4)
    # All must have claimed their stretch. A node that is alone would read more for the others than it can keep.
    hold = proxy.inject(PACKS, when=_is_large)
    with meter.counting():
        for rank in ranks:
            rank.send(restore, "replicated", 68)
        eventually(lambda: hold.fired and all(_in_windows(sidecar) >= 16 << 20 for sidecar in sidecars))
        hold.lift()
        assert [rank.result() for rank in ranks] == [(1, "store")] * 4
    assert size <= meter.bytes < 1.1 * size


@pytest.fixture
def stalled(serve, serve_s3, s3, proxy, cleanup, job):
    """Four nodes in a restore. Each has asked the store for its stretch, and only the others' requests may go on."""

    def begin(victim, *flags):
        # With more connections, a node that is ahead would claim its neighbour's stretch too.
        flags += "--max-connections", "1"
        own = cleanup.enter_context(contextlib.closing(Proxy(s3)))
        sidecars = [serve_s3(*flags) for _ in range(3)]
        sidecars.insert(victim, serve(*flags, store=sidecars[0].store, env=own.env))
        (ranks, size), meter = cold(job, sidecars, "replicated", 64), Meter(proxy, own)
        holds = [each.inject(PACKS, when=_is_large) for each in (proxy, own)]
        counting = cleanup.enter_context(contextlib.ExitStack())
        counting.enter_context(meter.counting())
        for rank in ranks:
            rank.send(restore, "replicated", 64)
        eventually(lambda: all(sum(map(os.path.getsize, sidecar.windows())) >= 16 << 20 for sidecar in sidecars))
        eventually(lambda: all(hold.fired for hold in holds))
        holds[0].lift()

        def end():
            holds[1].lift()
            assert [rank.result()[0] for rank in ranks] == [1] * 4
            counting.close()
            return meter.bytes / size

        return sidecars, end

    return begin


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
def test_an_owner_that_is_killed_costs_its_share_at_most(stalled, victim):
    sidecars, end = stalled(victim)
    eventually(lambda: sum(map(os.path.getsize, sidecars[1].windows())) >= 64 << 20)
    sidecars[victim].kill()
    eventually(lambda: all("take over a share" in s.log for s in sidecars if s is not sidecars[victim]))
    sidecars[victim].start()
    assert 1 <= end() < 1.3


@pytest.mark.slow
def test_an_owner_that_is_frozen_is_passed_over(stalled):
    sidecars, end = stalled(3, "--waits", "peer_read=3s")
    os.kill(sidecars[3].process.pid, signal.SIGSTOP)
    eventually(lambda: all("take over a share" in sidecar.log for sidecar in sidecars[:3]))
    os.kill(sidecars[3].process.pid, signal.SIGCONT)
    assert end() >= 1


@pytest.mark.slow
def test_an_owner_whose_store_is_slow_is_waited_for(stalled):
    sidecars, end = stalled(1, "--waits", "peer_read=3s")
    # For longer than a node that says nothing is given.
    threading.Event().wait(4)
    assert 1 <= end() < 1.1
    assert not any("WARNING" in sidecar.log for sidecar in sidecars)


@pytest.mark.slow
def test_damage_on_the_way_to_an_owner_is_mended_and_lasting_damage_goes_back_a_step(serve_s3, job, proxy):
    def flip(request, status, headers, body):
        return status, headers, body[:-1] + bytes([body[-1] ^ 1])

    sidecars = [serve_s3() for _ in range(3)]
    ranks, _ = cold(job, sidecars)
    once = proxy.inject(PACKS, answer=flip, when=lambda request: _is_large(request) and not once.fired)
    assert ranks(restore) == [(1, "store")] * 3
    once.lift()
    ranks(save, step=2)
    ranks.close()
    wipe(sidecars)
    always = proxy.inject(r"^GET .*0000002.*\.pack$", answer=flip, when=_is_large)
    assert job(sidecars)(restore) == [(1, "store")] * 3
    always.lift()


def _restore_late(me, gate, megabytes):
    """Rank 1 takes no chunk until `gate` exists."""
    take = fetch._read_and_sum

    def late(fd, offset, target):
        if me.rank and len(target) > 1 << 19:
            eventually(gate.exists)
        return take(fd, offset, target)

    with mock.patch.object(fetch, "_read_and_sum", late):
        return restore(me, "replicated", megabytes)


@pytest.mark.slow
@pytest.mark.parametrize(("buffer", "megabytes", "ahead"), [("1Gi", 320, 320), ("64Mi", 128, 56)])
def test_ranks_of_a_node_share_however_far_one_lags(serve_s3, job, meter, tmp_path, buffer, megabytes, ahead):
    sidecar = serve_s3("--buffer-size", buffer)
    ranks, size = cold(job, [sidecar] * 2, "replicated", megabytes, savers=[serve_s3()])
    with meter.counting():
        for rank in ranks:
            rank.send(_restore_late, tmp_path / "gate", megabytes)
        eventually(lambda: sidecar.metrics()["ckptd_store_bytes_total", "read"] >= ahead << 20)
        (tmp_path / "gate").touch()
        assert [rank.result() for rank in ranks] == [(1, "store")] * 2
    assert size <= meter.bytes < 1.1 * size


@pytest.mark.slow
def test_a_restore_that_is_cut_short_names_the_rank_and_keeps_what_was_on_its_way(serve_s3, job, meter, proxy):
    sidecars = [serve_s3(), serve_s3()]
    ranks, size = cold(job, sidecars, timeout=8)
    hold = proxy.inject(PACKS, when=_is_large)
    with meter.counting():
        for rank in ranks:
            rank.send(restore)
        eventually(lambda: all(cached(sidecar) >= MEGABYTES << 20 for sidecar in sidecars) and hold.fired)
        ranks[1].kill()
        hold.lift()
        with pytest.raises(ckptd.Timeout, match="rank 1 began the restore, but then made no progress"):
            ranks[0].result()
        ranks.close()
        assert job(sidecars)(restore) == [(1, "memory")] * 2
    assert size <= meter.bytes < 1.1 * size
    assert re.search(r"cache +16\.\d MiB", cli("status", "--address", sidecars[1].address).stdout)


def cached(sidecar):
    return sidecar.get("/v1/status")["buffer"]["cache_bytes"]


def test_the_cache_is_verified_makes_way_for_saves_and_leaves_nothing_behind(serve_s3, meter, transport):
    serve_s3().client().save(1, weights(1, 24)).wait()
    sidecar = serve_s3("--buffer-size", "40Mi")
    ckpt = sidecar.client(transport=transport, keep_last=1)
    assert_same(ckpt.load(), weights(1, 24))
    assert cached(sidecar) == sum(map(os.path.getsize, sidecar.windows())) >= 24 << 20
    damaged, removed = sorted(sidecar.windows(), key=os.path.getsize)[-2:]
    damaged.write_bytes(bytes(damaged.stat().st_size))
    removed.unlink()
    with meter.counting():
        ckpt.restore(state := weights(0, 24))
    assert_same(state, weights(1, 24))
    assert 0 < meter.bytes < 9 << 20

    ckpt.save(2, weights(2, 24)).wait()
    assert sidecar.metrics()["ckptd_shards_total", "memory"] == 1
    assert sum(map(os.path.getsize, sidecar.windows() + sidecar.slots())) <= 40 << 20
    assert cached(sidecar) and sidecar.windows()
    ckpt.close()
    assert not sidecar.restart().windows()


def test_the_cache_goes_once_the_run_has_a_newer_checkpoint_and_never_brings_back_a_deleted_one(serve_s3):
    with serve_s3().client() as ckpt:
        ckpt.save(1, weights(1))
        first = ckpt.save(2, weights(2)).wait()
    sidecar = serve_s3("--waits", "spare=100ms")
    ckpt = sidecar.client()
    assert ckpt.restore(weights(0)).source == "store"
    assert sidecar.windows()
    ckpt.save(3, weights(3)).wait()
    eventually(lambda: not sidecar.windows())

    sidecar = serve_s3()
    assert_same(sidecar.client().load(2), weights(2))
    ckpt.close()
    assert cli("rm", "run", "2", "--yes", "--store", sidecar.store, env=sidecar.env).returncode == 0
    with pytest.raises(ckptd.NotFound):
        sidecar.client().load(first.id)
    assert sidecar.windows()
    sidecar.process.terminate()
    assert sidecar.process.wait() == 0
    assert not sidecar.windows()


def test_after_a_rollback_the_cache_outlasts_the_later_checkpoints_that_were_saved_here(serve_s3):
    sidecar = serve_s3("--waits", "spare=1ms", "--buffer-size", "7Mi")
    with sidecar.client() as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, weights(step, 2)).wait()
    ckpt = sidecar.client()
    ckpt.rollback(1)
    assert ckpt.restore(weights(0, 2)).source == "store"
    # Housekeeping has been round once it has removed another run's windows.
    other = serve_s3().client("other")
    for step in (1, 2):
        other.save(step, weights(step, 0.01)).wait()
    reader, before = sidecar.client("other"), set(sidecar.windows())
    reader.load(1)
    first = set(sidecar.windows()) - before
    reader.load(2)
    eventually(lambda: not first.issubset(sidecar.windows()))
    assert ckpt.restore(weights(0, 2)).source == "memory"


def test_a_follower_and_a_rollback_fetch_only_what_the_cache_lacks(serve_s3, meter):
    def state(step):
        return {"frozen": weights(0, 8), "trained": weights(step, 1)}

    trainer, reader = serve_s3().client(), serve_s3().client()
    for step in (1, 2):
        trainer.save(step, state(step)).wait()
    following = reader.follow(timeout=60)
    assert_same(reader.load(next(following)), state(1))
    with meter.counting():
        assert_same(reader.load(next(following)), state(2))
    assert 1 << 20 < meter.bytes < 2 << 20
    following.close()
    trainer.close()
    reader.rollback(1)
    with meter.counting():
        found = reader.restore(restored := state(9))
    assert (found.step, found.source, meter.packs) == (1, "memory", [])
    assert_same(restored, state(1))


def test_the_indexes_of_many_ranks_are_fetched_together(serve_s3, job, proxy):
    """No answer comes until the store has been asked for all three."""
    sidecar, together = serve_s3(), threading.Barrier(3)
    job([sidecar] * 4)(save)
    ckpt = serve_s3().client()
    waiting = proxy.inject(r"^GET .*/data/.*/[123]-\w+\.json$", rewrite=lambda request: together.wait(60))
    assert ckpt.load()["step"] == 1
    assert waiting.fired == 3 and not together.broken
