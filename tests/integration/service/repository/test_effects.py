"""What a confirmation says is what then happens."""

import subprocess

import pytest

from ckptd_service.errors import Changed
from ckptd_service.repository import edits, effects, prune, refs
from ckptd_service.repository.catalog import Catalog
from ckptd_service.repository.history import History
from ckptd_service.stores import open_store
from support.processes import BIN, flip


@pytest.fixture
def now(shared_sidecar, run):
    """Steps 1, 4 and 5 are left. Tags keep the first, and `keep_last` the others."""
    with shared_sidecar.client(run, keep_last=2) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, {}, tags={1: ["first", "old"], 4: ["new"]}.get(step, [])).wait()
    return lambda: History.stored(Catalog(open_store(shared_sidecar.store)), run)


def ask(history, kind, ref, words=""):
    change = effects.Change(kind=kind, id=refs.resolve(history, ref), words=words)
    return change, effects.of(history, change, None)


def test_removing_a_tag_deletes_what_it_says(now, run):
    for tag, foreseen, deleted in [
        ("first", "has another tag", 0),
        ("new", "may delete", 0),
        ("old", "will delete", 1),
    ]:
        assert foreseen in ask(now(), "untag", tag, tag)[1][-1]
        edits.untag(now(), tag)
        assert len(prune.prune(now().catalog, run, prune.Rules()).deleted) == deleted


def test_a_change_is_refused_only_if_its_effects_are_others_by_now(now):
    back, tag = ask(now(), "rollback", "1"), ask(now(), "tag", "5", "release")
    assert "abandons 2 checkpoints: steps 4 and 5" in back[1][-1]
    assert "With skip_unhealthy it takes step 4" in ask(now(), "suspect", "5")[1][-1]
    edits.rollback(now(), refs.resolve(now(), "4"))
    effects.confirm(now(), tag[0], None, tag[1])
    with pytest.raises(Changed):
        effects.confirm(now(), back[0], None, back[1])
    assert "brings step 5 back" in ask(now(), "rollback", tag[0].id)[1][-1]


def test_the_command_rolls_nothing_back_if_a_job_has_saved_since_it_asked(now, shared_sidecar, run):
    command = [BIN / "ckptd", "rollback", run, "4", "--store", shared_sidecar.store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as asking:
        assert any("abandons 1 checkpoint: step 5" in line for line in asking.stderr)
        with shared_sidecar.client(run) as ckpt:
            ckpt.restore({})
            ckpt.save(6, {})
        print("y", file=asking.stdin, flush=True)
        assert "the run has moved" in asking.stderr.read()
    assert (asking.returncode, now().latest()) == (1, refs.resolve(now(), "6"))


def test_a_broken_lineage_does_not_keep_a_rollback_from_being_asked_for(now, shared_sidecar, run):
    edits.rollback(now(), id := refs.resolve(now(), "4"))
    for copy in shared_sidecar.run_folder(run).glob("attempts/*-r*"):
        flip(copy)
    assert "What else it does is unknown" in ask(now(), "rollback", id)[1][-1]
