import gc

from ckptd_service.node.runtime import collector


def full_collections():
    return gc.get_stats()[2]["collections"]


def test_a_large_job_puts_full_collections_off_until_the_heap_has_grown(monkeypatch):
    monkeypatch.setattr(collector, "_GROWTH_IN_BLOCKS", 100_000)
    usual, subject = gc.get_threshold(), collector.Collector()
    subject.suit(1000)
    before = full_collections()
    subject.suit(1000)
    heap = [[] for _ in range(400_000)]
    assert full_collections() == before
    subject.suit(1000)
    assert full_collections() == before + 1
    del heap
    subject.suit(2)
    assert gc.get_threshold() == usual
