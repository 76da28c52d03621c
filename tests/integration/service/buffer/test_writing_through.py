"""A state that the buffer could never hold goes to the store through a window."""

import contextlib
import math
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ckptd
from support import stepping
from support.cluster import Ranks, Remote, close, read_back, restore, save, save_large, wait
from support.processes import cli, cli_json, die, eventually, flip
from support.states import assert_same, weights

SMALL = "--buffer-size", "4Mi"
PACKS = r"^PUT .*\.pack"


@pytest.fixture
def job(cleanup):
    return lambda sidecars, **options: cleanup.enter_context(contextlib.closing(Ranks(sidecars, **options)))


@pytest.fixture
def aside(cleanup):
    """Starts a call that is going to block."""
    pool = ThreadPoolExecutor()
    cleanup.callback(pool.shutdown, wait=False)
    return pool.submit


def on_its_way(sidecar):
    return sidecar.get("/v1/status")["writing_through"]


def tiers(sidecar):
    return {tier: count for tier, count in sidecar.get("/v1/status")["shards"].items() if count}


def assert_sound(sidecar, run="run"):
    done = cli("verify", run, "--store", sidecar.store, env=sidecar.env)
    assert done.returncode == 0, done.stdout + done.stderr


def odd_state(seed):
    torch.manual_seed(seed)
    numbers = torch.randn(301, 499, dtype=torch.complex64)
    return {
        "larger than the buffer": torch.rand(1_300_001),
        "transposed": torch.rand(701, 999).T,
        "strided": torch.rand(61, 53, 97).bfloat16().permute(2, 0, 1)[::2],
        "lazy": [numbers.conj(), numbers.conj().imag],
        "expanded": torch.rand(1000).expand(300, -1),
        "many small": [torch.randint(99, (size,), dtype=torch.int16) for size in range(0, 40_000, 997)],
        "bits": torch.randint(256, (999, 700), dtype=torch.uint8).view(torch.float8_e4m3fn).T,
        "scalar": torch.tensor(seed),
        "equal": [torch.zeros(1 << 19), torch.zeros(1 << 19)],
        "plain": {"text": "x" * 1_500_000, "array": np.arange(70_000) * seed},
    }


@pytest.mark.parametrize("compress", [False, True])
def test_a_state_larger_than_the_buffer_restores_bit_for_bit(serve, transport, compress, caplog):
    sidecar = serve(*SMALL)
    ckpt = sidecar.client(transport=transport, compress=compress, persist_every=3600)
    ckpt.prepare(odd_state(0))
    for step in (1, 2):
        state = odd_state(step)
        ckpt.save(step, state, metrics={"loss": 1 / step}, tags=["kept"] * (step == 1))
        state["larger than the buffer"].zero_()
        assert sum(slot.stat().st_size for slot in sidecar.slots()) <= 4 << 20
    assert_same(ckpt.load(), odd_state(2))
    ckpt.close()
    assert tiers(sidecar) == {"through": 2}
    assert sidecar.metrics()["ckptd_shards_total", "through"] == 2
    for log in (caplog.text, sidecar.log):
        (said,) = re.findall(r"saves now wait for the store.*", log)
        assert re.search(r"buffer of 4\.0 MiB.*--buffer-size .* to 2\d\.\d MiB.*--spill-dir.*persist_every", said)
    assert not list(sidecar.run_folder("run").glob("holds/*.flush.*"))
    reader = sidecar.restart(wipe=True).client(transport=transport)
    assert [(c.step, c.status, c.metrics) for c in reader.checkpoints()] == [
        (step, "durable", {"loss": 1 / step}) for step in (1, 2)
    ]
    assert_same(reader.load("kept"), odd_state(1))
    assert_sound(sidecar)


def test_the_room_that_the_log_names_is_enough(serve, caplog):
    serve(*SMALL).client("small").save(1, weights(1, 9)).wait()
    sidecar = serve("--buffer-size", re.search(r"SIZE\) to ([\d.]+ MiB)", caplog.text)[1])
    sidecar.client().save(1, weights(1, 9)).wait()
    assert tiers(sidecar) == {"memory": 1}


