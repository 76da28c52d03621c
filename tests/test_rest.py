import math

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
    assert listed[0].items() >= (vars(first) | {"tags": ["a b?"], "aliases": [], "missing_ranks": []}).items()
    for ref in ("1", "a%20b%3F", first.id):
        assert shared_sidecar.get(f"/v1/runs/{run}/checkpoints/{ref}") == listed[0]
    summary = shared_sidecar.get(f"/v1/runs/{run}")
    assert summary["latest"]["id"] == summary["latest_durable"]["id"] == second.id
    assert (summary["checkpoint_count"], summary["tags"]) == (2, {"a b?": first.id})
    assert summary in shared_sidecar.get("/v1/runs")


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
    ]:
        reply = shared_sidecar.request("GET", path)
        assert (reply.status_code, reply.json()["error"], list(reply.json())) == (code, kind, ["error", "message"]), (
            path
        )


def test_openapi_types_every_route(shared_sidecar):
    spec = shared_sidecar.get("/openapi.json")
    assert {"/healthz", "/readyz", "/v1/status", "/v1/runs/{run}/checkpoints/{ref}"} <= spec["paths"].keys()
    for methods in spec["paths"].values():
        for operation in methods.values():
            assert "$ref" in str(operation["responses"]["200"]["content"]["application/json"]["schema"])
