"""`latest` is never wrong, and "new run", "damaged" and "unreachable" are never confused."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

import ckptd
from support.processes import cli, eventually, flip, free_port, paths_in
from support.states import assert_same, weights


def test_a_blocked_store_and_a_lost_buffer(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(10, weights(10), tags=["good"]).wait()
    outage = proxy.outage("")
    save = ckpt.save(20, weights(20), tags=["good"])
    save.wait("buffered")
    run = sidecar.get("/v1/runs/run")
    assert (run["latest"]["step"], run["latest"]["status"], run["latest_durable"]["step"]) == (20, "buffered", 10)
    assert "503" in run["stale"]
    assert [(c.step, c.status) for c in ckpt.checkpoints()] == [(10, "durable"), (20, "buffered")]
    assert ckpt.get("good").step == 20

    sidecar.kill(wipe=True)
    outage.lift()
    sidecar.start()
    with pytest.raises(ckptd.Unavailable, match="step 20 was lost with the sidecar's buffer"):
        save.wait()
    state = weights(0)
    assert sidecar.client().restore(state).tags == ("good",)
    assert_same(state, weights(10))


@pytest.mark.slow
def test_rest_answers_while_the_store_hangs(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(10, weights(10)).wait()
    hang = proxy.hold("")
    ckpt.save(20, weights(20)).wait("buffered")
    assert sidecar.request("GET", "/v1/runs").status_code == 503
    run = sidecar.get("/v1/runs/run")
    assert (run["latest"]["step"], run["latest_durable"]["step"]) == (20, 10)
    hang.lift()
    ckpt.flush()


def test_without_its_commit_a_checkpoint_is_not_durable(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(10, weights(10), tags=["good"]).wait()
    fault = proxy.outage("^PUT .*/commits/")
    save = ckpt.save(20, weights(20), tags=["good"])
    eventually(lambda: fault.fired >= 2)
    with pytest.raises(ckptd.Timeout, match=r"step 20 is not durable .*/commits/.*503"):
        save.wait(timeout=0.1)
    elsewhere = serve_s3().client()
    assert (elsewhere.get().step, elsewhere.get("good").step) == (10, 10)
    fault.lift()
    assert save.wait().status == "durable"
    assert (elsewhere.get().step, elsewhere.get("good").step) == (20, 20)


def test_a_store_that_refuses_is_not_a_new_run(serve_s3, proxy):
    sidecar = serve_s3()
    sidecar.client().save(1, weights(1)).wait()
    fault = proxy.refuse()
    for call in (lambda c: c.restore({}), lambda c: c.save(1, {})):
        with pytest.raises(ckptd.Unavailable, match=r"403 AccessDenied.*credentials"):
            call(sidecar.client())
    assert sidecar.request("GET", "/v1/runs/other").status_code == 503
    fault.lift()


def test_a_mistyped_bucket_or_endpoint_is_not_a_new_run(serve, s3):
    with pytest.raises(ckptd.Unavailable, match=r"s3://no-such-bucket/.*NoSuchBucket"):
        serve(store="s3://no-such-bucket", env=s3.env).client().restore({})
    dead = s3.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    with pytest.raises(ckptd.Unavailable, match=r"Could not connect.*AWS_ENDPOINT_URL"):
        serve(store="s3://bucket", env=dead).client().restore({})


@pytest.fixture
def stored(shared_sidecar, serve, run):
    """Saves steps, and returns the run's folder and a client of a sidecar that has none of them in memory."""

    def save(*steps):
        with shared_sidecar.client(run) as ckpt:
            for step in steps:
                ckpt.save(step, weights(step))
        return Path(shared_sidecar.store, run), serve(store=shared_sidecar.store).client

    return save


def truncate(path):
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize("pattern", ["data/*/*.pack", "data/*/*.json", "commits/*"])
def test_damage_to_the_only_checkpoint_is_corrupt(stored, run, pattern):
    folder, client = stored(1)
    (victim,) = folder.glob(pattern)
    sound, files = victim.read_bytes(), paths_in(folder)
    for damage in (flip, truncate, Path.unlink):
        damage(victim)
        for transport in ("shm", "stream"):
            with pytest.raises(ckptd.Corrupt, match=victim.name):
                client(run, transport=transport).restore(weights(0))
        with pytest.raises(ckptd.RunExists):
            client(run).save(1, {})
        victim.write_bytes(sound)
        # A reader's hold goes a moment after the read.
        eventually(lambda: paths_in(folder) == files)


