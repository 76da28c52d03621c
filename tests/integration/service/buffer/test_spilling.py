"""Shards that memory has no room for go to the spill folder, and are there what any other slot is."""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
from unittest import mock

import pytest

import ckptd
from ckptd._capture.chunks import ChunkReader
from ckptd._transports.base import Transport
from support import stepping
from support.cluster import Ranks, close, restore
from support.processes import cli, cli_json, die, embedded_sidecars, eventually, flip, is_running
from support.states import assert_same, weights


@pytest.fixture
def job(cleanup):
    return lambda sidecars, **options: cleanup.enter_context(contextlib.closing(Ranks(sidecars, **options)))


@pytest.fixture
def spill(tmp_path):
    return tmp_path / "spill"


def flags(spill, buffer="4Mi", size="100Mi"):
    return "--buffer-size", buffer, "--spill-dir", spill, "--spill-size", size


def tiers(sidecar):
    return {tier: count for tier, count in sidecar.get("/v1/status")["shards"].items() if count}


def test_a_spilled_save_is_buffered_survives_the_sidecar_and_serves_a_restore(serve_s3, proxy, spill, transport):
    sidecar, hold = serve_s3(*flags(spill)), proxy.hold()
    ckpt, state = sidecar.client(transport=transport), weights(1, 9)
    ckpt.prepare(state)
    save = ckpt.save(1, state)
    state["w"].zero_()
    assert save.wait("buffered").status == "buffered"
    status = sidecar.get("/v1/status")
    assert (status["buffer"]["used_bytes"], status["spill"]["slots"], tiers(sidecar)) == (0, 1, {"spill": 1})
    assert sidecar.metrics()["ckptd_spill_busy_bytes",] > 9 * 2**20
    assert f"in {spill}" in cli("status", "--address", sidecar.address).stdout
    sidecar.restart(wipe=True)
    assert sidecar.client(transport=transport).read(state).source == "memory"
    assert_same(state, weights(1, 9))
    hold.lift()
    assert save.wait().status == "durable"
    ckpt.close()
    sidecar.process.terminate()
    assert sidecar.process.wait(60) == 0
    assert not list(spill.iterdir())


def test_an_outage_is_ridden_out_on_the_disk_and_a_full_one_is_a_wait(serve_s3, proxy, spill, transport):
    sidecar, outage = serve_s3(*flags(spill, "5Mi", "9Mi")), proxy.outage()
    ckpt = sidecar.client(transport=transport)
    for step in range(1, 7):
        ckpt.save(step, weights(step, 2)).wait("buffered")
    assert tiers(sidecar) == {"memory": 2, "spill": 4}
    assert sum(file.stat().st_size for file in spill.iterdir()) <= 9 * 2**20
    impatient = sidecar.client("other", timeout=1)
    with pytest.raises(ckptd.BufferFull, match=r"no room in the buffer of 5\.0 MiB or the spill folder of 9\.0 MiB"):
        impatient.save(1, weights(1, 2))
    impatient.close()
    sidecar.restart()
    outage.lift()
    ckpt.save(7, weights(7, 2))
    ckpt.flush()
    for step in range(1, 8):
        assert_same(ckpt.load(step), weights(step, 2))


def test_a_shard_that_fits_neither_is_written_through(serve, spill, caplog):
    sidecar = serve(*flags(spill, size="6Mi"))
    sidecar.client().save(1, weights(1, 9)).wait()
    assert tiers(sidecar) == {"through": 1}
    assert "or the spill folder of 6.0 MiB" in caplog.text


def test_replicas_make_way_for_the_nodes_own_shards(serve_s3, proxy, job, tmp_path):
    a, b = (serve_s3(*flags(tmp_path / name, "6Mi")) for name in "ab")
    ranks, hold = job([a, b], replicas=1), proxy.hold()
    ranks(restore)
    assert all(checkpoint.replicated for checkpoint in ranks.reach(1, "buffered"))
    assert [(tiers(node), node.get("/v1/status")["spill"]["slots"]) for node in (a, b)] == [({"memory": 1}, 1)] * 2
    ranks.close()
    a.kill(wipe=True)
    again = job([serve_s3(), b])
    assert again(restore) == [(1, "peer"), (1, "memory")]
    hold.lift()
    again.reach(2)
    again(close)


