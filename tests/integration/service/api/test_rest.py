import math
import socket
import subprocess

import httpx
import pytest

import ckptd
from support.processes import BIN, eventually, flip, need, output_of
from support.states import weights


def test_probes_and_status(shared_sidecar, connect, run):
    connect().save(1, weights(1)).wait()
    assert (shared_sidecar.get("/healthz"), shared_sidecar.get("/readyz")) == ({"status": "ok"}, {"status": "ready"})
    status = shared_sidecar.get("/v1/status")
    assert (status["state"], status["store"]["url"], status["store"]["healthy"]) == (
        "serving",
        shared_sidecar.store,
        True,
    )
    assert 2**20 < status["buffer"]["used_bytes"] <= status["buffer"]["budget_bytes"] == 2**30
    assert [attempt["connected_ranks"] for attempt in status["attempts"] if attempt["run"] == run] == [[0]]


def test_runs_and_checkpoints(shared_sidecar, connect, run):
    ckpt = connect()
    first = ckpt.save(1, weights(1), tags=["a b?"], metrics={"loss": 0.5}).wait()
    second = ckpt.save(2, weights(2), metrics={"loss": math.nan, "low": -math.inf}).wait()
    listed = shared_sidecar.get(f"/v1/runs/{run}/checkpoints")
    assert [c["metrics"] for c in listed] == [{"loss": 0.5}, {"loss": "NaN", "low": "-Infinity"}]
    assert (
        listed[0].items()
        >= (vars(first) | {"tags": ["a b?"], "aliases": [], "paths": [], "findings": [], "notes": []}).items()
    )
    for ref in ("1", "a%20b%3F", first.id):
        assert shared_sidecar.get(f"/v1/runs/{run}/checkpoints/{ref}") == listed[0]
    summary = shared_sidecar.get(f"/v1/runs/{run}")
    assert summary["latest"]["id"] == summary["latest_durable"]["id"] == second.id
    assert (summary["checkpoint_count"], summary["tags"]) == (2, {"a b?": first.id})
    assert shared_sidecar.get(f"/v1/runs?q={run}") == [summary]


def test_errors_have_one_shape(shared_sidecar, connect, run):
    connect().save(1, {}).wait()
    for path, code, kind in [
        ("/v1/runs/unknown", 404, "not_found"),
        ("/v1/runs/unknown/checkpoints", 404, "not_found"),
        (f"/v1/runs/{run}/checkpoints/7", 404, "not_found"),
        (f"/v1/runs/{run}/checkpoints/-7", 400, "invalid"),
        ("/v1/runs/%2E%2E", 400, "invalid"),
        ("/v1/runs/a%00b", 400, "invalid"),
        ("/v2", 404, "not_found"),
        ("/v1/flush", 405, "invalid"),
        (f"/v1/runs/{run}/checkpoints?limit=0", 400, "invalid"),
        (f"/v1/runs/{run}/checkpoints?after=3", 400, "invalid"),
        (f"/v1/runs/{run}/checkpoints?stauts=durable", 400, "invalid"),
    ]:
        reply = shared_sidecar.request("GET", path)
        assert (reply.status_code, reply.json()["error"], list(reply.json())) == (code, kind, ["error", "message"]), (
            path
        )


def test_openapi_types_every_route(shared_sidecar):
    spec = shared_sidecar.get("/openapi.json")
    assert {"/healthz", "/readyz", "/v1/status", "/v1/runs/{run}/checkpoints/{ref}"} <= spec["paths"].keys()
    del spec["paths"]["/metrics"]
    for methods in spec["paths"].values():
        for operation in methods.values():
            assert "$ref" in str(operation["responses"]["200"]["content"]["application/json"]["schema"])
            assert "422" not in operation["responses"]


def all_pages(sidecar, path):
    url, pages = httpx.URL(sidecar.url + path), []
    while url:
        reply = httpx.get(url, timeout=60).raise_for_status()
        pages.append(reply.json())
        url = reply.links and url.join(reply.links["next"]["url"])
    return pages, reply.headers.get("X-Total-Count")


