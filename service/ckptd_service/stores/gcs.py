"""A store in Google Cloud Storage."""

import base64
import contextlib
import functools
import json
import logging
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import quote

import google.api_core.exceptions
import google.auth
import google.auth.exceptions as auth_errors
import google.auth.transport.requests as google_requests
import google_crc32c
import pydantic
import requests
from google.cloud import storage

from ckptd_common import schemes

from ..errors import NotFound, StoreError
from . import answers, cautions
from .base import Body, Caution
from .remote import Download, Entries, Failure, kind_of
from .signing_in import OneAtATime
from .through_requests import RequestBody, RequestsStore

_TOKEN_SECONDS = 30
# Without `kind`, an empty listing would be `{}`, which anything might send.
_LISTED = "kind,items(name,size),prefixes,nextPageToken"
_FULL_PAGE = 1000
_TOO_OFTEN = {"rateLimitExceeded", "userRateLimitExceeded"}
_OF_OLD_VERSIONS = {"numNewerVersions", "daysSinceNoncurrentTime", "noncurrentTimeBefore"}
_SIGN_IN = (
    "Give the machine or the pod a service account, set GOOGLE_APPLICATION_CREDENTIALS, "
    "or run `gcloud auth application-default login`."
)
_REMEDIES = {
    401: _SIGN_IN,
    403: "Check the bucket's name, and that the account has roles/storage.objectUser on it.",
    404: "Check the bucket's name. ckptd makes no buckets.",
}
_RETAINED = "The bucket's retention policy forbids it. Use a bucket that has none."

# It warns of each place where it finds no credentials. One error says that.
logging.getLogger("google.auth").setLevel(logging.ERROR)


class _Session(google_requests.AuthorizedSession):
    """One thread renews the token, and the others wait for it."""

    def __init__(self, credentials: Any) -> None:
        super().__init__(credentials, refresh_status_codes=())
        self._renewing = OneAtATime()

    def _renew(self) -> None:
        if not self.credentials.valid:
            self.credentials.refresh(functools.partial(google_requests.Request(), timeout=_TOKEN_SECONDS))

    def request(self, *args: Any, **options: Any) -> Any:
        self._renewing.run(self._renew)
        return super().request(*args, **options)


class _Item(pydantic.BaseModel):
    name: str
    size: int


class _Page(pydantic.BaseModel):
    kind: Literal["storage#objects"]
    items: list[_Item] = []
    prefixes: list[str] = []
    # The last page leaves it out.
    token: str = pydantic.Field(default="", alias="nextPageToken", min_length=1)

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items] + self.prefixes


