"""Google Cloud Storage and Azure, on their emulators. A proxy adds what the emulators do not do."""

import collections
import contextlib
import html
import json
import os
import random
import re
import shutil
import signal
import socket
import sys
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

import ckptd
from ckptd_service.errors import NotFound, StoreError
from ckptd_service.stores import Body, open_store
from support.clouds import ACCOUNT
from support.processes import DOCTOR, cli, cli_json, die, eventually
from support.s3 import Proxy
from support.states import assert_same, raw, snapshot, train, training, weights

WRITES = "^(PUT|POST) "


@pytest.fixture
def front(cloud, cleanup):
    """A proxy, through which this process and those that it starts then reach the emulator."""
    proxy = cleanup.enter_context(contextlib.closing(Proxy(cloud)))
    os.environ.update(proxy.env, CKPTD_STORE_TRIES="1")
    return proxy


def only(name):
    return pytest.mark.parametrize("cloud", [name], indirect=True)


def hang_up(request):
    request.connection.shutdown(socket.SHUT_RDWR)


def cause_of(call, *args):
    with pytest.raises(StoreError) as raised:
        call(*args)
    return raised.value.cause


def calls(store):
    into = memoryview(bytearray(4))
    reads = [lambda: store.get("a/key"), lambda: store.read_into("a/key", 0, into)]
    lists = [lambda: store.list("a/"), lambda: store.folders("")]
    return [lambda: store.put("a/key", Body.of(b"data")), *reads, *lists, lambda: store.delete(["a/key"])]


def test_the_server_rejects_bytes_that_changed_on_the_way(cloud, front):
    store = open_store(cloud.store())
    fault = front.inject(
        WRITES, rewrite=lambda request: setattr(request, "body", request.body.replace(b"sound", b"other"))
    )
    with pytest.raises(StoreError, match=r"CRC32C|MD5"):
        store.put("key", Body.of(b"sound"))
    fault.lift()
    assert store.list("") == {}


def test_an_answer_that_does_not_repeat_the_checksum_is_no_success(cloud, front):
    fault = front.inject(WRITES, answer=lambda request, status, headers, body: (status, [], b"{}"))
    assert cause_of(open_store(cloud.store()).put, "key", Body.of(b"data")) == "busy"
    fault.lift()


FAILURES = {
    "gs": [(429, "rateLimitExceeded", "busy"), (403, "rateLimitExceeded", "busy"), (408, "", "busy")],
    "az": [(503, "ServerBusy", "busy"), (500, "OperationTimedOut", "busy"), (400, "Md5Mismatch", "busy")],
}
FAILURES["gs"] += [(503, "backendError", "busy"), (403, "forbidden", "refused"), (401, "authError", "refused")]
FAILURES["az"] += [(403, "AuthorizationPermissionMismatch", "refused"), (401, "InvalidAuthenticationInfo", "refused")]


def test_throttling_refusal_and_an_outage_are_told_apart(cloud, front):
    store = open_store(cloud.store())
    for status, code, cause in FAILURES[cloud.scheme]:
        fault = front.inject("", (status, code))
        assert [cause_of(call) for call in calls(store)] == [cause] * 6, code
        # The SDK has made no tries of its own. Only expiry is worth one more.
        assert fault.fired == (12 if status == 401 else 6)
        fault.lift()
    os.environ.update(cloud.env_at("http://127.0.0.1:9"))
    assert [cause_of(call) for call in calls(open_store(store.url))] == ["unreachable"] * 6


def test_an_answer_that_is_cut_off_is_not_taken_for_a_short_object(cloud, front):
    def cut(request):
        request.wfile.write(b"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 0-99/100\r\n")
        request.wfile.write(b"Content-Length: 100\r\n\r\nless")
        hang_up(request)

    store = open_store(cloud.store())
    store.put("key", Body.of(bytes(100)))
    fault = front.inject("^GET", rewrite=cut)
    assert cause_of(store.get, "key") == cause_of(store.read_into, "key", 0, memoryview(bytearray(100))) == "busy"
    fault.lift()


