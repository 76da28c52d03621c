"""A store in Azure Blob Storage, with or without a hierarchical namespace."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

import azure.core.exceptions as azure_errors
import requests
from azure.core.pipeline.transport import HttpRequest, RequestsTransport
from azure.storage.blob import ContainerClient

from ..errors import NotFound, StoreError
from . import answers, cautions
from .azure_account import account_of
from .base import Body, Caution, Listener
from .remote import Download, Entries, Failure, kind_of
from .through_requests import RequestBody, RequestsStore

# An SDK's newest version reaches some regions and emulators late.
_API_VERSION = "2023-11-03"
_SUCCESS = {"PUT": 201, "DELETE": 202, "HEAD": 200}
_FOLDER = "hdi_isfolder"
_IS_FOLDER = f"x-ms-meta-{_FOLDER}"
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


def _name(element: ElementTree.Element | None) -> str:
    if element is None:
        return ""
    return unquote(element.text or "") if element.get("Encoded") == "true" else element.text or ""


def _page(body: bytes, prefix: str) -> tuple[Entries, str]:
    """A page's entries, and the next marker. The SDK would take any XML, or none, for a page."""
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        raise answers.WrongAnswer("the answer is not valid XML") from None
    marker = root.findtext("NextMarker")
    if root.tag != "EnumerationResults" or root.find("Blobs") is None or marker is None:
        raise answers.WrongAnswer("the answer is not a whole listing")
    answers.require(_name(root.find("Prefix")) == prefix, "the listing is of another prefix")
    entries: Entries = {}
    for entry in root.iterfind("Blobs/*"):
        name, size = _name(entry.find("Name")), entry.findtext("Properties/Content-Length", "")
        is_folder = entry.tag == "BlobPrefix" or entry.find(f"Metadata/{_FOLDER}") is not None
        answers.require(name and name.startswith(prefix) and (is_folder or size.isdecimal()), "an entry is not valid")
        entries[_key(name[len(prefix) :])] = None if is_folder else int(size)
    return entries, marker


def _reason(body: bytes) -> str:
    """The first line of an error's explanation, if the body is Azure's XML."""
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return ""
    return (root.findtext("AuthenticationErrorDetail") or root.findtext("Message") or "").partition("\n")[0]


