"""An unexpected error in any task or thread is shown, and the work goes on."""

import contextlib
import re
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ckptd
from ckptd._ranks.discovery import PeerDiscovery
from ckptd._saving.tracker import Tracker
from ckptd._transports.shm import SharedMemory
from ckptd_proto import wire
from support.processes import cli, eventually
from support.states import AtCopy, assert_same, weights


def freeze(sidecar, cleanup):
    if subprocess.run(["chattr", "+i", sidecar.buffer], capture_output=True, check=False).returncode:
        pytest.skip("needs chattr, root, and a tmpfs that has its flags")
    cleanup.callback(thaw, sidecar)


def thaw(sidecar):
    subprocess.run(["chattr", "-i", sidecar.buffer], check=True)


def test_a_buffer_that_cannot_be_changed_during_a_commit_does_not_end_the_flushing(serve_s3, proxy, cleanup):
    sidecar = serve_s3()
    ckpt, hold = sidecar.client(), proxy.hold("^PUT .*/commits/")
    save = ckpt.save(1, weights(1))
    eventually(lambda: hold.fired)
    freeze(sidecar, cleanup)
    sidecar.expect_traceback("PermissionError")
    hold.lift()
    assert save.wait().status == "durable"
    shown = r"warning +marking a slot as settled for run 'run' has failed 1 time, last with PermissionError"
    assert re.search(shown, cli("status", "--address", sidecar.address).stdout)
    assert "ckptd_task_failures_total 1.0" in sidecar.request("GET", "/metrics").text

    thaw(sidecar)
    ckpt.save(2, weights(2)).wait()
    for step in (1, 2):
        assert_same(sidecar.restart(wipe=step == 2).client().load(step), weights(step))


@pytest.mark.parametrize(
    ("owner", "method", "doing"),
    [(Tracker, "_advance", "watching the saves"), (SharedMemory, "release", "ckptd-sender")],
)
def test_the_clients_threads_outlast_an_error(connect, monkeypatch, caplog, owner, method, doing):
    ckpt, real, errors = connect(transport="shm"), getattr(owner, method), [KeyError("injected")]
    ckpt.restore({})

    def fail_once(*arguments):
        if errors and owner is Tracker:
            raise errors.pop()
        real(*arguments)
        if errors:
            raise errors.pop()

    monkeypatch.setattr(owner, method, fail_once)
    for step in (1, 2):
        assert ckpt.save(step, weights(step)).wait().status == "durable"
    assert not errors
    assert f"{doing} failed with KeyError('injected')" in caplog.text


def test_an_error_in_a_thread_names_itself_to_whoever_waits(connect, monkeypatch):
    ckpt = connect()
    ckpt.restore({})
    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "_advance", lambda *_: 1 / 0)
        save = ckpt.save(1, {})

        def is_named():
            with pytest.raises(ckptd.Timeout) as caught:
                save.wait(timeout=0)
            return "watching the saves failed with ZeroDivisionError" in str(caught.value)

        eventually(is_named)
    assert save.wait().status == "durable"


@pytest.mark.parametrize("moment", ["reserving", "sealing"])
def test_a_save_waits_for_an_error_of_the_buffer_to_pass(serve, cleanup, moment):
    def thaw_once_felt():
        eventually(lambda: "A save waits for that to pass" in sidecar.log)
        thaw(sidecar)

    sidecar = serve()
    ckpt, pool = sidecar.client(), cleanup.enter_context(ThreadPoolExecutor())
    with (
        AtCopy(lambda: freeze(sidecar, cleanup))
        if moment == "sealing"
        else contextlib.nullcontext(freeze(sidecar, cleanup))
    ):
        thawed = pool.submit(thaw_once_felt)
        save = ckpt.save(1, weights(1))
    assert save.wait().status == "durable"
    thawed.result()


def test_an_error_of_the_buffer_that_stays_fails_the_save_by_name(serve, cleanup):
    sidecar = serve("--waits", "buffer_error=0.1s")
    freeze(sidecar, cleanup)
    with pytest.raises(ckptd.BufferFull, match=f"{sidecar.buffer}: Operation not permitted"):
        sidecar.client().save(1, weights(1))


def test_a_flush_outlasts_running_out_of_files(serve, tmp_path):
    sidecar = serve()
    ckpt, process = sidecar.client(persist_every=3600), psutil.Process(sidecar.process.pid)
    ckpt.save(1, weights(1)).wait()
    save, limits = ckpt.save(2, weights(2)), process.rlimit(resource.RLIMIT_NOFILE)
    save.wait("buffered")
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with pytest.raises(ckptd.Timeout):
        save.wait(timeout=0)
    eventually(lambda: "Too many open files" in sidecar.log)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert save.wait().status == "durable"
    assert_same(sidecar.restart(wipe=True).client().load(), weights(2))


def test_a_stream_that_is_garbled_on_its_way_is_sent_again(connect, monkeypatch):
    frame, garbled = wire.frame, []

    def garble_once(field, data):
        if not garbled:
            garbled.append(data := bytes([data[0] ^ 1]) + bytes(data[1:]))
        return frame(field, data)

    monkeypatch.setattr(wire, "frame", garble_once)
    (ckpt := connect(transport="stream")).save(1, weights(1)).wait()
    assert garbled
    assert_same(ckpt.load(), weights(1))


def find_the_others_at_the_second_try(address, run):
    errors = [OSError("injected")]
    for name in ("_gather", "_check_in"):

        def fail_once(*arguments, real=getattr(PeerDiscovery, name)):  # noqa: B008
            if errors:
                raise errors.pop()
            real(*arguments)

        setattr(PeerDiscovery, name, fail_once)
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.restore({})
        return ckpt.save(1, {}).wait().world_size, errors


def test_the_ranks_find_each_other_after_an_error(shared_sidecar, run, launch):
    assert launch(find_the_others_at_the_second_try, shared_sidecar.address, run, ranks=2).results() == [[2, []]] * 2
