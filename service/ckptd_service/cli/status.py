"""`ckptd status`."""

import os
from collections.abc import Iterator
from typing import Annotated

import typer

from ckptd_proto import places, text

from ..core.models import SidecarStatus
from ..errors import ServiceError
from . import options, output


def status(
    address: Annotated[
        str | None,
        typer.Option("--address", envvar="CKPTD_ADDRESS", metavar="ADDRESS", help="The sidecar's gRPC address."),
    ] = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Describe a running sidecar: the one at --address, or else the store's own."""
    if address:
        found = _ask(places.address(address), "Is `ckptd serve` running there?")
    else:
        url = places.chosen_store(store)
        found = _ask(places.home_address(url), f"That is the default for {url}; name any other with --address.")
    if json:
        output.as_json(found)
    else:
        output.fields(_lines(found))


def _ask(address: str, hint: str) -> SidecarStatus:
    # The commands on runs start faster without gRPC.
    import grpc

    from ckptd_proto import wire
    from ckptd_proto.v1 import sidecar_pb2, sidecar_pb2_grpc

    with wire.channel(address) as channel:
        try:
            reply = sidecar_pb2_grpc.SidecarStub(channel).Status(
                sidecar_pb2.StatusRequest(), timeout=10, metadata=wire.credentials(os.environ.get("CKPTD_TOKEN"))
            )
        except grpc.RpcError as error:
            refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
            raise ServiceError(error.details() if refused else f"no sidecar answers at {address}. {hint}") from None
    return SidecarStatus.model_validate_json(reply.json)


def _lines(found: SidecarStatus) -> Iterator[tuple[str, object]]:
    buffer, risk = found.buffer, found.at_risk
    yield (
        "sidecar",
        f"{found.state}, {'embedded, ' if found.embedded else ''}pid {found.pid}, version {found.version}",
    )
    yield "store", f"{found.store.url} ({'healthy' if found.store.healthy else 'failing'})"
    yield "error", found.store.error
    yield "buffer", f"{text.size(buffer.used_bytes)} of {text.size(buffer.budget_bytes)} in {buffer.folder}"
    if found.queue:
        steps = text.listing(
            [f"{owed.run} step {owed.step}{' (replicated)' * owed.replicated}" for owed in found.queue]
        )
        yield ("at risk", f"{text.size(risk.nbytes)} not yet durable, for up to {risk.oldest_seconds:.0f} s: {steps}")
    else:
        yield "at risk", "nothing"
    for attempt in found.attempts:
        yield "run", f"{attempt.run}: {len(attempt.connected_ranks)} of {attempt.world_size} ranks connected"
        yield "", "this sidecar follows another node's" if attempt.role == "follower" else ""
        yield "", attempt.error if attempt.error != found.store.error else ""
        for c in attempt.unfinished[-5:]:
            yield ("", c.problem.message if c.problem else f"step {c.step} waits for {text.ranks(c.missing_ranks)}")
    for warning in found.warnings:
        yield "warning", warning
