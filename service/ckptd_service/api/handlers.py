"""Wraps every gRPC call in the token check and in error translation, so that none can lack them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ckptd_common.hiding import scrub
from ckptd_proto import PROTOCOL, wire

from .. import counters
from ..config import Tls
from ..errors import ServiceError, Stopping, Unauthorized, Unavailable

log = logging.getLogger(__name__)

# gRPC drops the whole answer if its details pass about 8 KB, and each byte may be escaped as three.
DETAIL_BYTES = 2000
# A rank keeps two open, and up to forty while it reads.
MAX_CALLS = 4096
# The key of a call's metadata under which `admit` finds the caller's address, such as "ipv4:127.0.0.1:40000".
PEER = ":peer"
_CODES = {
    "invalid": grpc.StatusCode.INVALID_ARGUMENT,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "deleted": grpc.StatusCode.NOT_FOUND,
    "corrupt": grpc.StatusCode.DATA_LOSS,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "buffer_full": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "no_room": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unauthorized": grpc.StatusCode.UNAUTHENTICATED,
    "unspecified": grpc.StatusCode.INTERNAL,
}

_open_calls: set[int] = set()

Context = grpc.aio.ServicerContext[Any, Any]


async def _refuse(context: Context, call: str, error: Exception) -> None:
    if isinstance(error, Stopping):
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
    if isinstance(error, ServiceError):
        kind, message = error.kind, str(error)
    elif isinstance(error, DecodeError):
        kind, message = "invalid", f"the message is not a valid ckptd.v1 request for {call}."
    elif isinstance(error, ValueError):
        kind, message = "invalid", str(error)
    else:
        log.error("%s failed", call, exc_info=error)
        kind, message = "unspecified", f"the sidecar failed with {scrub(repr(error))}. Its log has the details."
    if kind == "corrupt":
        counters.damaged_reads.inc()
    await context.abort(
        _CODES.get(kind, grpc.StatusCode.FAILED_PRECONDITION),
        message.encode(errors="replace")[:DETAIL_BYTES].decode(errors="ignore"),
        ((wire.ERROR_KEY, f"ERROR_KIND_{kind.upper()}"), (wire.PROTOCOL_KEY, str(PROTOCOL))),
    )


def method(
    name: str,
    kind: str,
    admit: Callable[[str, Mapping[str, Any]], None],
    call: Callable[[Any, Context], Awaitable[Any] | AsyncGenerator[Any]],
    encode: Callable[[Any], bytes],
) -> "grpc.RpcMethodHandler[Any, Any]":
    """`kind` is such as "unary_stream". `admit` is given the call's name and metadata, and raises to refuse it."""

    async def serve(request: Any, context: Context) -> bytes | None:
        try:
            metadata = dict(context.invocation_metadata() or ()) | {PEER: context.peer()}
            if "origin" in metadata:
                raise Unauthorized("this sidecar does not take gRPC calls from web pages.")
            admit(name, metadata)
            if len(_open_calls) >= MAX_CALLS:
                raise Unavailable(f"the sidecar has {MAX_CALLS} calls open, which is its limit. Use one for each node.")
            _open_calls.add(id(context))
            result = call(request, context)
            if isinstance(result, Awaitable):
                return encode(await result)
            async with contextlib.aclosing(result):
                async for reply in result:
                    await context.write(encode(reply))
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            # The client has gone, so there is nobody to tell.
            raise asyncio.CancelledError from None
        except Exception as error:
            await _refuse(context, name, error)
        finally:
            _open_calls.discard(id(context))
        return None

    handler: grpc.RpcMethodHandler[Any, Any] = getattr(grpc, f"{kind}_rpc_method_handler")(serve)
    return handler


def listen(server: grpc.aio.Server, address: str, tls: Tls | None) -> int:
    """Returns the port. Raises `RuntimeError`. A unix socket needs no TLS, as its permissions guard it."""
    if tls is None or address.startswith("unix:"):
        return server.add_insecure_port(address)
    return server.add_secure_port(address, grpc.ssl_server_credentials([tls.pem]))
