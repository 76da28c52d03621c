"""SIGKILL and SIGTERM, of the trainer and of the sidecar."""

import multiprocessing
import re
import signal
import threading
import time

import pytest

import ckptd
from ckptd._saving.tracker import Tracker
from ckptd._transports.base import Transport
from support.processes import cli_json, die, eventually, flip
from support.states import AtCopy, assert_same, snapshot, train, training, weights


def train_and_die(address, transport):
    ckpt = ckptd.Checkpointer("run", address=address, transport=transport)
    state = training() | {"rng": ckptd.RNG()}
    for step in range(1, 4):
        train(state)
        save = ckpt.save(step, state)
    save.wait("buffered")
    die()


@pytest.mark.parametrize(("sidecar_dies", "transport"), [(False, "stream"), (True, "shm")], ids=["trainer", "both"])
def test_a_buffered_save_survives_sigkill(serve_s3, proxy, launch, transport, sidecar_dies):
    sidecar = serve_s3()
    hold = proxy.hold()
    assert launch(train_and_die, sidecar.address, transport).wait() == -signal.SIGKILL
    if sidecar_dies:
        sidecar.restart()
    eventually(lambda: 'ckptd_run_connected_ranks{run="run"} 0' in sidecar.request("GET", "/metrics").text)
    expected = training()
    train(expected, 6)

    def resume(source):
        state = training(1) | {"rng": ckptd.RNG()}
        found = sidecar.client(transport=transport).restore(state)
        assert (found.step, found.source) == (3, source)
        train(state, 3)
        assert_same(snapshot(state), snapshot(expected))

    resume("memory")
    hold.lift()
    eventually(lambda: not sidecar.get("/v1/status")["queue"])
    assert [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store, env=proxy.env)] == [1, 2, 3]
    sidecar.restart(wipe=True)
    resume("store")


def test_the_client_carries_on_after_the_sidecar_is_killed(serve_s3, proxy, transport):
    sidecar = serve_s3()
    ckpt = sidecar.client(transport=transport)
    hold = proxy.hold()
    saves = [ckpt.save(1, weights(1))]
    saves[0].wait("buffered")
    eventually(lambda: hold.fired)
    sidecar.kill()
    hold.lift()
    restart = threading.Timer(0.3, sidecar.start)
    restart.start()
    saves.append(ckpt.save(2, weights(2)))
    restart.join()
    for step, save in enumerate(saves, 1):
        assert_same(ckpt.load(save.wait()), weights(step))


@pytest.mark.slow
@pytest.mark.parametrize("wipe", [False, True], ids=["buffer kept", "buffer lost"])
def test_a_save_that_is_copied_but_not_sealed_outlives_the_sidecar(serve, transport, wipe):
    sidecar = serve()
    ckpt = sidecar.client(transport=transport)
    with AtCopy(lambda: sidecar.kill(wipe=wipe)):
        save = ckpt.save(1, weights(1, 9))
    assert sidecar.process.poll() == -signal.SIGKILL
    sidecar.start()
    assert save.wait().status == "durable"
    assert_same(ckpt.load(), weights(1, 9))


def test_a_seal_whose_answer_was_lost_is_repeated_after_another_sidecar_has_flushed_it(serve, monkeypatch):
    sidecar = serve()
    ckpt, deliver, go_on = sidecar.client(), Transport.deliver, threading.Event()

    def deliver_twice(self, reservation, seal):
        reply = deliver(self, reservation, seal)
        go_on.wait()
        self._sidecar.call(lambda stub, options: stub.Seal(seal, **options))
        return reply

    monkeypatch.setattr(Transport, "deliver", deliver_twice)
    with monkeypatch.context() as deaf:
        deaf.setattr(Tracker, "_advance", lambda *_, **__: None)
        save = ckpt.save(1, weights(1))
        eventually(lambda: list(sidecar.buffer.glob("*.durable")))
        sidecar.restart()
        eventually(lambda: any(a["connected_ranks"] for a in sidecar.get("/v1/status")["attempts"]))
    go_on.set()
    assert save.wait().status == "durable"


def test_kills_at_arbitrary_moments_lose_nothing(serve, transport):
    sidecar = serve("--buffer-size", "40Mi")
    ckpt = sidecar.client(transport=transport)
    saves = [ckpt.save(0, weights(0, 8))]

    def harass():
        for pause in (0.01, 0.05, 0.11, 0.2):
            time.sleep(pause)
            sidecar.restart()

    killer = threading.Thread(target=harass)
    killer.start()
    while killer.is_alive():
        saves.append(ckpt.save(len(saves), weights(len(saves), 8)))
    ckpt.flush()
    sidecar.restart(wipe=True)
    for step, save in enumerate(saves):
        assert_same(ckpt.load(save.wait()), weights(step, 8))


@pytest.mark.slow
def test_a_sidecar_that_stays_away_is_an_error(serve):
    sidecar = serve()
    ckpt = sidecar.client(timeout=2)
    ckpt.save(1, weights(1)).wait(timeout=60)
    sidecar.kill()
    with pytest.raises(ckptd.Unavailable, match="went away, and was not back after 2 s"):
        ckpt.save(2, weights(2))
    sidecar.start()
    # Older versions of gRPC try again only every few seconds.
    eventually(lambda: sidecar.get("/v1/status")["attempts"])
    assert ckpt.save(3, weights(3)).wait(timeout=60).step == 3


class KillsOnLoad:
    def __init__(self, sidecar):
        self.sidecar = sidecar

    def state_dict(self):
        return {}

    def load_state_dict(self, saved):
        self.sidecar.kill()


