"""gRPC settings that must match at both ends."""

import grpc

ERROR_KEY = "ckptd-error"
# Larger messages are slower in Python: each is copied several times, and these fit the CPU's cache.
MESSAGE_BYTES = 1 << 20
# A request to the store costs milliseconds of CPU, whatever its size.
STAGE_BYTES = 16 << 20

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.max_receive_message_length", 32 << 20),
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


def channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, options=_CHANNEL_OPTIONS)


def async_channel(address: str) -> grpc.aio.Channel:
    # Between sidecars a cut link should show in seconds, as a whole job waits on it.
    options = dict(_CHANNEL_OPTIONS) | {"grpc.keepalive_time_ms": 6_000, "grpc.http2.ping_timeout_ms": 10_000}
    return grpc.aio.insecure_channel(address, options=list(options.items()))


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