@pytest.mark.parametrize("any_store", ["minio", "gcs", "azurite"], indirect=True)
def test_every_cloud_takes_it(serve, any_store):
    store, env = any_store
    sidecar = serve(*SMALL, store=store, env=env)
    assert sidecar.client().save(1, weights(1, 6)).wait().status == "durable"
    assert_same(sidecar.client().load(), weights(1, 6))


def test_the_checks_find_the_same_as_in_memory(serve, shared_sidecar, run):
    def states():
        model = torch.nn.Sequential(*(torch.nn.Linear(size, size) for size in (3, 4, 1200)))
        model.register_buffer("mask", torch.full((5,), -math.inf))
        yield {"model": model}
        model[2].bias.data[7] = math.inf
        yield {"model": model}
        model[2].bias.data[7], model[1].weight.data[1, 1], model[2].weight.data[-1, -1] = 0, math.nan, -math.inf
        yield {"model": model}

    def verdicts(ckpt):
        done = [ckpt.save(step, state).wait() for step, state in enumerate(states())]
        return [(one.health, one.findings, one.notes) for one in done]

    found = verdicts(serve(*SMALL).client())
    assert found == verdicts(shared_sidecar.client(run))
    assert [len(findings) for _, findings, _ in found] == [0, 1, 2]


def test_unchanged_chunks_are_reused_through_retention_rollback_and_copies(serve, tmp_path):
    def state(step):
        return {"frozen": weights(0, 12), "trained": weights(step, 2)}

    sidecar = serve(*SMALL)
    with sidecar.client(keep_last=2) as ckpt:
        saves = [ckpt.save(step, state(step)) for step in range(1, 7)]
        stored = [save.wait().stored_bytes / 2**20 for save in saves]
        assert stored[0] > 14 and stored[1] < 2.1 and all(size < 2.1 for size in stored[3:]), stored
        ckpt.rollback(5)
        assert ckpt.restore(state(0)).step == 5
        for step in (6, 7):
            ckpt.save(step, state(10 + step))
    assert_sound(sidecar)
    copied = cli("cp", "run", "--store", sidecar.store, "--to", tmp_path / "copy")
    assert copied.returncode == 0, copied.stderr
    assert_same(serve(store=tmp_path / "copy").client().load(), state(17))


@pytest.mark.parametrize("harm", [os.remove, flip], ids=["missing", "damaged"])
def test_a_reused_pack_that_has_gone_bad_is_stored_again(serve, fast_folder, harm):
    sidecar = serve("--buffer-size", "1Mi", store=fast_folder)
    ckpt, state = sidecar.client(keep_last=1), weights(1, 1.2)
    ckpt.save(0, state).wait()
    harm(max(fast_folder.rglob("*.pack"), key=lambda pack: pack.stat().st_size))
    for step in range(1, 2 if harm is os.remove else 50):
        ckpt.save(step, state)
    ckpt.close()
    assert "stores those bytes again" in sidecar.log
    assert_same(sidecar.client().load(), state)


def test_a_state_that_grows_and_shrinks_changes_its_tier(serve, transport):
    sidecar = serve(*SMALL)
    ckpt, sizes = sidecar.client(transport=transport, keep_last=3), [1, 6, 1, 6, 6, 1]
    for step, megabytes in enumerate(sizes):
        ckpt.save(step, weights(0, megabytes) | {"step": step})
    ckpt.close()
    assert tiers(sidecar) == {"memory": 3, "through": 3}
    assert_sound(sidecar)
    for step in (3, 4, 5):
        assert_same(sidecar.client().load(step), weights(0, sizes[step]) | {"step": step})


