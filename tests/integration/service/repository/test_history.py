"""Tags, late metrics, `best`, rollbacks and starting over."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptd
from support.processes import cli, cli_json, die, eventually
from support.states import assert_same, weights

TOKEN = {"Authorization": "Bearer secret"}


def steps(ckpt):
    return [checkpoint.step for checkpoint in ckpt.checkpoints()]


def files(sidecar, run):
    return {path: path.read_bytes() for path in sidecar.run_folder(run).rglob("*") if path.is_file()}


def test_tags_move_and_go(connect):
    ckpt = connect()
    ckpt.save(1, {}, tags=["good"])
    ckpt.save(2, {})
    assert ckpt.tag("good").step == ckpt.get("good").step == 2
    assert ckpt.tag(" épreuve ", 1).tags == ("épreuve",)
    assert ckpt.tag("good", "épreuve").tags == ("good", "épreuve")
    ckpt.save(3, {}, tags=["good"]).wait()
    assert connect().get("good").step == 3
    assert ckpt.untag("good").step == 3
    with pytest.raises(ckptd.NotFound, match=r"no tag 'good'.* Its tags: épreuve"):
        connect().get("good")
    ckpt.save(4, {}, tags=["good"]).wait()
    assert connect().get("good").step == 4


def test_a_late_flush_does_not_undo_a_move_or_a_removal(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    hold = proxy.hold()
    save = ckpt.save(2, weights(2), tags=["moved", "removed"])
    ckpt.tag("moved", 1)
    ckpt.untag("removed")
    ckpt.tag("early", 2)
    eventually(lambda: hold.fired)
    hold.lift()
    save.wait()
    assert cli_json("ls", "--store", sidecar.store, env=sidecar.env)[0]["tags"].keys() == {"moved", "early"}
    assert (ckpt.get("moved").step, ckpt.get("early").step) == (1, 2)


def test_bad_requests_change_nothing(shared_sidecar, connect, run, caplog):
    ckpt = connect()
    ckpt.save(1, {}, metrics={"loss": 0.5}).wait()
    before = files(shared_sidecar, run)
    for call in (lambda r: ckpt.tag("x", r), lambda r: ckpt.record(r, {"a": 1}), ckpt.delete, ckpt.rollback):
        for ref, complaint in ((7, "no checkpoint at step 7. Its steps: 1"), ("nope", "no tag 'nope'")):
            with pytest.raises(ckptd.NotFound, match=complaint):
                call(ref)
    with pytest.raises(ckptd.NotFound, match="no tag 'nope'"):
        ckpt.untag("nope")
    with pytest.raises(ckptd.NotFound, match=r"no rule for 'best'.*keep_best"):
        ckpt.get("best")
    with pytest.raises(ckptd.NotFound, match=r"metric 'los'; the latest has 'loss'"):
        connect(keep_best="los:min").get("best")
    for name in ("latest", "Best", "12", "a/b"):
        with pytest.raises(ValueError, match="tag"):
            ckpt.tag(name)
    assert ckpt.record(1, {"loss": math.nan}).metrics == {"loss": 0.5}
    assert "loss of step 1 is NaN, so it was not recorded" in caplog.text
    assert files(shared_sidecar, run) == before


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_last": "3"},
        {"keep_every": 1.5},
        {"keep_best": 3},
        {"compress": "false"},
        {"replicas": -1},
        {"persist_every": -1},
        {"persist_every": math.nan},
    ],
)
def test_bad_policies_are_refused_at_once(options):
    with pytest.raises(ValueError, match=f"^{min(options)} must be"):
        ckptd.Checkpointer("run", **options)


def test_best_is_not_latest_and_nan_never_wins(connect):
    ckpt = connect(keep_best=ckptd.Best("loss", count=9))
    for step, loss in enumerate([0.5, math.nan, 0.3, 0.9, 0.3], 1):
        ckpt.save(step, weights(step), metrics={"loss": loss})
    ckpt.flush()
    assert (ckpt.get().step, ckpt.get("best").step) == (5, 3)
    assert connect(keep_best=ckptd.Best("loss", mode="max")).get("best").step == 4
    assert connect().record(1, {"loss": 0.1, "bleu": 3}).metrics == {"bleu": 3, "loss": 0.1}
    assert_same(connect().load("best"), weights(1))
    connect().record(1, {"loss": 0.4})
    assert ckpt.get("best").step == 3


def test_best_is_looked_up_again_if_retention_deletes_it_meanwhile(serve_s3, proxy):
    job, reader = serve_s3().client(keep_best=ckptd.Best("loss"), keep_last=1), serve_s3().client()
    for step, loss in ((100, 0.2), (200, 0.3)):
        job.save(step, {}, metrics={"loss": loss}).wait()
    hold, removed = proxy.inject("^GET .*/commits/.*0100-", when=lambda _: not hold.fired), []

    def note(request, *answer):
        removed.extend(re.findall("/commits/[^<]*0100-", request.line + request.body.decode()))
        return answer

    proxy.inject("^DELETE |^POST .*delete", answer=note)
    with ThreadPoolExecutor(1) as pool:
        best = pool.submit(reader.get, "best")
        eventually(lambda: hold.fired)
        job.save(300, {}, metrics={"loss": 0.1}).wait()
        eventually(lambda: removed)
        hold.lift()
        assert best.result().step == 300


def test_a_rollback_sticks_although_a_late_upload_lands(serve_s3, proxy):
    old, new = serve_s3(), serve_s3()
    job = old.client()
    for step in (100, 200):
        job.save(step, weights(step)).wait()
    hold = proxy.hold("^PUT .*/commits/.*0300-")
    late = job.save(300, weights(300))
    eventually(lambda: hold.fired)

    with new.client() as ckpt:
        assert ckpt.rollback(100).step == 100
        state = weights(0)
        assert ckpt.restore(state).step == 100
        ckpt.save(150, weights(150))
        ckpt.save(200, weights(201))
    hold.lift()
    late.wait()
    with pytest.raises(ckptd.Fenced):
        job.save(400, weights(400))
    for sidecar in (old, new):
        assert sidecar.client().restore(state).step == 200
        assert_same(state, weights(201))
        assert_same(sidecar.client().load(200), weights(201))
    assert_same(new.client().load(late.wait().id), weights(300))


@pytest.mark.parametrize("begin", [lambda ckpt: ckpt.restore({}), lambda ckpt: ckpt.load()])
def test_a_rollback_beats_a_job_that_has_resumed_but_not_saved(shared_sidecar, connect, run, begin):
    with connect() as ckpt:
        ckpt.save(1, {})
        ckpt.save(2, {})
    job = shared_sidecar.client(run)
    begin(job)
    assert cli("rollback", run, 1, "--yes", "--store", shared_sidecar.store).returncode == 0
    with pytest.raises(ckptd.Fenced, match="rolled back"):
        job.save(3, {}).wait()
    assert job.restore({}).step == 1


def test_a_job_that_rolls_itself_back_must_restore(connect):
    ckpt = connect()
    ckpt.save(1, {"n": 1})
    ckpt.save(2, {"n": 2})
    ckpt.rollback(1)
    with pytest.raises(ckptd.Fenced, match=r"call restore\(\)"):
        ckpt.save(3, {})
    state = {"n": 0}
    ckpt.restore(state)
    assert (state, ckpt.save(2, {"n": 22}).wait().id) == ({"n": 1}, ckpt.get().id)


def test_aliases_follow_the_line_and_protect_nothing(connect):
    with connect(keep_last=3) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, {}, aliases=["last.ckpt", f"step-{step}"])
    ckpt = connect()
    assert (ckpt.get("last.ckpt").step, ckpt.get("step-2").aliases) == (4, ("last.ckpt", "step-2"))
    with pytest.raises(ckptd.NotFound, match="an alias of step 2, not a tag"):
        ckpt.untag("step-2")
    ckpt.rollback("step-3")
    assert ckpt.get("last.ckpt").step == 3
    assert [(c.step, c.abandoned) for c in ckpt.checkpoints()] == [(2, False), (3, False), (4, True)]
    for gone in ("step-1", "step-4"):
        with pytest.raises(ckptd.NotFound):
            ckpt.get(gone)


def test_starting_over_hides_nothing_until_it_has_saved(connect, caplog):
    with connect() as ckpt:
        old = ckpt.save(9, {"n": 9}).wait()
    with connect(start_over=True, keep_last=1) as ckpt:
        assert ckpt.restore({"n": 0}) is None
        assert "start_over=True" in caplog.text
        assert connect().get().step == 9
        ckpt.save(1, {"n": 1})
        ckpt.save(2, {"n": 2})
        assert ckpt.restore({"n": 0}).step == 2
    assert (connect().get().step, connect().load(old)) == (2, {"n": 9})
    with connect(start_over=True) as ckpt:
        ckpt.save(1, {})
    assert connect().get().step == 1


def test_restoring_from_another_run(shared_sidecar, connect, run):
    with shared_sidecar.client(f"{run}-base") as base:
        base.save(500, weights(1), tags=["good"])
    state, ckpt = weights(0), connect()
    with pytest.raises(ckptd.NotFound, match=r"run 'bsae' has no checkpoints.*`ckptd ls` lists the runs"):
        ckpt.restore(state, run="bsae")
    with pytest.raises(ckptd.NotFound):
        ckpt.restore(state, run=run)
    assert (ckpt.restore(state) or ckpt.restore(state, "good", run=f"{run}-base/")).step == 500
    assert_same(state, weights(1))
    ckpt.save(1, state).wait()
    assert steps(ckpt) == [1]

    again = shared_sidecar.client(run)
    again.restore(state, run=f"{run}-base")
    with pytest.raises(ckptd.RunExists, match="start_over=True"):
        again.save(1, state)


def test_delete(shared_sidecar, connect, run):
    ckpt = connect()
    first = ckpt.save(1, weights(1)).wait()
    ckpt.save(2, weights(2), tags=["keep"])
    ckpt.save(3, weights(3)).wait()
    for ref, complaint in (("latest", "it is the latest. Roll back"), (2, "it has the tag 'keep'. Move or remove")):
        with pytest.raises(ValueError, match=complaint):
            ckpt.delete(ref)
    ckpt.delete(1)
    ckpt.save(4, weights(4))
    ckpt.delete(3)
    assert [(c.step, c.status) for c in ckpt.checkpoints()] == [(2, "durable"), (4, "durable")]
    assert len(list(shared_sidecar.run_folder(run).glob("data/*"))) == 2
    with pytest.raises(ckptd.NotFound, match="was deleted"):
        ckpt.load(first)


def test_the_command_line(shared_sidecar, connect, run):
    env = {"CKPTD_STORE": shared_sidecar.store}
    with connect(keep_best=ckptd.Best("loss", count=9)) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, weights(step), metrics={"loss": step})
    assert cli("tag", run, "v1", "2", env=env).stdout == "Tagged step 2 as 'v1'.\n"
    assert "Add --yes" in cli("rollback", run, "1", env=env, input="").stderr
    assert cli("rollback", run, "1", env=env, input="n\n").returncode == 1
    assert connect().get().step == 3
    assert cli("rollback", run, "best", env=env, input="y\n").returncode == 0
    with connect() as ckpt:
        ckpt.restore(weights(0))
        ckpt.save(2, weights(22))
    rows = cli("ls", run, env=env).stdout.splitlines()[1:]
    assert [re.sub(r"  +", " ", row[:10]).strip() for row in rows] == ["* 2", "| * 3", "| * 2", "|/", "* 1"]
    assert ["latest" in rows[0], "(abandoned), v1" in rows[2], "best" in rows[4]] == [True] * 3

    preview = cli_json("prune", run, "--abandoned", "--dry-run", env=env)
    assert (len(preview["deleted"]), list(preview["spared"].values())) == (1, ["it has the tag 'v1'"])
    assert steps(connect()) == [1, 2, 3, 2]
    assert cli_json("prune", run, "--abandoned", "--yes", env=env) == preview | {"dry_run": False}
    assert "it has the tag" in cli("rm", run, "v1", "--yes", env=env).stderr
    id = cli_json("tag", run, "v1", "--delete", env=env)["id"]
    assert cli("rm", run, id, "-y", env=env).stdout == "Deleted 1 checkpoint (step 2), and freed 1.0 MiB.\n"

    folder = shared_sidecar.run_folder(run)
    own = [folder / "notes.txt", next(folder.glob("data/*")) / "mine.pack"]
    for path in own:
        path.write_text("not ckptd's")
    assert cli("rm", run, "--yes", env=env).returncode == 0
    assert sorted(files(shared_sidecar, run)) == sorted(own)
    assert connect().restore({}) is None


def test_rest_writes_need_the_token(shared_sidecar, serve, monkeypatch):
    reply = shared_sidecar.request("POST", "/v1/flush")
    assert (reply.status_code, reply.json()["error"]) == (403, "read_only")

    sidecar = serve(env={"CKPTD_TOKEN": "secret"})
    monkeypatch.setenv("CKPTD_TOKEN", "secret")
    ckpt = sidecar.client(persist_every=3600)
    ckpt.save(1, {}).wait()
    ckpt.save(2, {}).wait("buffered")

    def call(method, path, **options):
        assert sidecar.request(method, path, **options).status_code == 401
        reply = sidecar.request(method, path, headers=TOKEN, **options)
        return reply.status_code, reply.json()

    assert (call("POST", "/v1/flush")[1]["queue"], ckpt.get().status) == ([], "durable")
    assert call("PUT", "/v1/runs/run/tags/a b", json={"ref": 1})[1]["tags"] == ["a b"]
    assert call("PUT", "/v1/runs/run/tags/latest", json={"ref": 1})[0] == 400
    assert call("PUT", "/v1/runs/run/tags/x", json={"step": 1})[1]["message"].startswith("body.ref: Field required")
    assert call("POST", "/v1/runs/run/rollback", json={"ref": "nope"})[0] == 404
    assert call("POST", "/v1/runs/run/rollback", json={"ref": "a b"})[1]["step"] == 1
    assert call("DELETE", "/v1/runs/run/tags/a b")[1]["tags"] == []
    with pytest.raises(ckptd.Fenced):
        ckpt.save(3, {})
    assert ckpt.restore({}).step == 1


def save_and_die(address):
    ckpt = ckptd.Checkpointer("run", address=address)
    ckpt.save(1, {}).wait()
    ckpt.save(2, {}).wait("buffered")
    die()


def test_a_sidecar_that_was_down_does_not_bring_a_removed_run_back(serve_s3, proxy, launch):
    sidecar, hold = serve_s3(), proxy.hold(r"^PUT .*/data/.*-000000000002-")
    launch(save_and_die, sidecar.address).wait()
    eventually(lambda: hold.fired)
    sidecar.kill()
    hold.lift()
    assert cli("rm", "run", "--yes", "--force", "--store", sidecar.store, env=sidecar.env).returncode == 0
    with sidecar.start().client() as ckpt:
        assert ckpt.restore({}) is None
        ckpt.save(1, {"new": True})
    eventually(lambda: not sidecar.get("/v1/status")["queue"])
    assert [c.step for c in sidecar.restart(wipe=True).client().checkpoints()] == [1]
