"""Checkpoints with right checksums and wrong content: they run no code, and take no memory that they do not state."""

import argparse
import collections
import io
import logging
import os
import pickle
import random
import resource
import shutil
import zipfile
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import ckptd
from ckptd.adapter import Verbatim
from ckptd_service.buffer import recovery
from ckptd_service.repository import codec
from support import forge
from support.processes import cli
from support.states import Trap, assert_same, train, training, weights

CASES = int(os.environ.get("CKPTD_TEST_FUZZ_CASES", "300"))
MIB = 2**20


def rich_state():
    state = training()
    train(state)
    del state["schedule"]
    return state | {
        "shared": ckptd.Replicated(torch.arange(6.0).view(2, 3)),
        "array": np.arange(4).astype([("a", "i2")]),
        "plain": {(1, "a"): 2**70, "b": b"x" * 300, "c": float("nan"), "d": {1, 2}, "e": np.float32(1), "f": range(3)},
        "boxes": [collections.deque([1], 2), collections.defaultdict(list), argparse.Namespace(a=1j), Path("a")],
        "sparse": torch.eye(2).to_sparse(),
        "own": Verbatim([flat := torch.rand(6), flat[2:], torch.rand(2, 3).T, random.Random(0), TwoTensor(flat, flat)]),
    }


def outcome(call):
    try:
        call()
    except ckptd.CkptdError as error:
        assert "the sidecar failed" not in str(error)
        return type(error).__name__
    return "read"


def fuzz(address, url, store, target, first, last):
    torch.serialization.add_safe_globals([TwoTensor])
    with ckptd.Checkpointer("seed", address=address) as ckpt:
        ckpt.save(1, rich_state())
    logging.disable()
    rest = httpx.Client(timeout=60)
    data, tree, layout = forge.parts_of(Path(store, "seed"))
    before, outcomes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, collections.Counter()
    for seed in range(first, last):
        chance, folder = random.Random(seed), Path(store, f"case-{seed}")

        def edit(kind, record, chance=chance):
            return forge.mutated(record, chance) if kind == target else record

        forge.write(folder, data, edit("tree", tree), layout, edit=edit)
        with ckptd.Checkpointer(folder.name, address=address) as ckpt:
            print("case", seed, flush=True)
            for call in (ckpt.checkpoints, ckpt.load, lambda ckpt=ckpt: restore(ckpt)):
                outcomes[outcome(call)] += 1
            outcome(lambda ckpt=ckpt: list(ckpt.tensors()))
            assert rest.get(f"{url}/v1/runs/{folder.name}/checkpoints/latest/keys").status_code in (200, 404, 409)
    return outcomes, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def restore(ckpt):
    state = rich_state() | {"own": None}
    # What an optimizer makes of odd settings is its own affair.
    state["optimizer"].load_state_dict = lambda loaded: None
    assert ckpt.restore(state), "a damaged run was taken for a new one"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "first", "last"), [("tree", 0, 1), ("layout", 0, 0.3), ("index", 0, 0.5), ("commit", 0, 0.3)]
)
def test_mutated_records_are_read_or_refused(serve, launch, fast_folder, target, first, last):
    sidecar = serve(store=fast_folder)
    ((outcomes, growth),) = launch(
        fuzz, sidecar.address, sidecar.url, fast_folder, target, int(CASES * first), int(CASES * last)
    ).results()
    assert outcomes["Corrupt"] > 10 < outcomes["read"]
    assert growth < 200 * MIB
    assert psutil.Process(sidecar.process.pid).memory_info().rss < 300 * MIB


@pytest.mark.slow
def test_a_mutated_seal_record_is_adopted_or_reported(serve_s3, proxy, tmp_path):
    sidecar, hold = serve_s3(), proxy.hold("^PUT")
    sidecar.client().save(1, weights(1, 0.01)).wait("buffered")
    sidecar.kill()
    hold.lift()
    (slot,) = sidecar.slots()
    seal, outcomes = forge.record_in(slot.with_suffix(".sealed")), collections.Counter()
    for seed in range(CASES * 2):
        shutil.copy(slot, tmp_path)
        record = forge.mutated(seal, random.Random(seed))
        (tmp_path / slot.name).with_suffix(".sealed").write_bytes(forge.envelope(record))
        try:
            found = recovery.recover(tmp_path, sidecar.store)
        except ValueError as error:
            assert str(error).startswith("--buffer-dir: ")
            continue
        assert len(found.slots) + len(found.damaged) == 1
        outcomes[bool(found.slots)] += 1
        for adopted in found.slots:
            assert outcome_of_reading(adopted) in ("read", "Corrupt")
    assert min(outcomes[True], outcomes[False]) > 10


def outcome_of_reading(slot):
    try:
        for where in (slot.seal.shard.tree, slot.seal.shard.pieces):
            assert len(slot.read(*where)) == where[1]
    except recovery.Corrupt:
        return "Corrupt"
    return "read"


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_mutated_compressed_chunk_keeps_its_size(data):
    name, stored = codec.encode(memoryview(np.arange(1024, dtype=np.float32).tobytes()), 4)
    at = data.draw(st.integers(0, len(stored) - 1))
    stored = stored[:at] + data.draw(st.binary(max_size=8)) + stored[at + data.draw(st.integers(0, 8)) :]
    try:
        decoded = codec.decode(name, memoryview(stored), 4096)
    except ValueError:
        return
    assert len(decoded) == 4096


REFS = st.text() | st.from_regex(
    r"[+-]?[0-9٣²_ ]{1,30}|\.*/?[a-z./\\%]*|latest.?|[0-9]{6}-[0-9a-fr-]{8,30}", fullmatch=True
)


