"""Writes checkpoints as docs/format.md describes them, with right checksums around any content."""

import copy
import json
import re

import xxhash

ATTEMPT = "000001-0123abcd"
ID = f"{ATTEMPT}-000000000001-0000"

NASTY = [
    *(None, True, False, 0, 1, -1, 2**31, 2**40, 2**62, 2**63, 2**64, 10**400, 0.5, 1e308, float("nan")),
    *("", "x", "../../x", "\0", "\ud800", "V99999999999", "O", "(99999,99999)f8", "qint8", "__class__", ID),
    *([], [[]], [0], [2**40], [2**31, 2**31], [-1], [1] * 100, ["a", "a"], {}, {"t": "x"}, {"t": []}),
    *({"t": kind} for kind in ("dict", "list", "tensor", "ndarray", "pickle", "module", "int", "set")),
    *("dict", "list", "tuple", "tensor", "parameter", "ndarray", "pickle", "bytes", "optimizer", "namespace", "range"),
]


def digest(data):
    return xxhash.xxh3_128_hexdigest(data)


def envelope(record):
    body = record if isinstance(record, bytes) else json.dumps(record).encode()
    return b'{"xxh3":"%s","record":%s}\n' % (digest(body).encode(), body)


def record_in(path):
    return json.loads(path.read_bytes())["record"]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def mutated(document, chance):
    """A copy with one to three parts removed, or replaced by another part or by something nasty."""
    document = copy.deepcopy(document)
    for _ in range(chance.choice([1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
        action = chance.random()
        if action < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if action < 0.4 else chance.choice(NASTY))
    return document


def write(folder, data, tree, layout=None, repeats=1, edit=lambda kind, record: record):
    """One rank's checkpoint, whose shard is `data`, `repeats` times over, and then `tree`."""
    tree = tree if isinstance(tree, bytes) else json.dumps(tree).encode()
    pack = data + tree
    for name in ("attempts", "commits", f"data/{ID}"):
        (folder / name).mkdir(parents=True)
    (folder / f"data/{ID}/{digest(pack)}.pack").write_bytes(pack)

    def named(prefix, kind, record):
        stored = envelope(edit(kind, {"format": 1, "kind": kind} | record))
        (folder / f"data/{ID}/{prefix}-{digest(stored)}.json").write_bytes(stored)
        return digest(stored)

    attempt = {"format": 1, "kind": "attempt", "id": ATTEMPT, "parent": None, "world_size": 1}
    about = {"attempt": attempt, "metrics": {"loss": 0.5}, "saved_at": 1.8e9}
    end = len(data) * repeats
    shard = about | {"checkpoint": ID, "rank": 0, "tree": [end, len(tree)], "pieces": [0, 0], "tags": []}
    chunks = [[len(data), digest(data), 0, 0, len(data), "raw"]] * (repeats if data else 0)
    chunks.append([len(tree), digest(tree), 0, len(data), len(tree), "raw"])
    index = named("0", "index", {"shard": shard, "packs": [[f"{ID}/{digest(pack)}", len(pack)]], "chunks": chunks})
    commit = about | {"format": 1, "kind": "commit", "id": ID, "indexes": [index], "older_packs": []}
    commit |= {"nbytes": end + len(tree), "stored_bytes": len(pack)}
    commit["layout"] = layout and f"{ID}/{named('layout', 'layout', {'tensors': layout})}"
    (folder / f"attempts/{ATTEMPT}.json").write_bytes(envelope(edit("attempt", attempt)))
    (folder / f"commits/{ID}.json").write_bytes(envelope(edit("commit", commit)))


def parts_of(folder):
    """The `data`, `tree` and `layout` of the only checkpoint of a run that one rank saved."""
    (index,) = map(record_in, folder.glob("data/*/0-*.json"))
    packs = [(folder / f"data/{name}.pack").read_bytes() for name, _ in index["packs"]]
    shard = b"".join(packs[pack][offset : offset + size] for size, _, pack, offset, _, _ in index["chunks"])
    offset, size = index["shard"]["tree"]
    layouts = [record_in(path)["tensors"] for path in folder.glob("data/*/layout-*.json")]
    return shard[:offset], json.loads(shard[offset : offset + size]), layouts[0] if layouts else None


def backdate(run_folder, seconds):
    """Make a run look as if it had been saved so much earlier."""
    for path in run_folder.glob("commits/*.json"):
        record = record_in(path)
        path.write_bytes(envelope(record | {"saved_at": record["saved_at"] - seconds}))
    for path in run_folder.glob("jobs/*.*.*"):
        if match := re.fullmatch(r"(.*\.)(\d{13})(\..*)", path.name):
            path.rename(path.with_name(f"{match[1]}{int(match[2]) - 1000 * seconds}{match[3]}"))
