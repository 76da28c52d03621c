"""What one release stored, and what was written against it, works in every later one."""

import dataclasses
import inspect
import shutil
from pathlib import Path

import pytest
import torch
import typer.main

import ckptd
from ckptd_service.cli import app
from fixtures import format_1, format_2
from support import forge, surface
from support.processes import FRAMEWORKS, ROOT, TESTS, cli, cli_json
from support.states import assert_same

SURFACE = TESTS / "fixtures" / "surface.txt"


@pytest.fixture
def store(tmp_path):
    return Path(shutil.copytree(format_1.FOLDER, tmp_path / "store"))


def test_format_1_opens_whole(serve, store, transport):
    assert cli_json("verify", "run", "--store", store)["damage"] == []
    ckpt = serve().client(transport=transport)
    listed = ckpt.checkpoints()
    assert [(c.step, c.abandoned, c.tags, c.aliases, repr(c.metrics)) for c in listed] == [
        (20, False, ("warm",), ("epoch-1",), "{'accuracy': 0.5, 'loss': 0.05}"),
        (30, True, ("abandoned",), (), "{'loss': nan}"),
        (25, False, ("by hand",), (), "{'loss': 0.04}"),
        (40, True, (), (), "{'loss': 0.025}"),
    ]
    assert [ckpt.get(ref).step for ref in ("latest", "best", "epoch-1", "healthy")] == [25, 20, 20, 25]
    assert {(c.health, c.findings, repr(c.metadata)) for c in listed} == {("unchecked", (), "{}")}
    # It is compressed, and step 20 builds on a layout and on packs of deleted checkpoints.
    assert 10 * listed[2].stored_bytes < listed[2].nbytes
    older = forge.record_in(store / "run" / "commits" / f"{listed[0].id}.json")["older_packs"]
    assert {name.partition("/")[0] for name in older} == {path.name for path in store.glob("run/deleted/*")}
    for checkpoint in listed:
        for rank in range(format_1.RANKS):
            tree, expected = ckpt.load(checkpoint, rank=rank), format_1.common_at(checkpoint.step)
            assert_same({key: tree[key] for key in expected}, expected)
            assert_same(tree["own"], format_1.numbers(checkpoint.step + rank, 4))
            assert_same(tree["pickle"].to_dense(), torch.eye(2))
            assert_same(tree["model"], format_1.trained(checkpoint.step)[0].state_dict())


def test_a_run_in_format_1_goes_on(serve, store):
    model, optimizer = format_1.trained(1)
    state = format_1.common_at(1) | {"model": model, "optimizer": optimizer, "rng": ckptd.Replicated(ckptd.RNG())}
    with serve().client(keep_last=1) as ckpt:
        assert ckpt.restore(state).step == 25
        assert_same({key: state[key] for key in format_1.common_at(1)}, format_1.common_at(25))
        assert_same(optimizer.state_dict()["state"], format_1.trained(25)[1].state_dict()["state"])
        ckpt.untag("by hand")
        ckpt.save(26, state)
    assert sorted(c["step"] for c in cli_json("ls", "run", "--store", store)) == [20, 26, 30, 40]
    assert cli_json("verify", "run", "--store", store)["damage"] == []


def test_format_2_opens_whole_and_goes_on(serve, tmp_path):
    store = shutil.copytree(format_2.FOLDER, tmp_path / "store")
    assert cli_json("verify", "run", "--store", store)["damage"] == []
    with serve().client(keep_last=1) as ckpt:
        assert [(c.step, c.abandoned, c.tags, c.metrics["loss"]) for c in ckpt.checkpoints()] == [
            (5, False, ("warm",), 1),
            (47, False, (), 0.5),
            (95, False, ("scored",), 0.75),
            (139, False, (), 1),
            (140, True, (), 1),
        ]
        assert [ckpt.get(ref).step for ref in ("latest", "best", "latest~3")] == [139, 47, 5]
        for checkpoint in ckpt.checkpoints():
            expected = format_2.state_at(checkpoint.step)
            assert_same(ckpt.load(checkpoint), expected | {"frozen": expected["frozen"].value})
        state = format_2.state_at(0)
        assert ckpt.restore(state).step == state["step"] == 139
        ckpt.save(141, state)
    assert sorted(c["step"] for c in cli_json("ls", "run", "--store", store)) == [5, 95, 140, 141]
    assert cli_json("verify", "run", "--store", store)["damage"] == []


