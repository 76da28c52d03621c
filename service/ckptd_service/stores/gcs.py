"""A store in Google Cloud Storage."""

import base64
import contextlib
import functools
import json
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import google.api_core.exceptions
import google.auth
import google.auth.exceptions as auth_errors
import google.auth.transport.requests as google_requests
import google_crc32c
import requests
from google.cloud import storage

from ckptd_proto import schemes

from ..errors import NotFound, StoreError
from . import cautions
from .base import Body, Caution, Listener, check_endpoints
from .cloud import CloudStore, Failure, Upload, kind_of
from .signing_in import OneAtATime

_TOKEN_SECONDS = 30
_LISTED = "items(name,size),prefixes,nextPageToken"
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


def _failure(response: requests.Response, *, about_object: bool) -> Failure:
    status, reason, said = response.status_code, "", response.text
    # Errors of downloads are plain text.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = response.json()["error"]
        said = error["message"]
        reason = error["errors"][0]["reason"]
    said = f"{status} {reason or response.reason}" + (f" ({said})" if said else "")
    if status == 404 and about_object:
        return Failure("missing", said)
    # A wrong checksum has no reason of its own.
    if reason in _TOO_OFTEN or (status == 400 and "CRC32C" in said):
        return Failure("busy", said, code=reason)
    remedy = _RETAINED if reason == "retentionPolicyNotMet" else _REMEDIES.get(status, "")
    return Failure(kind_of(status), said, remedy, reason)


class GcsStore(CloudStore[storage.Bucket]):
    rewrite_seconds = 1.0
    _where = "Check the network, and STORAGE_EMULATOR_HOST if that is set."

    def __init__(self, url: str, listener: Listener | None = None) -> None:
        super().__init__(url, listener)
        check_endpoints(schemes.GCS.endpoint_variables)
        self._has_seen_bucket = listener is not None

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
            return _failure(error.response, about_object=error.response.request.method == "DELETE")
        if not isinstance(error, auth_errors.GoogleAuthError):
            return None
        said = f"no credentials ({error.args[0] if error.args else error})"
        was_unanswered = any(isinstance(each, auth_errors.TransportError) for each in (error, error.__cause__))
        is_refusal = isinstance(error, auth_errors.RefreshError) and not (error.retryable or was_unanswered)
        return Failure("expired" if is_refusal else "no_token", said, _SIGN_IN)

    def _send(self, bucket: storage.Bucket, method: str, api: str, path: str, **options: Any) -> requests.Response:
        url = f"{bucket.client.api_endpoint.rstrip('/')}/{api}/storage/v1/b/{bucket.name}/o{path}"
        response: requests.Response = bucket.client._http.request(method, url, timeout=self._timeouts, **options)
        if response.status_code not in (200, 206, 416):
            raise _failure(response, about_object=method == "GET")
        return response

    def put(self, key: str, body: Body) -> None:
        with self._summing:
            # Most versions of it take no view of a buffer.
            crc = functools.reduce(google_crc32c.extend, map(bytes, body.parts()), 0)
        about = {"name": self._at.prefix + key, "crc32c": base64.b64encode(crc.to_bytes(4, "big")).decode()}
        # One request with both the checksum and the bytes. A resumable upload would take two.
        boundary = secrets.token_hex(16)
        before = f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(about)}\r\n"
        before += f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        data = Upload(body, self._listener, before.encode(), f"\r\n--{boundary}--".encode())
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}

        def send(bucket: storage.Bucket) -> None:
            reply = self._send(bucket, "POST", "upload", "?uploadType=multipart", data=data, headers=headers)
            if reply.json().get("crc32c") != about["crc32c"]:
                raise Failure("busy", "the answer does not repeat the checksum")

        self._call("write", key, send)

    def _download(self, client: storage.Bucket, key: str, headers: dict[str, str]) -> requests.Response:
        path = f"/{quote(self._at.prefix + key, safe='')}?alt=media"
        return self._send(client, "GET", "download", path, headers=headers, stream=True)

    def _remove(self, client: storage.Bucket, key: str) -> None:
        client.delete_blob(self._at.prefix + key, retry=None, timeout=self._timeouts)

    def _error(self, verb: str, key: str, failure: Failure) -> Exception:
        if failure.kind == "missing" and not self._has_seen_bucket:
            # Only its wording tells a missing object from a missing bucket, but a listing fails without one.
            self._list(f"{key}/")
        return super()._error(verb, key, failure)

    def _list(self, prefix: str, **options: str) -> tuple[dict[str, int], set[str]]:
        """The objects' sizes and the folders, by the rest of their names."""
        whole = self._at.prefix + prefix

        def read(bucket: storage.Bucket) -> tuple[dict[str, int], set[str]]:
            found = bucket.list_blobs(prefix=whole, fields=_LISTED, retry=None, timeout=self._timeouts, **options)
            sizes = {blob.name[len(whole) :]: blob.size for blob in found}
            return sizes, {folder[len(whole) : -1] for folder in found.prefixes}

        found = self._call("list", prefix, read)
        self._has_seen_bucket = True
        return found

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        return self._list(prefix, **{"start_offset": self._at.prefix + prefix + after} if after else {})[0]

    def folders(self, prefix: str) -> Sequence[str]:
        return sorted(self._list(prefix, delimiter="/")[1])

    def cautions(self, key: str) -> Iterator[Caution]:
        try:
            bucket = self._call("read", "", lambda b: b.client.get_bucket(b.name, retry=None, timeout=self._timeouts))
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
