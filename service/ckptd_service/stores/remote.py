"""What the stores of all clouds share: the client's life, ranged reads, listings, errors and repeats."""

import abc
import contextlib
import itertools
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from ckptd_common.cloud_urls import Location
from ckptd_common.hiding import scrub

from ..errors import NotFound, StoreError
from . import answers, wire
from .base import RECORD_CALLS, TRANSFERS, Listener, Store
from .signing_in import OneAtATime

TRIES = 10
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# From the first failure on. Tries that each end in a timeout would otherwise add up to many minutes.
_PATIENCE = 120.0
_LONGEST_QUOTE = 400
_UNTRUSTED = "Set {} to a file with its authority's certificate, or check the server's name and this clock."

Client = TypeVar("Client")
T = TypeVar("T")
Headers = Mapping[str, str]
# An answer's headers, and urllib3's response with the body still unread.
Download = tuple[Headers, Any]
# By the rest of their keys: the objects' sizes, and `None` for each folder.
Entries = dict[str, int | None]


@dataclass(eq=False)
class Failure(Exception):
    """Why a call failed. `missing` is about the object, `no_token` about getting credentials, `cut` about a socket.

    `foreign` means that something else than the store may be answering.
    """

    kind: Literal["missing", "expired", "no_token", "foreign", "cut", "refused", "unreachable", "busy"]
    said: str
    remedy: str = ""
    code: str = ""


def kind_of(status: int) -> Literal["expired", "busy", "refused"]:
    return "expired" if status == 401 else "busy" if status >= 500 or status in (408, 429) else "refused"


