"""`should_save`: by the clock, on request, and before a stop."""

import contextlib
import datetime
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import ckptd
from support.cluster import Ranks, close, restore, save, wait
from support.processes import Dashboard, cli, cli_json, eventually
from support.states import weights


def until_due(ckpt, steps, **options):
    """The first step at which it is true."""
    return eventually(lambda: ckpt.should_save(step := next(steps), **options) and step)


def is_listening(sidecar, run="run"):
    """As the store has it."""
    return any(job["listens"] for job in jobs_of(sidecar, run))


def jobs_of(sidecar, run):
    runs = cli_json("ls", "--store", sidecar.store)
    return [one["last_job"] for one in runs if one["name"] == run and one["last_job"]]


def test_the_time_counts_from_the_last_save(ckpt, monkeypatch):
    now = [1000.0]
    for module in (ckptd._timing, ckptd._writer):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0])}))

    def after(seconds, step, every="20m"):
        now[0] += seconds
        return ckpt.should_save(step, every=every)

    assert [after(0, 1), after(1199, 2), after(1, 3), after(1, 4)] == [False, False, True, False]
    now[0] += 1000
    ckpt.save(4, {})
    assert [after(1199, 5), after(1, 6, datetime.timedelta(minutes=20)), after(10**6, 7, None)] == [False, True, False]
    assert [after(0, 8, 0), after(0, 9, 0)] == [True, True]


@pytest.mark.parametrize("every", [-1, True, "soon", float("nan"), [20]])
def test_a_bad_interval_is_named(ckpt, every):
    with pytest.raises(ValueError, match="every"):
        ckpt.should_save(1, every=every)


def test_it_does_not_lift_the_guard_against_burying_checkpoints(connect):
    connect().save(1, {}).wait()
    ckpt = connect()
    assert ckpt.should_save(1, every=0)
    with pytest.raises(ckptd.RunExists):
        ckpt.save(1, {})


