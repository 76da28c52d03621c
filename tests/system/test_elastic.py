"""One script under real elastic torchrun, while its nodes come and go."""

import collections
import contextlib
import json
import os
import sys

import psutil
import pytest

from support.cluster import Namespace, Network
from support.forkserver import Forked
from support.processes import TRAINER, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Network.is_possible(), reason="needs network namespaces")]

# Each of its loaders is a case: with or without a worker, and with epochs that outlast all resizes or only some.
SCRIPT = """
import json, pathlib, sys, time, torch, torch.distributed as dist, ckptd
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

def gathered(value):
    dist.all_gather_object(values := [None] * ranks, value)
    return values

def endless(name, loader):
    while True:
        loader.sampler.set_epoch(state["epochs"][name])
        yield from ([state["epochs"][name], batch.tolist()] for batch in loader)
        state["epochs"][name] += 1

def new_loader(samples, workers):
    sampler = StatefulDistributedSampler(range(samples))
    return StatefulDataLoader(range(samples), 5, sampler=sampler, generator=torch.Generator(), num_workers=workers)

dist.init_process_group("gloo")
rank, ranks, folder = dist.get_rank(), dist.get_world_size(), pathlib.Path(sys.argv[1])
torch.manual_seed(rank // 2)
loaders = {f"{samples} {workers}": new_loader(samples, workers) for samples in (47, 131) for workers in (0, 1)}
state = {"loaders": loaders, "rng": ckptd.RNG(), "epochs": dict.fromkeys(loaders, 0), "steps": []}
with ckptd.Checkpointer("run") as ckpt:
    found = ckpt.restore(state)
    step, streams = found.step if found else 0, {name: endless(name, one) for name, one in loaders.items()}
    while True:
        # The test says on how many ranks to train, and how far.
        wanted, last = gathered(json.loads((folder / "goal").read_text()))[0]
        if wanted != ranks or step >= last:
            time.sleep(0.1)
            continue
        taken = {name: next(stream) for name, stream in streams.items()}
        state["steps"].append(gathered(taken | {"drawn": torch.rand(1).item()}))
        ckpt.save(step := step + 1, state).wait("buffered")
"""


@pytest.mark.timeout(900)
def test_a_job_is_resized_from_2_to_3_to_1_to_4(serve, cleanup, tmp_path):
    sidecar, agents = serve(), []
    network = cleanup.enter_context(contextlib.closing(Namespace("127.0.0.1")))
    (script := tmp_path / "train.py").write_text(SCRIPT)
    log = cleanup.enter_context((tmp_path / "log").open("w"))
    # Each round gets a new store, as gloo would find the last round's addresses in the agent's.
    env = os.environ | {"CKPTD_ADDRESS": sidecar.address, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def add_node():
        waits = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
        argv = ["torchrun", "--nnodes=1:4", "--max-restarts=100", "--rdzv-backend=c10d", "--rdzv-id=job"]
        argv += ["--rdzv-endpoint=127.0.0.1:29400", f"--rdzv-conf={waits},is_host={int(not agents)}"]
        argv += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path", str(script), str(tmp_path)]
        target, streams = "torch.distributed.run:main", [log] * 3
        agents.append(Forked((TRAINER,), target, argv, streams, env, namespace=network.pid))

    def kill_node():
        agent = psutil.Process(agents.pop().pid)
        agent.suspend()
        for process in [*agent.children(recursive=True), agent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    cleanup.callback(lambda: [kill_node() for _ in range(len(agents))])
    reader = sidecar.client()
    for ranks, last in ((2, 2), (3, 5), (1, 7), (4, 12)):
        (tmp_path / "next").write_text(json.dumps([ranks, last]))
        (tmp_path / "next").replace(tmp_path / "goal")
        while len(agents) != ranks:
            (add_node if len(agents) < ranks else kill_node)()
        try:
            eventually(lambda last=last: any(c.step == last and c.status == "durable" for c in reader.checkpoints()))
        except AssertionError:
            sys.stderr.write((tmp_path / "log").read_text()[-8000:])
            raise

    steps = reader.load(keys=["steps"])["steps"]
    assert list(map(len, steps)) == [2] * 2 + [3] * 3 + [1] * 2 + [4] * 5
    for name in ("47 0", "47 1", "131 0", "131 1"):
        epochs, sizes = collections.defaultdict(list), collections.defaultdict(dict)
        for step in steps:
            for epoch, batch in (rank[name] for rank in step):
                epochs[epoch] += batch
                sizes[epoch][len(step)] = None
        samples = int(name.split()[0])
        assert [list(sizes[epoch]) for epoch in (0, 1)] == (
            [[2, 3], [3, 1, 4]] if samples == 47 else [[2, 3, 1, 4], [4]]
        )
        for epoch in range(max(epochs)):
            assert set(epochs[epoch]) == set(range(samples)), name
            # Fewer than one for each rank at each resize, and at the end, where the sampler fills its last round up.
            ranks = list(sizes[epoch])
            assert len(epochs[epoch]) - samples <= sum(count - 1 for count in [*ranks[1:], ranks[-1]]), name
    drawn = [[rank["drawn"] for rank in step] for step in steps]
    assert all(one == step[rank - rank % 2] for step in drawn for rank, one in enumerate(step))
    assert len({one for step in drawn for one in step}) == sum(len(step[::2]) for step in drawn)
