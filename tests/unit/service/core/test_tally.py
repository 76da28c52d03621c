import pytest

from ckptd_service.core.messages import Upload
from ckptd_service.core.records import Retention
from ckptd_service.core.tally import STORE, Tally
from support.records import UPLOAD, attempt, id_at, summary


def add(tally, node, rank, **fields):
    tally.add(node, summary(1, rank, **fields), {"": b""})


def test_it_is_whole_while_every_rank_has_a_copy_somewhere():
    tally = Tally(id_at(1), attempt(2))
    add(tally, "a", 0)
    assert (tally.whole, tally.describe("incomplete").missing_ranks) == (False, (1,))
    add(tally, "b", 1)
    add(tally, "a", 1, replica=True)
    tally.remove("b", 1)
    assert tally.whole
    tally.remove("a", 1)
    tally.remove("a", 1)
    assert (tally.whole, tally.safe) == (False, False)


def test_it_is_replicated_once_each_shard_has_its_copies_or_is_in_the_store():
    tally = Tally(id_at(1), attempt(2))
    add(tally, "a", 0)
    add(tally, "b", 1)
    assert (tally.safe, tally.replicated) == (True, False)
    tally.set_replicas(1)
    add(tally, "b", 0, replica=True)
    assert not tally.safe
    add(tally, "b", 1, upload=UPLOAD)
    tally.remove("b", 1)
    assert (tally.whole, tally.describe("buffered").replicated) == (True, True)


def test_the_store_comes_before_the_ranks_own_node_and_that_before_a_replica():
    tally, uploaders = Tally(id_at(1), attempt()), []
    for node, fields in (("a", {"replica": True}), ("b", {}), ("a", {"replica": True, "upload": UPLOAD})):
        add(tally, node, 0, **fields)
        uploaders.append(tally.uploader(0))
    assert uploaders == ["a", "b", STORE]


@pytest.mark.parametrize(
    ("every", "fields", "expected"),
    [(None, {}, False), (2, {}, False), (1, {}, True), (None, {"persist": True}, True), (None, {"tags": ("x",)}, True)],
)
def test_what_must_be_flushed(every, fields, expected):
    tally = Tally(id_at(1), attempt(retention=Retention(keep_every=every)))
    add(tally, "a", 0, **fields)
    assert tally.must_flush == expected


def test_a_commit_has_rank_0s_labels_all_tags_and_the_first_upload_of_each_shard():
    tally, older = Tally(id_at(1), attempt(2)), f"{id_at(0)}/{'f' * 32}"
    add(tally, "b", 1, upload=Upload("1" * 32, 5, frozenset({older})), tags=("y",), metrics={"loss": 9}, saved_at=3)
    add(tally, "a", 0, upload=UPLOAD, tags=("x",), aliases=("name",), metrics={"loss": 1}, saved_at=4)
    add(tally, "a", 1, upload=Upload("2" * 32, 6), replica=True)
    commit = tally.commit(None)
    record = commit.record
    assert (record.indexes, record.older_packs, commit.tags) == ((UPLOAD.index, "1" * 32), (older,), ("x", "y"))
    assert (record.metrics, record.aliases) == ({"loss": 1}, ("name",))
    assert (record.nbytes, record.stored_bytes, record.saved_at) == (20, 12, 3)
