"""Whom a client, or a sidecar that calls its peers, accepts at the other end of a TLS connection."""

import os
import ssl
from pathlib import Path
from typing import NamedTuple


class Trust(NamedTuple):
    # In PEM. `None` means the public authorities.
    roots: bytes | None
    # The name that the certificate must have, if not the host that is dialled. Pods' addresses are in none.
    name: str | None


def certificates(setting: str, path: str) -> bytes:
    """Raises `ValueError`, naming the setting, unless the file has certificates in PEM."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"{setting}: can't read {path}: {error.strerror}.") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(Path(path).expanduser())
    except ssl.SSLError:
        raise ValueError(f"{setting}: {path} has no certificate. Give a file in PEM.") from None
    return data


def trust_from_environment() -> Trust:
    path = os.environ.get("CKPTD_TLS_CA", "").strip()
    name = os.environ.get("CKPTD_TLS_NAME", "").strip()
    return Trust(certificates("CKPTD_TLS_CA", path) if path else None, name or None)