def test_any_ref_names_the_checkpoint_or_is_refused(connect):
    ckpt = connect()
    saved = ckpt.save(3, {"n": 1}).wait()

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(REFS)
    def check(ref):
        try:
            found = ckpt.get(ref)
        except (ValueError, ckptd.NotFound):
            return
        assert found.id == saved.id
        assert ref.strip().lower() == "latest" or int(ref) == 3

    check()


@pytest.fixture
def load(shared_sidecar, connect, run):
    def forged(table, nodes, data=bytes(MIB), **options):
        tree = {"tensors": table, "state": {"t": "dict", "k": list(map(str, range(len(nodes)))), "v": nodes}}
        forge.write(shared_sidecar.run_folder(run), data, tree, **options)
        return connect().load()

    return forged


def entry(size, place=0):
    return ["uint8", [size], place, "cpu", False]


def tensors(count):
    return [{"t": "tensor", "i": number} for number in range(count)]


def test_the_forger_writes_what_ckptd_reads(load):
    assert_same(load([entry(3)], tensors(1), b"abc"), {"0": torch.tensor([97, 98, 99], dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("complaint", "table", "nodes", "options"),
    [
        ("outside", [entry(2**50)], tensors(1), {}),
        ("on top of another", [entry(MIB)] * 20_000, tensors(20_000), {}),
        ("its size", [entry(8)], [{"t": "ndarray", "i": 0, "dtype": "<f8", "shape": [2**40]}], {}),
        ("bytes", [entry(8)], [{"t": "ndarray", "i": 0, "dtype": "|O", "shape": [1]}], {}),
        ("gap", [entry(8, "k")], tensors(1), {"layout": {"k": ["uint8", [8], [[0, 0, [0], [4]]] * 2]}}),
        (
            "smaller size",
            [entry(MIB * 1000)],
            tensors(1),
            {"repeats": 1000, "edit": lambda kind, record: record | {"nbytes": 100}},
        ),
    ],
)
def test_sizes_that_the_checkpoint_does_not_have(load, complaint, table, nodes, options):
    with pytest.raises(ckptd.Corrupt, match=complaint):
        load(table, nodes, **options)


def test_verify_finds_a_layout_with_a_gap(shared_sidecar, run):
    layout = {"k": ["uint8", [8], [[0, 0, [0], [4]]] * 2]}
    forge.write(shared_sidecar.run_folder(run), bytes(8), {}, layout)
    done = cli("verify", run, "--store", shared_sidecar.store)
    assert done.returncode == 1
    assert "leave a gap" in done.stdout + done.stderr


def test_a_chunk_that_is_repeated_past_the_machines_memory(load):
    repeats = psutil.virtual_memory().total // (4 * MIB) + 1
    with pytest.raises(ckptd.CkptdError, match="larger than this machine's memory"):
        load([entry(4 * MIB * repeats)], tensors(1), bytes(4 * MIB), repeats=repeats)


def test_an_entry_that_is_named_often_is_made_once(load):
    arrays = [{"t": "ndarray", "i": 0, "dtype": "|u1", "shape": [1] * (n % 9) + [MIB]} for n in range(1000)]
    loaded = list(load([entry(MIB)], arrays + [{"t": "bytearray", "i": 0}] * 1000).values())
    assert len({array.ctypes.data for array in loaded[:1000]}) == len(set(map(id, loaded[1000:]))) == 1


@pytest.mark.parametrize("depth", [200, 100_000])
def test_a_tree_that_is_too_deep(shared_sidecar, connect, run, depth):
    nested = b'{"t":"dict","k":["a"],"v":[' * depth + b"1" + b"]}" * depth
    forge.write(shared_sidecar.run_folder(run), b"", b'{"tensors":[],"state":%s}' % nested)
    with pytest.raises(ckptd.Corrupt, match="malformed"):
        connect().load()


def test_an_object_that_is_too_large_for_a_record_is_not_read(shared_sidecar, connect, run):
    connect().save(1, {}).wait()
    (index,) = shared_sidecar.run_folder(run).glob("data/*/0-*.json")
    os.truncate(index, 2**40)
    done = cli("verify", run, "--store", shared_sidecar.store)
    index.unlink()
    assert f"no record has {2**40} bytes" in done.stdout


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def deflated(data):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return file.getvalue()


BOMBS = {
    "code": lambda path: saved(Trap(path)),
    "a bare pickle": lambda path: pickle.dumps(Trap(path)),
    "torch's older format": lambda path: saved(torch.ones(1), _use_new_zipfile_serialization=False),
    "deflated": lambda path: deflated(saved(torch.zeros(MIB))),
    "bytearray": lambda path: saved(Call(bytearray, 100 * MIB)),
    "bytearray, indirectly": lambda path: saved(
        Call(torch._tensor._rebuild_from_type_v2, bytearray, bytearray, (100 * MIB,), {})
    ),
    "a tensor by its size": lambda path: saved(Call(torch.FloatTensor, 100 * MIB)),
    "a set of a broadcast": lambda path: saved(Call(set, torch.zeros(1).expand(100_000))),
    "a sparse tensor that points outside itself": lambda path: saved(
        torch.sparse_coo_tensor([[99]], [1.0], (2,), check_invariants=False)
    ),
    "one list in many sets": lambda path: saved([Call(set, items) for items in [list(range(1000))] * 1000]),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_pickle_runs_nothing_and_makes_nothing_large(load, tmp_path, bomb):
    data = BOMBS[bomb](tmp_path / "trap")
    with pytest.raises(ckptd.UnsupportedValue, match="allow_pickle=True"):
        load([entry(len(data))], [{"t": "pickle", "i": 0}], data)
    assert not (tmp_path / "trap").exists()
