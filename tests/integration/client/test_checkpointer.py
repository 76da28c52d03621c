"""The Checkpointer's own behaviour: refs, tags, lineage, and bad arguments."""

import math
import pickle
import threading
import unicodedata

import numpy as np
import psutil
import pytest
import torch

import ckptd
from ckptd._checkpointer import session_of
from support.processes import free_port
from support.states import assert_same, weights


def test_a_new_run(ckpt):
    state = {"n": 1}
    assert ckpt.restore(state) is None
    assert state == {"n": 1}
    assert ckpt.checkpoints() == []
    for ask in (ckpt.get, ckpt.load, lambda: ckpt.restore(state, 5), lambda: ckpt.restore(state, "tag")):
        with pytest.raises(ckptd.NotFound, match="has no checkpoints"):
            ask()


@pytest.mark.usefixtures("transport")
def test_a_save_goes_through_its_stages(ckpt):
    metrics = {"loss": torch.tensor(0.5, requires_grad=True), "n": np.int64(3), "val/acc": math.nan}
    save = ckpt.save(np.int64(10), weights(1), metrics=metrics, tags=["b", "a"])
    assert save.wait("copied").step == 10
    assert save.wait("buffered").status in ("buffered", "durable")
    done = save.wait()
    assert (done.status, done.tags, done.world_size, done.source) == ("durable", ("a", "b"), 1, None)
    assert done.stored_bytes > done.nbytes > 2**20
    assert repr(done.metrics) == "{'loss': 0.5, 'n': 3.0, 'val/acc': nan}"
    assert repr(ckpt.get()) == repr(done)


def test_refs(ckpt):
    first = ckpt.save(1, {"n": "first"}, tags="moving").wait()
    ckpt.save(2, {"n": "second"}, tags=["moving", "<b>é & [x]"])
    ckpt.save(2, {"n": "again"})
    ckpt.flush()
    refs = {"latest": "again", " Latest ": "again", 2: "again", "002": "again", first: "first", first.id: "first"}
    refs |= {"moving": "second", unicodedata.normalize("NFD", "<b>é & [x]"): "second"}
    assert {ref: ckpt.load(ref)["n"] for ref in refs} == refs
    assert [(c.step, c.tags) for c in ckpt.checkpoints()] == [(1, ()), (2, ("<b>é & [x]", "moving")), (2, ())]
    with pytest.raises(ckptd.NotFound, match=r"no checkpoint at step 3\. Its steps: 2 and 1"):
        ckpt.get(3)
    with pytest.raises(ckptd.NotFound, match=r"no tag 'movin'.*moving"):
        ckpt.get("movin")
    with pytest.raises(ValueError, match="use 'latest'"):
        ckpt.get(-1)


def test_latest_follows_the_line_and_not_the_highest_step(connect):
    first = connect()
    abandoned = [first.save(step, {"n": step}).wait() for step in (100, 200, 300)][-1]
    second = connect()
    second.restore({}, 100)
    assert second.get().step == 300, "a restore alone changes nothing"
    second.save(150, {"n": 150}).wait()
    reader = connect()
    assert (reader.load(), reader.load(100), reader.load(abandoned)) == ({"n": 150}, {"n": 100}, {"n": 300})
    with pytest.raises(ckptd.NotFound, match=f"not on its current line. Use the id {abandoned.id}"):
        reader.get(300)
    with pytest.raises(ckptd.Fenced, match="newer attempt"):
        first.save(400, {"n": 400})
    assert reader.get().step == 150


def test_a_script_that_forgets_restore_is_stopped(connect):
    connect().save(10, {"n": 1}).wait()
    forgetful = connect()
    forgetful.prepare({"n": 0})
    for _ in range(2):
        with pytest.raises(ckptd.RunExists, match=r"Call restore\(state\)"):
            forgetful.save(1, {"n": 0})
    assert forgetful.get().step == 10
    forgetful.save(11, forgetful.load()).wait()
    assert (forgetful.get().step, forgetful.get(10).step) == (11, 10)


def test_steps_may_not_go_back(connect):
    first = connect()
    first.save(10, {})
    with pytest.raises(ValueError, match=r"step 9 is lower than the last one, 10.*restore"):
        first.save(9, {})
    first.flush()
    second = connect()
    second.restore({})
    with pytest.raises(ValueError, match="lower than the last one"):
        second.save(1, {})


