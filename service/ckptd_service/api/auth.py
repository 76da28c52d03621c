"""The bearer token."""

import hmac

from ..errors import Unauthorized


def matches(token: str, authorization: str | bytes | None) -> bool:
    given = authorization if isinstance(authorization, bytes) else (authorization or "").encode(errors="replace")
    scheme, _, secret = given.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(secret.strip(), token.encode())


def check(token: str | None, authorization: str | bytes | None) -> None:
    if token is not None and not matches(token, authorization):
        if authorization:
            raise Unauthorized("this sidecar has another token. Set CKPTD_TOKEN to the one that it was started with.")
        raise Unauthorized("this sidecar needs its token. Set CKPTD_TOKEN, or send `Authorization: Bearer TOKEN`.")
