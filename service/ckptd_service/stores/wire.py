"""Cheap ways through urllib3, on which all vendors' SDKs are built. Where it reaches into that, it can do without."""

import functools
import http.client
import socket
import ssl
import threading
from typing import Any

from .base import WRITE_BYTES, Listener, fill

# A socket would take megabytes ahead of a slow link. Then the first uploads of a flush keep the last from starting.
# Not every build of Python has this option's name, TCP_NOTSENT_LOWAT.
LITTLE_UNSENT = socket.IPPROTO_TCP, 25, WRITE_BYTES // 2


def certificate_failure(error: BaseException) -> str | None:
    """Why the server's certificate was not accepted, if that is what the SDK's error has wrapped."""
    inner, seen = [error], set()
    for each in inner:
        if isinstance(each, ssl.SSLCertVerificationError):
            return f"the server's certificate is not accepted ({each.verify_message.rstrip('.')})"
        if id(each) not in seen:
            seen.add(id(each))
            parts = each.__cause__, each.__context__, *each.args, *vars(each).values()
            inner += [part for part in parts if isinstance(part, BaseException)]
    return None


def drain(response: Any, into: memoryview, listener: Listener | None, *, whole: bool) -> None:
    """Fill `into` from a response of urllib3's. Even its `readinto` copies the bytes; the response below does not."""
    if whole and isinstance(below := getattr(response, "_fp", None), http.client.HTTPResponse):
        if (done := fill(into, below.readinto, listener)) == len(into):
            response.release_conn()
    else:
        done = fill(into, lambda rest: response.readinto(rest[: 1 << 20]), listener)
    if done < len(into):
        raise ConnectionError("the connection closed early")


def load_authorities_once(context: Any) -> None:
    """urllib3 has a context parse its whole bundle of certificates for each new connection, at 20 ms of CPU."""
    load, lock = functools.cache(context.load_verify_locations), threading.Lock()

    def load_once(*places: object) -> None:
        with lock:
            load(*places)

    context.load_verify_locations = load_once
