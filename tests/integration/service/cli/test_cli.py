import os
import re
import shlex
import socket

import pytest
import typer.main

import ckptd
from ckptd_proto import places
from ckptd_service.cli import app
from support.processes import cli, cli_json, eventually
from support.states import weights


def test_ls_and_show(shared_sidecar, connect, run):
    ckpt = connect()
    ckpt.save(5, weights(1), tags=["[red]x"], metrics={"loss": 0.125})
    last = ckpt.save(10, weights(2)).wait()
    env = {"CKPTD_STORE": shared_sidecar.store}
    assert re.search(rf"^{run} +2 +10 +1\.0 MiB ", cli("ls", env=env).stdout, re.MULTILINE)
    heading, second, first = cli("ls", run + "/", env=env).stdout.splitlines()
    assert heading.split()[0] == "STEP"
    assert re.search(r"\b5 .*\[red\]x +loss=0\.125", first)
    assert re.search(rf"\b10 .*latest .*{last.id}", second)
    assert re.search(r"^step +5$", cli("show", run, "[red]x", env=env).stdout, re.MULTILINE)
    assert cli_json("ls", run, env=env) == shared_sidecar.get(f"/v1/runs/{run}/checkpoints")
    assert cli_json("show", run, env=env) == shared_sidecar.get(f"/v1/runs/{run}/checkpoints/latest")


def test_status(serve_s3, proxy):
    sidecar = serve_s3()
    outage = proxy.outage()
    sidecar.client().save(7, weights(1))
    eventually(lambda: not sidecar.get("/v1/status")["store"]["healthy"])
    text = cli("status", "--address", sidecar.address).stdout
    for expected in ("(failing)", "503", "run step 7", "1 of 1 ranks connected"):
        assert expected in text
    assert cli_json("status", env={"CKPTD_ADDRESS": sidecar.address})["pid"] == sidecar.process.pid
    outage.lift()


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["ls", "--store", "typo"], "there is no store at .*typo"),
        (["ls", "unknown", "--store", "."], "there is no run 'unknown'"),
        (["show", "../x", "--store", "."], "slash"),
        (["status", "--store", "."], "no sidecar answers"),
        (["serve", "--buffer-size", "64"], "--buffer-size: '64' is only 64 B"),
        (["serve", "--buffer-size", "900Ti"], "--buffer-size: 900.0 TiB is more than"),
        (["serve", "--listen", "0.0.0.0:1"], "--listen: .* Set CKPTD_TOKEN"),
        (["serve", "--http", "web"], "--http: 'web' is not an address"),
        (["serve", "--store", ""], "--store: the store is empty"),
        (["CKPTD_STORE=", "serve"], "--store: the store is empty"),
        (["serve", "--store", "ftp://host/x"], "--store: "),
        (["serve", "--buffer-dir", "/dev/null/x"], "--buffer-dir: can't use"),
        (["serve", "--bufer-size", "1G"], "No such option.*--bufer-size"),
        (["serve", "--tls-cert", "cert.pem"], "--tls-key: it is needed"),
        (["serve", "--tls-cert", "cert.pem", "--tls-key", "key.pem"], "--tls-cert: can't read cert.pem"),
        (["serve", "--group", "no-such-group"], "--group: there is no group"),
        (["serve", "--waits", "tick", "--waits", "member"], "--waits: 'tick' is not NAME=TIME"),
        (["serve", "--log-format", "xml"], "--log-format: 'xml' is not one of text, json"),
        (["CKPTD_DRAIN_GRACE=soon", "serve"], "CKPTD_DRAIN_GRACE or --drain-grace: 'soon' is not a duration"),
        (["AWS_MAX_ATTEMPTS=many", "serve", "--store", "s3://b"], "AWS_MAX_ATTEMPTS: 'many'"),
        (["AWS_ENDPOINT_URL=localhost:9", "serve", "--store", "s3://b"], "AWS_ENDPOINT_URL: .* must start with http"),
        (["dashboard", "--http", "0.0.0.0:1"], "--http: .* Set CKPTD_TOKEN"),
    ],
)
def test_errors_are_one_line(args, complaint, tmp_path):
    env = dict(arg.split("=") for arg in args if "=" in arg)
    done = cli(*args[len(env) :], env=env, cwd=tmp_path)
    assert done.returncode != 0
    assert re.fullmatch(f"ckptd: .*{complaint}.*\n", done.stderr), done.stderr


