"""`show --keys`, `diff` and `du`."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from support import parallel
from support.processes import Dashboard, cli, cli_json, eventually
from support.states import weights


def described(keys):
    return {key["path"]: (key["dtype"] or key["type"], key["shape"], key["nbytes"]) for key in keys}


def test_keys_come_from_the_tree_alone_and_rest_has_them_too(serve_s3, proxy):
    model = nn.Sequential(nn.Embedding(3000, 1000), nn.Linear(1000, 3000, bias=False)).bfloat16()
    model[1].weight = model[0].weight
    rest = {"array": np.zeros((2, 3), "f2"), "losses": [0.5, math.inf], "note": "x", "a\nb": torch.ones(2).bool()}
    sidecar, hold = serve_s3(), proxy.hold()
    save = sidecar.client().save(1, {"model": model} | rest)
    save.wait("buffered")
    keys = sidecar.get("/v1/runs/run/checkpoints/latest/keys")
    assert described(keys) == {
        "model/0.weight": ("bfloat16", [3000, 1000], 6_000_000),
        "model/1.weight": ("bfloat16", [3000, 1000], 0),
        "array": ("<f2", [2, 3], 12),
        "losses": ("list", [2], 0),
        "note": ("str", None, 0),
        "a\\nb": ("bool", [2], 2),
    }
    eventually(lambda: hold.fired)
    hold.lift()
    save.wait()

    ranges = []
    proxy.inject("^GET .*pack", when=lambda request: ranges.append(request.headers["Range"]))
    env = proxy.env | {"CKPTD_STORE": sidecar.store}
    assert cli_json("show", "run", "--keys", env=env) == keys
    assert 0 < sum(int(end) - int(start) for start, end in (re.findall(r"\d+", one) for one in ranges)) < 10_000
    shown = cli("show", "run", "--key", "model/", env=env).stdout
    assert re.search(r"1.weight +bfloat16 +\[3000, 1000\] +tied to model/0.weight\n2 keys, 1 tensor, 5.7 MiB", shown)
    assert "It has model, array" in cli("show", "run", "--key", "modle", env=env).stderr
    page = sidecar.restart(wipe=True).request("GET", "/v1/runs/run/checkpoints/1/keys?limit=4")
    assert page.json() + sidecar.get(f"/v1/runs/run/checkpoints/1/keys{page.links['next']['url']}") == keys
    assert sidecar.request("GET", "/v1/runs/run/checkpoints/1/keys?rank=1").status_code == 404
    with contextlib.closing(Dashboard(sidecar.store, env=proxy.env)) as dashboard:
        assert dashboard.start().get("/v1/runs/run/checkpoints/1/keys") == keys


def save_in_two_layouts(address):
    for step, layout in enumerate(("pipeline", "2x2")):
        with ckptd.Checkpointer("run", address=address) as ckpt:
            ckpt.restore({})
            state = {"model": parallel.build(layout, 0), "own": torch.full([5], dist.get_rank() * step)}
            ckpt.save(step, state)


@pytest.mark.slow
def test_keys_and_diff_see_a_sharded_checkpoint_whole(serve, launch, embedded):
    sidecar = serve(store=embedded())
    launch(save_in_two_layouts, sidecar.address, ranks=4).results()
    whole = parallel.build("plain", 0).state_dict()
    expected = {f"model/{name}": ("float32", list(value.shape), value.nbytes) for name, value in whole.items()}
    stages, grid = (cli_json("show", "run", step, "--keys", "--store", sidecar.store) for step in (0, 1))
    assert described(stages) == expected | {"own": ("int64", [5], 4 * 40)}
    assert [key["copies"] for key in stages] == [1] * len(whole) + [4]
    # Both tensor-parallel groups save what is not split between them.
    assert {key["path"]: key["nbytes"] // key["copies"] for key in grid[:-1]} == {k: v[2] for k, v in expected.items()}
    found = cli_json("diff", "run", 0, 1, "--store", sidecar.store)
    assert (found["tensors"], found["values"], found["unchanged"]) == ([], [], len(whole) + 1)
    (change,) = cli_json("diff", "run", 0, 1, "--rank", 3, "--store", sidecar.store)["tensors"]
    assert (change["path"], change["largest"], change["relative"]) == ("own", 3, None)


@pytest.mark.slow
def test_diff(serve, embedded):
    torch.manual_seed(0)
    large, small = torch.randn(3000, 3000), torch.randn(5)
    moved = large.clone()
    moved[-1] += 0.25
    spoilt = small.index_fill(0, torch.tensor(0), math.nan)
    same = {"frozen": torch.randn(500, 500), "list": [1, 2], "nan": torch.tensor([math.nan]), "set": {1}}
    first = {"large": large, "cast": small, "bad": small + 0, "grown": small, "id": torch.tensor([2**62]), "gone": 1}
    second = {"large": moved, "cast": small.bfloat16(), "bad": spoilt, "grown": torch.ones(6)}
    second |= {"id": torch.tensor([2**62 + 1]), "new": "é"}
    sidecar = serve(store=embedded())
    with sidecar.client() as ckpt:
        ckpt.save(
            1, same | first | {"lr": 0.1, "raw": np.zeros(3)}, metrics={"loss": 2}, metadata={"a": {"b": 1, "c": 1}}
        )
        ckpt.save(
            2, same | second | {"lr": 0.2, "raw": np.ones(3)}, metrics={"loss": 1}, metadata={"a": {"b": 2, "c": 1}}
        )
    env = {"CKPTD_STORE": sidecar.store}
    found = cli_json("diff", "run", "latest~1", "latest", env=env)
    tensors = {change.pop("path"): change for change in found["tensors"]}
    assert (list(tensors), found["unchanged"]) == (["large", "cast", "bad", "id"], len(same))
    change = (moved - large).double()
    assert tensors["large"]["relative"] == pytest.approx(float(change.norm() / large.double().norm()))
    assert (tensors["large"]["changed"], tensors["large"]["largest"]) == (3000, pytest.approx(float(change.max())))
    assert (tensors["cast"]["after"], 0 < tensors["cast"]["relative"] < 2**-8) == ("bfloat16 [5]", True)
    assert (tensors["bad"]["non_finite_after"], tensors["id"]["changed"], tensors["id"]["largest"]) == (1, 1, 1)
    assert [tuple(change.values()) for change in found["values"] + found["metrics"] + found["metadata"]] == [
        ("grown", "a float32 [5] tensor", "a float32 [6] tensor"),
        ("gone", "1", None),
        ("lr", "0.1", "0.2"),
        ("raw", "a float64 array of shape [3]", "a float64 array of shape [3], with other values"),
        ("new", None, "'é'"),
        ("loss", "2.0", "1.0"),
        ("a/b", "1", "2"),
    ]
    shown = cli("diff", "run", 1, 2, env=env).stdout
    assert re.search(r"CHANGED\nbad .* NaN or Inf: 0 -> 1\nlarge +0.00\d+ +0.25 +0.0333%\n", shown)
    assert "Step 2 is suspect: bad has NaN" in shown
    assert "neither checkpoint has the key 'larg'" in cli("diff", "run", 1, 2, "--key", "larg", env=env).stderr


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file())


def test_du_counts_what_is_shared_once(serve):
    sidecar = serve()
    for name in ("lora", "other"):
        with sidecar.client(name, keep_last=3) as ckpt:
            for step in range(1, 6 if name == "lora" else 2):
                ckpt.save(step, {"base": weights(0, 16), "adapter": weights(step, 0.5)}).wait()
    eventually(lambda: all(run["last_job"]["ending"] for run in sidecar.get("/v1/runs")))
    (sidecar.run_folder("lora") / "notes.txt").write_text("x" * 5000)
    env = {"CKPTD_STORE": sidecar.store}
    lora, other = cli_json("du", env=env)
    assert [lora["stored_bytes"], other["stored_bytes"]] == [size_of(sidecar.run_folder(n)) for n in ("lora", "other")]
    assert (lora["nbytes"] >> 20, lora["stored_bytes"] >> 20, lora["shared_bytes"] >> 20) == (49, 17, 16)
    own = [checkpoint["own_bytes"] for checkpoint in lora["checkpoints"]]
    assert sum(own) + lora["shared_bytes"] + lora["other_bytes"] == lora["stored_bytes"]
    assert re.search(r"^\(all\) +4 +66.0 MiB +34.\d MiB$", cli("du", env=env).stdout, re.MULTILINE)
    assert re.search(r"^ +5 +16.5 MiB +51\d.\d KiB ", cli("du", "lora", env=env).stdout, re.MULTILINE)
    assert cli_json("rm", "lora", 4, "--yes", env=env)["freed_bytes"] == own[1]