def signal_between_the_two_calls(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        said = [ckpt.should_save(1)]
        signal.raise_signal(signal.SIGTERM)
        return [*said, ckpt.should_stop(1), ckpt.should_save(2), ckpt.should_stop(2), ckpt.should_save(3)]


def test_a_job_never_stops_at_a_step_that_it_was_told_not_to_save(shared_sidecar, run, launch):
    assert launch(signal_between_the_two_calls, shared_sidecar.address, run).results() == [[False] * 2 + [True] * 3]


def test_it_works_outside_the_main_thread(ckpt):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(until_due, ckpt, itertools.count(1), every=0.01).result()
        with pytest.raises(ckptd.CkptdError, match="main thread"):
            pool.submit(ckpt.should_stop, 10**6).result()


def train_amid_collectives(address, run):
    """It goes back once, and a rank signals itself after twenty saves."""
    saved, step = [], 1000
    with ckptd.Checkpointer(run, address=address, persist_every="1h") as ckpt:
        ckpt.restore({})
        while True:
            dist.all_reduce(torch.ones(1))
            if ckpt.should_save(step := step + 1, every=0.02 * (1 + dist.get_rank())):
                ckpt.save(step, weights(step, 0.01))
                saved.append(step)
                if len(saved) == 10:
                    step = ckpt.restore({}, saved[0]).step
                if len(saved) == 20 and dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
            if ckpt.should_stop(step):
                return saved, step


def test_all_ranks_save_the_same_steps_and_the_one_that_they_stop_at(shared_sidecar, run, launch, ckpt):
    (saved, last), *others = launch(train_amid_collectives, shared_sidecar.address, run, ranks=3).results()
    assert others == [[saved, last]] * 2
    assert len(saved) > 20 and saved[-1] == last == ckpt.get().step


def ask(me, step, **options):
    return me.ckpt.should_save(step, **options)


def has_heard_of_the_close(me):
    return not any(thread.name == "ckptd-cues" for thread in threading.enumerate())


def test_a_rank_that_has_closed_holds_no_other_up(serve, cleanup):
    ranks = cleanup.enter_context(contextlib.closing(Ranks([serve()] * 2)))
    assert ranks(ask, 1) == [False] * 2
    assert not ranks[1](ask, 3)
    ranks[1](close)
    assert not ranks[0](ask, 2, every=0.001)
    eventually(lambda: ranks[0](has_heard_of_the_close))
    assert not ranks[0](ask, 3, every=0.001)


def post(server, query="", **options):
    return server.request("POST", f"/v1/runs/run/save{query}", headers={"Authorization": "Bearer all"}, **options)


class TestOnRequest:
    @pytest.fixture(autouse=True)
    def _with_token(self, _own_environment):
        os.environ["CKPTD_TOKEN"] = "all"

    def test_two_nodes_answer_from_the_store_alone_and_flush_it(self, serve, cleanup):
        nodes, steps = [serve(), serve()], itertools.count(2)
        ranks = cleanup.enter_context(contextlib.closing(Ranks(nodes, persist_every="1h", keep_last=1)))
        ranks(restore)
        ranks.reach(1)
        assert ranks(ask, 1) == [False] * 2
        eventually(lambda: is_listening(nodes[0]))
        # The request outlasts the sidecar that was to pass it on.
        nodes[0].restart()
        eventually(lambda: is_listening(nodes[0]))
        answered = []
        with ThreadPoolExecutor(1) as pool:
            for tag in (["--tag", "before upgrade"], []):
                asking = pool.submit(cli_json, "save", "run", "--wait", *tag, "--store", nodes[0].store)
                step, due = eventually(lambda: any(due := ranks(ask, step := next(steps))) and (step, due))
                assert due == [True] * 2
                ranks(save, step)
                # Which would supersede it, if it were not to be flushed.
                ranks.reach(next(steps), "buffered")
                answered.append(found := asking.result()["checkpoint"])
                assert (found["step"], found["status"], found["tags"]) == (step, "durable", tag[1:])
                assert ranks(wait, step)[0].id == found["id"]
        assert ranks(ask, next(steps)) == [False] * 2
        ranks(close)
        assert nodes[0].client().get("before upgrade").id == answered[0]["id"]
        assert not list(nodes[0].run_folder("run").glob("jobs/*request*"))

    def test_a_new_run_answers_rest_and_a_dashboard_with_its_first_save(self, serve, cleanup):
        sidecar, steps = serve(), itertools.count(1)
        dashboard = cleanup.enter_context(contextlib.closing(Dashboard(sidecar.store))).start()
        (ckpt := sidecar.client()).should_save(0)
        eventually(lambda: is_listening(sidecar))
        with ThreadPoolExecutor(1) as pool:
            for server, body in ((sidecar, {"tag": "one"}), (dashboard, None)):
                asking = pool.submit(post, server, "?wait=true", json=body)
                saved = ckpt.save(until_due(ckpt, steps), {}, tags=["own"]).wait()
                assert asking.result().json()["checkpoint"]["id"] == saved.id
        assert ckpt.get("one").step < ckpt.get("own").step
        for body in ({"tag": "latest"}, {"tag": "a/b"}, {"tag": 3}):
            assert post(sidecar, json=body).status_code == 400
        late = post(sidecar, "?wait=true&timeout=0")
        assert (late.status_code, "The request stands" in late.text) == (504, True)
        assert until_due(ckpt, steps)

    def test_it_says_when_no_job_is_listening(self, serve):
        sidecar = serve()

        def refusal(*flags, status=1):
            done = cli("save", "run", *flags, "--store", sidecar.store)
            assert done.returncode == status
            return done.stderr

        (ckpt := sidecar.client()).save(1, {}).wait()
        eventually(lambda: jobs_of(sidecar, "run"))
        assert "no job of run 'run' is listening" in (said := refusal("--wait")) and "should_save()" in said
        assert post(sidecar).json()["error"] == "unanswered"
        assert "takes one --tag" in refusal("--tag", "a", "--tag", "b", status=2)
        assert "Add --wait" in refusal("--timeout", "1m", status=2)
        ckpt.should_save(2)
        eventually(lambda: is_listening(sidecar))
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(refusal, "--wait", "--tag", "late")
            eventually(lambda: list(sidecar.run_folder("run").glob("jobs/*request*")))
            ckpt.close()
            assert "has ended (closed) without answering" in asking.result()
        assert "its last job is: closed" in refusal()
        # The next job is not the one that was asked.
        (later := sidecar.client()).restore({})
        later.should_save(2)
        eventually(lambda: is_listening(sidecar))
        assert cli("save", "run", "--tag", "new", "--store", sidecar.store).returncode == 0
        assert later.save(until_due(later, itertools.count(3)), {}).wait().tags == ("new",)