def test_save_returns_with_its_last_chunk_and_status_shows_the_rest(serve_s3, proxy):
    sidecar = serve_s3(*SMALL)
    ckpt, sent = sidecar.client(), []
    hold = proxy.inject(PACKS, when=lambda request: sent.append(len(request.body)) or sum(sent) > 4.6 * 2**20)
    save = ckpt.save(1, weights(1, 5))
    eventually(lambda: hold.fired)
    (shard,) = on_its_way(sidecar)
    assert (shard["run"], shard["step"], shard["rank"]) == ("run", 1, 0)
    assert 0 < shard["done_bytes"] < shard["nbytes"]
    assert "run step 1, rank 0" in cli("status", "--address", sidecar.address).stdout
    assert sidecar.metrics()["ckptd_writing_through_bytes",] > 0
    with pytest.raises(ckptd.Timeout):
        save.wait("buffered", 0)
    hold.lift()
    assert ckpt.restore(weights(0, 5)).step == 1
    assert not on_its_way(sidecar)


def test_a_short_outage_is_a_wait(serve_s3, proxy, aside):
    sidecar = serve_s3(*SMALL)
    ckpt, outage = sidecar.client(), proxy.outage()
    saving = aside(ckpt.save, 1, weights(1, 9))
    eventually(lambda: any(attempt["error"] for attempt in sidecar.get("/v1/status")["attempts"]))
    assert not saving.done()
    outage.lift()
    saving.result().wait()
    assert_same(ckpt.load(), weights(1, 9))


@pytest.mark.parametrize(("how", "timeout", "error"), [("refuse", 60, ckptd.Unavailable), ("outage", 3, ckptd.Timeout)])
def test_a_store_that_takes_nothing_fails_the_save_and_is_named(serve_s3, proxy, how, timeout, error):
    sidecar = serve_s3(*SMALL)
    fault = getattr(proxy, how)(PACKS)

    def failure():
        with pytest.raises(error) as caught:
            sidecar.client(timeout=timeout).save(1, weights(1, 9))
        # On a busy machine the sidecar may miss so short a timeout itself.
        return None if "did not answer within 3 s" in str(caught.value) else caught

    eventually(failure).match(r"step 1 .*straight to .*[45]03")
    fault.lift()
    ckpt = sidecar.client()
    assert ckpt.restore({}) is None
    assert ckpt.save(2, weights(2, 9)).wait().status == "durable"


@pytest.mark.parametrize("wipe", [False, True], ids=["same buffer", "new buffer"])
def test_a_sidecar_that_dies_while_save_blocks_costs_nothing(serve_s3, proxy, transport, aside, wipe):
    sidecar = serve_s3(*SMALL)
    ckpt, count = sidecar.client(transport=transport), iter(range(999))
    hold = proxy.inject(PACKS, when=lambda _: next(count) > 0)
    saving = aside(ckpt.save, 1, weights(1, 16))
    eventually(lambda: hold.fired)
    sidecar.restart(wipe=wipe)
    hold.lift()
    assert saving.result().wait().status == "durable"
    assert_same(ckpt.load(), weights(1, 16))


def test_a_sidecar_that_dies_before_the_index_costs_that_save_only(serve_s3, proxy):
    sidecar = serve_s3(*SMALL)
    ckpt = sidecar.client()
    ckpt.save(1, weights(1, 6)).wait()
    outage = proxy.outage(r"^PUT .*/data/(?!.*\.pack)")
    save = ckpt.save(2, weights(2, 6))
    eventually(lambda: outage.fired)
    sidecar.restart()
    outage.lift()
    with pytest.raises(ckptd.Unavailable, match="step 2 was lost"):
        save.wait()
    assert_same(ckpt.load(), weights(1, 6))
    assert ckpt.save(3, weights(3, 6)).wait().status == "durable"


@pytest.mark.parametrize("goes_on", [True, False], ids=["the job goes on", "the job is killed too"])
def test_once_buffered_it_is_read_and_survives_the_loss_of_the_buffer(serve_s3, proxy, job, goes_on):
    sidecar = serve_s3(*SMALL)
    ranks, outage = job([sidecar]), proxy.outage("^PUT .*/commits/")
    assert ranks.reach(1, "buffered")[0].status == "buffered"
    eventually(lambda: outage.fired)
    assert_same(sidecar.client().load(keys=["shared"])["shared"], weights(1, 4))
    if not goes_on:
        ranks.close()
    sidecar.restart(wipe=True)
    outage.lift()
    if goes_on:
        assert ranks(wait, 1)[0].status == "durable"
    assert job([sidecar])(restore) == [(1, "store")]