def _spelt(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _failure(response: requests.Response) -> Failure:
    status, reason, said = response.status_code, "", response.text
    # Errors of downloads are plain text.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = response.json()["error"]
        said = error["message"]
        reason = error["errors"][0]["reason"]
    said = f"{status} {reason or response.reason}" + (f" ({said})" if said else "")
    if status in (404, 416) and not reason:
        return Failure("foreign", said, f"{_REMEDIES[404]} {answers.REMEDY}")
    # A wrong checksum has no reason of its own.
    if reason in _TOO_OFTEN or (status == 400 and "CRC32C" in said):
        return Failure("busy", said, code=reason)
    remedy = _RETAINED if reason == "retentionPolicyNotMet" else _REMEDIES.get(status, "")
    return Failure(kind_of(status), said, remedy, reason)


class GcsStore(RequestsStore[storage.Bucket]):
    rewrite_seconds = 1.0
    _object_headers = ("x-goog-generation",)
    _endpoint_variables = schemes.GCS.endpoint_variables
    _where = "Check the network, and STORAGE_EMULATOR_HOST if that is set."

    def _connect(self) -> storage.Bucket:
        credentials: Any = google.auth.credentials.AnonymousCredentials()
        if not os.environ.get("STORAGE_EMULATOR_HOST"):
            credentials = google.auth.default(storage.Client.SCOPE)[0]
        self._mount(session := _Session(credentials))
        client = storage.Client(project=None, credentials=credentials, _http=session)
        # Or it reads the bucket's settings for its traces, which the least permissions do not allow.
        client._bucket_metadata_cache = None
        return client.bucket(self._at.bucket)

    def _explain(self, error: BaseException) -> Failure | None:
        if isinstance(error, google.api_core.exceptions.GoogleAPICallError) and error.response is not None:
            return _failure(error.response)
        if not isinstance(error, auth_errors.GoogleAuthError):
            return None
        said = f"no credentials ({error.args[0] if error.args else error})"
        was_unanswered = any(isinstance(each, auth_errors.TransportError) for each in (error, error.__cause__))
        is_refusal = isinstance(error, auth_errors.RefreshError) and not (error.retryable or was_unanswered)
        return Failure("expired" if is_refusal else "no_token", said, _SIGN_IN)

    def _send(
        self, bucket: storage.Bucket, method: str, api: str, path: str, *, also: Sequence[int] = (), **options: Any
    ) -> requests.Response:
        """Raises for any status of an error, other than those in `also`."""
        url = f"{bucket.client.api_endpoint.rstrip('/')}{api}/storage/v1/b/{bucket.name}/o{path}"
        response: requests.Response = bucket.client._http.request(method, url, timeout=self._timeouts, **options)
        if response.status_code >= 300 and response.status_code not in also:
            raise _failure(response)
        return response

    def put(self, key: str, body: Body) -> None:
        with self._summing:
            # Most versions of it take no view of a buffer.
            crc = functools.reduce(google_crc32c.extend, map(bytes, body.parts()), 0)
        about = {"name": self._at.prefix + key, "crc32c": _spelt(crc)}
        # One request with both the checksum and the bytes. A resumable upload would take two.
        boundary = secrets.token_hex(16)
        before = f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(about)}\r\n"
        before += f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        data = RequestBody(body, self._listener, before.encode(), f"\r\n--{boundary}--".encode())
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}

        def send(bucket: storage.Bucket) -> None:
            reply = self._send(bucket, "POST", "/upload", "?uploadType=multipart", data=data, headers=headers)
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if about == {name: reply.json()[name] for name in about}:
                    return
            raise answers.WrongAnswer("the answer does not repeat the name and the checksum")

        self._call("write", key, send)

    def _path(self, key: str) -> str:
        return f"/{quote(self._at.prefix + key, safe='')}"

    def _listed_size(self, bucket: storage.Bucket, key: str) -> int | None:
        """Only its wording tells a missing object's 404 from a missing bucket's or a proxy's, so a listing decides."""
        return self._entries(bucket, key, "", "/").get("")

    def _download(self, client: storage.Bucket, key: str, offset: int, span: str) -> Download | None:
        path, headers = f"{self._path(key)}?alt=media", {"Range": span, "Accept-Encoding": "identity"}
        response = self._send(client, "GET", "/download", path, also=(404, 416), headers=headers, stream=True)
        if response.ok:
            return response.headers, response.raw
        # Reading to the end frees the connection for the next call.
        response.content  # noqa: B018
        if (size := self._listed_size(client, key)) is None:
            raise Failure("missing", "it is not listed")
        answers.require(size <= offset, f"the answer is {response.status_code}, though the object is listed")
        return None

    def _is_intact(self, data: bytes, headers: Mapping[str, str]) -> bool:
        said = re.search(r"crc32c=([^,\s]+)", headers.get("x-goog-hash", ""))
        return said is None or said[1] == _spelt(google_crc32c.value(data))

    def _remove(self, client: storage.Bucket, key: str) -> None:
        if self._send(client, "DELETE", "", self._path(key), also=(404,)).status_code != 204:
            answers.require(self._listed_size(client, key) is None, "it is still there")

    def _pages(self, bucket: storage.Bucket, prefix: str, **options: str) -> Iterator[_Page]:
        """The SDK would take any JSON for a listing."""
        whole = self._at.prefix + prefix

        def fetch(token: str) -> tuple[_Page, str]:
            query = {"prefix": whole, "fields": _LISTED, "prettyPrint": "false", "pageToken": token, **options}
            response = self._send(bucket, "GET", "", "", params={name: value for name, value in query.items() if value})
            try:
                page = _Page.model_validate_json(response.content)
            except pydantic.ValidationError:
                raise answers.WrongAnswer("the answer is not a whole listing") from None
            answers.require(all(name.startswith(whole) for name in page.names), "the listing is of another prefix")
            return page, page.token

        for page in answers.all_pages(fetch):
            yield page
        # Nothing but its token says that a page is not the last, so a full one without a token is not believed.
        if len(page.names) >= _FULL_PAGE and (last := max(page.names)) != options.get("startOffset"):
            yield from self._pages(bucket, prefix, **options | {"startOffset": last})

    def _entries(self, client: storage.Bucket, prefix: str, after: str, delimiter: str) -> Entries:
        whole = self._at.prefix + prefix
        pages = tuple(self._pages(client, prefix, startOffset=after and whole + after, delimiter=delimiter))
        sizes = {item.name: item.size for page in pages for item in page.items}
        return {name[len(whole) :]: sizes.get(name) for page in pages for name in page.names}

    def cautions(self, key: str) -> Iterator[Caution]:
        options = {"retry": None, "timeout": self._timeouts}
        try:
            bucket = self._call_once("read", "", lambda ours: ours.client.get_bucket(ours.name, **options))
        except (StoreError, NotFound):
            return
        rules = [(rule["action"], rule["condition"]) for rule in bucket.lifecycle_rules]
        rules = [(action, when) for action, when in rules if self._may_match(when)]
        about_old = [when.get("isLive") is False or _OF_OLD_VERSIONS & when.keys() for _, when in rules]
        if bucket.retention_period or bucket.default_event_based_hold:
            yield cautions.locked("a retention policy or a default hold")
        if bucket.versioning_enabled and not any(about_old):
            yield cautions.VERSIONED
        if seconds := bucket.soft_delete_policy.retention_duration_seconds:
            yield Caution(
                f"the bucket keeps deleted objects for {seconds // 86400} days, and each is billed for that long.",
                f"To spare that, run `gcloud storage buckets update gs://{bucket.name} --clear-soft-delete`.",
            )
        if any(action["type"] == "Delete" and not old for (action, _), old in zip(rules, about_old, strict=True)):
            yield cautions.EXPIRING

    def _may_match(self, when: dict[str, Any]) -> bool:
        return any(cautions.overlap(self._at.prefix, prefix) for prefix in when.get("matchesPrefix", [""]))