def test_a_connection_that_the_server_has_dropped_costs_no_try(cloud, front):
    store = open_store(cloud.store())
    fault = front.inject(WRITES, when=lambda request: not fault.fired, rewrite=hang_up)
    store.put("key", Body.of(b"data"))
    assert (fault.fired, store.get("key")) == (1, b"data")


def test_connections_are_used_again_unless_they_have_long_been_idle(cloud, front, monkeypatch):
    store, ports = open_store(cloud.store()), set()
    fault = front.inject("", rewrite=lambda request: ports.add(request.client_address))
    for call in 2 * calls(store):
        call()
    assert (fault.fired, len(ports)) == (12, 1)
    monkeypatch.setattr("ckptd_service.stores.through_requests._IDLE_SECONDS", -1)
    store.list("")
    assert len(ports) == 2


def test_a_mistyped_bucket_is_never_a_new_run(cloud, front, serve):
    url = f"{cloud.scheme}://mistyped/runs"
    for number in range(6):
        assert cause_of(calls(open_store(url))[number]) == "refused"
    with pytest.raises(ckptd.Unavailable, match=r"mistyped.*404.*Check the (bucket|container)'s name"):
        serve(store=url).client().restore({})
    assert cli("ls", "--store", url).returncode == 1


def in_pages_of_two(request, status, headers, body):
    """As Google's own: in order, from `startOffset`, and with folders among the objects. The second page is empty."""
    query, whole = dict(parse_qsl(urlsplit(request.path).query)), json.loads(body)
    entries = {item["name"]: item for item in whole["items"]} | dict.fromkeys(whole["prefixes"])
    names = sorted(name for name in entries if name >= query.get("startOffset", ""))
    pages = [names[:2], [], *(names[at : at + 2] for at in range(2, len(names), 2))]
    number = int(query.get("pageToken", 0))
    page = {"kind": whole["kind"], "items": [entries[name] for name in pages[number] if entries[name]]}
    page |= {"prefixes": [name for name in pages[number] if not entries[name]]}
    page |= {"nextPageToken": str(number + 1)} if number + 1 < len(pages) else {}
    asked = {field.partition("(")[0] for field in query["fields"].split(",")}
    return status, headers, json.dumps({key: value for key, value in page.items() if value and key in asked}).encode()


def test_listings_go_through_all_their_pages(cloud, front):
    bucket = cloud.bucket()
    if cloud.scheme == "gs":
        paging = front.inject(r"^GET .*/o\?", answer=in_pages_of_two)
    else:
        # A SAS token's signature does not cover the rest of the query.
        use_sas(front, cloud.sas(bucket))
        paging = front.inject(
            "comp=list", rewrite=lambda request: setattr(request, "path", request.path + "&maxresults=2")
        )
    store, keys = open_store(f"{cloud.scheme}://{bucket}"), [f"{run}/{name}" for run in "abcde" for name in "123"]
    for key in keys:
        store.put(key, Body.of(b"x"))
    assert store.list("") == dict.fromkeys(keys, 1)
    assert paging.fired >= 8
    assert list(store.folders("")) == list("abcde")
    assert store.list("b/", "19").keys() == ({"2", "3"} if cloud.scheme == "gs" else {"1", "2", "3"})


def test_a_throttled_delete_is_repeated_alone(cloud, front):
    os.environ["CKPTD_STORE_TRIES"] = "2"
    store, keys, tries = open_store(cloud.store()), [f"a/{number}" for number in range(40)], collections.Counter()
    for key in keys:
        store.put(key, Body.of(b""))
    busy = front.inject(
        "^DELETE", (503, "ServerBusy"), when=lambda request: tries.update([request.line]) or tries[request.line] == 1
    )
    store.delete(keys)
    assert (busy.fired, store.list("")) == (40, {})


