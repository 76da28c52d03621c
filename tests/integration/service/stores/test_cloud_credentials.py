"""The vendors' own chains of credentials, against a made-up issuer of tokens on loopback."""

import contextlib
import json
import os
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptd_service.errors import StoreError
from ckptd_service.stores import Body, open_store
from support.clouds import ACCOUNT
from support.s3 import Proxy, certify

HOUR = 3600


class Issuer:
    """Hands out tokens, and lets only requests with a current one through to the emulator."""

    def __init__(self, front):
        self.issued, self.valid, self.asked_with = 0, set(), []
        self.lifetime, self.failure = HOUR, None
        self._front = front
        front.inject("/token$|/token\\?", answer=self._token)
        front.inject("openid-configuration", answer=self._endpoints)
        front.inject("^GET /$|computeMetadata(?!.*/token)", answer=self._metadata)
        front.inject(f"/storage/v1/|/{ACCOUNT}/", (401, "InvalidAuthenticationInfo"), when=self._lacks_token)

    def _lacks_token(self, request):
        return request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.valid

    def _json(self, status, value):
        return status, [("Content-Type", "application/json"), ("Metadata-Flavor", "Google")], json.dumps(value).encode()

    def _token(self, request, *_):
        if self.failure:
            return self._json(self.failure[0], {"error": self.failure[1], "error_description": "injected"})
        self.issued += 1
        self.asked_with.append(request.body.decode())
        self.valid.add(token := f"token-{self.issued}")
        return self._json(200, {"access_token": token, "expires_in": self.lifetime, "token_type": "Bearer"})

    def _endpoints(self, *_):
        base = f"{self._front.address}/tenant"
        return self._json(200, {"token_endpoint": f"{base}/token", "authorization_endpoint": base, "issuer": base})

    def _metadata(self, request, *_):
        if "service-accounts" in request.path:
            return self._json(200, {"email": "default", "scopes": [], "aliases": []})
        return 200, [("Metadata-Flavor", "Google"), ("Content-Type", "text/plain")], b"googleapis.com"


def google_machine(front, server, bucket, folder):
    return {"API_ENDPOINT_OVERRIDE": front.address, "GCE_METADATA_IP": f"127.0.0.1:{front.server_port}"}


def google_federation(front, server, bucket, folder):
    about = {"type": "external_account", "audience": "made-up", "token_url": f"{front.address}/token"}
    about |= {"subject_token_type": "jwt", "credential_source": {"file": str(folder / "pod-token")}}
    (file := folder / "credentials.json").write_text(json.dumps(about))
    return {"API_ENDPOINT_OVERRIDE": front.address, "GOOGLE_APPLICATION_CREDENTIALS": str(file)}


def azure_workload(front, server, bucket, folder):
    def sign_for_azurite(request):
        del request.headers["Authorization"]
        request.path += "?&"["?" in request.path] + server.sas(bucket)

    front.inject(f"/{ACCOUNT}/", rewrite=sign_for_azurite)
    return {
        "AZURE_STORAGE_SERVICE_ENDPOINT": f"{front.address}/{ACCOUNT}",
        "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",
        "AZURE_AUTHORITY_HOST": front.address,
        "AZURE_TENANT_ID": "tenant",
        "AZURE_CLIENT_ID": "client",
        "AZURE_FEDERATED_TOKEN_FILE": str(folder / "pod-token"),
        "REQUESTS_CA_BUNDLE": str(folder / "tls" / "public.crt"),
    }


@pytest.fixture(params=[google_machine, google_federation, azure_workload])
def signed_in(request, cleanup, tmp_path, monkeypatch):
    """An issuer, and a store that has not asked it yet."""
    tls, server = None, request.getfixturevalue("azurite" if request.param is azure_workload else "gcs")
    if server.scheme == "az":
        certify(certs := tmp_path / "tls")
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certs / "public.crt", certs / "private.key")
    front, bucket = cleanup.enter_context(contextlib.closing(Proxy(server, tls))), server.bucket()
    (tmp_path / "pod-token").write_text("of-the-pod")
    del os.environ["STORAGE_EMULATOR_HOST"]
    # Google's SDK reads GCE_METADATA_HOST once, at import.
    monkeypatch.setattr("google.auth.compute_engine._metadata._GCE_METADATA_HOST", f"127.0.0.1:{front.server_port}")
    issuer = Issuer(front)
    os.environ.update(request.param(front, server, bucket, tmp_path), CKPTD_STORE_TRIES="1")
    # Whatever else an SDK may want to ask its vendor goes nowhere.
    os.environ.update(HTTPS_PROXY="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9")
    return issuer, open_store(f"{server.scheme}://{bucket}")


@pytest.mark.slow
def test_many_calls_share_one_token(signed_in):
    issuer, store = signed_in
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store.put(key, Body.of(b"data")), "abcdefgh"))
    assert (len(store.list("")), store.get("a"), issuer.issued) == (8, b"data", 1)


def test_a_token_is_renewed_before_its_end(signed_in):
    issuer, store = signed_in
    issuer.lifetime = 10
    store.put("key", Body.of(b"data"))
    issuer.lifetime, before = HOUR, issuer.issued
    assert (store.get("key"), store.get("key"), issuer.issued) == (b"data", b"data", before + 1)


def test_an_upload_outlives_a_token_that_ends_early(signed_in, tmp_path):
    issuer, store = signed_in
    store.list("")
    issuer.valid.clear()
    (tmp_path / "pod-token").write_text("rotated")
    store.put("key", Body.of(data := os.urandom(2 << 20)))
    assert (store.get("key"), issuer.issued) == (data, 2)
    assert "rotated" in issuer.asked_with[-1] or not issuer.asked_with[0]


def test_an_issuer_that_is_down_is_no_refusal_once_it_has_worked(signed_in):
    issuer, store = signed_in
    for failure, cause in (((400, "invalid_grant"), "refused"), ((404, "temporarily_unavailable"), "busy")):
        issuer.failure = failure
        issuer.valid.clear()
        with pytest.raises(StoreError, match="no credentials") as raised:
            store.list("")
        assert raised.value.cause == cause
        issuer.failure = None
        assert store.list("") == {}


@pytest.mark.parametrize(
    ("store", "variables", "said"),
    [
        ("gs://bucket", {"GOOGLE_APPLICATION_CREDENTIALS": "/no/such.json"}, "/no/such.json was not found"),
        ("az://box@ours", {}, "run `az login`"),
        ("az://box@ours", {"AZURE_CLIENT_CERTIFICATE_PATH": "/no/such.pem"}, "/no/such.pem"),
    ],
)
def test_credentials_that_are_missing_are_a_refusal(store, variables, said):
    nowhere = {
        "API_ENDPOINT_OVERRIDE": "http://127.0.0.1:9",
        "AZURE_STORAGE_SERVICE_ENDPOINT": "https://127.0.0.1:9/ours",
    }
    os.environ.update(nowhere | variables, STORAGE_EMULATOR_HOST="", AZURE_CLIENT_ID="client", AZURE_TENANT_ID="tenant")
    with pytest.raises(StoreError, match=said) as raised:
        open_store(store).list("")
    assert raised.value.cause == "refused"
