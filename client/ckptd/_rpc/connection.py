"""The connection to a sidecar. It outlasts the sidecar's restarts, and no gRPC error gets past it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import grpc

from ckptd_common import cloud_urls
from ckptd_proto import PROTOCOL, places, wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .._exceptions import CkptdError, Timeout, Unavailable, from_wire
from .._log import Once, log
from .embedded import Embedded

T = TypeVar("T")
Options = dict[str, Any]

# A sidecar container may start a moment after the trainer's, but a wrong address should not take long.
_FIRST_CONTACT = 5.0
_PAUSE = 0.05
# For a call that nothing depends on, which must not hold the trainer up.
BRIEF_SECONDS = 2.0
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)

_started_in: set[int] = set()


def check_not_forked() -> None:
    if _started_in and os.getpid() not in _started_in:
        raise CkptdError(
            "this process was forked from one that had used ckptd, and gRPC does not survive a fork. "
            "Use ckptd in the parent, or start the child with multiprocessing's 'spawn' method."
        )


def _refusal(error: grpc.RpcError) -> Exception | None:
    for entry in error.trailing_metadata() or ():
        if entry.key == wire.ERROR_KEY:
            return from_wire(str(entry.value).removeprefix("ERROR_KIND_").lower(), error.details() or "")
    return None


class Sidecar:
    """Thread-safe. `store` is what the user asked for, if anything; without `address` it is required."""

    def __init__(self, address: str | None, store: str | None, timeout: float) -> None:
        check_not_forked()
        _started_in.add(os.getpid())
        self.timeout = timeout
        # Whether this client has begun to save, and so has shards that only this sidecar's buffer may have.
        self.has_attempt = False
        self._embedded = Embedded(store or "") if address is None else None
        self._store = store
        self._credentials = self._metadata = wire.credentials(os.environ.get("CKPTD_TOKEN"))
        if self._embedded:
            self._metadata += ((wire.ENVIRONMENT_KEY, self._embedded.digest),)
        self._channels: list[grpc.Channel] = []
        self._connect(self._embedded.address if self._embedded else address or "")
        # Since when a sidecar with other credentials has been in the embedded one's place.
        self._kept_out_since: float | None = None
        self._lock = threading.Lock()
        self._hello: pb.HelloReply | None = None
        self._greeted = False
        self.once = Once()
        self.is_closed = False
        self._buffer_dir: Path | None = None
        self._spill_dir: Path | None = None

    def _connect(self, address: str) -> None:
        self.address = address
        # An earlier one stays open, as other threads may be about to use it.
        self._channels.append(channel := wire.channel(address))
        self._stub = SidecarStub(channel)
        # Without protobuf, for the sake of `wire.frame`.
        self.write: Callable[..., bytes] = channel.stream_unary("/ckptd.v1.Sidecar/Write")
        self.read: Callable[..., Iterator[bytes]] = channel.unary_stream("/ckptd.v1.Sidecar/Read")

    def close(self) -> None:
        self.is_closed = True
        for channel in self._channels:
            channel.close()

    @property
    def hello(self) -> pb.HelloReply:
        return self._hello or self.call(lambda stub, options: self._hello or pb.HelloReply())

    @property
    def buffer_dir(self) -> Path | None:
        """The sidecar's buffer, if this process can map its slots."""
        return self._buffer_dir if self.hello else None

    @property
    def spill_dir(self) -> Path | None:
        """Its spill folder, if this process can open the slots there."""
        return self._spill_dir if self.hello else None

    def _greet(self, timeout: float) -> None:
        """Say Hello. It is done again after every broken call, as whatever answers now may be another sidecar."""
        with self._lock:
            if self._greeted:
                return
            if self._embedded and not self._embedded.ensure():
                raise ConnectionError
            request = pb.HelloRequest(environment=self._embedded.digest if self._embedded else "", protocol=PROTOCOL)
            if self._embedded and self._hello is None:
                request.buffer_settings = self._embedded.buffer_settings
            hello = self._stub.Hello(request, timeout=timeout, metadata=self._credentials)
            if self._embedded and hello.occupied:
                self._wait_or_go_elsewhere(self._embedded, hello)
                raise ConnectionError
            self._kept_out_since = None
            if hello.protocol != PROTOCOL:
                raise Unavailable(wire.other_release("the client", f"the sidecar at {self.address}", hello.protocol))
            if self._store and not cloud_urls.is_same_store(self._store, hello.store):
                raise ValueError(
                    f"the sidecar at {self.address} serves {hello.store}, not {self._store}. "
                    "Leave `store` out, or give the address of a sidecar for that store."
                )
            self.once.say(*hello.warnings)
            self._buffer_dir = places.shared_buffer(self.address, hello.buffer_dir, hello.probe_file, hello.probe)
            self._spill_dir = places.shared_spill(hello.spill_dir, hello.spill_probe_file, hello.probe)
            self._store, self._hello, self._greeted = hello.store, hello, True

    def _wait_or_go_elsewhere(self, embedded: Embedded, hello: pb.HelloReply) -> None:
        """The sidecar has other credentials. It is worth a wait only for what its buffer may have of this job's."""
        has_ours = self.has_attempt or hello.occupied == pb.HelloReply.OCCUPIED_BY_FLUSHES
        if self._kept_out_since is None:
            self._kept_out_since = time.monotonic()
            if has_ours:
                log.info("waiting for the embedded sidecar, which has other credentials, to finish its work")
        if not has_ours or time.monotonic() - self._kept_out_since > self.timeout / 2:
            embedded.choose(second=True)
            self._connect(embedded.address)

    def call(self, work: Callable[[SidecarStub, Options], T], timeout: float | None = None, *, slack: float = 0) -> T:
        """Run `work` until it gets an answer. It passes the options to gRPC, and must be safe to repeat.

        `slack` is extra time for a call in which the sidecar itself waits for up to `timeout`.
        """
        check_not_forked()
        timeout = self.timeout if timeout is None else timeout
        began, details = time.monotonic(), ""
        while True:
            unmet = self._hello is None and not self._embedded
            limit = min(timeout, _FIRST_CONTACT) if unmet else timeout
            if self._hello is None and self._embedded:
                # However short the timeout, a new process needs time to start.
                limit = max(limit, 30.0)
            try:
                if self.is_closed:
                    raise CkptdError("this Checkpointer is closed. Make a new one.")
                if not self._greeted:
                    first = self._hello is None
                    self._greet(max(_PAUSE, began + limit - time.monotonic()))
                    began, limit = (time.monotonic(), timeout) if first else (began, limit)
                left = max(_PAUSE, began + timeout - time.monotonic())
                return work(self._stub, {"timeout": left + slack, "metadata": self._metadata})
            except grpc.RpcError as error:
                if refusal := _refusal(error):
                    raise refusal from None
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and self._hello:
                    raise Timeout(
                        f"the sidecar at {self.address}, or its store {self._store}, did not answer within "
                        f"{timeout:g} s. `ckptd status` tells which."
                    ) from None
                details = error.details() or ""
                if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise ValueError(f"the request is too large for the sidecar: {details}") from None
                if error.code() not in (*_BROKEN, grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise Unavailable(f"{self.address} does not answer as a ckptd sidecar: {details}") from None
            except ConnectionError:
                pass
            self._greeted = False
            if time.monotonic() + _PAUSE >= began + limit:
                raise Unavailable(self._silence(limit, details))
            time.sleep(_PAUSE)

    def notify(self, work: Callable[[SidecarStub, Options], object], timeout: float = BRIEF_SECONDS) -> bool:
        """Make a call that only saves the sidecar a wait, and return whether it went through."""
        with contextlib.suppress(CkptdError, ValueError):
            self.call(work, timeout)
            return True
        return False

    def _silence(self, seconds: float, details: str) -> str:
        if self._embedded:
            return f"the embedded sidecar gave no answer for {seconds:g} s. See {self._embedded.log_file}."
        if self._hello:
            return f"the sidecar at {self.address} went away, and was not back after {seconds:g} s. Restart it."
        remedy = wire.obstacle(self.address, details) or (
            "Give the gRPC address of one (`ckptd serve --listen`, not --http), "
            "or leave `address` and CKPTD_ADDRESS unset to use an embedded one."
        )
        return f"no sidecar answers at {self.address}. {remedy}"
