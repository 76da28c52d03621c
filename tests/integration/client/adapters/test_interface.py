"""`ckptd.adapter`, as an adapter outside the package would use it."""

import pytest
import torch
import torch.distributed as dist

import ckptd
from ckptd.adapter import Connector
from support.processes import cli_json, eventually
from support.states import assert_same, weights


def steps(ckpt):
    return [checkpoint.step for checkpoint in ckpt.checkpoints() if not checkpoint.abandoned]


def test_looking_moves_nothing_until_the_adapter_resumes(connect):
    with connect() as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, weights(step))
    connector = Connector(ckpt := connect())
    older, latest = connector.read(state := weights(0), 1), connector.find()
    assert_same(state, weights(1))
    with pytest.raises(ckptd.NotFound):
        connector.find("no such name")
    with pytest.raises(ckptd.RunExists, match="Pass resume=True to continue it"):
        connector.check_can_save("Pass resume=True")
    assert (older.checkpoint.step, latest.resume()) == (1, 3)
    ckpt.save(3, state)
    connector.find(1)
    ckpt.save(4, state).wait()
    assert steps(ckpt) == [1, 2, 3, 3, 4]

    assert connector.find(2).resume() == 2
    ckpt.save(2, state).wait()
    assert steps(ckpt) == [1, 2, 2]
    with pytest.raises(ckptd.CkptdError, match="resumed from this already"):
        latest.resume()


def test_a_limit_is_one_more_rule_for_the_sidecar_and_for_prune(shared_sidecar, connect, run):
    connector = Connector(ckpt := connect(keep_best="loss"))
    connector.keep_newest(2, "epoch-")
    for step in range(1, 7):
        ckpt.save(step, {}, metrics={"loss": abs(step - 2)}, aliases=[f"epoch-{step}"])
    connector.finish()
    assert steps(ckpt) == [2, 5, 6]
    assert cli_json("prune", run, "--yes", "--store", shared_sidecar.store)["deleted"] == []


def change_the_limit(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.restore({})
        for count, saves in ((3, (1, 2, 3, 4)), (None, (5,)), (2, (6,))):
            (connector := Connector(ckpt)).keep_newest(count, "epoch-")
            for step in saves:
                ckpt.save(step, {}, aliases=[f"epoch-{step}"])
            connector.finish()
            yield steps(ckpt)
            dist.barrier()


def limits_in_turn(address, run):
    return list(change_the_limit(address, run))


def test_a_limit_may_change_after_a_restore_and_between_saves(shared_sidecar, launch, run):
    expected = [[2, 3, 4], [2, 3, 4, 5], [5, 6]]
    assert launch(limits_in_turn, shared_sidecar.address, run, ranks=2).results() == [expected] * 2


def test_a_change_of_limit_does_not_undo_a_rollback(shared_sidecar, connect, run):
    ckpt = shared_sidecar.client(run)
    for step in (1, 2):
        ckpt.save(step, {}).wait()
    connect().rollback(1)
    Connector(ckpt).keep_newest(1, "epoch-")
    with pytest.raises(ckptd.Fenced):
        ckpt.save(3, {}).wait()
    assert connect().get().step == 1


def test_a_removal_waits_for_the_newest_save_and_outlasts_a_restart_of_the_sidecar(serve_s3, proxy):
    sidecar = serve_s3()
    (connector := Connector(ckpt := sidecar.client())).keep_named()
    for step, name in enumerate("abc", 1):
        ckpt.save(step, {}, aliases=[name]).wait()
    connector.release("a")
    connector.finish()
    assert steps(ckpt) == [2, 3]

    hold = proxy.hold()
    ckpt.save(4, {}, aliases=["d"])
    connector.release("b")
    eventually(lambda: hold.fired)
    assert steps(ckpt) == [2, 3, 4]
    sidecar.restart()
    hold.lift()
    eventually(lambda: steps(ckpt) == [3, 4])


def test_a_removal_before_the_first_save_waits_for_one_and_spares_other_aliases(connect):
    with connect() as ckpt:
        for step, aliases in enumerate([["a", "kept"], ["b"], ["c"]], 1):
            ckpt.save(step, {}, aliases=aliases)
    (connector := Connector(ckpt := connect())).keep_named()
    connector.find().resume()
    for alias in "abc":
        connector.release(alias)
    connector.finish()
    assert steps(ckpt) == [1, 2, 3]
    ckpt.save(4, {}, aliases=["d"])
    connector.finish()
    assert steps(ckpt) == [1, 4]


@pytest.mark.slow
def test_a_removal_is_remembered_through_a_thousand_others(connect):
    (connector := Connector(ckpt := connect())).keep_named()
    ckpt.save(1, {}, aliases=["first"], tags=["kept"])
    connector.release("first")
    for step in (2, 3):
        ckpt.save(step, {}, aliases=["last"]).wait()
        for number in range(500):
            connector.release(f"{step}-{number}")
        connector.finish()
    assert steps(ckpt) == [1, 3]
    ckpt.save(4, {}, aliases=["last"], tags=["kept"])
    connector.finish()
    assert steps(ckpt) == [4]


def save_on_rank_0(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.restore({})
        Connector(ckpt).act_alone()
        return ckpt.save(1, {}).wait().world_size if dist.get_rank() == 0 else None


def test_a_checkpointer_that_is_in_use_can_still_act_alone(shared_sidecar, launch, run):
    assert launch(save_on_rank_0, shared_sidecar.address, run, ranks=2).results() == [1, None]


def test_parts_are_read_by_their_paths(connect):
    connect().save(1, {"layers": [{"w": torch.arange(6)}], 7: "seven"}).wait()
    parts = Connector(ckpt := connect()).open()
    outline = parts.outline()
    assert (outline["layers"][0]["w"].shape, outline["layers"][0]["w"].is_meta, outline["7"]) == ((6,), True, None)
    piece = torch.zeros(2, dtype=torch.int64)
    assert parts.read([(("layers", 0, "w"), ckptd.Sharded((6,), [((3,), piece)]))], [("7",)]) == ["seven"]
    assert piece.tolist() == [3, 4]
    with pytest.raises(ckptd.NotFound, match="no key 'layers/1'"):
        parts.read([], [("layers", 1)])
    assert ckpt.save(2, {}).wait().status == "durable"