def repeat(call: Callable[[], T], tries: int | None, listener: Listener | None) -> T:
    """Every call of a store is safe to repeat. A refusal is not repeated, as it would only come again."""
    deadline, pause = None, _FIRST_PAUSE
    tries_left = itertools.count((tries or TRIES) - 1, -1)
    while True:
        try:
            return call()
        except StoreError as error:
            deadline = deadline or time.monotonic() + _PATIENCE
            if error.cause == "refused":
                raise
            if listener:
                listener("throttled")
            if not next(tries_left) or time.monotonic() > deadline:
                raise
        # At random, so that calls that failed together do not all come back together.
        time.sleep(random.uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


class RemoteStore(Store, Generic[Client]):
    """Owns the vendor's client. The SDKs make no tries of their own, as `_call` repeats whole calls."""

    # The headers that the store sends only with an object.
    _object_headers: tuple[str, ...]
    # The variable that names an authority for the store's certificate.
    _authority_variable: str
    # The variables that hold an address of the store.
    _endpoint_variables: tuple[str, ...] = ()
    # After these failures, the next call reads the credentials again.
    _signs_in_after: tuple[str, ...] = ("expired", "no_token")
    # Whether what `_is_intact` compares with may only look like a checksum. A second read then decides.
    _doubts_checksums = False

    def __init__(self, url: str, listener: Listener | None, tries: int | None) -> None:
        for name in self._endpoint_variables:
            if (endpoint := os.environ.get(name)) and not endpoint.lower().startswith(("http://", "https://")):
                raise ValueError(f"{name}: {scrub(endpoint)!r} must start with http:// or https://.")
        self.url = url
        self._at = Location.of(url)
        self._listener = listener
        self._tries = tries
        self._connecting = OneAtATime()
        self._client: Client | None = None
        self._has_worked = listener is not None
        # To connect, and to read. urllib3 gives each write of a body only the first, so a worker gets more.
        self._timeouts = 60 if listener else 5, 60
        # The gates keep a worker below that.
        self._most_connections = 1024 if listener else 2 * TRANSFERS + RECORD_CALLS

    @abc.abstractmethod
    def _connect(self) -> Client:
        """A new client, with the credentials as they are now."""

    @abc.abstractmethod
    def _as_failure(self, error: Exception) -> Failure | None:
        """What an error of the vendor's SDK or of the network means, if it is one."""

    @abc.abstractmethod
    def _download(self, client: Client, key: str, offset: int, span: str) -> Download | None:
        """The answer for that Range header. Nothing if the object ends at or before `offset`."""

    @abc.abstractmethod
    def _is_intact(self, data: bytes, headers: Headers) -> bool:
        """Whether a whole object matches the checksum in its headers, if they have one."""

    @abc.abstractmethod
    def _entries(self, client: Client, prefix: str, after: str, delimiter: str) -> Entries:
        """All pages of a listing. With a `delimiter` it has only what lies directly below `prefix`."""

    def _new_client(self) -> Client:
        self._client = client = self._client or self._connect()
        return client

    def _try(self, call: Callable[[Client], T]) -> T:
        client = None
        try:
            result = call(client := self._client or self._connecting.run(self._new_client))
        except answers.WrongAnswer as wrong:
            raise Failure("busy", str(wrong), answers.REMEDY) from None
        except Exception as error:
            if why := wire.certificate_failure(error):
                raise Failure("foreign", why, _UNTRUSTED.format(self._authority_variable)) from None
            if (failure := error if isinstance(error, Failure) else self._as_failure(error)) is None:
                raise
            # Many calls fail together, and only the first drops the client.
            if failure.kind in self._signs_in_after and self._client is client:
                self._client = None
            raise failure from None
        self._has_worked = True
        return result

    def sign_in(self) -> None:
        with contextlib.suppress(Failure):
            self._try(lambda client: None)

    def _call_once(self, verb: str, key: str, call: Callable[[Client], T]) -> T:
        """As `_call`, but it does not wait for a store that is busy."""
        try:
            try:
                return self._try(call)
            except Failure as failure:
                # Most connections that are cut had only been idle, which is no sign of a busy store.
                if failure.kind not in ("expired", "cut"):
                    raise
                return self._try(call)
        except Failure as failure:
            raise self._error(verb, key, failure) from None

    def _call(self, verb: str, key: str, call: Callable[[Client], T]) -> T:
        return repeat(lambda: self._call_once(verb, key, call), self._tries, self._listener)

    def _error(self, verb: str, key: str, failure: Failure) -> Exception:
        if (cause := failure.kind) == "missing":
            # "No such object" can only be true of one that was to be read.
            if verb == "read":
                return NotFound(f"{self.name(key)} is missing.")
            remedy = "Check that the endpoint's variable has no bucket or container at its end."
            return self._error(verb, key, Failure("refused", "the server knows no such address", remedy))
        if cause == "no_token" or cause == "foreign":
            # Credentials that were there before are only late, and a store that was reached before will be again.
            cause = "busy" if self._has_worked else "refused"
        elif cause == "expired" or cause == "cut":
            cause = "busy" if cause == "cut" else "refused"
        said = " ".join(scrub(failure.said).split())[:_LONGEST_QUOTE].rstrip(".")
        return StoreError(f"can't {verb} {self.name(key)}: {said}.", cause, failure.code, failure.remedy)

    def _read(self, client: Client, key: str, offset: int, into: memoryview | None) -> tuple[memoryview, Headers]:
        """The bytes, in `into` or else all of them, and the answer's headers."""
        most = None if into is None else len(into)
        if (download := self._download(client, key, offset, answers.range_header(offset, most))) is None:
            return memoryview(b""), {}
        headers, response = download
        with contextlib.closing(response):
            is_of_object = all(name in headers for name in self._object_headers)
            size = answers.size_of_range(headers, offset, most, is_of_object=is_of_object)
            if into is None:
                self._check_size(key, size)
                into = memoryview(bytearray(size))
            wire.drain(response, into[:size], self._listener, whole=str(size) == headers.get("content-length"))
        return into[:size], headers

    def get(self, key: str) -> bytes:
        def read(client: Client) -> bytes:
            found, headers = self._read(client, key, 0, None)
            if not self._is_intact(data := bytes(found), headers):
                answers.require(self._doubts_checksums, "it does not match its checksum")
                answers.require(data == bytes(self._read(client, key, 0, None)[0]), "two reads gave different bytes")
            return data

        return self._call("read", key, read)

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        return len(self._call("read", key, lambda client: self._read(client, key, offset, into))[0])

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        entries = self._call("list", prefix, lambda client: self._entries(client, prefix, after, ""))
        return {key: size for key, size in entries.items() if size is not None}

    def folders(self, prefix: str) -> Sequence[str]:
        entries = self._call("list", prefix, lambda client: self._entries(client, prefix, "", "/"))
        return sorted(key[:-1] for key, size in entries.items() if size is None)
