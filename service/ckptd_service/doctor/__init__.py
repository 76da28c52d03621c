"""Checks a node's set-up before a job depends on it."""

import dataclasses
from collections.abc import Iterator, Mapping

from ckptd_common import store_names
from ckptd_proto import places

from .. import config, flags, host
from ..core.models import Finding, SidecarStatus
from ..errors import ServiceError
from ..transfer.allowance import Allowance
from . import buffer, sidecar, speed, store


def _limits(running: SidecarStatus | None, settings: config.Settings | None) -> tuple[Allowance, float]:
    """What the sidecar's transfers may use, and its drain's timeout."""
    if running:
        known = running.transfers
        spare = running.buffer.memory_limit_bytes - buffer.Capacity.of_running(running).memory_needed
        allowance = Allowance.within(host.cores(), spare, known.max_connections, known.max_bandwidth)
        return dataclasses.replace(allowance, workers=known.max_workers), known.drain_timeout
    if settings:
        return Allowance.of(settings), settings.drain_timeout
    return Allowance.within(host.cores(), host.OWN_MEMORY, None, None), flags.DRAIN_TIMEOUT


def _failed(check: str, error: Exception) -> Finding:
    message, _, remedy = str(error).partition(". ")
    return Finding.of(check, "failed", f"{message.rstrip('.')}.", remedy or None)


def examine(
    address: str | None, given: Mapping[str, str | None], checkpoint_size: int | None, grace_period: float | None
) -> Iterator[Finding]:
    """A running sidecar is judged by its own settings, or else the one that the flags in `given` would make."""
    store_url, settings, capacity = given["--store"], None, None
    url = store_names.store_to_read(store_url)
    where = places.sidecar_address(address, url)
    try:
        running = sidecar.ask(where, "Start `ckptd serve` there, or unset CKPTD_ADDRESS to use an embedded one.")
    except ServiceError as error:
        running = None
        if address:
            yield _failed("sidecar", error)

    if running:
        yield sidecar.health(where, running, url if store_url or not address else None)
        yield sidecar.transport(where)
        capacity = buffer.Capacity.of_running(running)
    else:
        if not address:
            message = f"shared memory, with an embedded sidecar: a client would start one, as none serves {url}."
            yield Finding.of("transport", "ok", message)
        try:
            settings = config.from_environment("sidecar", {**given, "--store": store_names.chosen_store(store_url)})
        except ValueError as error:
            yield _failed("settings", error)
        else:
            yield from (Finding.of("settings", "warning", text) for text in settings.warnings)
            capacity = buffer.Capacity.planned(settings)
    if capacity:
        yield from buffer.judge(capacity, checkpoint_size)

    if store_url or not address:
        allowance, drain = _limits(running, settings)
        window = capacity.window_for(checkpoint_size) if capacity and checkpoint_size else None
        yield from store.check(url, speed.Goal(allowance, checkpoint_size, drain, grace_period, window))
    else:
        yield Finding.of(
            "store",
            "skipped",
            "its permissions and speed were not tried, nor whether a flush fits, as no --store was given.",
            "Run `ckptd doctor --store URL` with the sidecar's credentials.",
        )