def test_a_restart_between_the_copy_and_the_seal_loses_nothing(serve, spill, transport):
    sidecar, real = serve(*flags(spill)), Transport.deliver
    ckpt = sidecar.client(transport=transport)

    def deliver(*arguments):
        sidecar.restart()
        return real(*arguments)

    with mock.patch.object(Transport, "deliver", deliver):
        assert ckpt.save(1, weights(1, 9)).wait().status == "durable"
    assert len(sidecar._logs) == 2
    assert_same(ckpt.load(), weights(1, 9))


def test_a_restart_in_the_middle_of_the_copy_loses_nothing(serve, spill, transport):
    sidecar, real = serve(*flags(spill, size="45Mi")), ChunkReader.read
    ckpt = sidecar.client(transport=transport)

    def read(reader, start, most):
        if start >= 32 << 20 and len(sidecar._logs) == 1:
            sidecar.restart()
        return real(reader, start, most)

    with mock.patch.object(ChunkReader, "read", read):
        assert ckpt.save(1, weights(1, 40)).wait().status == "durable"
    assert len(sidecar._logs) == 2
    assert_same(ckpt.load(), weights(1, 40))


def test_a_disk_that_is_full_sends_the_save_to_the_store_and_is_reported(serve, spill, transport, fast_folder, caplog):
    sidecar = serve(*flags(spill), store=fast_folder)
    # A limit on file size makes the allocation fail as a full volume would.
    limits = resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    ckpt = sidecar.client(transport=transport)
    ckpt.save(1, weights(1, 9)).wait()
    assert [f"can't go to the spill folder {spill}" in text for text in sidecar.get("/v1/status")["warnings"]] == [True]
    assert "do not fit in the buffer of 4.0 MiB, and shards can't go to the spill folder" in caplog.text
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, limits)
    ckpt.save(2, weights(2, 9)).wait()
    assert (tiers(sidecar), sidecar.get("/v1/status")["warnings"]) == ({"through": 1, "spill": 1}, [])
    assert_same(ckpt.load(1), weights(1, 9))


@pytest.mark.parametrize("megabytes", [3, 9], ids=["to memory", "to the store"])
def test_a_write_that_fails_sends_the_save_elsewhere(serve_s3, proxy, spill, megabytes):
    sidecar, real, hold = serve_s3(*flags(spill)), os.pwrite, proxy.hold()
    ckpt = sidecar.client()
    ckpt.save(1, weights(1, 3))
    eventually(lambda: hold.fired)

    def pwrite(fd, *arguments):
        if os.readlink(f"/proc/self/fd/{fd}").startswith(str(spill)):
            hold.lift()
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(fd, *arguments)

    with mock.patch.object(os, "pwrite", pwrite):
        ckpt.save(2, weights(2, megabytes)).wait()
    assert "Input/output error" in sidecar.log
    assert_same(ckpt.load(2), weights(2, megabytes))


