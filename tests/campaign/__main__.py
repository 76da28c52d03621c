import argparse
import collections
import contextlib
import os
import random
import secrets
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import support.environment  # noqa: F401

_INSIDE = "CKPTD_TEST_CAMPAIGN_HAS_NAMESPACE"
_FAULTS_PER_JOB = 16
_STORES = ("MinIO", "a folder", "Google's emulator", "Azurite")
# There are five, so that each meets every store, with and without company.
_WAYS = ("in memory", "spilling", "writing through", "in memory", "writing through on one node")


def settings(chance):
    return {
        "replicas": chance.choice([0, 1]),
        "persist_every": chance.choice([None, None, 0, 0.5]),
        "keep_last": chance.choice([1, 2, 3]),
        "transport": chance.choice(["shm", "stream"]),
        "overlap": chance.random() < 0.5,
        "compress": chance.random() < 0.3,
    }


@contextlib.contextmanager
def server(kind, folder):
    """A new one for each job, so that what they have stored does not add up. A folder needs none."""
    from support.clouds import Azurite, Gcs
    from support.s3 import S3Server

    from .cluster import volume

    with contextlib.ExitStack() as stack:
        if kind == "MinIO":
            found = S3Server("minio", stack.enter_context(volume(folder / "minio", "2g")))
        else:
            found = {"Google's emulator": Gcs, "Azurite": Azurite, "a folder": lambda: None}[kind]()
        yield found and stack.enter_context(contextlib.closing(found))


def strike(cluster, fault, chance, tally):
    time.sleep(chance.uniform(0, 0.8))
    print(f"  launch {cluster.launches}: {fault.__name__}", flush=True)
    fault(cluster, chance)
    if cluster.ranks and chance.random() < 0.5:
        cluster.await_progress()
        tally["jobs that went on by themselves"] += 1
    time.sleep(chance.uniform(0, 0.2))
    tally[f"restores from {cluster.resume() or 'nothing, as nothing was promised yet'}"] += 1
    tally[f"fault: {fault.__name__.replace('_', ' ')}"] += 1


def one_job(folder, number, chance, count, tally):
    from . import faults
    from .cluster import Cluster

    store, has_company = _STORES[number % len(_STORES)], number % 3 == 0
    options, placement = settings(chance), chance.choice([[0, 1], [0, 1], [0, 0, 1], [0, 1, 1]])
    way = _WAYS[number % len(_WAYS)]
    print(
        f"{folder.name}: {store}, {way}, ranks on nodes {placement}{', in company' * has_company}, {options}",
        flush=True,
    )
    possible = {faults.store_outage: store != "a folder", faults.transfer_worker_killed: has_company}
    own = faults.IN_MEMORY if way == "in memory" else faults.BEYOND_MEMORY + faults.SPILLING * (way == "spilling")
    # Even a short job gets the faults that only its way has.
    kinds = own + chance.sample(faults.FOR_ANY_JOB, len(faults.FOR_ANY_JOB))
    order = chance.sample(([fault for fault in kinds if possible.get(fault, True)] * count)[:count], count)
    with server(store, folder) as s3, contextlib.closing(Cluster(folder, s3, placement, options, way)) as cluster:
        cluster.resume()
        with cluster.company(tally) if has_company else contextlib.nullcontext():
            for fault in order:
                strike(cluster, fault, chance, tally)
        cluster.await_progress()
        assert {"in memory": "memory", "spilling": "spill"}.get(way, "through") in cluster.count_shards()
        cluster.check_store_alone()
        tally["saves"] += sum(e["event"] == "saving" and e["rank"] == 0 for e in cluster.ledger.follow().events)
        tally.update([f"jobs on {store}", f"jobs that saved {'' if way == 'in memory' else 'by '}{way}"])
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser("campaign", description="Train, inject faults, and check each restore.")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="chooses settings, faults, delays")
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--job", type=int, help="run only the job with this number")
    arguments = parser.parse_args()
    if not os.environ.get(_INSIDE):
        if os.geteuid() != 0:
            sys.exit("The campaign needs root, to mount volumes and to make them immutable.")
        os.execvpe("unshare", ["unshare", "--mount", *sys.orig_argv], os.environ | {_INSIDE: "1"})
    # The faults strike sidecars that wait as long as users' do.
    del os.environ["CKPTD_WAITS"]
    if not (shutil.which("minio") and shutil.which("azurite-blob")):
        sys.exit("The campaign needs `minio` and `azurite-blob` on PATH. .ci/tools installs them in .tools/bin.")
    from .cluster import volume

    began, tally, folder = time.monotonic(), collections.Counter(), Path(tempfile.mkdtemp(prefix="ckptd-campaign-"))
    print(f"seed {arguments.seed}; the logs of a job that fails stay in {folder}", flush=True)
    per_job, failed = min(_FAULTS_PER_JOB, -(-arguments.faults // 3)), []
    # A trainer that is killed as it starts its DataLoader leaves a semaphore in /dev/shm.
    with volume(Path("/dev/shm"), "2g"):
        for job, done in enumerate(range(0, arguments.faults, per_job)):
            if arguments.job not in (None, job):
                continue
            chance, count = random.Random(f"{arguments.seed}/{job}"), min(per_job, arguments.faults - done)
            try:
                one_job(folder / f"job-{job}", job, chance, count, tally)
            except Exception:
                traceback.print_exc()
                failed.append(f"job-{job}")
    for name, count in sorted(tally.items()):
        print(f"{count:7} {name}")
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}, in {folder}")
    shutil.rmtree(folder)
    faults = sum(count for name, count in tally.items() if name.startswith("fault: "))
    print(f"Every promise held through {faults} faults, in {(time.monotonic() - began) / 60:.0f} min.")


if __name__ == "__main__":
    main()
