"""What the stores of Google and Azure share, as both SDKs send through `requests`."""

import abc
import functools
import http.client
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import requests
import requests.certs
import urllib3

from .. import host
from . import wire
from .base import Body, Listener
from .parallel import each
from .remote import Client, Failure, RemoteStore

# A cloud's gateways forget an idle connection after some minutes, and may tell neither end.
_IDLE_SECONDS = 60


class RequestBody:
    """A body as requests sends it without a copy. Each pass starts at its beginning, so an SDK may send it again."""

    def __init__(self, body: Body, listener: Listener | None, before: bytes = b"", after: bytes = b"") -> None:
        self._body, self._listener, self._before, self._after = body, listener, before, after

    def __len__(self) -> int:
        return len(self._before) + self._body.size + len(self._after)

    def __iter__(self) -> Iterator[Any]:
        yield self._before
        yield from self._body.sent(self._listener)
        yield self._after


class _Connections(requests.adapters.HTTPAdapter):
    _used_at = 0.0

    def send(self, *args: Any, **options: Any) -> requests.Response:
        idle_since, self._used_at = self._used_at, time.monotonic()
        if self._used_at - idle_since > _IDLE_SECONDS:
            self.close()
        # For True, requests 2.32.3 and 2.32.4 load no authorities into a context that is not their own.
        if options.get("verify", True) is True:
            options["verify"] = requests.certs.where()  # type: ignore[attr-defined]
        return super().send(*args, **options)

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        wire.load_authorities_once(context := urllib3.util.create_urllib3_context())
        for_sockets = [*urllib3.connection.HTTPConnection.default_socket_options, wire.LITTLE_UNSENT]
        super().init_poolmanager(*args, **options, ssl_context=context, socket_options=for_sockets)


class RequestsStore(RemoteStore[Client]):
    """It sends the objects' bytes by itself, as the SDKs' transfers would hold each body in memory."""

    _authority_variable = "REQUESTS_CA_BUNDLE"
    # What a message says to check when nothing answers.
    _where: str

    def __init__(self, url: str, listener: Listener | None, tries: int | None) -> None:
        super().__init__(url, listener, tries)
        self._connections = _Connections(pool_maxsize=self._most_connections)
        # A checksum comes before its bytes. If all were taken at once, the link would idle until the last was done.
        self._summing = threading.Semaphore(host.cores())

    @abc.abstractmethod
    def _explain(self, error: BaseException) -> Failure | None:
        """What an error of the vendor's SDK means, if it is one."""

    @abc.abstractmethod
    def _remove(self, client: Client, key: str) -> None:
        """Returns once the store has said that the object is gone, whether or not it was there."""

    def _mount(self, session: requests.Session) -> None:
        for scheme in ("http://", "https://"):
            session.mount(scheme, self._connections)

    def _network_failure(self, error: BaseException) -> Failure | None:
        was_cut = isinstance(error.args[0] if error.args else None, urllib3.exceptions.ProtocolError)
        if isinstance(error, requests.ConnectionError) and was_cut:
            return Failure("cut", str(error))
        if isinstance(error, requests.ConnectionError | requests.Timeout):
            return Failure("unreachable", str(getattr(error.args[0], "reason", error)), self._where)
        if isinstance(error, OSError | urllib3.exceptions.HTTPError | http.client.HTTPException):
            # Of requests' errors, those about a malformed address are also ValueErrors.
            return Failure("refused" if isinstance(error, ValueError) else "busy", str(error))
        return None

    def _new_client(self) -> Client:
        try:
            return super()._new_client()
        except (ValueError, OSError) as error:
            raise self._explain(error) or Failure("no_token", f"the credentials can't be used ({error})") from None

    def _as_failure(self, error: Exception) -> Failure | None:
        return self._explain(error) or self._network_failure(error)

    def delete(self, keys: Sequence[str]) -> None:
        # Google counts a batch as its single requests, and Azure has not offered batches for every kind of account.
        # A request that fails is repeated alone, or a long list might never get through a store that throttles.
        each(lambda key: self._call("delete", key, functools.partial(self._remove, key=key)), keys)