def test_a_damaged_latest_falls_back_loudly(stored, run, transport, caplog):
    folder, client = stored(1, 2)
    flip(max(folder.glob("data/*/*.pack")))
    ckpt, state = client(run, transport=transport), weights(0)
    with pytest.raises(ckptd.Corrupt, match=r"step 2 .* is damaged"):
        ckpt.restore(state, 2)
    assert_same(ckpt.load(), weights(1))
    caplog.clear()
    assert ckpt.restore(state).step == 1
    assert_same(state, weights(1))
    assert [r.levelname for r in caplog.records if "Falling back" in r.message] == ["ERROR"]
    ckpt.save(2, weights(22)).wait()
    assert_same(ckpt.load(), weights(22))


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
def test_the_lineage_survives_damage_to_an_attempt_record_or_the_hint(stored, run, damage):
    folder, client = stored(1)
    with client(run) as ckpt:
        ckpt.restore({})
        ckpt.save(2, weights(2))
    for victim in [*folder.glob("attempts/[!.]*"), folder / "latest"]:
        damage(victim)
    done = cli("show", run, "1", "--store", folder.parent, "--json")
    assert json.loads(done.stdout)["step"] == 1, done.stderr


def test_a_damaged_slot_is_read_from_the_store_instead(serve, transport):
    sidecar = serve()
    sidecar.client().save(1, weights(1, 10)).wait()
    flip(sidecar.slots()[0])
    state = weights(0, 10)
    assert sidecar.client(transport=transport).restore(state).source == "store"
    assert_same(state, weights(1, 10))


def test_a_damaged_pack_does_not_matter_while_the_slot_is_sound(serve, tmp_path):
    sidecar = serve()
    sidecar.client().save(1, weights(1)).wait()
    shutil.rmtree(tmp_path / "store" / "run" / "data")
    state = weights(0)
    assert sidecar.client().restore(state).source == "memory"
    assert_same(state, weights(1))


def test_a_slot_damaged_before_its_flush_never_becomes_durable(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(1, weights(1)).wait()
    (first,) = sidecar.slots()
    fault = proxy.outage()
    save = ckpt.save(2, weights(2))
    eventually(lambda: fault.fired)
    flip(next(slot for slot in sidecar.slots() if slot != first))
    fault.lift()
    with pytest.raises(ckptd.Corrupt, match=r"step 2 is lost: the buffer's file .* is damaged"):
        save.wait()
    assert [c.status for c in ckpt.checkpoints()] == ["durable", "failed"]
    assert_same(ckpt.load(), weights(1))


def test_a_newer_format_is_refused_and_not_skipped(stored, run):
    folder, client = stored(1, 2)
    commit = max(folder.glob("commits/[!.]*"))
    body = json.dumps({"format": 3, "kind": "commit"}).encode()
    commit.write_bytes(b'{"xxh3":"%s","record":%s}\n' % (xxhash.xxh3_128_hexdigest(body).encode(), body))
    with pytest.raises(ckptd.CkptdError, match=r"has format 3.*Upgrade ckptd"):
        client(run).restore({})


def test_a_zombie_on_another_sidecar_cannot_move_latest(serve):
    first, second = serve(), serve()
    zombie = first.client()
    zombie.save(1, {"by": "zombie"}).wait()
    late = first.client()
    late.restore({})
    for step in (2, 3):
        with second.client() as successor:
            successor.restore({})
            successor.save(step, {"by": "successor"}, tags=["good"])
    zombie.save(50, {"by": "zombie"}, tags=["good"]).wait()
    with pytest.raises(ckptd.Fenced):
        zombie.save(51, {"by": "zombie"})
    with pytest.raises(ckptd.Fenced):
        late.save(2, {"by": "late"}).wait()
    assert first.client().load() == first.client().load("good") == {"by": "successor"}
