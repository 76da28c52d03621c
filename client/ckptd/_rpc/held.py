"""Calls that stay open, by which the sidecar knows who is still there."""

import threading
from collections.abc import Callable
from typing import Any

import grpc

from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .. import _threads
from .connection import BRIEF_SECONDS, Options, Sidecar

# For the options of the call itself.
ENDLESS = {"timeout": None}
_PAUSE = 0.2


class HeldCall:
    """Keeps one call open on a thread of its own, and makes it again whenever it breaks. Thread-safe.

    `make` returns the call: a stream if there is `on_news` for its messages, and else a future.
    """

    def __init__(
        self,
        sidecar: Sidecar,
        doing: str,
        make: Callable[[SidecarStub, Options], object],
        on_news: Callable[[Any], None] | None = None,
        on_failure: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        self._sidecar = sidecar
        self._make = make
        self._on_news = on_news
        self._call: Any = None
        self._lock = threading.Lock()
        self._ending = threading.Event()
        self._thread = _threads.start_daemon("held", lambda: self._work(doing, on_failure))

    @property
    def is_broken(self) -> bool:
        return self._call is not None and self._call.done()

    def _work(self, doing: str, on_failure: Callable[[Exception], None]) -> None:
        last = ""
        while not (self._ending.is_set() or self._sidecar.is_closed):
            try:
                self._sidecar.call(self._hold, BRIEF_SECONDS)
            except Exception as error:
                # An error that comes at every try is logged only once.
                if repr(error) != last:
                    last, failure = repr(error), _threads.as_failure(doing, error)
                on_failure(failure)
            self._ending.wait(_PAUSE)

    def _open(self, stub: SidecarStub, options: Options, *, anew: bool = False) -> Any:
        with self._lock:
            if anew or self._call is None or self._call.done():
                earlier, self._call = self._call, self._make(stub, options)
                if earlier:
                    earlier.cancel()
            return self._call

    def _hold(self, stub: SidecarStub, options: Options) -> None:
        if self._ending.is_set():
            return
        call = self._open(stub, options)
        try:
            # `end` may have come before there was a call to cancel.
            if self._ending.is_set():
                return
            if self._on_news:
                for news in call:
                    self._on_news(news)
            else:
                call.result()
        except (grpc.RpcError, grpc.FutureCancelledError):
            if not call.cancelled():
                raise
        finally:
            call.cancel()

    def renew(self) -> None:
        """Make the call again now, as its request has changed. The new one is open before the old one ends."""
        if not self._sidecar.notify(lambda stub, options: self._open(stub, options, anew=True)) and self._call:
            self._call.cancel()

    def end(self) -> None:
        self._ending.set()
        # If the call has broken, the thread is looking for a sidecar that may never come back.
        if self._call is None or self._call.cancel():
            self._thread.join(BRIEF_SECONDS)