@pytest.mark.slow
def test_a_sidecar_that_stays_away_from_the_end_of_a_restore_is_unavailable(serve):
    sidecar = serve()
    state = {"killer": KillsOnLoad(sidecar)}
    with sidecar.client() as ckpt:
        ckpt.save(1, state)
    with pytest.raises(ckptd.Unavailable, match="did not answer in 10 s"):
        sidecar.client(timeout=10).restore(state)


def test_a_sidecar_that_is_away_at_the_end_of_a_restore_has_the_whole_timeout(serve, monkeypatch):
    sidecar, note_silence, silences = serve(), Tracker.note_silence, []

    def start_again(tracker, cause):
        note_silence(tracker, cause)
        silences.append(cause)
        if len(silences) == 1:
            sidecar.start()

    with sidecar.client() as ckpt:
        ckpt.save(1, {"killer": KillsOnLoad(sidecar)})
    monkeypatch.setattr(Tracker, "note_silence", start_again)
    with sidecar.client() as ckpt:
        assert ckpt.restore({"killer": KillsOnLoad(sidecar)}).step == 1
        assert ckpt.save(2, weights(2)).wait().status == "durable"
    assert isinstance(silences[0], ckptd.Unavailable)


def test_damage_to_both_copies_of_a_seal_record_is_announced(serve_s3, proxy, caplog):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    hold = proxy.hold()
    ckpt.save(2, weights(2)).wait("buffered")
    eventually(lambda: hold.fired)
    sidecar.kill()
    hold.lift()
    for suffix in ("sealed", "copy"):
        flip(next(sidecar.buffer.glob(f"*.{suffix}")))
    assert sidecar.start().client().restore({}).step == 1
    assert "a buffered shard was lost" in caplog.text


def queue_three(address):
    ckpt = ckptd.Checkpointer("run", address=address)
    for step in (1, 2, 3):
        ckpt.save(step, weights(step)).wait("buffered")
    die()


def test_the_drain_flushes_the_newest_first_and_lists_what_is_left(serve_s3, proxy, launch):
    sidecar = serve_s3()
    outage = proxy.outage()
    assert launch(queue_three, sidecar.address).wait() == -signal.SIGKILL
    stuck = proxy.hold("^PUT .*/data/.*-000000000001-")
    sidecar.process.terminate()
    eventually(lambda: sidecar.request("GET", "/readyz").status_code == 503)
    outage.lift()
    eventually(lambda: "step 2 is durable" in sidecar.log and stuck.fired)
    sidecar.process.send_signal(signal.SIGINT)
    assert sidecar.process.wait() == 1
    assert re.findall(r"step (\d) is durable", sidecar.log) == ["3", "2"]
    assert "not durable: run 'run' step 1." in sidecar.log

    sidecar.flags = "--drain-timeout", "100ms"
    sidecar.start().process.terminate()
    assert sidecar.process.wait() == 1
    assert "not durable: run 'run' step 1." in sidecar.log
    stuck.lift()

    sidecar.flags = ()
    sidecar.start().process.terminate()
    assert sidecar.process.wait() == 0
    assert [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store, env=proxy.env)] == [1, 2, 3]
    assert list(sidecar.buffer.iterdir()) == []


def test_a_draining_sidecar_takes_its_trainers_last_save(serve):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ckpt.save(1, weights(1)).wait()
        sidecar.process.terminate()
        eventually(lambda: sidecar.get("/v1/status")["state"] == "draining")
        ckpt.save(2, weights(2))
    assert sidecar.process.wait() == 0
    assert cli_json("show", "run", "--store", sidecar.store)["step"] == 2


def just_end(address, transport):
    ckptd.Checkpointer("run", address=address, transport=transport).save(1, weights(1, 20))


def end_in_a_forked_child(address, transport):
    child = multiprocessing.get_context("fork").Process(target=just_end, args=(address, transport))
    child.start()
    child.join()
    raise SystemExit(child.exitcode)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "transport"), [(just_end, "stream"), (end_in_a_forked_child, "shm")])
def test_a_script_that_just_ends_is_flushed(serve, launch, transport, script):
    sidecar = serve()
    job = launch(script, sidecar.address, transport, fresh=script is just_end)
    said = f"ckptd: saving step 1 of run 'run', like all later ones, to the folder {sidecar.store}\n"
    assert (job.wait(), job.output) == (0, said)
    sidecar.restart(wipe=True)
    assert_same(sidecar.client().load(), weights(1, 20))


@pytest.mark.parametrize("script", [pytest.param(just_end, marks=pytest.mark.slow), end_in_a_forked_child])
def test_a_script_whose_only_save_fails_exits_non_zero(serve_s3, proxy, launch, script):
    fault = proxy.refuse("^PUT")
    job = launch(script, serve_s3().address, "auto", fresh=script is just_end)
    assert job.wait() == 1
    assert re.search(r"ckptd.Unavailable: step 1 is buffered, but not durable: .*403 AccessDenied", job.output)
    fault.lift()


def test_a_refusing_store_reaches_the_handle_the_next_save_and_rest(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    fault = proxy.refuse("^PUT")
    with pytest.raises(ckptd.Unavailable, match="403"):
        ckpt.save(1, weights(1)).wait()
    with pytest.raises(ckptd.Unavailable, match=r"403.*This call did take step 2"):
        ckpt.save(2, weights(2))
    with pytest.raises(ckptd.Unavailable, match="403"):
        ckpt.flush()
    status = sidecar.get("/v1/status")
    assert (status["store"]["healthy"], status["at_risk"]["checkpoints"]) == (False, 2)
    assert "403" in status["store"]["error"]
    fault.lift()
    ckpt.flush()
    assert [(c.step, c.status) for c in ckpt.checkpoints()] == [(1, "durable"), (2, "durable")]
    assert sidecar.get("/v1/status")["store"]["healthy"]
