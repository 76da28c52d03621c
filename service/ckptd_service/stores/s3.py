"""A store in S3, or in a service that speaks its protocol."""

import base64
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import unquote_plus

import botocore.config
import botocore.exceptions as boto_errors
import botocore.loaders
import botocore.parsers
import botocore.session
import urllib3.exceptions
from zlib_ng import zlib_ng

from ckptd_common import schemes
from ckptd_common.spelling import unquoted

from ..errors import NotFound, StoreError
from . import answers, s3_advice, s3_http
from .base import Body, Caution, Listener, Operation
from .remote import Download, Entries, Failure, Headers, RemoteStore, kind_of
from .s3_settings import S3Settings

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ListObjectsV2OutputTypeDef

_BATCH = 1000
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "RequestExpired"}
_WRONG_CHECKSUM = {"BadDigest", "XAmzContentChecksumMismatch"}
_BUSY = {"RequestTimeout", "IncompleteBody", "OperationAborted", *_WRONG_CHECKSUM}
# With status 400, from the token service while it renews a role's credentials, or from KMS.
_BUSY |= {
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "IDPCommunicationError",
    "KMS.ThrottlingException",
}
_NO_CREDENTIALS = boto_errors.NoCredentialsError, boto_errors.CredentialRetrievalError
_BROKEN = boto_errors.HTTPClientError, boto_errors.IncompleteReadError, urllib3.exceptions.HTTPError, OSError
# How a service that lacks CRC32 checksums or unsigned bodies may turn them down.
_UNSUPPORTED = {"NotImplemented", "InvalidArgument", "InvalidRequest", "XAmzContentSHA256Mismatch"}
_REFUSED = "Check the bucket's name, the credentials and their permissions."
_NETWORK = "Check the network and AWS_ENDPOINT_URL."
_TLS = "Check AWS_CA_BUNDLE, and that the server at AWS_ENDPOINT_URL speaks TLS."
_REGION = "Set AWS_REGION to the bucket's region, such as eu-west-1."
_KEY = "Check CKPTD_S3_KMS_KEY: the key must be enabled, and in the bucket's region."
_REMEDIES = {
    "AccessDenied": "Check the bucket's name, the credentials and their permissions, or run `ckptd doctor`.",
    **dict.fromkeys(
        ("AuthorizationHeaderMalformed", "PermanentRedirect", "IllegalLocationConstraintException"), _REGION
    ),
    **dict.fromkeys(("PathStyleRequestNotAllowed", "SecondLevelDomainForbidden"), "Set CKPTD_S3_ADDRESSING=virtual."),
    "AccessControlListNotSupported": "The bucket takes no ACLs. Unset CKPTD_S3_ACL.",
    "InvalidStorageClass": "Check CKPTD_S3_STORAGE_CLASS.",
    "InvalidObjectState": "It has been archived. Restore the run's objects, and leave them out of that lifecycle rule.",
}


