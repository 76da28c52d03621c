"""NaN and Inf: what is found, what raises no alarm, and the way back."""

import copy
import math
import os
import re

import pytest
import torch
from torch import nn

import ckptd
from support.processes import cli, cli_json, eventually
from support.states import assert_same, snapshot, train, training, weights

EIGHT_BITS = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu
DTYPES = *EIGHT_BITS, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128


def diverge(state):
    with torch.no_grad():
        state["model"][0].weight[3, 2] = math.nan


def run_until(ckpt, last, bad_from, stage="buffered"):
    """Returns the state of the last sound step."""
    state, sound = training(), None
    for step in range(1, last + 1):
        if step == bad_from:
            sound = copy.deepcopy(snapshot(state))
            diverge(state)
        train(state)
        ckpt.save(step, state, aliases=["last"]).wait(stage)
    return sound


def steps(ckpt):
    return [checkpoint.step for checkpoint in ckpt.checkpoints()]


def test_after_twenty_unnoticed_nan_saves_the_last_sound_step_restores(connect, caplog):
    with connect(keep_last=3) as ckpt:
        sound = run_until(ckpt, 25, bad_from=6)
    first, reminder = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert re.match(r"step 6 is suspect: model/0.weight has NaN on rank 0;.* healthy checkpoint, step 5\.", first)
    assert "10 saves in a row" in reminder

    ckpt, state = connect(), training(1)
    assert [(c.step, c.health) for c in ckpt.checkpoints()] == [
        (n, "ok" if n < 6 else "suspect") for n in (3, 4, 5, 23, 24, 25)
    ]
    with pytest.raises(ckptd.Unhealthy, match=r"step 25 of run .* is suspect: .* newest healthy one is step 5\."):
        ckpt.restore(state)
    assert ckpt.restore(state, "healthy").step == 5
    assert_same(snapshot(state), sound)


def test_skip_unhealthy_goes_on_from_the_last_sound_step_and_deletes_nothing_for_it(connect, caplog):
    with connect(keep_last=2) as ckpt:
        sound = run_until(ckpt, 7, bad_from=4)
    with connect(keep_last=2, skip_unhealthy=True) as ckpt:
        assert ckpt.get().step == 7
        assert [ckpt.read({}, ref).step for ref in ("latest", "last", 7)] == [3, 3, 7]
        assert_same(ckpt.load(keys="model")["model"], sound["model"])
        state = training(1)
        assert ckpt.restore(state).step == 3
        assert_same(snapshot(state), sound)
        assert "As skip_unhealthy is set, step 3 is used" in caplog.text
        for step in (4, 5, 6):
            assert ckpt.save(step, state).wait().health == "ok"
    assert [(c.step, c.abandoned) for c in connect().checkpoints()] == [(6, True), (7, True), (5, False), (6, False)]


def test_with_no_healthy_checkpoint_a_run_is_not_taken_for_new(connect):
    run_until(connect(), 2, bad_from=1, stage="durable")
    with pytest.raises(ckptd.NotFound, match=r"no checkpoint on the line .* is healthy"):
        connect().get("healthy")
    with pytest.raises(ckptd.Corrupt, match=r"no healthy checkpoint before it.*ckptd mark \S+ 2 ok"):
        connect(skip_unhealthy=True).restore(training())


