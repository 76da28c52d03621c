"""The code of each release, taken from git, meets today's."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

import ckptd
from fixtures import format_2
from support import surface
from support.processes import BIN, ROOT, TESTS, Sidecar, cli, cli_json, die, error_of, eventually
from support.states import assert_same, snapshot, train, training, weights

FIRST, LAST = "cdd5f90", "d9a2337"


@pytest.fixture(scope="session")
def released(request, tmp_path_factory):
    """The variables under which a new Python imports a release: the last, unless the test names another."""
    folder, parts = tmp_path_factory.mktemp("release"), ["client", "service", "proto"]
    commit = getattr(request, "param", LAST)
    archive = subprocess.run(["git", "archive", commit, *parts], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs a git checkout that has {commit}")
    subprocess.run(["tar", "--extract"], cwd=folder, input=archive.stdout, check=True)
    path = os.pathsep.join(map(str, [*(folder / part for part in parts), TESTS]))
    # It would refuse the names of later waits.
    return {"PYTHONPATH": path, "CKPTD_WAITS": "tick=50ms,first_retry=25ms,longest_retry=200ms"}


@pytest.fixture
def serve_released(released, cleanup):
    def start(store, env):
        sidecar = cleanup.enter_context(contextlib.closing(Sidecar(store, env=env | released))).start(fresh=True)
        assert "Upgrade the sidecar at" in error_of(sidecar.client().get)
        return sidecar

    return start


def test_what_the_last_releases_docs_showed_is_still_promised_or_in_the_changelog():
    def git(*arguments):
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
        return done.stdout if not done.returncode else pytest.skip(f"needs a git checkout that has {LAST}")

    paths = git("ls-tree", "-r", "--name-only", LAST, "docs", "README.md").split()
    paths = [path for path in paths if path.endswith(".md") and not path.endswith(surface.FOR_CONTRIBUTORS)]
    # That release also listed its gRPC messages.
    lines = git("show", f"{LAST}:tests/fixtures/surface.txt").splitlines()
    lines = [line for line in lines if not line.startswith(("enum ", "message ", "rpc "))]
    promised = surface.shown(lines, [git("show", f"{LAST}:{path}") for path in paths])
    assert len(promised) > 400
    gone = promised - set((TESTS / "fixtures" / "surface.txt").read_text().splitlines())
    assert gone == surface.named(gone, [(ROOT / "CHANGELOG.md").read_text()])


def trained(steps):
    train(state := training(), steps)
    return state


def use_everything(address):
    """Written against the first release."""
    options = {"address": address, "keep_last": 2, "keep_best": "loss", "overlap": True}
    state = training() | {"shared": ckptd.Replicated(weights(1))}
    with ckptd.Checkpointer("run", **options) as ckpt:
        assert ckpt.restore(state) is None
        ckpt.prepare(state)
        for step in range(1, 7):
            train(state)
            ckpt.save(step, state, metrics={"loss": abs(step - 2)}, tags=["warm"] * (step == 3), aliases=[f"s{step}"])
    with ckptd.Checkpointer("run", **options) as ckpt:
        assert [c.step for c in ckpt.checkpoints()] == [2, 3, 5, 6]
        assert ckpt.record("s5", {"accuracy": 1}).metrics == {"accuracy": 1, "loss": 3}
        ckpt.tag("good", 5)
        ckpt.delete(ckpt.untag("warm"))
        ckpt.rollback("good")
        state = training(1)
        assert ckpt.restore(state).step == 5
        assert_same(snapshot(state), snapshot(trained(5)))
        assert_same(ckpt.load("best", keys=["shared"]), {"shared": weights(1)})


def test_a_released_program_works_today(serve):
    use_everything(serve().address)


def use_and_tag(address, todays_address):
    use_everything(address)
    ckptd.Checkpointer("run", address=address).tag("healthy", 2)
    return error_of(ckptd.Checkpointer("run", address=todays_address).get)


@pytest.mark.slow
@pytest.mark.parametrize("released", [FIRST, LAST], indirect=True)
def test_what_a_release_stored_goes_on_today(released, serve_released, serve, launch):
    old = serve_released((today := serve()).store, {})
    (refusal,) = launch(use_and_tag, old.address, today.address, env=released, fresh=True).results()
    assert refusal.startswith("Unavailable: the client is of an older release of ckptd than the sidecar. Upgrade")
    state = training(1)
    with today.client() as ckpt:
        assert ckpt.restore(state).step == 5
        assert_same(snapshot(state), snapshot(trained(5)))
        ckpt.save(6, state)
    assert cli_json("verify", "run", "--store", today.store)["damage"] == []

    ckpt = today.client()
    assert f"also an old tag of run 'run'. For the tag's checkpoint, use the id {ckpt.get(2).id}" in error_of(
        lambda: ckpt.get("healthy")
    )
    assert cli("tag", "run", "healthy", "--delete", "--store", today.store).returncode == 0
    assert ckpt.get("healthy").step == 6


@pytest.mark.slow
@pytest.mark.parametrize("released", [FIRST], indirect=True)
def test_the_first_release_refuses_a_compacted_run(released, tmp_path):
    store = shutil.copytree(format_2.FOLDER, tmp_path / "store")

    def contents():
        return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}

    before = contents()
    for verb, *rest in [["ls"], ["prune", "--keep-last", "1", "--yes"], ["rm", "47", "--yes"], ["rm", "--yes"]]:
        command = [BIN / "ckptd", verb, "run", *rest, "--store", store]
        done = subprocess.run(command, env=os.environ | released, capture_output=True, text=True, check=False)
        assert (done.returncode != 0, "Upgrade ckptd" in done.stderr) == (True, True), (verb, done.stdout, done.stderr)
    assert contents() == before


def state_at(step):
    return {"own": weights(step), "shared": ckptd.Replicated(weights(step + 10))}


def buffer_and_die(address):
    ckpt = ckptd.Checkpointer("run", address=address, keep_last=2)
    for step in (1, 2, 3):
        ckpt.save(step, state_at(step), tags=["kept"] * (step == 2)).wait("durable" if step == 1 else "buffered")
    die()


@pytest.mark.slow
@pytest.mark.parametrize("released", [FIRST, LAST], indirect=True)
def test_todays_sidecar_takes_over_a_released_ones_buffer(serve_released, released, launch, s3, proxy):
    sidecar = serve_released(f"s3://{s3.bucket()}/runs", proxy.env)
    hold = proxy.hold(r"^PUT .*-00000000000[23]-0000/")
    assert launch(buffer_and_die, sidecar.address, env=released, fresh=True).wait() == -signal.SIGKILL
    eventually(lambda: hold.fired)
    sidecar.env = proxy.env
    sidecar.restart()

    found = sidecar.client().read(target := state_at(0))
    assert (found.step, found.status, found.source) == (3, "buffered", "memory")
    assert_same(target["shared"].value, state_at(3)["shared"].value)
    hold.lift()
    with sidecar.client(keep_last=2) as ckpt:
        assert ckpt.restore(state_at(0)).step == 3
        ckpt.flush()
        eventually(lambda: ckpt.get().status == "durable")
        ckpt.save(4, state_at(4))
    reader = sidecar.restart(wipe=True).client()
    assert [(c.step, c.tags) for c in reader.checkpoints()] == [(2, ("kept",)), (3, ()), (4, ())]
    for step in (2, 3, 4):
        assert_same(reader.load(step), {"own": weights(step), "shared": weights(step + 10)})


def save_embedded(store):
    with ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.save(1, weights(1))


@pytest.mark.slow
def test_a_released_embedded_sidecar_makes_way_after_an_upgrade(released, embedded, launch):
    launch(save_embedded, store := embedded(), env=released, fresh=True).results()
    state = weights(0)
    with ckptd.Checkpointer("run", store=store) as ckpt:
        assert ckpt.restore(state).step == 1
        ckpt.save(2, state)
    assert_same(state, weights(1))
