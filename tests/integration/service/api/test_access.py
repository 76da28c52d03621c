"""Who may do what: the token, TLS, file permissions, and other web pages."""

import contextlib
import json
import os
import re
import socket
import ssl
import stat

import grpc
import httpx
import pytest

import ckptd
from ckptd_proto import wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub
from support.cluster import Ranks, as_user, restore
from support.processes import Dashboard, certificate, cli, cli_json, eventually
from support.states import assert_same, weights

TOKEN = {"CKPTD_TOKEN": "a-long-secret-token"}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


def test_every_route_but_the_probes_and_the_dashboards_files_needs_the_token(serve):
    sidecar = serve(env=TOKEN)
    routes = [
        (method, re.sub(r"\{\w+\}", "x", path))
        for path, methods in sidecar.get("/openapi.json")["paths"].items()
        for method in methods
    ]
    files = re.findall(r'"(static/[^"]+)"', sidecar.request("GET", "/").text)
    routes += [("get", path) for path in ("/", "/openapi.json", "/unknown", "/v1/runs/", "/static/../v1/status")]
    routes += [("get", f"/{file}") for file in files]
    assert len(routes) > 20
    for given in ("", "Bearer", "Bearer wrong", f"Basic {TOKEN['CKPTD_TOKEN']}", f"Bearer {TOKEN['CKPTD_TOKEN'][:-1]}"):
        codes = {path: sidecar.request(m, path, headers={"Authorization": given}).status_code for m, path in routes}
        assert {path for path, code in codes.items() if code != 401} == {
            *("/healthz", "/readyz", "/"),
            *(f"/{file}" for file in files),
        }


READ_TOKEN = {"CKPTD_READ_TOKEN": "one-that-only-looks"}
LOOKING = {"Authorization": "Bearer one-that-only-looks"}


def test_the_read_only_token_opens_every_route_that_reads_and_no_other(serve, monkeypatch):
    sidecar = serve(env=TOKEN | READ_TOKEN)
    monkeypatch.setenv("CKPTD_TOKEN", TOKEN["CKPTD_TOKEN"])
    sidecar.client().save(1, weights(1), tags=["kept"]).wait()
    monkeypatch.delenv("CKPTD_TOKEN")
    before = sidecar.get("/v1/runs/run/checkpoints")
    codes = {
        (method, path): sidecar.request(
            method,
            path.format(run="run", ref="latest", name="kept"),
            headers=LOOKING,
            json=None if method == "get" else {"ref": 1, "health": "suspect"},
        ).status_code
        for path, methods in sidecar.get("/openapi.json")["paths"].items()
        for method in methods
    }
    assert {(method, code) for (method, _), code in codes.items()} == {
        ("get", 200),
        *((method, 403) for method in ("put", "post", "delete")),
    }
    assert sidecar.get("/v1/runs/run/checkpoints") == before
    assert sidecar.request("GET", "/dashboard/runs").status_code == 401

    assert cli_json("status", "--address", sidecar.address, env=READ_TOKEN)["state"] == "serving"
    refused = set()
    with wire.channel(sidecar.address) as channel:
        for name in (methods := pb.DESCRIPTOR.services_by_name["Sidecar"].methods_by_name):
            call = channel.stream_stream(f"/{methods[name].containing_service.full_name}/{name}")
            try:
                list(call(iter([b""]), metadata=wire.credentials(READ_TOKEN["CKPTD_READ_TOKEN"]), timeout=60))
            except grpc.RpcError as error:
                refused |= {name} if "read-only token" in error.details() else set()
    assert set(methods) - refused == {"Status"}


def test_a_dashboard_may_have_only_the_read_only_token(cleanup, tmp_path):
    dashboard = cleanup.enter_context(contextlib.closing(Dashboard(tmp_path, env=READ_TOKEN))).start()
    assert "Set CKPTD_READ_TOKEN" in dashboard.request("GET", "/v1/runs").json()["message"]
    assert dashboard.request("GET", "/v1/runs", headers=LOOKING | {"Host": "ckptd.example"}).json() == []
    assert dashboard.request("POST", "/v1/flush", headers=LOOKING).json()["error"] == "read_only"
    same = {"CKPTD_TOKEN": READ_TOKEN["CKPTD_READ_TOKEN"]}
    assert "would allow everything" in cli("dashboard", env=READ_TOKEN | same).stderr
    assert "Set CKPTD_TOKEN" in cli("serve", "--listen", "0.0.0.0:1", env=READ_TOKEN).stderr