@pytest.mark.slow
def test_the_same_bytes_arrive_through_a_flaky_store_and_its_workers(cloud, front, serve):
    chance, failures = random.Random(0), collections.Counter()

    def fails(request):
        key = request.line, request.headers["Range"], request.headers["x-ms-range"]
        failures[key] += (is_chosen := chance.random() < 0.3 and (request.command != "GET" or failures[key] < 2))
        return is_chosen

    busy = front.inject("", (503, "ServerBusy"), when=fails, after=True)
    expired = front.inject(
        WRITES, (401, "authError"), when=lambda request: len(request.body) > 1 << 20 and not expired.fired
    )
    sidecar = serve(store=cloud.store(), env={"CKPTD_STORE_TRIES": "3"})
    with sidecar.client(timeout=120) as ckpt:
        ckpt.save(1, weights(1, 40))
    assert sidecar.get("/v1/status")["transfers"]["workers"]
    assert_same(sidecar.restart(wipe=True).client(timeout=120).load(), weights(1, 40))
    assert busy.fired and expired.fired


def train_and_die(store, dies_at):
    state = training(seed=dies_at) | {"rng": ckptd.RNG()}
    with ckptd.Checkpointer("run", store=store, keep_last=2) as ckpt:
        found = ckpt.restore(state)
        for step in range(found.step + 1 if found else 1, 7):
            train(state)
            ckpt.save(step, state, tags=[f"v{step}."] * (step == 1)).wait()
            if step == dies_at:
                die()
    return found.step, found.source, [raw(tensor).hex() for tensor in snapshot(state)["model"].values()]


@pytest.mark.slow
def test_a_killed_job_resumes_from_the_store_alone(cloud, front, embedded, launch, tmp_path):
    store = embedded(cloud.store())
    assert launch(train_and_die, store, 4).wait() == -signal.SIGKILL
    sidecar = cli_json("status", "--store", store)
    os.kill(sidecar["pid"], signal.SIGKILL)
    eventually(lambda: cli("status", "--store", store).returncode)
    shutil.rmtree(sidecar["buffer"]["folder"])
    train(unbroken := training(seed=4), 6)
    expected = [raw(tensor).hex() for tensor in snapshot(unbroken)["model"].values()]
    assert launch(train_and_die, store, 99).results() == [[4, "store", expected]]
    assert [(c["step"], c["tags"]) for c in cli_json("ls", "run", "--store", store)] == [(1, ["v1."]), (5, []), (6, [])]


@pytest.mark.slow
def test_a_run_goes_from_cloud_to_cloud_and_every_command_takes_each(gcs, azurite, s3, serve, embedded, tmp_path):
    os.environ.update(gcs.env | azurite.env | s3.env)
    first, google, azure = s3.store(), embedded(gcs.store()), embedded(azurite.store())
    with serve(store=first).client() as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, weights(step))
    pasted = re.sub(r"az://([^/]+)", rf"https://{ACCOUNT}.blob.core.windows.net/\1", azure)
    for source, target in ((first, google), (google.replace("gs:", "gcs:"), pasted)):
        assert len(cli_json("cp", "run", "--store", source, "--to", target)["copied"]) == 3
    assert_same(serve(store=azure).client(store=pasted).load(), weights(3))
    for store in (google, azure):
        commands = ["ls", "show run", "du", "tag run one 1", "mark run 2 ok", "verify run", "rollback run 2 -y"]
        commands += [f"export run one {tmp_path}/{store[:2]}.pt", "prune run --abandoned -y", "rm run -y"]
        for command in commands:
            assert (done := cli(*command.split(), "--store", store)).returncode == 0, done.stderr
        assert open_store(store).list("") == {}


@only("gcs")
def test_latest_is_right_after_a_backlog_that_google_throttles(cloud, front, serve):
    def is_hint(request):
        return b'/latest"' in request.body[:300]

    hold = front.inject(WRITES, when=lambda request: b"/commits/" in request.body[:300])
    throttled = front.inject(WRITES, (429, "rateLimitExceeded"), when=lambda r: is_hint(r) and not throttled.fired)
    sidecar = serve(store=(url := cloud.store()), env={"CKPTD_STORE_TRIES": "3"})
    with sidecar.client() as ckpt:
        saves = [ckpt.save(step, weights(step, 0.01)) for step in range(5)]
        saves[-1].wait("buffered")
        eventually(lambda: hold.fired)
        hold.lift()
    throttled.lift()
    assert open_store(url).get("run/latest").decode().strip() == saves[-1].checkpoint.id


