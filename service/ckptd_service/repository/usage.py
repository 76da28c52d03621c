"""Works out what a run takes in its store, and which checkpoints those bytes belong to."""

from collections import Counter, defaultdict

from ckptd_common.names import step_of

from ..core.models import CheckpointUsage, Usage
from ..stores.parallel import each
from .commits import find_commit
from .history import History
from .run import data_object


def usage(history: History) -> Usage:
    run = history.run
    sizes = run.store.list(f"{run.name}/")
    # By "OWNER/DIGEST", as commits name them.
    data: dict[str, int] = {}
    by_owner = defaultdict(list)
    for key, size in sizes.items():
        folder, _, rest = key.partition("/")
        owner, _, name = rest.partition("/")
        if folder == "data" and (found := data_object("", name, size)):
            data[f"{owner}/{found.digest}"] = size
            by_owner[owner].append(f"{owner}/{found.digest}")

    def uses(id: str) -> tuple[int, set[str]]:
        """Its size, and its objects. Of one whose commit is damaged, only those that it uploaded are known."""
        commit = find_commit(run, id)
        return commit.nbytes if commit else 0, data.keys() & {*by_owner[id], *(commit.older_packs if commit else ())}

    ids = sorted(history.durable)
    used = dict(zip(ids, each(uses, ids), strict=True))
    users = Counter(name for _, names in used.values() for name in names)
    checkpoints = tuple(
        CheckpointUsage(
            id=id, step=step_of(id), nbytes=nbytes, own_bytes=sum(data[name] for name in names if users[name] == 1)
        )
        for id, (nbytes, names) in used.items()
    )
    return Usage(
        run=run.name,
        checkpoints=checkpoints,
        nbytes=sum(one.nbytes for one in checkpoints),
        stored_bytes=sum(sizes.values()),
        shared_bytes=sum(size for name, size in data.items() if users[name] > 1),
        unused_bytes=sum(size for name, size in data.items() if not users[name]),
        other_bytes=sum(sizes.values()) - sum(data.values()),
    )
