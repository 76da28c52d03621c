"""What is stored: only what changed, compressed on request, checked by `verify`, and readable without ckptd."""

import contextlib
import json
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import ckptd
from fixtures import format_1, format_2
from support.processes import BIN, ROOT, cli, cli_json, eventually, flip
from support.states import assert_same, weights

MIB = 2**20


def stored_size(folder):
    return sum(path.stat().st_size for path in folder.glob("data/*/[!.]*"))


def tuning(step):
    return {"frozen": weights(0, 12)["w"], "adapter": weights(step, 0.3)["w"]}


def test_unchanged_chunks_are_stored_once_and_go_with_their_last_user(serve, tmp_path):
    sidecar, folder = serve(), tmp_path / "store" / "run"
    with sidecar.client(keep_last=2) as ckpt:
        saved = [ckpt.save(step, tuning(step)).wait() for step in range(1, 7)]
    assert [c.stored_bytes > 12 * MIB for c in saved] == [True] + [False] * 5
    assert max(c.stored_bytes for c in saved[1:]) < 0.31 * MIB
    assert stored_size(folder) < 13 * MIB
    assert_same(sidecar.restart(wipe=True).client().load(), tuning(6))

    with sidecar.client(keep_last=1) as ckpt:
        ckpt.restore({})
        assert ckpt.save(7, tuning(7)).wait().stored_bytes > 12 * MIB
    assert len(list(folder.glob("data/*"))) == 1


def test_half_dead_packs_stay_bounded(shared_sidecar, connect, run):
    """One more tensor freezes at each save, so each save would keep a pack alive for one chunk."""
    state = {n: weights(n, 0.25)["w"] for n in range(24)}
    with connect(keep_last=1) as ckpt:
        for step in range(24):
            for n in range(step, 24):
                state[n] += 1
            last = ckpt.save(step, state).wait()
    assert stored_size(shared_sidecar.run_folder(run)) <= 2 * last.nbytes
    assert cli_json("verify", run, "--store", shared_sidecar.store)["damage"] == []


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_damage_to_frozen_weights_is_not_passed_on_for_long(serve, fast_folder, compress):
    sidecar, frozen = serve(store=fast_folder), weights(0, 6)["w"]
    with sidecar.client(compress=compress, keep_last=2) as ckpt:
        first = ckpt.save(1, {"frozen": frozen, "step": 1}).wait()
        flip(pack := max(fast_folder.glob("run/data/*/*.pack"), key=lambda path: path.stat().st_size))
        later = [ckpt.save(step, {"frozen": frozen, "step": step}).wait() for step in range(2, 50)]
    assert f"{pack} is damaged" in sidecar.log
    assert sum(c.stored_bytes for c in later) < 1.1 * first.stored_bytes
    # At most the damaged pack and the one in its place.
    assert sidecar.metrics()["ckptd_store_bytes_total", "read"] < 2.1 * first.stored_bytes
    assert_same(sidecar.restart(wipe=True).client().load(), {"frozen": frozen, "step": 49})


@pytest.mark.slow
def test_a_worker_reads_reused_chunks_back(serve_s3, proxy):
    sidecar, frozen = serve_s3(), {"frozen": weights(0, 48)["w"]}
    ckpt, step = sidecar.client(), 1
    ckpt.save(step, frozen).wait()
    assert sidecar.get("/v1/status")["transfers"]["workers"]
    lost = proxy.inject(r"^GET .*\.pack", error=(404, "NoSuchKey"))
    lost.when = lambda request: ".pack" in request.path and len(set(request.headers["Range"][6:].split("-"))) == 2
    while not lost.fired:
        step += 1
        assert step < 50
        saved = ckpt.save(step, frozen).wait()
    lost.lift()
    assert 4 * MIB <= saved.stored_bytes < 48 * MIB


def test_a_base_that_has_gone_is_not_built_on(serve, tmp_path):
    sidecar = serve()
    ckpt = sidecar.client()
    ckpt.save(1, tuning(1)).wait()
    assert "has a job on" in eventually(lambda: cli("rm", "run", "--dry-run", "--store", sidecar.store).stderr)
    assert cli("rm", "run", "--yes", "--force", "--store", sidecar.store).returncode == 0
    ckpt.save(2, tuning(2)).wait()
    assert cli("verify", "run", "--store", sidecar.store).returncode == 0
    assert_same(serve().client().load(), tuning(2))