def test_names_cannot_escape_their_prefix(ckpt):
    for name in ("../other", "a/b", "/etc", "..", ".", "", " ", "a\\b", "a\nb", "a\0", "x" * 201, None):
        with pytest.raises(ValueError, match="run name"):
            ckptd.Checkpointer(name)
        with pytest.raises(ValueError, match="tag"):
            ckpt.save(1, {}, tags=[name])
    assert ckpt.save(1, {}).wait() == ckpt.get()


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda c: c.save(1, {}, tags=["latest"]), ValueError, "reserved"),
        (lambda c: c.save(1, {}, tags=["100"]), ValueError, "would read as a step"),
        (lambda c: c.save(1, {}, metrics={"loss": "low"}), ValueError, "'loss' must be one number"),
        (lambda c: c.save(1, {}, metrics={"loss": torch.ones(2)}), ValueError, "'loss' must be one number"),
        (lambda c: c.save(1, {}, metrics=0.5), TypeError, "metrics must be a dict"),
        (lambda c: c.save({}, 1), TypeError, r"save\(step, state\)"),
        (lambda c: c.save(1.5, {}), TypeError, "must be an integer"),
        (lambda c: c.save(-1, {}), ValueError, "must be from 0"),
        (lambda c: c.save(1, torch.nn.Linear(1, 1)), TypeError, "must be a dict, such as"),
        (lambda c: c.save(1, {}).wait("done"), ValueError, "until must be"),
        (lambda c: c.restore({}, None), TypeError, "a ref is"),
        (lambda c: c.restore({}, "../x"), ValueError, "slash"),
        (lambda c: c.flush(timeout="1m"), ValueError, "number of seconds"),
    ],
)
def test_bad_arguments_cost_no_checkpoint(connect, call, error, complaint):
    ckpt = connect()
    ckpt.save(1, weights(1))
    with pytest.raises(error, match=complaint):
        call(ckpt)
    ckpt.save(2, weights(2)).wait()
    assert {checkpoint.status for checkpoint in ckpt.checkpoints()} == {"durable"}
    assert_same(ckpt.load(), weights(2))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"store": "r2://bucket"}, "AWS_ENDPOINT_URL"),
        ({"store": "s3://"}, "no valid bucket"),
        ({"address": "sidecar"}, "HOST:PORT"),
        ({"address": "unix:/" + "x" * 200}, "longer than 107 bytes"),
        ({"transport": "tcp"}, "'auto', 'shm' or 'stream'"),
        ({"timeout": 0}, "timeout"),
        ({"process_group": "world"}, "process_group"),
    ],
)
def test_bad_settings_are_refused_at_once(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        ckptd.Checkpointer("run", **options)


def test_a_dead_address(tmp_path):
    for address in (f"127.0.0.1:{free_port()}", "unix:/dev/shm/no-such-sidecar.sock"):
        with ckptd.Checkpointer("run", address=address, timeout=0.5) as ckpt:
            with pytest.raises(ckptd.Unavailable, match=f"no sidecar answers at {address}.*ckptd serve"):
                ckpt.restore({})
            with pytest.raises(ckptd.Unavailable):
                ckpt.save(1, {})


def test_the_store_must_be_the_sidecars(shared_sidecar, connect, tmp_path):
    assert connect(store=f"file://{shared_sidecar.store}/").checkpoints() == []
    with pytest.raises(ValueError, match=f"serves {shared_sidecar.store}, not {tmp_path}"):
        connect(store=tmp_path).restore({})


def test_the_address_may_come_from_the_environment(shared_sidecar, run, monkeypatch):
    monkeypatch.setenv("CKPTD_ADDRESS", shared_sidecar.address.removeprefix("unix:"))
    with ckptd.Checkpointer(run + "/") as ckpt:
        ckpt.save(1, {})
    assert shared_sidecar.get(f"/v1/runs/{run}")["latest_durable"]["step"] == 1


def test_a_world_size_without_a_process_group(connect, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ckptd.CkptdError, match=r'init_process_group.*process_group="local"'):
        connect().save(1, {})
    assert connect(process_group="local").save(1, {}).wait().world_size == 1


def test_pickling_carries_the_settings_only(ckpt):
    ckpt.save(1, {"n": 1}).wait()
    with pickle.loads(pickle.dumps(ckpt)) as twin:
        assert twin.load() == {"n": 1}
    assert ckpt.save(2, {}).wait().step == 2


def test_a_second_close_waits_for_the_first(ckpt):
    ckpt.save(1, {})
    second, closers = threading.Thread(target=ckpt.close), set()

    def meanwhile(_):
        if not closers:
            closers.add(threading.current_thread())
            second.start()
            second.join(0.3)
        closers.add(threading.current_thread())

    session_of(ckpt).add_look(meanwhile)
    ckpt.close()
    second.join()
    assert closers == {threading.current_thread()}


def test_close_is_final_and_may_repeat(ckpt):
    save = ckpt.save(1, {})
    ckpt.close()
    ckpt.close()
    assert save.wait().status == "durable"
    with pytest.raises(ckptd.CkptdError, match="closed"):
        ckpt.save(2, {})


def test_an_error_in_the_with_block_still_flushes(connect):
    with pytest.raises(ZeroDivisionError), connect() as ckpt:
        ckpt.save(1, weights(1))
        raise ZeroDivisionError
    assert connect().get().status == "durable"


def cycle(address, run):
    with ckptd.Checkpointer(run, address=address, keep_last=2) as ckpt:
        for step in range(40):
            ckpt.save(step, {}).wait()
            ckpt.restore({})
        return threading.active_count(), psutil.Process().num_fds()


@pytest.mark.slow
def test_cycles_of_saving_and_restoring_leak_nothing(serve, launch, fast_folder, run):
    ((threads, files),) = launch(cycle, serve(store=fast_folder).address, run).results()
    assert threads < 15 and files < 40
