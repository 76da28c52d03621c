import pytest

from ckptd_service.core.records import AttemptRecord
from ckptd_service.repository.commits import Commits
from ckptd_service.repository.run import StoredRun
from ckptd_service.stores import open_store

ATTEMPT = "000001-00000000"


@pytest.mark.parametrize(("rewrite_seconds", "hints"), [(0, [0, 1, 2]), (3600, [0, 0, 2])])
def test_a_backlog_leaves_latest_to_its_last_flush_where_that_is_throttled(tmp_path, rewrite_seconds, hints):
    (store := open_store(str(tmp_path))).rewrite_seconds = rewrite_seconds
    commits = Commits(
        run := StoredRun(store, "run"), AttemptRecord(id=ATTEMPT, parent=None, world_size=1, created_at=0)
    )
    ids = [f"{ATTEMPT}-{step:012d}-0000" for step in range(3)]
    for id in ids:
        commits.begin(id, None, None)
    assert [commits.confirm(id, is_latest=True) and ids.index(run.hint()) for id in ids] == hints