@pytest.mark.slow
def test_a_commit_that_lands_after_its_second_try_is_still_whole(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client(keep_last=1)
    ckpt.save(1, tuning(1)).wait()
    late = proxy.hold("^PUT .*/commits/")
    ckpt.save(2, tuning(2))
    eventually(lambda: late.fired)
    late.when = lambda request: False
    sidecar.restart()
    ckpt.close()
    answered = proxy.answered
    late.lift()
    eventually(lambda: proxy.answered > answered)
    assert [c.step for c in sidecar.client().checkpoints()] == [2]
    assert_same(serve_s3().client().load(), tuning(2))


@pytest.mark.parametrize(
    ("dtype", "ratio", "transport"),
    [(torch.float32, 0.86, "shm"), (torch.bfloat16, 0.72, "stream"), (torch.float64, 0.92, "shm")],
)
def test_compression(serve, transport, dtype, ratio):
    generator = torch.Generator().manual_seed(0)
    state = {"w": (torch.randn(1_500_001, generator=generator) * 0.02).to(dtype)}
    sidecar = serve()
    saved = sidecar.client(compress=True, transport=transport).save(1, state).wait()
    assert saved.stored_bytes < ratio * saved.nbytes
    assert_same(sidecar.restart(wipe=True).client(transport=transport).load(), state)


@pytest.mark.slow
@pytest.mark.parametrize(("compress", "buffer"), [(False, "1Gi"), (True, "1Gi"), (False, "8Mi")])
def test_a_large_restore_from_s3_borrows_the_buffer_if_there_is_room(serve_s3, s3, proxy, compress, buffer):
    serve_s3().client(compress=compress).save(1, weights(1, 40)).wait()
    reader = serve_s3("--buffer-size", buffer)
    assert_same(reader.client().load(), weights(1, 40))
    assert sum(window.stat().st_size for window in reader.windows()) >> 20 == (40 if buffer == "1Gi" else 0)
    reader.restart()

    bucket = reader.store.split("/")[2]
    pack = max(s3.client.list_objects_v2(Bucket=bucket)["Contents"], key=lambda item: item["Size"])
    s3.client.put_object(Bucket=bucket, Key=pack["Key"], Body=bytes(pack["Size"]))
    with pytest.raises(ckptd.Corrupt, match=pack["Key"]):
        reader.client().load()


def test_chunks_that_do_not_shrink_stay_raw(shared_sidecar, connect, run):
    noise = torch.randint(256, (MIB,), dtype=torch.uint8)
    connect(compress=True).save(1, {"noise": noise, "zeros": torch.zeros(MIB)}).wait()
    (index,) = shared_sidecar.run_folder(run).glob("data/*/0-*.json")
    chunks = json.loads(index.read_text())["record"]["chunks"]
    assert [(chunk[5], chunk[4] < MIB // 100) for chunk in chunks[:2]] == [("raw", False), ("planes-4", True)]


@pytest.mark.parametrize("compress", [False, True])
def test_verify_names_each_damaged_object_and_whom_it_affects(serve, tmp_path, compress):
    sidecar, folder = serve(), tmp_path / "store" / "run"
    with sidecar.client(compress=compress) as ckpt:
        ids = [ckpt.save(step, tuning(step)).wait().id for step in (1, 2, 3, 4)]
    assert cli("verify", "run", "--store", sidecar.store).stdout.endswith("All are sound.\n")

    shared = max(folder.glob(f"data/{ids[0]}/*.pack"), key=lambda path: path.stat().st_size)
    (index,) = folder.glob(f"data/{ids[1]}/*.json")
    commit = folder / "commits" / f"{ids[3]}.json"
    flip(shared)
    index.write_bytes(b"")
    commit.unlink()
    done = cli("verify", "run", "--json", "--store", sidecar.store)
    found = {damage["object"]: damage["checkpoints"] for damage in json.loads(done.stdout)["damage"]}
    assert found == {str(shared): [ids[0], ids[2]], str(index): [ids[1]], str(commit): [ids[3]]}
    assert (done.returncode, done.stderr) == (1, "ckptd: found 3 damaged objects, affecting 4 checkpoints.\n")
    assert re.findall(r"affects step (\d)", cli("verify", "run", 3, "--store", sidecar.store).stdout) == ["3"]
    with pytest.raises(ckptd.Corrupt, match=shared.name):
        sidecar.restart(wipe=True).client().load(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "verb"), [(["verify"], "verifying"), (["export", "latest", "out.pt"], "exporting")]
)
def test_long_commands_show_a_progress_bar_on_a_terminal(embedded, tmp_path, command, verb):
    store = embedded()
    with ckptd.Checkpointer("run", store=store) as ckpt:
        ckpt.save(1, weights(1))
    terminal, device = pty.openpty()
    arguments, shown = [BIN / "ckptd", command[0], "run", *command[1:], "--store", store], b""
    with open(device, "wb") as stderr:
        process = subprocess.Popen(
            arguments, stderr=stderr, stdout=subprocess.DEVNULL, cwd=tmp_path, env={"TERM": "xterm"}
        )
    # The slower the machine, the more frames there are. A terminal that has no writer left raises.
    with open(terminal, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while more := screen.read(1 << 16):
            shown += more
    assert process.wait() == 0
    assert re.search(rf"{verb}.*1\.0/1\.0 MiB", shown.decode(errors="replace"))


def two_ranks(address, run):
    with ckptd.Checkpointer(run, address=address, compress=True, keep_last=2) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"model": ckptd.Replicated(tuning(step)), "own": np.arange(3) + step, "step": step})


def read_as_documented(folder, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "format.md").read_text(), re.DOTALL)
    assert "ckptd" not in code
    script = f"{code}\nimport pickle, sys\npickle.dump(read(sys.argv[1]), open(sys.argv[2], 'wb'))"
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "out"], check=True)
    return np.load(tmp_path / "out", allow_pickle=True)


def test_the_documented_reader_needs_no_ckptd(shared_sidecar, connect, launch, run, tmp_path):
    launch(two_ranks, shared_sidecar.address, run, ranks=2).results()
    connect().rollback(2)
    state = read_as_documented(shared_sidecar.run_folder(run), tmp_path)
    assert_same(state, {"model": {key: t.numpy() for key, t in tuning(2).items()}, "own": np.arange(3) + 2, "step": 2})


def test_the_documented_reader_reads_both_formats(tmp_path):
    assert read_as_documented(format_1.FOLDER / "run", tmp_path)["values"]["plain"][2] == 25
    run = shutil.copytree(format_2.FOLDER / "run", tmp_path / "run")
    # Left by a sweep that was cut off. Only the compaction record says that it is deleted.
    (newest := next(run.glob("commits/*139-0000.json"))).with_name(newest.name.replace("139-", "138-")).touch()
    # Without the newer commits, the line leads through ranges and dropped attempts.
    for step in (139, 95, 47, 5):
        assert_same(read_as_documented(run, tmp_path)["own"], format_2.state_at(step)["own"].numpy())
        next(run.glob(f"commits/*-{step:012d}-0000.json")).unlink()
