"""The wheel with each extra alone, at the lowest versions that it allows, and some at the pinned ones."""

import os
import re
import shutil
import subprocess

import pytest

from support import installs, processes
from support.processes import TESTS, cli_json, output_of
from support.states import assert_same, weights

# One worker runs them all, so that each package is fetched and compiled once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installs")]

EXTRAS = installs.PROJECT["optional-dependencies"]
# The others are for a sidecar, and bring no torch.
STORES = {"": "s3", "gcs": "gcs", "azure": "azurite"}
ADAPTERS = sorted(EXTRAS.keys() - {"dev", "ray", *STORES})


def cases(extras):
    """Every other test runs at the pinned versions, so few extras are tried alone at those too."""
    pinned = [(extra, "pinned") for extra in extras if extra in ("", "torch", "huggingface")]
    return [(extra, "lowest") for extra in extras] + pinned


@pytest.fixture(scope="session")
def installer(tmp_path_factory):
    return installs.Installer(tmp_path_factory.mktemp("packages"))


@pytest.fixture
def install(installer, tmp_path, versions):
    return lambda extra: installer.install(extra, tmp_path / "venv", lowest=versions == "lowest")


@pytest.mark.parametrize(("extra", "versions"), cases(ADAPTERS))
def test_an_adapter_saves_and_resumes(install, embedded, tmp_path, extra):
    programs, store = install(extra), embedded(tmp_path / "checkpoints")
    assert subprocess.run([programs / "python", "-c", "import pytest"], capture_output=True, check=False).returncode
    env = os.environ | {"PATH": f"{programs}:/usr/bin:/bin"}
    script = shutil.copy(TESTS / "support" / "tiny_jobs.py", tmp_path)
    output = output_of(programs / "python", script, extra, cwd=tmp_path, env=env)
    assert "restored step 2 of run 'run'" in output
    assert cli_json("show", "run", "--store", store)["step"] == 4
    if extra == "torch":
        output_of(programs / "ckptd", "export", "run", "latest", "out.safetensors", cwd=tmp_path, env=env)
        output_of(programs / "ckptd", "import", "copy", "out.safetensors", "--step=4", cwd=tmp_path, env=env)
    if extra in ("huggingface", "accelerate"):
        output_of(programs / "ckptd", "export", "run", "latest", "out", "--format=files", cwd=tmp_path, env=env)
        assert (tmp_path / "out" / "model.safetensors").is_file()


@pytest.mark.parametrize("versions", ["lowest"])
def test_the_extra_for_ray_has_all_that_the_example_imports(install, tmp_path):
    output = output_of(install("ray") / "python", TESTS.parent / "examples" / "with_ray.py", "--help", cwd=tmp_path)
    assert "--tune" in output


@pytest.mark.parametrize(("extra", "versions"), cases(STORES), ids=lambda extra: extra or "none")
def test_a_sidecar_saves_to_its_store_and_resumes(install, serve, request, monkeypatch, extra):
    server = request.getfixturevalue(STORES[extra])
    monkeypatch.setattr(processes, "BIN", programs := install(extra))
    sidecar = serve(store=server.store(), env=server.env, fresh=True)
    with sidecar.client(compress=True) as ckpt:
        ckpt.save(3, weights(3, 8))
    sidecar.kill(wipe=True)
    state = weights(0, 8)
    assert sidecar.start(fresh=True).client().restore(state).source == "store"
    assert_same(state, weights(3, 8))
    if extra:
        return

    def ckptd(*args):
        return output_of(programs / "ckptd", *args, env=os.environ | server.env | {"CKPTD_STORE": sidecar.store})

    assert sidecar.get("/v1/runs/run")["latest"]["step"] == 3
    assert "/v1/runs" in sidecar.get("/openapi.json")["paths"]
    assert "<html" in sidecar.request("GET", "/").text
    assert sidecar.metrics()["ckptd_store_healthy",] == 1
    assert re.search(r"^run +1 +3 ", ckptd("ls"), re.MULTILINE)
    assert "All are sound" in ckptd("verify", "run")
    assert "--buffer-size" in ckptd("serve", "--help")
    # Under a new click, an old typer passes None for an argument that is missing.
    done = subprocess.run([programs / "ckptd", "show"], capture_output=True, text=True, check=False)
    assert "Missing argument 'RUN'" in done.stderr
