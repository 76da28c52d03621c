"""With default settings nothing is lost with a container, and nothing leaks to the store or to other users."""

import contextlib
import http.client
import os
import re
import socket
import subprocess
import sys

import pytest

import ckptd
from ckptd_common import containers, python
from ckptd_service.api import callers
from ckptd_service.errors import Forbidden
from support.cluster import Remote, _call_as
from support.processes import Dashboard, cli, cli_json, eventually, paths_in
from support.states import assert_same, weights

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
SECRET = "hf_" + "aB3" * 11
GROUP = 47700


def test_in_a_pod_the_default_store_is_refused_and_a_named_one_is_taken(tmp_path, fast_folder, monkeypatch, embedded):
    if str(containers.mount_of(tmp_path.resolve(), containers.mounts()).point) != "/":
        pytest.skip("the temporary folder is not on the root's file system")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    monkeypatch.chdir(tmp_path)
    refusal = r"checkpoints, would be lost with this container or pod"
    with pytest.raises(ValueError, match=rf"{refusal}.*CKPTD_STORE=\./checkpoints"):
        ckptd.Checkpointer("run")
    for command in ("serve", "doctor"):
        done = cli(command, cwd=tmp_path)
        assert done.returncode and refusal in done.stdout + done.stderr
    assert not (tmp_path / "checkpoints").exists()

    with ckptd.Checkpointer("run", store=embedded("./checkpoints")) as ckpt:
        ckpt.save(1, weights(1))
    monkeypatch.chdir(fast_folder)
    assert str(fast_folder) in repr(ckptd.Checkpointer("run"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKPTD_STORE", "./checkpoints")
    with ckptd.Checkpointer("run") as ckpt:
        assert_same(ckpt.load(), weights(1))


@pytest.mark.parametrize("store", ["s3://fast--usw2-az1--x-s3/runs", "s3://point--usw2-az1--xa-s3"])
def test_a_directory_bucket_is_refused(store):
    with pytest.raises(ValueError, match=r"directory bucket.*general purpose bucket"):
        ckptd.Checkpointer("run", store=store)


def crash(address):
    token = os.environ.pop("HF_TOKEN")
    with ckptd.Checkpointer("run", address=address) as ckpt:
        ckpt.save(1, weights(1), metadata={"args": {"hf_token": token}}).wait()
        # So long that it is cut, in the middle of a token.
        raise RuntimeError(f"401 for {token}" * 100)


@pytest.mark.slow
def test_a_secret_in_a_crash_or_in_metadata_reaches_neither_the_store_nor_rest(serve, launch, tmp_path):
    sidecar = serve()
    assert launch(crash, sidecar.address, env={"HF_TOKEN": SECRET}, fresh=True).wait() == 1
    (record,) = eventually(lambda: list(tmp_path.glob("store/run/jobs/*.crashed.json")))
    for said in (record.read_text(), sidecar.get("/v1/runs/run/jobs")[0]["error"]):
        assert "RuntimeError: 401 for ***401" in said and "aB3" not in said
    assert sidecar.client().get().metadata["args"] == {"hf_token": "***"}
    assert not [
        path for path in paths_in(tmp_path / "store") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def ask(url, address):
    codes = []
    for path in ("/healthz", "/readyz", "/", "/v1/runs", "/v1/status", "/metrics"):
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("GET", path)
            codes.append(connection.getresponse().status)
    try:
        with ckptd.Checkpointer("run", address=address, timeout=30) as ckpt:
            return codes, ckpt.get().step
    except ckptd.CkptdError as error:
        return codes, str(error)


def as_user(uid, groups, *args):
    # This user may not be able to read what a connection imports.
    remote = Remote()
    try:
        remote(import_codec)
        return remote(_call_as, uid, groups, ask, *args)
    finally:
        remote.kill()


def import_codec(_):
    "localhost".encode("idna")


@needs_root
def test_without_a_token_only_its_own_user_and_its_group_are_answered(serve, cleanup, tmp_path):
    sidecar = serve("--listen", "localhost:0", "--group", str(GROUP))
    address = re.search(r"localhost:\d+", sidecar.log)[0]
    with ckptd.Checkpointer("run", address=address) as ckpt:
        ckpt.save(1, weights(1))
    dashboard = cleanup.enter_context(contextlib.closing(Dashboard(tmp_path / "store"))).start()
    assert ask(dashboard.url, address) == as_user(47702, [GROUP], sidecar.url, address) == ([200] * 6, 1)
    for url in (sidecar.url, dashboard.url):
        codes, refusal = as_user(47701, [], url, address)
        assert codes == [200] * 3 + [403] * 3
        assert re.search(r"does not answer uid 47701.*--group.*CKPTD_TOKEN", refusal)
    assert cli_json("status", "--address", address)["state"] == "serving"


@pytest.mark.parametrize("can_ask_kernel", [True, False])
def test_a_caller_that_has_hung_up_is_nobody(monkeypatch, can_ask_kernel):
    """The kernel may list a closed socket as root's."""
    monkeypatch.setattr(callers, "_read_tables" if can_ask_kernel else "_ask_kernel", lambda *ends: [])
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), [server.getsockname()]
            callers.check(*ends, None)
        with server.accept()[0], pytest.raises(Forbidden, match="can't tell"):
            callers.check(*ends, None)


@pytest.mark.slow
def test_no_process_imports_from_the_working_folder(serve, tmp_path, monkeypatch):
    for module in ("secrets", "random", "json"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the file of a user')")
    monkeypatch.chdir(tmp_path)
    sidecar = serve(fresh=True)
    sidecar.client().save(1, weights(1, 48)).wait()
    assert sidecar.get("/v1/status")["transfers"]["workers"] and "of a user" not in sidecar.log
    monkeypatch.setattr(sys, "version_info", (3, 10))
    commands = (
        python.command("ckptd_service.transfer.bulk_socket"),
        [sys.executable, "-m", "ckptd_service", "--version"],
    )
    monkeypatch.undo()
    assert [subprocess.run(command, cwd=tmp_path, check=False).returncode for command in commands] == [0, 0]