@pytest.mark.parametrize(("scale", "transport"), [(0.01, "stream"), (100, "shm")])
def test_one_bad_number_in_a_large_tensor_is_found_in_every_dtype(ckpt, scale, transport):
    torch.manual_seed(0)
    count = 5 * 2**20 + 3
    numbers = (torch.rand(count) - 0.5) * scale
    for step, dtype in enumerate(DTYPES):
        good = (numbers.abs() + scale if dtype == torch.float8_e8m0fnu else numbers)[: count // dtype.itemsize].to(
            dtype
        )
        has_inf = dtype not in EIGHT_BITS or dtype == torch.float8_e5m2
        bad = {"nan": math.nan, "minus nan": -math.nan} | ({"inf": math.inf, "minus inf": -math.inf} if has_inf else {})
        state = {"sound": {"weight": good}} | {name: {"weight": good.clone()} for name in bad}
        for (name, value), at in zip(bad.items(), (0, -1, len(good) // 2, len(good) // 3), strict=False):
            state[name]["weight"][at] = torch.tensor(value).to(dtype)
        expected = [f"{name}/weight has {'NaN' if 'nan' in name else 'Inf'} on rank 0" for name in bad]
        # From the start, -inf would be taken for a mask.
        ckpt.save(step, {name: {"weight": good[:1].clone()} for name in state})
        assert list(ckpt.save(step, state).wait("buffered").findings) == expected, dtype


def test_among_small_tensors_only_the_bad_ones_are_named(ckpt):
    # As floats, these integers are NaN.
    state = {f"t{n}": torch.full([n + 1], -1) if n % 7 == 0 else nn.Parameter(torch.ones(n + 1)) for n in range(200)}
    state[("a", 1)] = {3: [nn.Parameter(torch.tensor(math.inf))]}
    with torch.no_grad():
        state["t100"][-1], state["t101"][0] = math.nan, math.inf
    assert ckpt.save(1, state).wait().findings == (
        "t100 has NaN on rank 0",
        "t101 has Inf on rank 0",
        "('a', 1)/3/0 has Inf on rank 0",
    )


@pytest.mark.parametrize("as_dicts", [False, True], ids=["objects", "state dicts"])
def test_an_optimizers_state_counts_from_the_first_save(connect, as_dicts):
    train(state := training())
    state["optimizer"].state[state["model"][4].bias]["exp_avg_sq"][0] = math.inf
    (finding,) = connect().save(1, snapshot(state) if as_dicts else state).wait().findings
    assert re.fullmatch(r"optimizer/state/(4.bias|5)/exp_avg_sq has Inf on rank 0", finding)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(300))
        self.register_buffer("unknown", torch.full([3], math.nan))
        self.frozen_mask = nn.Parameter(nn.Transformer.generate_square_subsequent_mask(4), requires_grad=False)
        self.observer = torch.ao.quantization.MinMaxObserver()


@pytest.mark.parametrize("as_dicts", [False, True], ids=["objects", "state dicts"])
def test_masks_and_observers_raise_no_alarm_but_a_new_nan_does_for_as_long_as_it_lasts(serve, as_dicts, caplog):
    sidecar, model = serve(), Masked()

    def save(ckpt, step):
        return ckpt.save(step, {"model": model.state_dict() if as_dicts else model}).wait().findings

    ckpt = sidecar.client()
    assert save(ckpt, 1) == ()
    model.observer(torch.ones(2))
    assert save(ckpt, 2) == ()
    model.observer.reset_min_max_vals()
    sidecar.restart()
    assert save(ckpt, 3) == ()
    assert "suspect" not in caplog.text

    # A job's first save is compared with the checkpoint that it has resumed from.
    (ckpt := sidecar.client()).restore({"model": model})
    model.norm.running_var[1], model.mask[0, 0] = math.inf, math.nan
    found = ("model/mask has NaN on rank 0",)
    assert [save(ckpt, step) for step in (4, 5)] == [found] * 2
    (ckpt := sidecar.client()).restore({"model": model}, 5)
    assert save(ckpt, 6) == found

    ckpt.mark(6, "ok")
    (ckpt := sidecar.client()).restore({"model": model})
    assert save(ckpt, 7) == ()


def test_a_mask_that_is_added_later_raises_no_alarm(connect):
    mask = {"mask": torch.full([2], -math.inf)}
    with connect() as ckpt:
        ckpt.save(1, weights(1))
    with connect() as ckpt:
        ckpt.restore(weights(0))
        assert ckpt.save(2, weights(2) | mask).wait().health == "ok"
        assert ckpt.save(3, weights(3) | mask | {"table": torch.full([2], math.nan)}).wait().health == "ok"


def test_fp16_training_with_skipped_steps_raises_no_alarm(connect, caplog):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 1))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_factor=64.0, growth_interval=2)
    optimizer, norms = torch.optim.AdamW(model.parameters()), []
    with connect() as ckpt:
        for step in range(1, 16):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(norm := nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            scaler.step(optimizer)
            scaler.update()
            state = {"model": model, "optimizer": optimizer, "scaler": scaler, "grad_norm": norm}
            ckpt.save(step, state, metrics={"grad_norm": norm})
    is_finite = [bool(norm.isfinite()) for norm in norms]
    assert False in is_finite[is_finite.index(True) :], "no step was skipped after one that was not"
    assert {checkpoint.health for checkpoint in connect().checkpoints()} == {"ok"}
    assert "suspect" not in caplog.text


def test_under_persist_every_the_last_sound_save_is_flushed_once_the_next_is_suspect(serve):
    sidecar = serve()
    run_until(sidecar.client(persist_every="1h"), 12, bad_from=8)
    eventually(lambda: [c["step"] for c in cli_json("ls", "run", "--store", sidecar.store)] == [1, 7])
    assert sidecar.restart(wipe=True).client().get("healthy").step == 7


@pytest.mark.parametrize("limit", ["keep_newest", "keep_named"])
def test_a_frameworks_limit_keeps_the_last_sound_checkpoint_too(connect, limit):
    with connect() as ckpt:
        connector = ckptd.adapter.Connector(ckpt)
        connector.keep_newest(1, "la") if limit == "keep_newest" else connector.keep_named()
        run_until(ckpt, 6, bad_from=3)
    assert steps(connect()) == [2, 6]


def test_a_buffered_verdict_survives_the_sidecar(serve_s3, proxy):
    sidecar, hold = serve_s3(), proxy.hold()
    run_until(ckpt := sidecar.client(), 2, bad_from=2)
    eventually(lambda: hold.fired)
    sidecar.restart()
    assert [(c.status, c.health) for c in ckpt.checkpoints()] == [("buffered", "ok"), ("buffered", "suspect")]
    hold.lift()
    ckpt.flush()
    assert cli_json("show", "run", "--store", sidecar.store, env=proxy.env)["health"] == "suspect"


def test_it_shows_everywhere(serve, embedded, tmp_path):
    sidecar = serve(store=embedded())
    run_until(sidecar.client(), 3, bad_from=3, stage="durable")
    finding, env = "model/0.weight has NaN on rank 0", {"CKPTD_STORE": sidecar.store}
    listed = cli("ls", "run", env=env).stdout
    assert re.search(r"\b3 .*latest, \(suspect\)", listed)
    assert re.search(rf"step 3, is suspect: {finding}.*The newest healthy one is step 2", listed)
    assert re.search(r"^run .* suspect ", cli("ls", env=env).stdout, re.MULTILINE)
    assert re.search(rf"^health +suspect\n +{finding}", cli("show", "run", env=env).stdout, re.MULTILINE)
    verified = cli("verify", "run", env=env)
    assert (verified.returncode, finding in verified.stdout, "All are sound" in verified.stdout) == (0, True, False)
    assert "All are sound" in cli("verify", "run", "healthy", env=env).stdout
    assert f"Note: step 3 is suspect: {finding}" in cli("export", "run", 3, tmp_path / "out", env=env).stdout
    assert finding in cli("status", "--address", sidecar.address).stdout
    assert sidecar.get("/v1/runs/run")["latest"]["findings"][0] == finding
    assert sidecar.get("/v1/runs/run/checkpoints/healthy")["step"] == 2
    metrics = sidecar.request("GET", "/metrics").text
    assert 'ckptd_run_suspect{run="run"} 1' in metrics
    assert "ckptd_suspect_checkpoints_total 1" in metrics
    assert f"step 3 is suspect: {finding}" in sidecar.log


def test_marks_override_the_checks_and_steer_retention(serve):
    sidecar = serve(env={"CKPTD_TOKEN": "0123456789abcdef"})
    os.environ["CKPTD_TOKEN"] = "0123456789abcdef"
    with sidecar.client() as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, weights(step))
        marked = ckpt.mark("latest", "suspect", "the loss\nspiked \x1b[2J")
    assert (marked.step, marked.findings) == (4, ("it was marked as suspect: the loss spiked \\x1b[2J",))
    assert cli("mark", "run", "latest~1", "Suspect", "--store", sidecar.store).stdout == "Marked step 3 as suspect.\n"
    assert cli("prune", "run", "--keep-last", 1, "--yes", "--store", sidecar.store).returncode == 0
    assert steps(sidecar.client()) == [2, 3, 4]

    headers, path = {"Authorization": "Bearer 0123456789abcdef"}, "/v1/runs/run/checkpoints/4/mark"
    reply = sidecar.request("PUT", path, json={"health": "ok", "reason": "it recovered"}, headers=headers).json()
    assert (reply["health"], reply["findings"], sidecar.client().get("healthy").step) == ("ok", [], 4)
    assert "ok, as marked: it recovered" in cli("show", "run", "--store", sidecar.store).stdout
    assert '{"health": "ok"}' in sidecar.request("PUT", path, json={"health": "bad"}, headers=headers).json()["message"]
    with pytest.raises(ValueError, match="'ok' or 'suspect', not 'bad'"):
        sidecar.client().mark(4, "bad")