def test_a_trainer_that_dies_in_the_middle_leaves_no_checkpoint(serve_s3, proxy, job):
    sidecar = serve_s3(*SMALL, "--waits", "claim=50ms")
    ranks = job([sidecar], keep_last=1)
    ranks.reach(1)
    hold = proxy.hold(PACKS)
    ranks[0].send(save_large, 2)
    eventually(lambda: hold.fired)
    ranks.close()
    hold.lift()
    eventually(lambda: not on_its_way(sidecar))
    ranks = job([sidecar], keep_last=1)
    assert ranks(restore) == [(1, "store")]
    ranks.reach(3)
    ranks(close)
    assert cli_json("du", "run", "--store", sidecar.store, env=sidecar.env)["unused_bytes"] == 0


def save_and_die(me, step):
    save(me, step)
    die()


def test_a_drain_finishes_the_shard_of_a_trainer_that_died_after_its_save(serve_s3, proxy, job):
    sidecar = serve_s3(*SMALL)
    ranks, hold = job([sidecar]), proxy.hold(r"^PUT .*/data/(?!.*\.pack)")
    ranks[0].send(save_and_die, 1)
    assert ranks[0].process.wait(60) == -signal.SIGKILL
    eventually(lambda: hold.fired)
    sidecar.process.terminate()
    eventually(lambda: "draining" in sidecar.log)
    hold.lift()
    assert sidecar.process.wait(60) == 0
    assert [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store, env=sidecar.env)] == [1]


def test_a_job_that_was_started_twice_leaves_nothing_to_resume_from(serve):
    first, second = (serve(*SMALL).client() for _ in range(2))
    assert (first.restore({}), second.restore({})) == (None, None)
    first.save(1, weights(1, 6)).wait()
    with pytest.raises(ckptd.Fenced):
        second.save(1, weights(2, 6)).wait()
    serve().client().restore(state := weights(0, 6))
    assert_same(state, weights(1, 6))


def save_if_rank(me, rank, step):
    if me.rank == rank:
        save_large(me, step)
        me.last.wait("copied")


@pytest.mark.parametrize("restores", [True, False], ids=["known at once", "known one by one"])
def test_ranks_that_fit_alone_but_not_together_do_not_wait_for_each_other(serve, job, restores):
    sidecar = serve("--buffer-size", "12.5Mi", "--waits", "starved=50ms")
    ranks = job([sidecar] * 3)
    if restores:
        ranks(restore)
    for rank in (0, 1, 2):
        ranks(save_if_rank, rank, 1)
    ranks(read_back)
    assert tiers(sidecar) == ({"through": 3} if restores else {"memory": 1, "through": 2})


def save_uneven(me, step):
    return me.ckpt.save(step, weights(step, 0.2 if me.rank else 5)).checkpoint.step


def test_uneven_ranks_that_fit_together_go_to_memory(serve, job):
    """Rank 0 has far more than its equal part, as under DDP with a frozen base."""
    sidecar = serve("--buffer-size", "12Mi")
    ranks = job([sidecar] * 3)
    ranks(restore)
    for step in (1, 2, 3):
        for rank in ranks:
            rank(save_uneven, step)
    ranks(close)
    # In the first save, nothing was known of the others.
    assert tiers(sidecar) == {"through": 1, "memory": 8}
    assert "saves now wait" not in sidecar.log


def test_one_node_writes_through_beside_one_that_buffers_and_replicates(serve, job):
    small, large = serve("--buffer-size", "2Mi"), serve()
    ranks = job([large, small, small], replicas=1, persist_every=3600, keep_last=2)
    ranks(restore)
    for step in (1, 2, 3):
        ranks.reach(step, "buffered")
    assert [c.step for c in ranks(wait, 2)] == [2] * 3
    assert (tiers(small), tiers(large)) == ({"through": 6}, {"memory": 3})
    ranks(close)
    assert_sound(small)
    assert {step for step, _ in job([small.restart(wipe=True), small, serve()])(restore)} == {3}