class AzureStore(RequestsStore[ContainerClient]):
    _object_headers = ("x-ms-blob-type",)

    def __init__(self, url: str, listener: Listener | None, tries: int | None) -> None:
        super().__init__(url, listener, tries)
        self._account = account_of(self._at)
        self._where = f"Check the network, and that the account's address is {self._account.endpoint}."
        self._prefix = _blob_name(self._at.prefix)

    def _connect(self) -> ContainerClient:
        self._mount(session := requests.Session())
        timeouts = dict(zip(("connection_timeout", "read_timeout"), self._timeouts, strict=True))
        options: dict[str, Any] = {"api_version": _API_VERSION, "retry_total": 0}
        options["transport"] = RequestsTransport(session=session, session_owner=False, **timeouts)
        return ContainerClient(self._account.endpoint, self._at.bucket, self._account.credential(), **options)

    def _failure(self, status: int, headers: Mapping[str, str], body: bytes) -> Failure:
        code = headers.get("x-ms-error-code", "")
        said = f"{status} {code}" + (f" ({reason})" if (reason := _reason(body)) else "")
        if status == 404 and code in ("BlobNotFound", "PathNotFound"):
            return Failure("missing", said, code=code)
        if status in (404, 416) and not code:
            return Failure("foreign", f"the answer is a {status}, but not Azure's own", answers.REMEDY)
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
            return self._failure(response.status_code, response.headers, response.body())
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

    def _path(self, key: str) -> str:
        return f"/{quote(self._prefix + _blob_name(key))}"

    def _send(
        self,
        container: ContainerClient,
        method: str,
        path: str,
        headers: dict[str, str],
        data: RequestBody | None = None,
    ) -> requests.Response:
        """Through the SDK's pipeline, which signs it."""
        request = HttpRequest(method, container.url + path, headers | {"x-ms-version": _API_VERSION}, data=data)  # type: ignore[arg-type]
        response: requests.Response = container._pipeline.run(request, stream=True).http_response.internal_response
        if response.status_code >= 300:
            raise self._failure(response.status_code, response.headers, response.content)
        if method != "GET":
            # Reading to the end frees the connection for the next call.
            response.content  # noqa: B018
            answers.require(response.status_code == _SUCCESS[method], f"the answer is a plain {response.status_code}")
        return response

    def put(self, key: str, body: Body) -> None:
        # Azure's CRC64 takes as long as MD5 in its SDK, and holds Python's lock.
        with self._summing:
            checksum = body.md5()
        headers = {"x-ms-blob-type": "BlockBlob", "Content-Length": str(body.size), "Content-MD5": checksum}
        data = RequestBody(body, self._listener) if body.size else None

        def send(container: ContainerClient) -> None:
            answer = self._send(container, "PUT", self._path(key), headers, data).headers
            answers.require(answer.get("Content-MD5") == checksum, "the answer does not repeat the checksum")

        self._call("write", key, send)

    def _download(self, client: ContainerClient, key: str, offset: int, span: str) -> Download | None:
        try:
            # The SDK signs only this name for a range.
            response = self._send(client, "GET", self._path(key), {"x-ms-range": span, "Accept-Encoding": "identity"})
        except Failure as failure:
            if failure.code != "InvalidRange":
                raise
            # A folder is an empty blob too.
            if offset or _IS_FOLDER not in self._send(client, "HEAD", self._path(key), {}).headers:
                return None
        else:
            if _IS_FOLDER not in response.headers:
                return response.headers, response.raw
            response.close()
        raise Failure("missing", "it is a folder")

    def _is_intact(self, data: bytes, headers: Mapping[str, str]) -> bool:
        return headers.get("x-ms-blob-content-md5") in (None, Body.of(data).md5())

    def _remove(self, client: ContainerClient, key: str) -> None:
        try:
            answer = self._send(client, "DELETE", self._path(key), {}).headers
            answers.require("x-ms-request-id" in answer, "the answer is not Azure's own")
        except Failure as failure:
            if failure.kind != "missing":
                raise

    def _about(self, key: str) -> Mapping[str, str]:
        return self._call_once("read", key, lambda client: self._send(client, "HEAD", self._path(key), {})).headers

    def _entries(self, client: ContainerClient, prefix: str, after: str, delimiter: str) -> Entries:
        # It does not start late: with a hierarchical namespace, that works only within one folder.
        whole = self._prefix + _blob_name(prefix)
        options = {"delimiter": delimiter} if delimiter else {"include": "metadata"}

        def fetch(marker: str) -> tuple[Entries, str]:
            query = {"restype": "container", "comp": "list", "prefix": whole, "marker": marker, **options}
            path = "?" + urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
            return _page(self._send(client, "GET", path, {"Accept": "application/xml"}).content, whole)

        return {key: size for page in answers.all_pages(fetch) for key, size in page.items()}

    def discard_partial(self, prefix: str, older_than: float = 0) -> None:
        """Removes empty folders, of which each checkpoint would leave one. Azure keeps any that is not empty."""
        with contextlib.suppress(StoreError, NotFound):
            if not older_than and _IS_FOLDER in self._about(prefix.rstrip("/")):
                entries = self._call_once("list", prefix, lambda client: self._entries(client, prefix, "", ""))
                inner = [prefix + key for key, size in entries.items() if size is None]
                for key in (*sorted(inner, reverse=True), prefix.rstrip("/")):
                    self._call_once("delete", key, functools.partial(self._remove, key=key))

    def cautions(self, key: str) -> Iterator[Caution]:
        if expiry := self._account.sas_expiry:
            yield Caution(
                f"the SAS token ends at {expiry}, and nothing becomes durable after that.",
                "See that it outlasts the job, or use an identity, whose tokens are renewed.",
            )
        with contextlib.suppress(StoreError, NotFound):
            if "x-ms-version-id" in self._about(key):
                yield cautions.VERSIONED
            about = self._call_once("read", "", lambda container: container.get_container_properties())
            if about.has_immutability_policy or about.has_legal_hold:
                yield cautions.locked("an immutability policy or a legal hold")