def test_without_a_token_only_local_programs_and_its_own_page_are_answered(shared_sidecar):
    def code(**headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return shared_sidecar.request("GET", "/v1/status", headers=named).status_code

    assert [code(host=host) for host in ("localhost:1", "[::1]:1", "127.0.0.2", "LOCALHOST")] == [200] * 4
    assert [code(host=host) for host in ("site.example", "localhost.site.example", "127.0.0.1.example", "[")] == [
        403
    ] * 4
    assert [code(origin=origin) for origin in (shared_sidecar.url, "http://localhost:1", "null")] == [200, 403, 403]
    assert [code(sec_fetch_site=site) for site in ("same-origin", "none", "cross-site")] == [200, 200, 403]
    with wire.channel(shared_sidecar.address) as channel, pytest.raises(grpc.RpcError, match="web pages"):
        SidecarStub(channel).Status(pb.StatusRequest(), metadata=[("origin", "https://site.example")])


def test_tls_on_both_listeners(serve, tmp_path, monkeypatch):
    files, other = certificate(tmp_path, "sidecar.test"), certificate(tmp_path, "other.test")
    sidecar = serve("--listen", "127.0.0.1:0", env=files)
    address = re.search(r"grpcs://(\S+)", sidecar.log)[1]
    trusting = {"CKPTD_TLS_CA": files["CKPTD_TLS_CERT"], "CKPTD_TLS_NAME": "sidecar.test"}
    for scheme, env, remedy in [
        ("", {}, "set CKPTD_TLS_CA"),
        ("grpcs://", {"CKPTD_TLS_NAME": "sidecar.test"}, "not trusted"),
        ("", trusting | {"CKPTD_TLS_CA": other["CKPTD_TLS_CERT"]}, "not trusted"),
        ("", trusting | {"CKPTD_TLS_NAME": ""}, "Set CKPTD_TLS_NAME"),
        ("", {"CKPTD_TLS_CA": files["CKPTD_TLS_KEY"]}, "CKPTD_TLS_CA: .* has no certificate"),
    ]:
        assert re.search(remedy, cli("status", "--address", scheme + address, env=env).stderr)
    for name, value in trusting.items():
        monkeypatch.setenv(name, value)
    with ckptd.Checkpointer("run", address=address, transport="stream") as ckpt:
        assert_same(ckpt.load(ckpt.save(1, weights(1)).wait()), weights(1))
    assert sidecar.client().get().step == 1

    with httpx.Client(verify=ssl.create_default_context(cafile=files["CKPTD_TLS_CERT"])) as client:
        reply = client.get(f"{sidecar.url}/v1/runs/run", extensions={"sni_hostname": "sidecar.test"})
        assert reply.json()["latest"]["step"] == 1
        with pytest.raises(httpx.TransportError):
            client.get(f"{sidecar.url.replace('https', 'http')}/healthz")
    mismatched = files | {"CKPTD_TLS_KEY": other["CKPTD_TLS_KEY"]}
    assert re.fullmatch(
        "ckptd: CKPTD_TLS_KEY or --tls-key: .* is not the key of .*\n", cli("serve", env=mismatched).stderr
    )


def test_peers_speak_tls_too(serve, tmp_path, cleanup):
    env = certificate(tmp_path, "sidecar.test") | TOKEN | {"CKPTD_TLS_NAME": "sidecar.test"}
    nodes = [serve(env=env) for _ in range(2)]
    ranks = cleanup.enter_context(contextlib.closing(Ranks(nodes, replicas=1)))
    ranks.reach(1)
    assert [step for step, _ in ranks(restore)] == [1, 1]
    port = int(re.search(r"other nodes' sidecars on 127.0.0.1:(\d+)", nodes[1].log)[1])
    context = ssl.create_default_context(cafile=env["CKPTD_TLS_CERT"])
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="sidecar.test") as peer:
        assert peer.selected_alpn_protocol() == "h2"