def test_refs_that_count_back(connect):
    ckpt = connect(keep_best="loss", keep_last=9)
    saved = [ckpt.save(step, {}, metrics={"loss": abs(step - 30)}).wait() for step in (10, 20, 30, 40)]
    ckpt.restore({}, 20)
    ckpt.save(25, {}, tags=["v1"]).wait()
    refs = "latest~0", "latest~1", "LATEST~", "v1~2", "healthy~1", "25~1~1", "best~1", f"{saved[3].id}~1"
    assert [ckpt.get(ref).step for ref in refs] == [25, 20, 20, 10, 20, 10, 10, 30]
    with pytest.raises(ckptd.NotFound, match="has 2 checkpoints before step 25, not 3"):
        ckpt.get("latest~3")


def test_saving_one_step_again_and_again_pushes_no_other_out(connect):
    with connect(keep_last=3) as ckpt:
        for step in (1, 2, 3, 4, 4, 4, 4, 4):
            ckpt.save(step, weights(step))
    assert steps(connect()) == [2, 3, 4, 4, 4]


def test_a_suspect_checkpoint_with_a_good_score_does_not_displace_the_best_sound_one(connect):
    with connect(keep_last=1, keep_best="loss") as ckpt:
        for step, loss, value in ((1, 0.2, 1.0), (2, 0.3, 2.0), (3, 0.4, 3.0), (4, 0.1, math.nan), (5, 9.0, math.nan)):
            ckpt.save(step, {"weight": torch.tensor([value])}, metrics={"loss": loss}).wait()
    assert steps(connect()) == [1, 3, 4, 5]
    assert connect(skip_unhealthy=True).read({}, "best").step == 1


