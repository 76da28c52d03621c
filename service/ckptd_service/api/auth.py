"""The bearer tokens: the full one, and the one that only reads."""

import hmac

from ..config import Settings
from ..errors import Unauthorized


def matches(token: str, authorization: str | bytes | None) -> bool:
    given = authorization if isinstance(authorization, bytes) else (authorization or "").encode(errors="replace")
    scheme, _, secret = given.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(secret.strip(), token.encode())


def _has(token: str | None, authorization: str | bytes | None) -> bool:
    return token is not None and matches(token, authorization)


def may_write(settings: Settings, authorization: str | bytes | None) -> bool:
    """True for the full token, and false for the one that only reads. Raises `Unauthorized` for any other."""
    if _has(settings.token, authorization):
        return True
    if _has(settings.read_token, authorization):
        return False
    variable = "CKPTD_TOKEN" if settings.token else "CKPTD_READ_TOKEN"
    if authorization:
        raise Unauthorized(f"this sidecar has another token. Set {variable} to the one that it was started with.")
    raise Unauthorized(f"this sidecar needs its token. Set {variable}, or send `Authorization: Bearer TOKEN`.")


def check_call(settings: Settings, name: str, authorization: str | bytes | None) -> None:
    """For gRPC, where even a read takes buffer, writes holds and hands out weights."""
    if settings.token is not None and not may_write(settings, authorization) and name != "Status":
        raise Unauthorized("this is the sidecar's read-only token. Set CKPTD_TOKEN to the full one.")
