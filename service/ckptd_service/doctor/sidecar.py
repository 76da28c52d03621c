"""Asks a running sidecar about itself, as a client on this host would."""

import os
from typing import Any

import grpc

from ckptd_common import cloud_urls
from ckptd_proto import PROTOCOL, places, wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from ..core.models import Finding, SidecarStatus
from ..errors import ServiceError

_SECONDS = 10


def _call(address: str, hint: str, method: str, request: object) -> Any:
    with wire.channel(address) as channel:
        try:
            call = getattr(SidecarStub(channel), method)
            token = os.environ.get("CKPTD_TOKEN") or os.environ.get("CKPTD_READ_TOKEN")
            return call(request, timeout=_SECONDS, metadata=wire.credentials(token))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise ServiceError(error.details()) from None
            remedy = wire.obstacle(address, error.details() or "") or hint
            raise ServiceError(f"no sidecar answers at {address}. {remedy}") from None


def ask(address: str, hint: str, *, check_store: bool = False) -> SidecarStatus:
    """`hint` is what to say if nothing is there."""
    reply = _call(address, hint, "Status", pb.StatusRequest(check_store=check_store))
    if reply.protocol != PROTOCOL:
        raise ServiceError(wire.other_release("this command", f"the sidecar at {address}", reply.protocol))
    return SidecarStatus.model_validate_json(reply.json)


def health(address: str, status: SidecarStatus, store: str | None) -> Finding:
    who = f"{address} (version {status.version}) serves {status.store.url}"
    if store and not cloud_urls.is_same_store(store, status.store.url):
        remedy = "Leave the client's store out, or make it the same as the sidecar's."
        return Finding.of("sidecar", "failed", f"{who}, not {store}.", remedy)
    if status.store.error:
        return Finding.of("sidecar", "failed", f"{who}, but {status.store.error}")
    if status.state == "draining":
        return Finding.of("sidecar", "failed", f"{who}, but is stopping.", "Restart it.")
    return Finding.of("sidecar", "ok", f"{who}.")


def transport(address: str) -> Finding:
    hello = _call(address, "It has just stopped.", "Hello", pb.HelloRequest(protocol=PROTOCOL))
    if folder := places.shared_buffer(address, hello.buffer_dir, hello.probe_file, hello.probe):
        said = f"shared memory, through {folder}"
        if hello.spill_dir and not places.shared_spill(hello.spill_dir, hello.spill_probe_file, hello.probe):
            said += f", but the slower gRPC stream to {hello.spill_dir}, which this process can't open."
            return Finding.of("transport", "warning", said, "Mount the spill folder here at the same path.")
        return Finding.of("transport", "ok", f"{said}.")
    return Finding.of(
        "transport",
        "warning",
        f"the gRPC stream, as this process can't open {hello.buffer_dir}. Each rank then keeps a copy of "
        "its shard in its own memory, and restores are slower.",
        "Mount that folder here at the same path. For another user, start the sidecar with --group.",
    )
