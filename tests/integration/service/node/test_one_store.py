"""The nodes of a job prove that they share a store, which an equal URL does not."""

import contextlib
import subprocess

import pytest

import ckptd
from support.cluster import Ranks, restore, save, wait
from support.processes import BIN, Sidecar, eventually
from support.s3 import S3Server

INDEX_READS = r"^GET .*/data/.*/1-.*\.json"


@pytest.fixture
def job(cleanup):
    return lambda sidecars, **options: cleanup.enter_context(contextlib.closing(Ranks(sidecars, **options)))


@pytest.mark.slow
def test_two_endpoints_with_one_bucket_name_are_refused(serve, job, moto, cleanup, tmp_path):
    other = cleanup.enter_context(contextlib.closing(S3Server("moto", tmp_path)))
    bucket = moto.bucket()
    other.client.create_bucket(Bucket=bucket)
    nodes = [serve("--waits", "store_lag=200ms", store=f"s3://{bucket}", env=s3.env) for s3 in (moto, other)]
    ranks = job(nodes)
    for rank in ranks:
        rank.send(restore)
    for rank in ranks:
        with pytest.raises(ckptd.Unavailable, match=r"do not share one store.*the same endpoint"):
            rank.result()

    # A job that restores nothing learns of it with each flush.
    for step in (1, 2):
        ranks(save, step)
        for rank in ranks:
            with pytest.raises(ckptd.Unavailable, match=f"step {step} is not durable, as the job's nodes do not share"):
                rank(wait, step)
    keys = [found["Key"] for found in moto.client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert [key for key in keys if "/data/" in key]
    assert not [key for key in keys if "/commits/" in key or key.startswith(".probe")]


class OwnDisk(Sidecar):
    """Has a file system at the store's path that no other process sees."""

    def spawn(self):
        mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.store]
        self._logs.append(self.folder / "log")
        with open(self._logs[-1], "w") as log:
            self.process = subprocess.Popen([*mount, BIN / "ckptd", *self._command()], stdout=log, stderr=log)


def test_a_folder_on_each_nodes_own_disk_is_refused(serve, job, cleanup, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user can't make mount namespaces")
    (tmp_path / "store").mkdir()
    nodes = [
        serve("--waits", "store_lag=200ms"),
        cleanup.enter_context(contextlib.closing(OwnDisk(tmp_path / "store"))),
    ]
    nodes[1].start()
    ranks = job(nodes)
    ranks(save, 1)
    with pytest.raises(ckptd.Unavailable, match=r"do not share one store.*a folder that all nodes have mounted"):
        ranks[1](wait, 1)
    assert not (tmp_path / "store" / "run" / "commits").exists()


def test_stores_of_different_names_are_refused_without_a_restore_too(serve, job, tmp_path):
    ranks = job([serve(), serve(store=tmp_path / "other")], timeout=600)
    ranks[1](save, 1)
    ranks[0](save, 1)
    for call in (wait, save):
        with pytest.raises(AssertionError, match=r"ValueError: rank 0's sidecar serves .* Give all the same store"):
            ranks[1](call, 1)


@pytest.mark.slow
@pytest.mark.parametrize("answer", [(503, "ServiceUnavailable"), (404, "NoSuchKey")], ids=["outage", "lag"])
def test_a_store_that_is_down_or_slow_to_show_an_upload_only_delays_the_commit(serve_s3, proxy, job, answer):
    nodes = [serve_s3("--waits", "store_lag=10m"), serve_s3()]
    no_probe = proxy.outage(r"^PUT .*/\.probe/")
    ranks = job(nodes, persist_every=3600)
    assert ranks(restore) == [None, None]
    no_probe.lift()
    fault = proxy.inject(INDEX_READS, answer)
    ranks.reach(1, "buffered")
    eventually(lambda: fault.fired >= 3)
    assert [found.status for found in ranks.reach(2, "buffered")] == ["buffered"] * 2
    assert not [line for line in proxy.requests if line.startswith("PUT") and "/commits/" in line]
    fault.lift()
    assert [found.status for found in ranks(wait, 1)] == ["durable"] * 2