@pytest.mark.parametrize("kind", ["commit", "index", "layout", "attempt"])
def test_a_record_of_a_newer_format_is_refused_by_name(shared_sidecar, connect, run, kind):
    tree = {"tensors": [], "state": {"t": "dict", "k": [], "v": []}}
    newer = {"format": 3, "kind": kind}
    folder = shared_sidecar.run_folder(run)
    forge.write(folder, b"", tree, {"k": ["uint8", [0], []]}, edit=lambda name, old: newer if name == kind else old)
    assert "has format 3, and this ckptd reads up to 2" in cli("verify", run, "--store", shared_sidecar.store).stderr
    if kind != "attempt":
        with pytest.raises(ckptd.CkptdError, match=r"\.json has format 3.*Upgrade ckptd") as caught:
            connect().restore({})
        assert not isinstance(caught.value, ckptd.Corrupt)


def test_a_field_from_a_later_release_is_ignored(shared_sidecar, connect, run):
    tree = {"tensors": [], "state": {"t": "dict", "k": ["n"], "v": [1], "new": 0}, "new": 0}
    forge.write(shared_sidecar.run_folder(run), b"", tree, edit=lambda kind, record: record | {"new": 0})
    assert connect().load() == {"n": 1}


def _callable(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        place = parameter.kind.description if "VAR" in parameter.kind.name else place
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({place}: {parameter.name}{default})"


def library():
    assert sorted(name for name in vars(ckptd) if name[0].isupper() or name == "runs") == sorted(ckptd.__all__)
    for module, name in ((each, name) for each in (ckptd, ckptd.adapter) for name in each.__all__):
        value, label = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{label} is a {value.__base__.__name__}"
        elif name in ("Checkpoint", "Run", "Save", "Found", "Listener", "PartReader", "SubprocessSaver"):
            # Users get these, and do not make them.
            yield from (
                f"{label}.{f.name}" for f in (dataclasses.fields(value) if name in ("Checkpoint", "Run") else ())
            )
        else:
            yield from _callable(label, value)
        inherited = vars(value.__base__) if value is ckptd.adapter.Folders else {}
        for member, attribute in (inherited | vars(value)).items():
            if inspect.isfunction(attribute) and not member.startswith("_"):
                yield from _callable(f"{label}.{member}", attribute)
            elif isinstance(attribute, property) and not member.startswith("_"):
                yield f"{label}.{member}"


ADAPTERS = "accelerate", "dcp", "deepspeed", "huggingface", "lightning", "megatron", "ray", "torchtitan"


def adapters():
    for module in (getattr(ckptd, name) for name in ADAPTERS):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            function = value if inspect.isfunction(value) else value.__init__
            # Inherited arguments are the framework's to keep.
            yield from (
                _callable(label, function) if getattr(function, "__module__", "").startswith("ckptd") else [label]
            )
    yield from (
        f"ckptd.torchtitan.CheckpointManager.Config({name})"
        for name in ckptd.torchtitan.CheckpointManager.Config.__annotations__
    )


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        for position, parameter in enumerate(command.params):
            for flag in parameter.opts:
                yield f"ckptd {name} {flag}" if flag.startswith("-") else f"ckptd {name} {position}: {flag.upper()}"
            if parameter.envvar:
                yield f"ckptd {name} ${parameter.envvar}"


def rest(sidecar):
    described = sidecar.get("/openapi.json")
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} ?{p['name']}" for p in operation.get("parameters", ()) if p["in"] == "query")
    for name, schema in described["components"]["schemas"].items():
        yield from (f"JSON {name}.{field}" for field in schema.get("properties", ()))
    for line in sidecar.request("GET", "/metrics").text.splitlines():
        if line.startswith("# TYPE ckptd_"):
            yield line.replace("# TYPE", "metric")


def check_surface(found, is_ours):
    listed = set(filter(is_ours, SURFACE.read_text().splitlines()))
    assert not listed - found, "programs that use these would break"
    pages = [
        page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if page.name not in surface.FOR_CONTRIBUTORS
    ]
    unlisted = surface.shown(found - listed, map(Path.read_text, pages))
    assert not unlisted, f"the docs show these, so add them to {SURFACE.name}"


def is_adapter(line):
    return line.startswith(tuple(f"ckptd.{name}" for name in ADAPTERS))


def test_the_public_surface(shared_sidecar):
    check_surface({*library(), *command_line(), *rest(shared_sidecar)}, lambda line: not is_adapter(line))


def list_adapters():
    return list(adapters())


@pytest.mark.slow
def test_the_adapters_public_surface(launch):
    (found,) = launch(list_adapters, preload=FRAMEWORKS).results()
    check_surface(set(found), is_adapter)
