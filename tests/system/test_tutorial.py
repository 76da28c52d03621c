"""The tutorial's loops resume to the weights of an unbroken run, and the traps that it warns of are real."""

import collections
import json
import os
import re
import sys

import pytest
import torch.distributed as dist

import ckptd
from support.processes import ROOT, cli, die

EXAMPLE = (ROOT / "examples" / "port_a_loop.py").read_text()
BEFORE, AFTER, PREFETCHING = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
PRELOAD = ("torchdata.stateful_dataloader",)

pytestmark = pytest.mark.slow


def run_script(source, folder, name, last_step):
    """It is killed once `last_step` is buffered."""
    save = ckptd.Checkpointer.save

    def save_and_die(self, step, *args, **options):
        saved = save(self, step, *args, **options)
        if step == last_step:
            saved.wait("buffered")
            die()

    os.chdir(folder)
    # The launcher has the process group.
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    ckptd.Checkpointer.save, sys.argv = save_and_die, ["train.py", "--steps", "80", "--save-every", "4"]
    exec(source.replace('"tutorial"', repr(name)), {"__name__": "__main__"})


@pytest.fixture
def train(launch, shared_sidecar, run, tmp_path):
    """Runs the example with this loop in it, and returns the digest of its weights."""

    def to_the_end(loop, kills=(), ranks=None):
        assert AFTER in EXAMPLE
        env, name = {"CKPTD_ADDRESS": shared_sidecar.address}, f"{run}-{len(kills)}"
        for step in (*kills, None):
            job = launch(run_script, EXAMPLE.replace(AFTER, loop), tmp_path, name, step, ranks=ranks, env=env)
            assert (job.wait() == 0) == (step is None), job.output
        assert not kills or f"step {kills[-1]} " in job.output
        return re.search(r"step 80, weights (\w+)", job.output)[1]

    return to_the_end


@pytest.mark.parametrize("ranks", [None, 2], ids=["alone", "two ranks"])
def test_the_port_trains_as_the_old_loop_did_wherever_it_is_killed(train, ranks):
    # Twice in one epoch, at an epoch's end, and in a later epoch.
    assert train(AFTER, kills=[4, 12, 32, 44], ranks=ranks) == train(BEFORE, ranks=ranks)


@pytest.mark.parametrize(("workers", "kills"), [(0, [4, 8, 12]), (1, [8, 16, 20])], ids=["in an epoch", "across"])
def test_the_script_is_resized_as_it_stands(launch, shared_sidecar, run, tmp_path, workers, kills):
    noting = f"    open({str(tmp_path / 'seen')!r}, 'a').write(f'{{state[\"epoch\"]}} {{inputs[:, 0].tolist()}}\\n')\n"
    source = EXAMPLE.replace("    loss.backward()\n", "    loss.backward()\n" + noting)
    source = source.replace("batch_size=32", f"batch_size=32, num_workers={workers}")
    for ranks, step in zip((2, 3, 1, 4), (*kills, None), strict=True):
        job = launch(
            run_script, source, tmp_path, run, step, ranks=ranks, env={"CKPTD_ADDRESS": shared_sidecar.address}
        )
        assert (job.wait() == 0) == (step is None), job.output
    epochs = collections.defaultdict(list)
    for epoch, batch in (line.split(maxsplit=1) for line in (tmp_path / "seen").read_text().splitlines()):
        epochs[int(epoch)] += json.loads(batch)
    whole = [epochs[epoch] for epoch in range(max(epochs))]
    assert len(whole) > 5 and all(set(seen) == set(whole[-1]) and len(set(seen)) == 1024 for seen in whole)
    # Fewer than one for each rank repeat at a resize, and as many fill up an epoch's last round.
    assert sum(map(len, whole)) - 1024 * len(whole) <= 2 + 0 + 3 + 2


def test_a_loader_with_workers(train):
    loop = AFTER.replace("batch_size=32", "batch_size=32, num_workers=1")
    assert train(loop, kills=[12, 32]) == train(BEFORE)


def test_a_prefetched_batch_and_the_check_of_a_port(train, shared_sidecar, run, tmp_path, embedded):
    assert train(PREFETCHING, kills=[12]) == train(PREFETCHING)
    files = [tmp_path / f"{kills}.safetensors" for kills in (0, 1)]
    for kills, file in enumerate(files):
        assert cli("export", f"{run}-{kills}", "80", file, "--store", embedded(shared_sidecar.store)).returncode == 0
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize(
    ("loop", "right", "wrong"),
    [
        (AFTER, ', "loader": loader', ""),
        (AFTER, ", generator=torch.Generator()", ""),
        (AFTER, '"rng": ckptd.RNG(), ', ""),
        (PREFETCHING, 'state["next"]', "upcoming"),
    ],
    ids=["no loader", "no generator of its own", "no generators", "no prefetched batch"],
)
def test_each_trap_changes_the_result(train, loop, right, wrong):
    assert train(loop.replace(right, wrong), kills=[12]) != train(loop.replace(right, wrong))
