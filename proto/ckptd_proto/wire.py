"""gRPC settings that must match at both ends."""

import grpc

from ckptd_common import tls
from ckptd_proto import PROTOCOL, places

ERROR_KEY = "ckptd-error"
# On each call to an embedded sidecar: the digest of the client's settings for the store.
ENVIRONMENT_KEY = "ckptd-environment"
# On each call between sidecars, and on each refusal: the sender's `PROTOCOL`.
PROTOCOL_KEY = "ckptd-protocol"
# Larger messages are slower in Python: each is copied several times, and these fit the CPU's cache.
MESSAGE_BYTES = 1 << 20
MAX_REQUEST_BYTES = 32 << 20
# After so many refusals by the store, a wait for it ends. That takes about four seconds, in which credentials renew.
REFUSALS_BEFORE_RAISING = 5

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # By default a second sidecar would bind the same port and get half of the calls.
    ("grpc.so_reuseport", 0),
]

_CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", 1 << 30),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is the connect timeout.
    ("grpc.min_reconnect_backoff_ms", 5_000),
]


def _secure_options(options: dict[str, int], trust: tls.Trust) -> list[tuple[str, int | str]]:
    return [*options.items(), *([("grpc.ssl_target_name_override", trust.name)] if trust.name else [])]


def channel(address: str) -> grpc.Channel:
    """A TCP address takes TLS if it says so, or if CKPTD_TLS_CA is set."""
    if not address.startswith("unix:"):
        trust = tls.trust_from_environment()
        if trust.roots or address.startswith(places.TLS_SCHEME):
            return grpc.secure_channel(
                address.removeprefix(places.TLS_SCHEME),
                grpc.ssl_channel_credentials(trust.roots),
                _secure_options(dict(_CHANNEL_OPTIONS), trust),
            )
    return grpc.insecure_channel(address, options=_CHANNEL_OPTIONS)


def async_channel(address: str, trust: tls.Trust | None) -> grpc.aio.Channel:
    # Between sidecars a cut link should show in seconds, as a whole job waits on it.
    options = dict(_CHANNEL_OPTIONS) | {"grpc.keepalive_time_ms": 6_000, "grpc.http2.ping_timeout_ms": 10_000}
    if trust is None:
        return grpc.aio.insecure_channel(address, options=list(options.items()))
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trust.roots), _secure_options(options, trust))


def obstacle(address: str, details: str) -> str | None:
    """What to do about a failed connection, if gRPC's `details` show that something is there."""
    said = details.lower()
    if "permission denied" in said:
        return "This user may not open the socket. Start the sidecar with --group, naming a group of this user's."
    if "peer name" in said or "hostname verification" in said:
        return "Its certificate is for another name. Set CKPTD_TLS_NAME to that name."
    if "certificate_verify_failed" in said:
        return "Its certificate has expired or is not trusted. Set CKPTD_TLS_CA to its authority's file."
    if "wrong_version_number" in said:
        return "It does not speak TLS. Give it --tls-cert, or leave out grpcs:// and CKPTD_TLS_CA."
    if not address.startswith("unix:") and ("socket closed" in said or "reset by peer" in said or "end of" in said):
        return "It hangs up at once. If it has --tls-cert, set CKPTD_TLS_CA; if not, unset that."
    return None


def other_release(own: str, other: str, protocol: int) -> str:
    """Says what to upgrade. `own` names this process, and `other` one with that `protocol`, which is 0 in ckptd 0.1."""
    older, newer = (other, own) if protocol < PROTOCOL else (own, other)
    return f"{older} is of an older release of ckptd than {newer}. Upgrade {older}, so that both are of one release."


def credentials(token: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that carries the bearer token."""
    return (("authorization", f"Bearer {token.strip()}"),) if token else ()


def _header(field: int, size: int) -> bytes:
    """Protobuf's tag and length for a field of bytes."""
    header = bytearray([field << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def frame(field: int, data: bytes | memoryview, rest: bytes = b"") -> bytes:
    """A message of one field of bytes and the serialized `rest`. The protobuf library would copy `data` three times."""
    return b"".join([_header(field, len(data)), data, rest])


def unframe(field: int, message: bytes) -> tuple[memoryview, bytes] | None:
    """The inverse, without a copy. `None` if the message starts otherwise."""
    if message[:1] != _header(field, 0)[:1]:
        return None
    size = 0
    for at, byte in enumerate(message[1:6]):
        size |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            end = at + 2 + size
            return (memoryview(message)[at + 2 : end], message[end:]) if end <= len(message) else None
    return None
