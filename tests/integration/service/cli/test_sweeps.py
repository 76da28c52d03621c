"""Runs side by side: where each started from, how each scored, and how two differ."""

import math

import pytest
import torch

import ckptd
from support.processes import cli, cli_json


def state_of(value):
    return {"model": {"w": torch.full([4], float(value))}}


@pytest.fixture
def sweep(serve):
    """A base, two runs that start from its best, one that goes by another metric, and one with no rule."""
    sidecar = serve()

    def train(run, scores, base=None, rule="loss:min"):
        with sidecar.client(run, keep_best=rule, keep_last=2) as ckpt:
            ckpt.restore(state := state_of(0)) or (base and ckpt.restore(state, "best", run=base))
            for step, score in enumerate(scores, 1):
                ckpt.save(step, state_of(score or 0), metrics={"loss": score, "accuracy": 1 / score} if score else {})

    train("base", [5, 3, 4])
    train("fast", [1, 6], "base")
    train("slow", [2.5, 2, None], "base")
    train("other", [10], rule="accuracy:max")
    train("unscored", [0.5], rule=None)
    return sidecar


def test_ls_shows_and_sorts_by_scores(sweep):
    def names(*flags):
        return [run["name"] for run in cli_json("ls", *flags, "--store", sweep.store)]

    assert names() == ["base", "fast", "other", "slow", "unscored"]
    assert names("--sort", "best") == ["other", "fast", "slow", "base", "unscored"]
    assert names("--sort", "Latest") == ["other", "slow", "base", "fast", "unscored"]
    assert names("--sort", "best", "--metric", "accuracy:max") == ["unscored", "fast", "slow", "base", "other"]
    assert names("--sort", "saved") == ["unscored", "other", "slow", "fast", "base"]
    rows = [" ".join(line.split()) for line in cli("ls", "--store", sweep.store).stdout.splitlines()]
    assert rows[0].endswith("METRIC BEST SCORE LATEST SCORE STARTED FROM LAST JOB")
    assert rows[2].endswith("loss 1 (step 1) 6 base (step 2) closed")
    assert sweep.get("/v1/runs/slow")["score"]["latest"] == 2
    for flags, status, said in (
        (["--metric", "los:min"], 1, "They have: 'accuracy' and 'loss'"),
        (["--metric", "loss"], 2, "Write it like loss:min"),
        (["base", "--sort", "best"], 2, "Leave RUN out"),
    ):
        done = cli("ls", *flags, "--store", sweep.store)
        assert (done.returncode, said in done.stderr) == (status, True), done.stderr


def test_the_library_lists_the_same(sweep, monkeypatch):
    monkeypatch.setenv("CKPTD_ADDRESS", sweep.address)
    base, fast, _, slow, unscored = ckptd.runs()
    assert (fast.state, fast.checkpoint_count, fast.latest.step, fast.best.step) == ("closed", 2, 2, 1)
    assert (fast.metric, fast.best_score, fast.latest_score, slow.latest_score) == ("loss", 1, 6, 2)
    assert fast.origin == slow.origin == ("base", base.best.id, 2) and base.origin is None
    assert (unscored.best, unscored.best_score, unscored.latest_score) == (None, None, None)
    assert ckptd.runs(sweep.store, metric="accuracy:max")[-1].best_score == 2


def test_the_origin_outlasts_resumes_retention_and_the_other_run(sweep):
    store, best = ("--store", sweep.store), sweep.client("base").get("best")
    with sweep.client("slow", keep_last=1) as ckpt:
        ckpt.restore(state := state_of(0))
        # As a teacher is, in distillation.
        ckpt.restore(state, run="fast")
        ckpt.save(9, state, metrics={"loss": math.nan})
    assert cli("rm", "base", "--yes", *store).returncode == 0
    for command in ("show", "ls"):
        assert f"step 2 of run 'base' ({best.id})" in cli(command, "slow", *store).stdout
    with sweep.client("slow", start_over=True) as ckpt:
        ckpt.restore(state)
        assert ckpt.save(1, state).wait().origin is None


def test_a_copy_of_one_checkpoint_under_another_name_starts_from_it(sweep):
    source = sweep.client("fast").get(1)
    for run, what in (("branch", ["1"]), ("renamed", [])):
        assert cli("cp", "fast", *what, "--as", run, "--store", sweep.store).returncode == 0
        (ckpt := sweep.client(run)).restore(state := state_of(0))
        assert ckpt.save(5, state).wait().origin == (("fast", source.id, 1) if what else source.origin)
        assert cli("verify", run, "--store", sweep.store).returncode == 0


@pytest.mark.slow
def test_diff_crosses_runs(sweep, embedded):
    done = cli("diff", "base", "best", "latest", "--run", "fast", "--store", embedded(sweep.store))
    assert "From step 2 of 'base' to step 2 of 'fast', 1 tensor" in done.stdout, done.stderr
    found = cli_json("diff", "base", "best", "latest", "--run", "fast", "--store", sweep.store)
    assert (found["second"]["run"], found["tensors"][0]["largest"]) == ("fast", 3)
    assert "there is no run 'fats'" in cli("diff", "base", "2", "2", "--run", "fats", "--store", sweep.store).stderr