def mount(cleanup, command, folder):
    folder.mkdir()
    if subprocess.run(f"{command} {folder}", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("it needs root, and a loop device")
    cleanup.callback(subprocess.run, ["umount", "--lazy", folder], check=True)


@pytest.mark.slow
def test_a_disk_that_others_have_filled_costs_no_save(serve, tmp_path, cleanup):
    mount(cleanup, "mount -t tmpfs -o size=30m test", disk := tmp_path / "disk")
    sidecar = serve(*flags(disk / "spill", size="20Mi"))
    ckpt = sidecar.client()
    for step in range(1, 7):
        ckpt.save(step, weights(step, 9)).wait()
        # They also take whatever the sidecar gives back.
        subprocess.run(f"cat /dev/zero >> {disk}/others", shell=True, capture_output=True, check=False)
    assert tiers(sidecar).keys() == {"spill", "through"}
    assert_same(ckpt.load(), weights(6, 9))


@pytest.mark.slow
def test_a_disk_that_loses_its_writes_fails_the_save_before_it_counts_as_buffered(serve, tmp_path, cleanup):
    """The file system believes in room that the device under it lacks."""
    mount(cleanup, "mount -t tmpfs -o size=6m test", backing := tmp_path / "backing")
    make = f"truncate -s 64m {backing}/image && mkfs.ext4 -q -O ^has_journal {backing}/image"
    mount(cleanup, f"{make} && mount -o loop {backing}/image", disk := tmp_path / "disk")
    sidecar = serve(*flags(disk / "spill", size="40Mi"))
    ckpt = sidecar.client()
    with pytest.raises(ckptd.BufferFull, match=r"step 1 was not saved: the disk of the spill folder .* has failed"):
        ckpt.save(1, weights(1, 20)).wait("buffered")
    assert ckpt.save(2, weights(2, 20)).wait().status == "durable"
    assert_same(ckpt.load(), weights(2, 20))


def test_a_damaged_spilled_slot_is_never_returned(serve, spill):
    ckpt = serve(*flags(spill)).client()
    ckpt.save(1, weights(1, 9)).wait()
    flip(*spill.glob("*.slot"))
    assert_same(ckpt.load(), weights(1, 9))


def test_a_trainer_that_cannot_open_the_folder_streams(serve, spill):
    sidecar = serve(*flags(spill))
    (spill / "ckptd.spill-probe").unlink()
    ckpt = sidecar.client(transport="shm")
    with mock.patch.object(os, "pwrite", side_effect=AssertionError):
        ckpt.save(1, weights(1, 9)).wait()
    assert tiers(sidecar) == {"spill": 1}
    assert_same(ckpt.load(), weights(1, 9))
    assert "Fix: Mount the spill folder here" in cli("doctor", "--address", sidecar.address).stdout


def test_a_folder_that_has_gone_with_its_disk_is_named(serve_s3, proxy, spill):
    sidecar, hold = serve_s3(*flags(spill)), proxy.hold()
    save = sidecar.client().save(1, weights(1, 9))
    eventually(lambda: hold.fired)
    sidecar.kill()
    shutil.rmtree(spill)
    hold.lift()
    assert f"spill folder {spill} is gone" in sidecar.start().get("/v1/status")["warnings"][0]
    with pytest.raises(ckptd.Unavailable, match="step 1 was lost"):
        save.wait()


def test_overlapped_saves_spill(serve_s3, proxy, spill):
    state, expected, hold = stepping.setup(), {}, proxy.hold()
    sidecar = serve_s3(*flags(spill, "4Mi"))
    ckpt = sidecar.client(overlap=True)
    for step in range(1, 9):
        stepping.advance(state)
        expected[step] = stepping.values(state)
        last = ckpt.save(step, state)
    stepping.advance(state)
    last.wait("buffered")
    assert tiers(sidecar).keys() == {"memory", "spill"}
    hold.lift()
    ckpt.flush()
    stepping.check(sidecar.client(), expected)


def test_the_next_sidecar_finds_the_folder_or_refuses_another(serve_s3, proxy, spill, tmp_path):
    sidecar, hold = serve_s3(*flags(spill)), proxy.hold()
    save = sidecar.client().save(1, weights(1, 9))
    save.wait("buffered")
    eventually(lambda: hold.fired)
    sidecar.kill()
    hold.lift()
    sidecar.flags = flags(tmp_path / "other")
    sidecar.spawn()
    assert sidecar.process.wait(60) == 2
    assert f"has left checkpoints in {spill}" in sidecar.log
    sidecar.flags = ()
    sidecar.start()
    assert save.wait().status == "durable"


def test_two_sidecars_never_share_a_folder(serve, spill):
    first = serve(*flags(spill))
    done = cli("serve", "--store", first.store, "--http", "off", "--buffer-dir", first.folder / "b", *flags(spill))
    assert (done.returncode, f"--spill-dir: another sidecar uses {spill}" in done.stderr) == (2, True)


def save_and_die(store, folder):
    os.chdir(folder)
    ckptd.Checkpointer("run", store=store).save(1, weights(1, 9)).wait("buffered")
    die()


@pytest.mark.slow
def test_an_embedded_sidecar_spills_and_its_successor_needs_no_variable(embedded, launch, proxy, s3, tmp_path):
    store, hold = embedded(s3.store()), proxy.hold()
    env = proxy.env | {"CKPTD_BUFFER_SIZE": "4Mi", "CKPTD_SPILL_DIR": "spill", "CKPTD_SPILL_SIZE": "50 MB"}
    launch(save_and_die, store, tmp_path, env=env).wait()
    eventually(lambda: hold.fired)
    assert len(list(tmp_path.glob("spill/*/*.slot"))) == 1
    (pid,) = embedded_sidecars(tmp_path)
    os.kill(pid, 9)
    eventually(lambda: not is_running(pid))
    hold.lift()
    with (
        mock.patch.dict(os.environ, proxy.env | {"CKPTD_IDLE_EXIT": "1"}),
        ckptd.Checkpointer("run", store=store) as ckpt,
    ):
        assert_same(ckpt.load(), weights(1, 9))
    eventually(lambda: not embedded_sidecars(tmp_path))
    assert [c["step"] for c in cli_json("ls", "run", "--store", store, env=proxy.env)] == [1]
    assert not list(tmp_path.glob("spill/*"))
