"""Retention deletes what the policy names, and nothing that anyone needs."""

import math
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptd
from ckptd_common.names import CheckpointId
from ckptd_service.core import records
from support.processes import cli, cli_json, eventually, flip
from support.states import assert_same, weights


def steps(ckpt):
    return [checkpoint.step for checkpoint in ckpt.checkpoints()]


@pytest.mark.parametrize("any_store", ["folder", "s3"], indirect=True)
def test_the_rules_add_up_and_are_applied_by_close(serve, any_store):
    store, env = any_store
    sidecar = serve(store=store, env=env)
    with sidecar.client(keep_last=2, keep_every=4, keep_best=ckptd.Best("acc", mode="max")) as ckpt:
        for step, acc in enumerate([0.1, 0.2, 0.9, 0.3, math.nan, 0.4, 0.5, 0.6, 0.7, 0.8, 0.1], 1):
            ckpt.save(step, weights(step, 0.3), metrics={"acc": acc}, tags=["first"] * (step == 1))
    assert [c["step"] for c in cli_json("ls", "run", "--store", store, env=env)] == [1, 3, 4, 8, 10, 11]
    assert cli_json("verify", "run", "--store", store, env=env)["damage"] == []
    assert cli_json("prune", "run", "--store", store, env=env)["freed_bytes"] == 0


def test_a_failed_upload_costs_no_older_checkpoint(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client(keep_last=1)
    ckpt.save(1000, weights(1)).wait()
    outage = proxy.outage("^PUT .*/commits/")
    ckpt.save(1500, weights(2))
    eventually(lambda: outage.fired)
    assert cli("prune", "run", "--yes", "--abandoned", "--store", sidecar.store, env=sidecar.env).returncode == 0
    assert_same(serve_s3().client().load(), weights(1))
    outage.lift()
    ckpt.close()
    assert steps(sidecar.client()) == [1500]


def test_file_times_play_no_part(shared_sidecar, connect, run):
    with connect() as ckpt:
        for step in (8, 9, 10, 11, 100):
            ckpt.save(step, {})
    for age, path in enumerate(sorted(shared_sidecar.run_folder(run).rglob("*"))):
        os.utime(path, (1e9 - age, 1e9 - age))
    assert cli("prune", run, "--keep-last", 3, "--yes", "--store", shared_sidecar.store).returncode == 0
    assert steps(connect()) == [10, 11, 100]


def test_restarts_change_nothing(serve):
    sidecar = serve()
    for step, loss in enumerate([0.5, 0.2, 0.4, 0.3, 0.6], 1):
        with sidecar.client(keep_last=2, keep_best="loss") as ckpt:
            ckpt.restore({})
            ckpt.save(step, {}, metrics={"loss": loss})
        sidecar.restart(wipe=True)
    assert (steps(sidecar.client()), sidecar.client().get("best").step) == ([2, 4, 5], 2)


def test_unscored_checkpoints_wait_for_their_metric(connect, caplog):
    with connect(keep_best=ckptd.Best("loss", pending=3)) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, {})
    assert steps(connect()) == [1, 2, 3, 4, 5]
    assert caplog.text.count("keep_best goes by 'loss'") == 1
    with connect(keep_best=ckptd.Best("loss", pending=3)) as ckpt:
        ckpt.restore({})
        ckpt.record(3, {"loss": 0.1})
        ckpt.save(6, {})
        ckptd.adapter.Connector(ckpt).finish()
        assert steps(ckpt) == [3, 4, 5, 6]
        for step in (4, 5, 6):
            ckpt.record(step, {"loss": 0.5})
    assert steps(connect()) == [3, 6]


def test_nothing_is_deleted_while_no_save_has_the_best_rules_metric(connect, shared_sidecar, run, caplog):
    with connect(keep_last=1, keep_best="val_loss") as ckpt:
        for step in range(1, 13):
            ckpt.save(step, {}, metrics={"eval_loss": abs(step - 2)})
    assert steps(connect()) == list(range(1, 13))
    assert "Retention deletes nothing until one has it" in caplog.text
    assert "so keep_best keeps all" in cli("prune", run, "--yes", "--store", shared_sidecar.store).stderr
    assert connect(keep_best="eval_loss").get("best").step == 2


@pytest.mark.parametrize("name", ["val_accuracy", "f1", "neg_log_loss", "lossless_rate", "error_free", "loss_scale"])
def test_a_best_rule_needs_a_mode_unless_its_name_says_that_lower_is_better(name):
    for make in (lambda: ckptd.Checkpointer("run", keep_best=name), lambda: ckptd.Best(name, count=2)):
        with pytest.raises(ValueError, match=re.escape(f"ckptd.Best({name!r}, mode='max')")):
            make()
    names = "loss", "val/loss_epoch", "valLoss", "LogLoss", "word_error_rate", "Perplexity", "val_ppl"
    assert {ckptd.Best(name).mode for name in names} == {"min"}