def _code(error: boto_errors.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _status(error: boto_errors.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)


def _failure(error: boto_errors.ClientError) -> Failure:
    status, code = _status(error), _code(error)
    said = f"{status} {code} ({error.response.get('Error', {}).get('Message')})"
    if status in (404, 416) and code in ("", str(status)):
        # botocore has found no code in it.
        return Failure("foreign", f"{said}, which is not S3's own answer", answers.REMEDY, code)
    if (status, code) == (404, "NoSuchKey"):
        return Failure("missing", said)
    if code in _BUSY or kind_of(status) == "busy":
        return Failure("busy", said, _REMEDIES.get(code, ""), code)
    remedy = _KEY if code.lower().startswith("kms") else _REMEDIES.get(code, _REFUSED)
    return Failure("expired" if code in _EXPIRED else "refused", said, remedy, code)


def _next_token(page: "ListObjectsV2OutputTypeDef", prefix: str) -> str:
    """Raises `WrongAnswer` unless it is a whole page of that listing. botocore takes any XML, or none, for one."""
    answers.require("IsTruncated" in page, "the answer is not a listing")
    names = [item.get("Key", "") for item in page.get("Contents", []) if "Size" in item]
    names += [item.get("Prefix", "") for item in page.get("CommonPrefixes", [])]
    least = max(page.get("KeyCount", 0), len(page.get("Contents", [])))
    answers.require(len(names) >= least, "the listing lacks some of its keys")
    # Some servers encode the prefix once too often, or not at all.
    said = page.get("Prefix", "")
    is_ours = said in (prefix, unquote_plus(prefix)) or unquote_plus(said) == prefix
    answers.require(is_ours and all(name.startswith(prefix) for name in names), "the listing is of another prefix")
    if not page["IsTruncated"]:
        return ""
    answers.require(token := page.get("NextContinuationToken", ""), "the listing is cut short, and has no next page")
    return token


def _add_content_md5(request: Any, **_: object) -> None:
    # Older servers demand it of a batch delete, and botocore no longer sends it.
    if "Content-MD5" not in request.headers:
        request.headers["Content-MD5"] = Body.of(request.body).md5()


@functools.cache
def _loader() -> botocore.loaders.Loader:
    return botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


def new_session() -> botocore.session.Session:
    """It reads the settings and credentials anew, but not the description of S3, which takes far longer."""
    session = botocore.session.get_session()
    session.register_component("data_loader", _loader())
    # AWS's other SDKs read it, and EKS sets it.
    if region := unquoted(os.environ.get("AWS_REGION", "")):
        session.set_config_variable("region", region)
    return session


class _Clients(NamedTuple):
    usual: "S3Client"
    # It does not sign a body, which would take a pass over the bytes.
    unsigned: "S3Client"


class S3Store(RemoteStore[_Clients]):
    wants_crc32 = True
    _object_headers = ("etag", "x-amz-request-id")
    _authority_variable = "AWS_CA_BUNDLE"
    _endpoint_variables = schemes.S3.endpoint_variables
    # Someone may have replaced keys that were refused.
    _signs_in_after = ("expired", "no_token", "refused")
    # With KMS, and on some servers, an ETag only looks like an MD5.
    _doubts_checksums = True

    def __init__(
        self, url: str, listener: Listener | None, tries: int | None, settings: S3Settings | None = None
    ) -> None:
        super().__init__(url, listener, tries)
        self.settings = settings or S3Settings.from_environment()
        # The arguments of every call.
        self._common = {"Bucket": self._at.bucket, **self.settings.for_all}
        # Whether the server checks CRC32. If not, uploads carry MD5 and are signed, which costs more CPU.
        self._checks_crc = True
        if listener:
            # This reads the description of S3 now, so that the time does not pass for a slow store's.
            new_session().create_client("s3", aws_access_key_id="unused", aws_secret_access_key="unused").close()

    def _connect(self) -> _Clients:
        # Or each client would look for them in vain.
        if (session := new_session()).get_credentials() is None:
            raise boto_errors.NoCredentialsError
        return _Clients(self._new_s3(session, signed=True), self._new_s3(session, signed=False))

    def _new_s3(self, session: botocore.session.Session, *, signed: bool) -> "S3Client":
        options: Any = {"payload_signing_enabled": signed}
        options |= {"addressing_style": self.settings.addressing} if self.settings.addressing else {}
        config = botocore.config.Config(
            connect_timeout=self._timeouts[0],
            read_timeout=self._timeouts[1],
            max_pool_connections=self._most_connections,
            # `_call` repeats the calls, also those that break off in the middle of a body.
            retries={"mode": "standard", "total_max_attempts": 1},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3=options,
        )
        client = cast("S3Client", session.create_client("s3", config=config))
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_content_md5)
        client.meta.events.register("before-sign.s3.PutObject", s3_http.drop_needless_expect)
        s3_http.load_authorities_once(client)
        s3_http.queue_little(client)
        return client

    def _as_failure(self, error: Exception) -> Failure | None:
        if isinstance(error, boto_errors.ClientError):
            return _failure(error)
        if isinstance(error, botocore.parsers.ResponseParserError):
            return Failure("busy", "the answer is not valid XML", answers.REMEDY)
        if isinstance(error, _NO_CREDENTIALS):
            return Failure("no_token", str(error), _REFUSED)
        if isinstance(error, boto_errors.ConnectionError | boto_errors.ReadTimeoutError):
            return Failure("unreachable", str(error), _TLS if isinstance(error, boto_errors.SSLError) else _NETWORK)
        if isinstance(error, _BROKEN):
            return Failure("busy", str(error))
        # A ValueError is botocore's answer to a malformed endpoint.
        if isinstance(error, boto_errors.BotoCoreError | ValueError):
            remedy = _REGION if isinstance(error, boto_errors.InvalidRegionError) else _REFUSED
            return Failure("refused", str(error), remedy)
        return None

    def _ask(self, method: str, **arguments: str) -> dict[str, Any]:
        """What S3 says of the bucket, or nothing if it does not say."""
        arguments["Bucket"] = self._at.bucket
        with contextlib.suppress(StoreError, NotFound):
            return dict(self._call_once("read", "", lambda s3: getattr(s3.usual, method)(**arguments)))
        return {}

    def diagnose(self, operation: Operation, key: str, error: StoreError) -> str | None:
        opened_with = functools.partial(S3Store, self.url, None, 1)
        return s3_advice.remedy(self._ask, self.settings, opened_with, operation, key, error)

    def cautions(self, key: str) -> Iterator[Caution]:
        return s3_advice.rules_of_bucket(self._ask, self.settings, self._at.prefix, key)

    def put(self, key: str, body: Body) -> None:
        def send(s3: _Clients) -> None:
            if not (self._checks_crc and self._put_with_crc(s3.unsigned, key, body)):
                self._put(s3.usual, key, body, ContentMD5=body.md5())
                self._checks_crc = False

        self._call("write", key, send)

    def _put_with_crc(self, client: "S3Client", key: str, body: Body) -> bool:
        if (crc := body.crc32) is None:
            crc = functools.reduce(lambda so_far, part: zlib_ng.crc32(part, so_far), body.parts(), 0)
        checksum = base64.b64encode(crc.to_bytes(4, "big")).decode()
        try:
            # A server that does not repeat the checksum has not checked it.
            return self._put(client, key, body, ChecksumCRC32=checksum) == checksum
        except boto_errors.ClientError as error:
            if _code(error) in _WRONG_CHECKSUM and body.crc32 is not None:
                # Taking it anew names a damaged slot, and mends a checksum that was itself wrong.
                return self._put_with_crc(client, key, Body(body.size, body.parts))
            if _code(error) not in _UNSUPPORTED:
                raise
            return False

    def _put(self, client: "S3Client", key: str, body: Body, **checksum: Any) -> str | None:
        reader = s3_http.BodyFile(body, self._listener)
        asked = {"Key": self._at.prefix + key, **self._common, **self.settings.for_writes, **checksum}
        try:
            reply = client.put_object(Body=cast(Any, reader), ContentLength=body.size, **asked)
        except Exception:
            # botocore would report a damaged slot as a network error.
            if reader.error:
                raise reader.error from None
            raise
        answers.check_is_no_page(reply["ResponseMetadata"]["HTTPHeaders"])
        answers.require(reply.get("ETag"), "the answer does not name the object that was written")
        return reply.get("ChecksumCRC32")

    def _download(self, client: _Clients, key: str, offset: int, span: str) -> Download | None:
        try:
            reply = client.usual.get_object(Key=self._at.prefix + key, Range=span, **self._common)
        except boto_errors.ClientError as error:
            if (_status(error), _code(error)) == (416, "InvalidRange"):
                return None
            raise
        return reply["ResponseMetadata"]["HTTPHeaders"], getattr(reply["Body"], "_raw_stream", reply["Body"])

    def _is_intact(self, data: bytes, headers: Headers) -> bool:
        etag = headers.get("etag", "").strip('"').lower()
        if not re.fullmatch("[0-9a-f]{32}", etag) or "kms" in headers.get("x-amz-server-side-encryption", ""):
            return True
        return etag == hashlib.md5(data, usedforsecurity=False).hexdigest()

    def _entries(self, client: _Clients, prefix: str, after: str, delimiter: str) -> Entries:
        whole = self._at.prefix + prefix

        def fetch(token: str) -> tuple["ListObjectsV2OutputTypeDef", str]:
            query = {"StartAfter": after and whole + after, "Delimiter": delimiter, "ContinuationToken": token}
            asked: dict[str, Any] = self._common | {name: value for name, value in query.items() if value}
            page = client.usual.list_objects_v2(Prefix=whole, **asked)
            return page, _next_token(page, whole)

        entries: Entries = {}
        for page in answers.all_pages(fetch):
            entries |= {item["Key"][len(whole) :]: item["Size"] for item in page.get("Contents", [])}
            entries |= {item["Prefix"][len(whole) :]: None for item in page.get("CommonPrefixes", [])}
        return entries

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _BATCH):
            self._call("delete", keys[start], functools.partial(self._remove, keys=keys[start : start + _BATCH]))

    def _remove(self, client: _Clients, keys: Sequence[str]) -> None:
        prefix = self._at.prefix
        reply = client.usual.delete_objects(Delete={"Objects": [{"Key": prefix + key} for key in keys]}, **self._common)
        for failure in reply.get("Errors", []):
            if (code := failure.get("Code", "")) != "NoSuchKey":
                problem = f"can't delete s3://{self._at.bucket}/{failure.get('Key')}: {code}."
                raise StoreError(problem, "refused" if code == "AccessDenied" else "busy", code)
        named = {entry.get("Key") for entry in (*reply.get("Deleted", []), *reply.get("Errors", []))}
        # A server need not name a key that was missing already.
        for key in (key for key in keys if prefix + key not in named):
            with contextlib.suppress(NotFound):
                read = functools.partial(self._read, key=key, offset=0, into=memoryview(bytearray(1)))
                self._call_once("read", key, read)
                raise StoreError(f"can't delete {self.name(key)}: it is still there.", "busy", remedy=answers.REMEDY)