def test_paging_and_filters(serve):
    sidecar = serve()
    for name in ("b&c", "A", "b=é", "d"):
        sidecar.client(name).save(1, {}).wait()
    ckpt = sidecar.client("e")
    for step in range(1, 8):
        ckpt.save(step, {}, tags=["third"] * (step == 3))
    ckpt.rollback(5)

    def listed(path, field="step"):
        pages, total = all_pages(sidecar, f"/v1/runs{path}")
        return [[item[field] for item in page] for page in pages], total

    assert listed("?limit=2", "name")[0] == [["A", "b&c"], ["b=é", "d"], ["e"]]
    assert listed("?limit=1&q=B", "name")[0] == [["b&c"], ["b=é"]]
    assert listed("/e/checkpoints?limit=3") == ([[1, 2, 3], [4, 5, 6], [7]], "7")
    assert listed("/e/checkpoints?limit=2&order=desc&min_step=2&max_step=5") == ([[5, 4], [3, 2]], "4")
    assert listed("/e/checkpoints?abandoned=true&status=durable&status=buffered") == ([[6, 7]], "2")
    assert listed("/e/checkpoints?tagged=true") == ([[3]], "1")
    assert listed("/e/checkpoints?status=failed") == ([[]], "0")
    assert listed("/e/attempts?limit=1", "parent") == ([[None], [ckpt.get(5).id]], "2")


def test_metrics_follow_an_outage_and_a_failure(serve_s3, proxy):
    sidecar, name = serve_s3(), 'a "run" {x}'
    ckpt = sidecar.client(name)
    before = sidecar.metrics()
    ckpt.save(1, weights(1)).wait()
    outage = proxy.outage()
    save = ckpt.save(2, weights(2))
    eventually(lambda: sidecar.metrics()["ckptd_store_healthy",] == 0)
    during = sidecar.metrics()
    assert (during["ckptd_at_risk_checkpoints",], during["ckptd_run_durable_step", name]) == (1, 1)
    assert during["ckptd_store_requests_total", "put", "error"] > 0
    assert during["ckptd_buffer_busy_bytes",] > 2**20 < during["ckptd_store_bytes_total", "written"]
    text = sidecar.request("GET", "/metrics").text
    assert output_of(need("promtool"), "check", "metrics", input=text) == ""
    for slot in sidecar.slots():
        flip(slot)
    with pytest.raises(ckptd.Corrupt):
        save.wait()
    outage.lift()
    ckpt.save(3, weights(3))
    ckpt.close()
    eventually(lambda: sidecar.metrics().keys() == before.keys())
    after = sidecar.metrics()
    assert [after["ckptd_checkpoints_total", outcome] for outcome in ("durable", "failed")] == [2, 1]
    assert after["ckptd_buffer_busy_bytes",] == 0


def test_a_large_body_is_refused_unread(shared_sidecar):
    with socket.create_connection(("127.0.0.1", httpx.URL(shared_sidecar.url).port)) as connection:
        connection.sendall(b"POST /v1/flush HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTD_TOKEN", "secret")
    sidecar = serve(env={"CKPTD_TOKEN": "secret"})
    with sidecar.client() as ckpt:
        for step in (0, 1):
            ckpt.save(step, {}, tags=["first"], metrics={"loss": math.inf})
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [BIN / "schemathesis", "run", f"{sidecar.url}/openapi.json", "--header", "Authorization: Bearer secret"]
    command += ["--checks", checks, "--seed", "0", "--max-examples", "15", "--phases", "coverage,fuzzing"]
    # With any name, and then with one that gets past the look-up.
    for settings in ("", '[parameters]\nrun = "run"\n'):
        (tmp_path / "schemathesis.toml").write_text(settings)
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics", "/v1/status", "/"])
def test_head_is_get_without_the_body(shared_sidecar, path):
    reply = shared_sidecar.request("HEAD", path)
    assert (reply.status_code, reply.content) == (200, b"")
    assert reply.headers["content-type"] == shared_sidecar.request("GET", path).headers["content-type"]