@pytest.mark.parametrize(
    ("rule", "losses", "left"), [("loss", [5, 3, 1, 2, 4], [3, 5]), ("loss:max:2", [1, 8, 3, 9, 7, 2], [2, 4, 6])]
)
def test_a_save_that_enters_the_best_is_flushed_under_persist_every(connect, rule, losses, left):
    with connect(keep_best=rule, persist_every="1h") as ckpt:
        for step, loss in enumerate(losses, 1):
            ckpt.save(step, weights(step), metrics={"loss": loss}).wait("buffered")
    assert (steps(connect()), connect().get("best").step) == (left, left[-2])


def test_a_sidecar_that_dies_before_retention_leaves_it_to_the_next(serve_s3, proxy):
    sidecar = serve_s3()
    ckpt = sidecar.client(keep_last=1)
    ckpt.save(1, {})
    hold = proxy.hold("^PUT .*/deleting/")
    ckpt.save(2, {}).wait()
    eventually(lambda: hold.fired)
    sidecar.kill()
    hold.lift()
    sidecar.start()
    ckpt.close()
    assert steps(sidecar.client()) == [2]
    assert cli_json("prune", "run", "--store", sidecar.store, env=sidecar.env)["freed_bytes"] == 0


def test_a_checkpoint_that_is_being_read_stays(serve_s3, proxy):
    writer, reader = serve_s3(), serve_s3()
    ckpt = writer.client(keep_last=1)
    ckpt.save(1, weights(1)).wait()
    hold = proxy.hold(r"^GET .*\.pack")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(reader.client().load)
        eventually(lambda: hold.fired)
        ckpt.save(2, weights(2))
        ckpt.close()
        assert steps(writer.client()) == [1, 2]
        hold.lift()
        assert_same(loading.result(), weights(1))
    eventually(lambda: cli_json("prune", "run", "--yes", "--store", writer.store, env=writer.env)["deleted"])


def test_a_reader_without_write_access_follows_latest_or_is_told(serve_s3, proxy):
    writer, reader = serve_s3(), serve_s3()
    ckpt = writer.client(keep_last=1)
    ckpt.save(1, weights(1)).wait()
    refusal = proxy.refuse(r"^PUT .*/holds/[^.]*\.[0-9]")
    hold = proxy.hold(r"^GET .*0001-0000/.*\.pack")
    with ThreadPoolExecutor() as pool:
        by_step, latest = pool.submit(reader.client().load, 1), pool.submit(reader.client().load)
        eventually(lambda: hold.fired)
        ckpt.save(2, weights(2))
        ckpt.close()
        hold.lift()
        assert_same(latest.result(), weights(2))
        with pytest.raises(ckptd.NotFound, match="no checkpoint at step 1 any more"):
            by_step.result()
    refusal.lift()


@pytest.mark.slow
def test_a_reader_keeps_up_with_a_job_that_deletes_behind_itself(serve):
    writer, reader = serve().client(keep_last=1), serve().client()
    writer.save(0, weights(0, 0.3)).wait()
    done = threading.Event()

    def train():
        for step in range(1, 25):
            writer.save(step, weights(step, 0.3)).wait()
        done.set()

    with ThreadPoolExecutor() as pool:
        training, seen = pool.submit(train), []
        while not (done.is_set() or training.done()):
            state = reader.load()
            assert_same(state, weights(state["seed"], 0.3))
            seen.append(state["seed"])
        training.result()
    assert seen == sorted(seen)
    assert len(set(seen)) > 2


def test_a_store_that_refuses_deletion_is_reported_and_loses_nothing(serve_s3, proxy, caplog):
    sidecar = serve_s3()
    refusal = proxy.refuse("^PUT .*/deleting/")
    with sidecar.client(keep_last=1) as ckpt:
        ckpt.save(1, {})
        ckpt.save(2, {}).wait()
        eventually(lambda: "retention was not applied" in (sidecar.get("/v1/status")["attempts"][0]["error"] or ""))
    assert "retention was not applied: can't write" in caplog.text
    assert steps(sidecar.client()) == [1, 2]
    refusal.lift()


def test_a_damaged_latest_stops_retention(shared_sidecar, connect, run):
    with connect() as ckpt:
        ckpt.save(1, {})
        ckpt.save(2, {})
    flip(max(shared_sidecar.run_folder(run).glob("commits/[!.]*")))
    done = cli("prune", run, "--keep-last", 1, "--yes", "--store", shared_sidecar.store)
    assert (done.returncode, "nothing was deleted" in done.stderr) == (1, True)
    assert connect().load(1) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("ref", "left"), [("latest", [4]), (1, [2, 3, 4])])