def test_another_job_keeps_its_room(serve_s3, proxy, aside):
    sidecar = serve_s3("--buffer-size", "8Mi")
    large, small = sidecar.client("large"), sidecar.client("small")
    small.save(0, weights(0, 1)).wait()
    hold = proxy.hold("^PUT .*/large/data/")
    saving = aside(large.save, 1, weights(1, 12))
    eventually(lambda: hold.fired)
    for step in (1, 2, 3):
        small.save(step, weights(step, 1)).wait()
    hold.lift()
    assert saving.result().wait().status == "durable"


def test_with_overlap_only_the_optimizers_step_waits(serve_s3, proxy, transport, aside):
    sidecar, state = serve_s3("--buffer-size", "1Mi"), stepping.setup()
    ckpt = sidecar.client(overlap=True, transport=transport)
    state["large"] = large = torch.nn.Linear(1024, 1024)
    state["optimizer"].add_param_group({"params": large.parameters()})
    stepping.advance(state)
    expected, hold = stepping.values(state), proxy.hold(PACKS)
    save = ckpt.save(1, state)
    large.weight.grad = torch.ones(1024, 1024)
    state["ema"][0].weight.data.zero_()
    step = aside(state["optimizer"].step)
    eventually(lambda: hold.fired)
    assert not step.done()
    hold.lift()
    step.result()
    save.wait()
    for key in ("large", "model", "ema"):
        assert_same(dict(ckpt.load()[key]), dict(expected[key]))


def save_under_a_handler_that_saves(me, address):
    ckptd._checkpointer._SAVE_FIRST = 0
    with ckptd.Checkpointer("run", address=address, timeout=60) as ckpt:
        signal.signal(signal.SIGTERM, lambda *_: ckpt.save(2, weights(2, 9)))
        ckpt.save(1, weights(1, 9))
        ckpt.flush()
        return [(c.step, c.status) for c in ckpt.checkpoints()]


def test_a_signal_handler_that_saves_runs_after_the_save(serve_s3, proxy, cleanup):
    sidecar, trainer, hold = serve_s3(*SMALL), Remote(), proxy.hold(PACKS)
    cleanup.callback(trainer.kill)
    trainer.send(save_under_a_handler_that_saves, sidecar.address)
    eventually(lambda: hold.fired)
    os.kill(trainer.process.pid, signal.SIGTERM)
    threading.Timer(0.7, hold.lift).start()
    assert trainer.result() == [(1, "durable"), (2, "durable")]


def test_an_import_larger_than_the_buffer(embedded, serve, tmp_path):
    torch.save(weights(1, 9), tmp_path / "model.pt")
    store, env = embedded(), {"CKPTD_BUFFER_SIZE": "2Mi"}
    done = cli("import", "run", tmp_path / "model.pt", "--step", 5, "--store", store, env=env)
    assert done.returncode == 0, done.stderr
    assert_same(serve(store=store).client().load(5), weights(1, 9))


@pytest.mark.slow
def test_a_job_that_follows_the_advice_gets_a_new_embedded_sidecar_unless_that_is_in_use(embedded, monkeypatch, caplog):
    store = embedded()

    def status():
        return cli_json("status", "--store", store)

    monkeypatch.setenv("CKPTD_BUFFER_SIZE", "4Mi")
    with ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.save(1, weights(1, 9)).wait()
        monkeypatch.setenv("CKPTD_BUFFER_SIZE", "20Mi")
        ckptd.Checkpointer("run", store=store).get()
        assert "keeps its buffer and ignores CKPTD_BUFFER_SIZE=20Mi" in caplog.text
    eventually(lambda: not status()["attempts"] and not status()["runs"])
    with ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.restore(weights(0, 9))
        ckpt.save(2, weights(2, 9)).wait()
        assert status()["shards"] == {"memory": 1, "spill": 0, "through": 0}
