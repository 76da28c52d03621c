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


def _goal(
    running: SidecarStatus | None, settings: config.Settings | None, size: int | None, grace_period: float | None
) -> speed.Goal:
    if running:
        known = running.transfers
        spare = running.buffer.memory_limit_bytes - running.buffer.budget_bytes
        allowance = Allowance.within(host.cores(), spare, known.max_connections, known.max_bandwidth)
        allowance, drain = dataclasses.replace(allowance, workers=known.max_workers), known.drain_timeout
    elif settings:
        allowance, drain = Allowance.of(settings), settings.drain_timeout
    else:
        allowance, drain = Allowance.within(host.cores(), host.OWN_MEMORY, None, None), flags.DRAIN_TIMEOUT
    return speed.Goal(allowance, size, drain, grace_period)


def _failed(check: str, error: Exception) -> Finding:
    message, _, remedy = str(error).partition(". ")
    return Finding.of(check, "failed", f"{message.rstrip('.')}.", remedy or None)


def examine(
    address: str | None, given: Mapping[str, str | None], checkpoint_size: int | None, grace_period: float | None
) -> Iterator[Finding]:
    """A running sidecar is judged by its own settings, or else the one that the flags in `given` would make."""
    store_url, settings = given["--store"], None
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
        yield from buffer.judge(buffer.Capacity.of_running(running.buffer), checkpoint_size)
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
            yield from buffer.judge_planned(settings, checkpoint_size)

    if store_url or not address:
        yield from store.check(url, _goal(running, settings, checkpoint_size, grace_period))
    else:
        yield Finding.of(
            "store",
            "skipped",
            "its permissions and speed were not tried, nor whether a flush fits, as no --store was given.",
            "Run `ckptd doctor --store URL` with the sidecar's credentials.",
        )
