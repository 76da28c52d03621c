"""An unexpected error in any task or thread is shown, and the work goes on."""

import re
import subprocess

import pytest

import ckptd
from ckptd._saving.tracker import Tracker
from ckptd._transports.shm import SharedMemory
from support.processes import cli, eventually
from support.states import assert_same, weights


def test_a_buffer_that_cannot_be_changed_during_a_commit_does_not_end_the_flushing(serve_s3, proxy, cleanup):
    sidecar = serve_s3()
    ckpt, hold = sidecar.client(), proxy.hold("^PUT .*/commits/")
    save = ckpt.save(1, weights(1))
    eventually(lambda: hold.fired)
    if subprocess.run(["chattr", "+i", sidecar.buffer], capture_output=True, check=False).returncode:
        pytest.skip("needs chattr, root, and a tmpfs that has its flags")
    cleanup.callback(subprocess.run, ["chattr", "-i", sidecar.buffer], check=True)
    sidecar.expect_traceback("PermissionError")
    hold.lift()
    assert save.wait().status == "durable"
    shown = r"warning +marking a slot as settled for run 'run' has failed 1 time, last with PermissionError"
    assert re.search(shown, cli("status", "--address", sidecar.address).stdout)
    assert "ckptd_task_failures_total 1.0" in sidecar.request("GET", "/metrics").text

    subprocess.run(["chattr", "-i", sidecar.buffer], check=True)
    ckpt.save(2, weights(2)).wait()
    for step in (1, 2):
        assert_same(sidecar.restart(wipe=step == 2).client().load(step), weights(step))


@pytest.mark.parametrize(
    ("owner", "method", "doing"), [(Tracker, "hear", "watching the saves"), (SharedMemory, "release", "sending a save")]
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
        patch.setattr(Tracker, "hear", lambda *_: 1 / 0)
        save = ckpt.save(1, {})

        def is_named():
            with pytest.raises(ckptd.Timeout) as caught:
                save.wait(timeout=0)
            return "watching the saves failed with ZeroDivisionError" in str(caught.value)

        eventually(is_named)
    assert save.wait().status == "durable"