def test_a_misspelt_variable_is_pointed_out(serve):
    sidecar = serve(env={"CKPTD_BUFER_SIZE": "1G", "CKPTD_SERVICE_HOST": "from Kubernetes", "CKPTD_PORT": "too"})
    assert sidecar.get("/v1/status")["warnings"] == [
        "CKPTD_BUFER_SIZE is not a setting, and is ignored. Did you mean CKPTD_BUFFER_SIZE?"
    ]


def test_a_second_sidecar_may_not_share_a_socket_port_or_buffer(serve, tmp_path):
    sidecar = serve()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"127.0.0.1:{taken.getsockname()[1]}"
        for flag, value in [
            ("--listen", sidecar.address),
            ("--buffer-dir", sidecar.buffer),
            ("--http", port),
            ("--listen", port),
        ]:
            done = cli("serve", "--store", tmp_path / "other", "--http", "off", flag, value)
            assert f"ckptd: {flag}: " in done.stderr
    assert sidecar.client().save(1, {}).wait().status == "durable"
    assert not places.home(str(tmp_path / "other")).exists()


@pytest.mark.slow
def test_unflushed_checkpoints_are_never_sent_to_another_store(serve_s3, proxy, embedded):
    sidecar = serve_s3()
    hold = proxy.hold()
    sidecar.client().save(1, weights(1)).wait("buffered")
    eventually(lambda: hold.fired)
    sidecar.kill()
    done = cli("serve", "--store", other := embedded(), "--buffer-dir", sidecar.buffer, "--http", "off")
    assert f"not yet flushed to {sidecar.store}" in done.stderr
    # The next sidecar of that store does not go back to the buffer that was refused.
    with ckptd.Checkpointer("run", store=other) as ckpt:
        assert ckpt.save(1, {}).wait().status == "durable"
    assert len(sidecar.slots()) == 1


def test_a_group_that_comes_later_gets_the_slots_and_a_warning(serve_s3, proxy):
    sidecar, hold = serve_s3(), proxy.hold("^PUT")
    sidecar.client().save(1, weights(1)).wait("buffered")
    sidecar.flags = "--group", str(os.getgid())
    (warning,) = sidecar.restart().get("/v1/status")["warnings"]
    hold.lift()
    assert f"--group can't enter {sidecar.buffer}" in warning
    assert [slot.stat().st_mode & 0o777 for slot in sidecar.slots()] == [0o660]


def test_a_file_with_the_name_of_one_of_ckptds_folders(serve, tmp_path):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ckpt.save(1, {"n": 1})
    names = "deleted", "notes/deleted", "run/deleted", "run/tags", "run/metrics", "run/holds"
    for file in (files := [tmp_path / "store" / name for name in names]):
        file.parent.mkdir(exist_ok=True)
        file.write_text("a note")
    assert "run" in cli("ls", "--store", sidecar.store).stdout
    assert cli_json("show", "run", "--store", sidecar.store)["step"] == 1
    assert sidecar.restart(wipe=True).client().load() == {"n": 1}
    assert {file.read_text() for file in files} == {"a note"}


@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_help_has_an_example_that_parses_and_no_type_notation(name):
    said = cli(*name.split(), "--help").stdout
    assert not re.search(r"<\w|[{}]|\[\[|\bNone\b|x[<>]=", said), said
    examples = re.findall(rf"^  ckptd {name} (.*)", said, re.MULTILINE)
    assert examples or "ckptd ls --help" in said
    for example in examples:
        # It raises for a flag or an argument that the command does not take.
        typer.main.get_command(app).commands[name].make_context(name, shlex.split(example))