class Hierarchy:
    """Adds to Azurite's answers what an account with a hierarchical namespace has: folders that outlive their blobs."""

    def __init__(self, front):
        self.folders = set()
        front.inject(f"/{ACCOUNT}/", answer=self._answer)
        self._blobs = set()

    def _answer(self, request, status, headers, body):
        address = urlsplit(request.path)
        name, query = unquote(address.path).split("/", 3)[3:], dict(parse_qsl(address.query))
        if not name:
            inner = (
                []
                if "delimiter" in query
                else [f for f in self.folders.copy() if f.startswith(query.get("prefix", ""))]
            )
            about = "<Properties><Content-Length>0</Content-Length><BlobType>BlockBlob</BlobType></Properties>"
            about += "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>" * (query.get("include") == "metadata")
            entries = "".join(f"<Blob><Name>{folder}</Name>{about}</Blob>" for folder in inner).encode()
            return (
                status,
                headers,
                body.replace(b"<Blobs/>", b"<Blobs></Blobs>").replace(b"<Blobs>", b"<Blobs>" + entries),
            )
        if (name := name[0]) in self.folders and request.command in ("GET", "HEAD"):
            if "x-ms-range" in request.headers:
                return 416, [("x-ms-error-code", "InvalidRange")], b""
            return 200, [("x-ms-meta-hdi_isfolder", "true")], b""
        if name in self.folders:
            if any(other.startswith(f"{name}/") for other in self._blobs | self.folders):
                return 409, [("x-ms-error-code", "DirectoryIsNotEmpty")], b""
            self.folders.remove(name)
            return 202, [("x-ms-request-id", "1")], b""
        if request.command == "PUT":
            self._blobs.add(name)
            self.folders.update(name[:at] for at, char in enumerate(name) if char == "/")
        elif request.command == "DELETE":
            self._blobs.discard(name)
        return status, headers, body


@only("azurite")
def test_folders_of_a_hierarchical_namespace_are_no_objects_and_do_not_pile_up(cloud, front, serve):
    account, url = Hierarchy(front), f"az://{cloud.bucket()}"
    with serve(store=url).client(keep_last=1) as ckpt:
        for step in (1, 2, 3):
            last = ckpt.save(step, weights(step), tags=["newest"]).wait()
    assert [folder for folder in account.folders if folder.startswith("run/data/")] == [f"run/data/{last.id}"]
    assert not account.folders & open_store(url).list("").keys()
    with pytest.raises(NotFound):
        open_store(url).get("run/data")
    assert cli_json("verify", "run", "--store", url)["damage"] == []
    assert cli("rm", "run", "--yes", "--store", url).returncode == 0
    assert not account.folders


def use_sas(front, token):
    del os.environ["AZURE_STORAGE_CONNECTION_STRING"]
    os.environ.update(AZURE_STORAGE_SERVICE_ENDPOINT=f"{front.address}/{ACCOUNT}", AZURE_STORAGE_SAS_TOKEN=token)


@pytest.mark.slow
@only("azurite")
@pytest.mark.parametrize("within", ["variable", "connection string"])
def test_a_sas_token_is_enough_and_reaches_no_log_or_message(cloud, front, serve, within):
    token, store = cloud.sas(container := cloud.bucket()), f"az://{container}"
    use_sas(front, f'"?{token}"')
    if within != "variable":
        del os.environ["AZURE_STORAGE_SAS_TOKEN"]
        text = f"BlobEndpoint={os.environ.pop('AZURE_STORAGE_SERVICE_ENDPOINT')};SharedAccessSignature={token}"
        os.environ["AZURE_STORAGE_CONNECTION_STRING"] = text
    sidecar = serve("--log-level", "debug", store=store)
    (ckpt := sidecar.client()).save(1, weights(1)).wait()
    doctor = cli(*DOCTOR, "--store", store)
    assert doctor.returncode == 0 and "the SAS token ends at 20" in doctor.stdout
    refusal = "<Error><Message>{}</Message></Error>"
    quoting = front.inject("", answer=lambda request, *_: (403, [], refusal.format(html.escape(request.path)).encode()))
    with pytest.raises(ckptd.Unavailable, match=r"403 .*\*\*\*") as raised:
        ckpt.save(2, weights(2)).wait()
    said = [str(raised.value), doctor.stdout, json.dumps(sidecar.get("/v1/status")), cli("ls", "--store", store).stderr]
    quoting.lift()
    front.close()
    said += [cli(*DOCTOR, "--store", store).stdout, cli("ls", "--store", f"{store}?{token}").stderr, sidecar.log]
    signature = max(re.findall(r"\w+", dict(parse_qsl(token))["sig"]), key=len)
    assert not [text for text in said if signature in text]


