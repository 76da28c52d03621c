"""A store in Azure Blob Storage, with or without a hierarchical namespace."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import azure.core.exceptions as azure_errors
import requests
from azure.core.pipeline.transport import HttpRequest, RequestsTransport
from azure.storage.blob import BlobPrefix, ContainerClient

from ..errors import NotFound, StoreError
from . import cautions
from .azure_account import account_of
from .base import Body, Caution, Listener
from .cloud import CloudStore, Failure, Upload, kind_of

# An SDK's newest version reaches some regions and emulators late.
_API_VERSION = "2023-11-03"
_FOLDER = "hdi_isfolder"
# Azure drops a dot at the end of a name, and fails on private-use characters and non-characters.
_ODD = r"\.$|[\ue000-\uf8ff\ufdd0-\ufdef\ufff0-\uffff\U000e0000-\U0010ffff]"
# No key has a part that begins so.
_ESCAPED = ".%"
_SIGN_IN = (
    "Give the machine or the pod an identity, run `az login`, or set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN."
)
_PERMIT = (
    "The identity needs the role Storage Blob Data Contributor on the container, which Owner does not include. "
    "A SAS token needs the permissions rwdl."
)
_REMEDIES = {
    "ContainerNotFound": "Check the container's name and its account. ckptd makes no containers.",
    "AuthorizationPermissionMismatch": _PERMIT,
    "AuthorizationResourceTypeMismatch": "An account's SAS token must allow both containers and objects.",
    "AuthorizationFailure": "Check the key or token, and that the account's firewall lets this machine in.",
    "AuthenticationFailed": "Check the key or token, and this machine's clock.",
    "KeyBasedAuthenticationNotPermitted": "Unset the key or token, so that this machine's identity is used.",
    "InvalidAuthenticationInfo": "Check that the identity is of the account's tenant.",
    "NoAuthenticationInformation": _SIGN_IN,
    "BlobArchived": "Rehydrate the run's blobs, and leave them out of the lifecycle rule that archives.",
    "BlobImmutableDueToPolicy": "Use a container that has no immutability policy.",
}


def _blob_name(key: str) -> str:
    def escaped(part: str) -> str:
        plain = re.sub(f"%|{_ODD}", lambda odd: "".join(f"%{byte:02X}" for byte in odd[0].encode()), part)
        return _ESCAPED + plain if re.search(_ODD, part) else part

    return "/".join(map(escaped, key.split("/")))


def _key(blob_name: str) -> str:
    return "/".join(unquote(part[2:]) if part.startswith(_ESCAPED) else part for part in blob_name.split("/"))


class AzureStore(CloudStore[ContainerClient]):
    def __init__(self, url: str, listener: Listener | None = None) -> None:
        super().__init__(url, listener)
        self._account = account_of(self._at)
        self._where = f"Check the network, and that the account's address is {self._account.endpoint}."
        self._prefix = _blob_name(self._at.prefix)

    def _connect(self) -> ContainerClient:
        self._mount(session := requests.Session())
        timeouts = dict(zip(("connection_timeout", "read_timeout"), self._timeouts, strict=True))
        options: dict[str, Any] = {"api_version": _API_VERSION, "retry_total": 0}
        options["transport"] = RequestsTransport(session=session, session_owner=False, **timeouts)
        return ContainerClient(self._account.endpoint, self._at.bucket, self._account.credential(), **options)

    def _failure(self, status: int, headers: Mapping[str, str], text: str) -> Failure:
        code = headers.get("x-ms-error-code", "")
        details = re.findall(r"<(?:Message|AuthenticationErrorDetail)>([^<\n]*)", text)
        said = f"{status} {code}" + (f" ({details[-1]})" if details else "")
        if code in ("BlobNotFound", "PathNotFound"):
            return Failure("missing", said)
        remedy = _REMEDIES.get(code, "")
        if status == 403 and "" < self._account.sas_expiry < time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()):
            remedy = f"The SAS token expired at {self._account.sas_expiry}. Start the sidecar again with a new one."
        if code == "ContainerNotFound" and self._at.bucket == self._account.name:
            remedy = "That is the account's name. The URL begins with the container: az://CONTAINER@ACCOUNT/prefix."
        return Failure("busy" if code == "Md5Mismatch" else kind_of(status), said, remedy, code)

    def _explain(self, error: BaseException) -> Failure | None:
        if not isinstance(error, azure_errors.AzureError):
            return None
        response: Any = getattr(error, "response", None)
        is_about_identity = isinstance(error, azure_errors.ClientAuthenticationError)
        if response is not None and ("x-ms-error-code" in response.headers or not is_about_identity):
            return self._failure(response.status_code, response.headers, response.text())
        if type(error).__name__ == "AzureSigningError":
            return Failure("refused", "the account's key is not in base64", "Copy all of it again.")
        if is_about_identity:
            is_refusal = response is not None and kind_of(response.status_code) != "busy"
            # Most of the chain's places only say that they are not set up.
            said = [line for line in error.message.splitlines() if "\t" in line and "Authentication failed" in line]
            why = said[0] if said else error.message.partition("\n")[0]
            remedy = _SIGN_IN
            if other := self._account.in_variables:
                remedy = f"The variables are for the account {other}, and the URL names {self._account.name}. {remedy}"
            return Failure("expired" if is_refusal else "no_token", f"no credentials ({why.strip()})", remedy)
        return self._network_failure(error.inner_exception or error) or Failure("busy", str(error))

    def _send(
        self, container: ContainerClient, method: str, key: str, headers: dict[str, str], data: Upload | None = None
    ) -> requests.Response:
        """Through the SDK's pipeline, which signs it."""
        url = f"{container.url}/{quote(self._prefix + _blob_name(key))}"
        request = HttpRequest(method, url, headers | {"x-ms-version": _API_VERSION}, data=data)  # type: ignore[arg-type]
        response: requests.Response = container._pipeline.run(request, stream=True).http_response.internal_response
        if response.status_code not in (200, 201, 202, 206, 416):
            raise self._failure(response.status_code, response.headers, response.text)
        if method != "GET":
            # Reading to the end frees the connection for the next call.
            response.content  # noqa: B018
        return response

    def put(self, key: str, body: Body) -> None:
        # Azure's CRC64 takes as long as MD5 in its SDK, and holds Python's lock.
        with self._summing:
            checksum = body.md5()
        headers = {"x-ms-blob-type": "BlockBlob", "Content-Length": str(body.size), "Content-MD5": checksum}
        data = Upload(body, self._listener) if body.size else None

        def send(container: ContainerClient) -> None:
            if self._send(container, "PUT", key, headers, data).headers.get("Content-MD5") != checksum:
                raise Failure("busy", "the answer does not repeat the checksum")

        self._call("write", key, send)

    def _download(self, client: ContainerClient, key: str, headers: dict[str, str]) -> requests.Response:
        # The SDK signs only this name for a range.
        headers = {"x-ms-range" if name == "Range" else name: value for name, value in headers.items()}
        response = self._send(client, "GET", key, headers)
        if f"x-ms-meta-{_FOLDER}" in response.headers:
            response.close()
            raise Failure("missing", "it is a folder")
        return response

    def _remove(self, client: ContainerClient, key: str) -> None:
        self._send(client, "DELETE", key, {})

    def _about(self, key: str) -> Mapping[str, str]:
        return self._call("read", key, lambda container: self._send(container, "HEAD", key, {})).headers

    def _entries(self, prefix: str) -> dict[str, int | None]:
        """By the rest of their keys: the blobs' sizes, and `None` for each folder."""
        whole = self._prefix + _blob_name(prefix)

        def read(container: ContainerClient) -> dict[str, int | None]:
            blobs = container.list_blobs(whole or None, include=["metadata"])
            return {_key(b.name[len(whole) :]): None if _FOLDER in (b.metadata or {}) else b.size for b in blobs}

        return self._call("list", prefix, read)

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        # It does not start late: with a hierarchical namespace, that works only within one folder.
        return {key: size for key, size in self._entries(prefix).items() if size is not None}

    def folders(self, prefix: str) -> Sequence[str]:
        whole = self._prefix + _blob_name(prefix)

        def read(container: ContainerClient) -> Sequence[str]:
            found = (entry.name for entry in container.walk_blobs(whole or None) if isinstance(entry, BlobPrefix))
            return sorted(_key(name[len(whole) : -1]) for name in found)

        return self._call("list", prefix, read)

    def discard_partial(self, prefix: str, older_than: float = 0) -> None:
        """Removes empty folders, of which each checkpoint would leave one. Azure keeps any that is not empty."""
        with contextlib.suppress(StoreError, NotFound):
            if not older_than and f"x-ms-meta-{_FOLDER}" in self._about(prefix.rstrip("/")):
                inner = [prefix + key for key, size in self._entries(prefix).items() if size is None]
                self.delete([*sorted(inner, reverse=True), prefix.rstrip("/")])

    def cautions(self, key: str) -> Iterator[Caution]:
        if expiry := self._account.sas_expiry:
            yield Caution(
                f"the SAS token ends at {expiry}, and nothing becomes durable after that.",
                "See that it outlasts the job, or use an identity, whose tokens are renewed.",
            )
        with contextlib.suppress(StoreError, NotFound):
            if "x-ms-version-id" in self._about(key):
                yield cautions.VERSIONED
            about = self._call("read", "", lambda container: container.get_container_properties())
            if about.has_immutability_policy or about.has_legal_hold:
                yield cautions.locked("an immutability policy or a legal hold")