def test_crashes_are_cleared_but_what_was_abandoned_stays(serve_s3, s3, proxy, ref, left):
    sidecar = serve_s3()
    ckpt = sidecar.client()
    ckpt.save(1, weights(1))
    ckpt.save(2, weights(2)).wait()
    outage = proxy.outage(r"^PUT .*/data/.*\.json")
    ckpt.save(3, weights(3))
    eventually(lambda: outage.fired)
    sidecar.restart(wipe=True)
    outage.lift()

    def stored():
        keys = s3.client.list_objects_v2(Bucket=sidecar.store.split("/")[2], Prefix="runs/run/data/")["Contents"]
        return sorted({CheckpointId.parse(item["Key"].split("/")[3]).step for item in keys})

    with sidecar.client(keep_last=1) as ckpt:
        ckpt.restore({}, ref)
        ckpt.save(4, weights(4))
    assert stored() == left
    assert cli("prune", "run", "--abandoned", "--yes", "--store", sidecar.store, env=sidecar.env).returncode == 0
    assert stored() == [4]


def test_a_parent_that_goes_before_the_first_save_leaves_the_run_whole(serve_s3, s3, proxy):
    first, second = serve_s3(), serve_s3()
    zombie, job = first.client(keep_last=1), second.client()
    zombie.save(1, weights(1)).wait()
    job.restore({})
    holds = {"Bucket": first.store.split("/")[2], "Prefix": "runs/run/holds/"}
    eventually(lambda: not s3.client.list_objects_v2(**holds)["KeyCount"])
    zombie.save(2, weights(2))
    zombie.close()
    assert steps(first.client()) == [2]
    outage = proxy.outage()
    job.save(2, weights(22))
    eventually(lambda: outage.fired)
    assert_same(first.client().load(), weights(2))
    outage.lift()
    job.close()
    assert_same(first.client().load(), weights(22))


@pytest.mark.slow
def test_thousands_of_checkpoints_cost_a_few_dozen_requests(serve_s3, s3, proxy):
    sidecar = serve_s3()
    policy = {"keep_last": 3000, "keep_best": "loss"}
    with sidecar.client(**policy) as ckpt:
        last = ckpt.save(3000, {}, metrics={"loss": 2.0}).wait()
    bucket = sidecar.store.split("/")[2]
    model = s3.client.get_object(Bucket=bucket, Key=f"runs/run/commits/{last.id}.json")["Body"].read()
    commit = records.decode(records.CommitRecord, model, "")

    def record_at(step):
        id = str(CheckpointId(commit.attempt.id, step, 0))
        copy = commit.model_copy(update={"id": id, "metrics": {"loss": abs(step - 7) / 1e4}})
        return f"runs/run/commits/{id}.json", records.encode(copy)

    s3.put_all(bucket, dict(map(record_at, range(1, 3000))))
    # The saves themselves would have built the cache of scores.
    assert cli_json("prune", "run", "--store", sidecar.store, env=s3.env)["deleted"] == []

    def requests(work):
        sidecar.restart(wipe=True)
        before = len(proxy.requests)
        return work(), len(proxy.requests) - before

    found, cost = requests(lambda: sidecar.client().get())
    assert (found.step, cost <= 13) == (3000, True), cost
    found, cost = requests(lambda: sidecar.client().get("best"))
    assert (found.step, cost <= 17) == (7, True), cost
    with sidecar.restart(wipe=True).client(**policy) as ckpt:
        ckpt.restore({})
        ckpt.save(3001, {}, metrics={"loss": 2.0})
    cost = len(proxy.requests) - max(at for at, line in enumerate(proxy.requests) if line.endswith("/latest"))
    print("requests of one pass:", cost)
    assert cost <= 46
    with pytest.raises(ckptd.NotFound, match="no checkpoint at step 1 any more"):
        sidecar.client().get(1)


@pytest.mark.parametrize(
    ("rule", "left"), [("val_acc:max", [2, 4]), (" val_acc : MAX : 2", [2, 3, 4]), ("val_acc:min", [1, 4])]
)
def test_keep_best_as_the_command_line_spells_it(connect, rule, left):
    with connect(keep_best=rule, timeout="1m") as ckpt:
        for step, score in enumerate([0.1, 0.9, 0.8, 0.2], 1):
            ckpt.save(step, {}, metrics={"val_acc": score})
    assert steps(connect()) == left


@pytest.mark.parametrize(
    "options", [{"keep_best": "acc:maximize"}, {"keep_best": "acc,max"}, {"persist_every": "10 x"}]
)
def test_a_setting_that_is_almost_understood_is_refused(options):
    with pytest.raises(ValueError, match=f"{min(options)}.*Write it like"):
        ckptd.Checkpointer("run", **options)


def test_no_false_alarm_when_another_process_records_the_metric(connect, caplog):
    ckpt, evaluator = connect(keep_best=ckptd.Best("val_loss", pending=2)), connect()
    for step in range(8):
        evaluator.record(ckpt.save(step, {}).wait(), {"val_loss": step})
    assert "keep_best" not in caplog.text