@only("azurite")
def test_slips_in_an_azure_address_are_explained(cloud, front):
    assert "That is the account's name" in cli("ls", "--store", f"az://{ACCOUNT}/runs").stderr
    assert f"are for the account {ACCOUNT}, and the URL names box" in cli("ls", "--store", f"az://{ACCOUNT}@box").stderr
    use_sas(front, cloud.sas(container := cloud.bucket()))
    os.environ["AZURE_STORAGE_SERVICE_ENDPOINT"] += f"/{container}"
    with pytest.raises(StoreError, match="no bucket or container at its end"):
        open_store(f"az://{container}").list("run/")


@only("azurite")
def test_a_sas_token_that_falls_short_is_explained(cloud, front):
    container = cloud.bucket()
    for options, said in (
        ({"permission": "rl"}, "the permissions rwdl"),
        ({"days": -1}, "The SAS token expired at 20"),
    ):
        with mock.patch.dict(os.environ):
            use_sas(front, cloud.sas(container, **options))
            assert said in cli(*DOCTOR, "--store", f"az://{container}").stdout


@only("gcs")
def test_doctor_warns_of_the_rules_of_a_google_bucket(cloud, front):
    def warnings(**about):
        fault = front.inject(r"^GET /storage/v1/b/[^/]+\?", answer=lambda *_: (200, [], json.dumps(about).encode()))
        found = cli_json(*DOCTOR, "--store", cloud.store())
        fault.lift()
        return " ".join(each["message"] for each in found if each["verdict"] != "ok")

    def deleting(*conditions):
        return {"rule": [{"action": {"type": "Delete"}, "condition": condition} for condition in conditions]}

    versioned = {"versioning": {"enabled": True}}
    harmless = deleting({"daysSinceNoncurrentTime": 3}, {"age": 9, "matchesPrefix": ["logs/"]})
    assert warnings(lifecycle=harmless, **versioned) == ""
    rules = {"retentionPolicy": {"retentionPeriod": "60"}, "softDeletePolicy": {"retentionDurationSeconds": "604800"}}
    said = warnings(lifecycle=deleting({"age": 30}), **versioned, **rules)
    for words in ("old versions", "retention policy", "for 7 days", "expires or archives", "it was not measured"):
        assert words in said


@only("azurite")
def test_doctor_warns_of_the_rules_of_an_azure_container(cloud, front):
    added = {"x-ms-version-id": "1", "x-ms-has-legal-hold": "true"}
    front.inject(
        "^HEAD|restype=container$",
        answer=lambda request, status, headers, body: (status, (dict(headers) | added).items(), body),
    )
    said = cli(*DOCTOR, "--store", cloud.store()).stdout
    assert "old versions" in said and "legal hold" in said


@pytest.mark.parametrize(
    ("store", "module", "package"),
    [("gs://abc", "google", "google-cloud-storage"), ("az://abc", "azure", "azure-identity")],
)
def test_a_missing_extra_gives_the_install_command(store, module, package, tmp_path, embedded):
    hidden = {"google": "google.auth", "azure": "azure"}[module]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{hidden!r}] = None")
    os.environ["PYTHONPATH"] = str(tmp_path)
    with pytest.raises(ckptd.Unavailable, match=rf"{re.escape(sys.executable)} -m pip install .*{package}"):
        ckptd.Checkpointer("run", store=embedded(store)).restore({})