def modes(sidecar):
    paths = [sidecar.folder / "grpc.sock", sidecar.buffer, *sidecar.buffer.iterdir()]
    return {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_sockets_and_slots_are_private_whatever_the_umask(serve):
    umask = os.umask(0)
    try:
        sidecars = serve(), serve("--group", str(os.getgid()))
    finally:
        os.umask(umask)
    for run, sidecar in enumerate(sidecars):
        sidecar.client(f"run-{run}").save(1, weights(1)).wait()
    private = {"": 0o700} | dict.fromkeys([".sock", ".slot", ".probe", ".lock", ".durable", ".job"], 0o600)
    assert modes(sidecars[0]) == private
    assert modes(sidecars[1]) == private | {"": 0o750} | dict.fromkeys([".sock", ".slot", ".probe"], 0o660)


def save_through_shared_memory(address):
    with ckptd.Checkpointer("run", address=address, transport="shm", timeout=30) as ckpt:
        assert_same(ckpt.load(ckpt.save(1, weights(1)).wait()), weights(1))


@pytest.mark.slow
@needs_root
def test_a_trainer_under_another_uid_needs_the_group(serve):
    sidecar = serve("--group", "47700")
    sidecar.folder.chmod(0o755)
    with pytest.raises(ckptd.Unavailable, match=r"may not open the socket.*--group"):
        as_user(47701, [], save_through_shared_memory, sidecar.address)
    as_user(47701, [47700], save_through_shared_memory, sidecar.address)
    with pytest.raises(PermissionError):
        as_user(47701, [47700], os.symlink, "elsewhere", sidecar.buffer / "link")


@pytest.mark.parametrize("suffix", [".slot", ".partial"])
def test_a_link_in_the_buffer_leads_the_sidecar_nowhere(serve, tmp_path, suffix):
    sidecar, outside, attempt = serve(), tmp_path / "outside", "000001-0123abcd"
    writer = pb.Writer(run="run", attempt=attempt, world_size=1, client="test")
    names = {"writer": writer, "checkpoint": f"{attempt}-000000000001-0000"}
    with wire.channel(sidecar.address) as channel:
        stub = SidecarStub(channel)
        slot = stub.Reserve(pb.ReserveRequest(size=10, **names)).slot
        outside.write_bytes(secret := b"s" * slot.capacity)
        link = sidecar.buffer / f"{slot.id}{suffix}"
        link.unlink(missing_ok=True)
        link.symlink_to(outside)
        with pytest.raises(grpc.RpcError, match="not reserved") if suffix == ".slot" else contextlib.nullcontext():
            stub.Write(iter([pb.WriteRequest(writer=writer, slot=slot.id, data=bytes(10))]))
            stub.Seal(pb.SealRequest(slot=slot.id, chunks=[pb.Chunk(size=10)], **names))
    sidecar.kill()
    for suffix in (".slot", ".sealed", ".team"):
        (sidecar.buffer / f"{'0' * 16}{suffix}").symlink_to(outside)
    sidecar.start().client("other").save(1, weights(1)).wait()
    assert outside.read_bytes() == secret


def test_the_log_has_fields_no_floods_no_forged_lines_and_no_secrets(serve_s3, proxy):
    password = proxy.env["AWS_SECRET_ACCESS_KEY"]
    sidecars = [serve_s3("--log-format", format, "--log-level", "debug", env=TOKEN) for format in ("JSON", "text")]
    quoting = proxy.inject("^PUT .*/data/", (500, f"{password} {TOKEN['CKPTD_TOKEN']}\nINFO forged"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(*next(iter(TOKEN.items())))
        saves = [sidecar.client(f'run "{n}"').save(7, weights(1)) for n, sidecar in enumerate(sidecars)]
    for sidecar in sidecars:
        assert password not in eventually(lambda sidecar=sidecar: sidecar.get("/v1/status")["store"]["error"])
        for _ in range(20):
            with socket.create_connection(("127.0.0.1", httpx.URL(sidecar.url).port)) as stranger:
                stranger.sendall(b"\0 not HTTP\r\n\r\n")
                assert b"400" in stranger.recv(100)
    quoting.lift()
    for save, sidecar in zip(saves, sidecars, strict=True):
        save.wait()
        assert sidecar.log.count("Invalid HTTP request") == 5
        assert "*** ***" in sidecar.log
        assert not re.search(f"{password}|{TOKEN['CKPTD_TOKEN']}|^INFO", sidecar.log, re.MULTILINE)
    entries = [json.loads(line) for line in sidecars[0].log.splitlines()]
    assert entries[-1].items() >= {"level": "info", "run": 'run "0"', "step": 7}.items()
    assert cli_json("status", "--address", sidecars[0].address, env=TOKEN)["store"]["healthy"]
