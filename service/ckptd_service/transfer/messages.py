"""What the sidecar and its worker processes say to each other: JSON, one message to a packet."""

import traceback
from dataclasses import dataclass
from typing import Literal

from .. import errors
from ..errors import ServiceError, StoreError
from ..stores import News
from .bulk_socket import Contexts

# Transfers have few enough chunks to stay well below this, and below the kernel's own limit on a packet.
MAX_BYTES = 128 << 10

Event = Literal["ready", "done", "failed"] | News


@dataclass(frozen=True)
class Setup:
    """Comes on a worker's standard input, as it has a key."""

    store: str
    tls: Contexts


@dataclass(frozen=True)
class Failed:
    kind: str
    message: str
    cause: Literal["refused", "unreachable", "busy"] = "busy"
    code: str = ""
    remedy: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        if isinstance(error, StoreError):
            return cls("StoreError", error.problem, error.cause, error.code, error.remedy)
        if isinstance(error, ServiceError):
            return cls(type(error).__name__, str(error))
        return cls("", "".join(traceback.format_exception(error))[-4000:])

    def as_error(self) -> Exception:
        if self.kind == "StoreError":
            return StoreError(self.message, self.cause, self.code, self.remedy)
        kind: type[Exception] = getattr(errors, self.kind, RuntimeError)
        return kind(self.message)


def packet(number: int, word: str, body: bytes = b"") -> bytes:
    """`word` is a kind of transfer on the way to a worker, and an `Event` on the way back."""
    return b"%d %s %s" % (number, word.encode(), body)


def unpack(data: bytes) -> tuple[int, str, bytes]:
    number, word, body = data.split(b" ", 2)
    return int(number), word.decode(), body