def test_plain_tensors_count_as_weights_only_where_nothing_else_is(connect):
    ckpt, model, healths = connect(), nn.Linear(2, 2), []
    beside = [(math.nan, {"model": model}), (math.nan, {"model": model.state_dict()})]
    for step, (value, more) in enumerate([(0.0, {}), (math.inf, {}), (math.nan, {}), *beside]):
        healths.append(ckpt.save(step, {"w": torch.tensor([value])} | more).wait("buffered").health)
    assert healths == ["ok", "ok", "suspect", "ok", "ok"]


def test_weights_and_moments_in_state_dicts_count_beside_a_live_model(connect):
    ckpt, other = connect(), nn.Sequential(nn.Linear(2, 2))
    entries = {"square_avg": torch.ones(2)}
    files = {"fp32_flat_groups": [torch.ones(2)]}
    state = {"model": nn.Linear(2, 2), "other": other.state_dict(), "rms": {"state": {0: entries}}, "zero": files}
    assert ckpt.save(1, state).wait().health == "ok"
    other[0].weight.data[0] = entries["square_avg"][0] = files["fp32_flat_groups"][0][0] = math.nan
    found = "other/0.weight", "rms/state/0/square_avg", "zero/fp32_flat_groups/0"
    assert ckpt.save(2, state).wait().findings == tuple(f"{path} has NaN on rank 0" for path in found)


def test_what_a_sound_run_gains_beside_its_weights_is_noted_and_resumed_from(connect, shared_sidecar, run, caplog):
    def start():
        tables = {"logits": torch.zeros(4), "recall": torch.zeros(4), "replay": {"weight": torch.ones(4)}}
        return training() | tables | {"norms": {"0.weight": torch.zeros(())}, "masked": Masked()}

    state = start()
    with connect() as ckpt:
        for step in range(1, 6):
            if step == 2:
                state["logits"][0], state["recall"][0], state["replay"]["weight"][0] = -math.inf, math.nan, math.inf
                state["masked"].norm.running_var[0] = state["norms"]["0.weight"] = torch.tensor(math.inf)
            ckpt.save(step, state)
    found = connect(skip_unhealthy=True).restore(start())
    odd = "logits has Inf", "recall has NaN", "replay/weight has Inf", "masked/norm.running_var has Inf"
    assert (found.step, found.health, found.findings) == (5, "ok", ())
    assert found.notes == tuple(f"{one} on rank 0" for one in odd)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert re.search(r"^note +logits has Inf", cli("show", run, "--store", shared_sidecar.store).stdout, re.MULTILINE)


def test_weights_that_have_minus_inf_or_any_bits_by_design_raise_no_alarm(connect):
    model, ckpt = nn.Linear(2, 2), connect()
    model.transitions = nn.Parameter(torch.tensor([0.0, -math.inf]))
    model.packed = nn.Parameter(torch.full([4], 255, dtype=torch.uint8).view(torch.bfloat16), requires_grad=False)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.bias]["least_loss"] = torch.tensor(math.inf)
    state = {"model": model, "optimizer": optimizer, "own": torch.zeros(2, requires_grad=True)}
    assert [ckpt.save(step, state).wait().health for step in (1, 2)] == ["ok", "ok"]
    model.weight.data[0, 0], model.transitions.data[0], state["own"].data[0] = -math.inf, math.nan, math.inf
    found = "model/weight has Inf", "model/transitions has NaN", "own has Inf"
    assert ckpt.save(3, state).wait().findings == tuple(f"{one} on rank 0" for one in found)


def test_verify_names_the_suspect_steps_and_show_mends_slips(serve):
    run_until((sidecar := serve()).client(), 3, bad_from=2, stage="durable")
    env = {"CKPTD_STORE": sidecar.store}
    assert "Steps 2 and 3 are suspect: " in cli("verify", "run", env=env).stdout
    assert "Did you mean 'latest~2'?" in cli("show", "run", "latest-2", env=env).stderr
    assert "`--key model`" in cli("show", "run", "--keys", "model", env=env).stderr
