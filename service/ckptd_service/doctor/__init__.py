"""Checks a node's set-up before a job depends on it."""

from collections.abc import Iterator

from ckptd_proto import places

from .. import config
from ..core.models import Finding
from ..errors import ServiceError
from . import buffer, sidecar, store


def examine(
    store_url: str | None,
    address: str | None,
    buffer_dir: str | None,
    buffer_size: str | None,
    checkpoint_size: int | None,
) -> Iterator[Finding]:
    """A running sidecar's own buffer is judged, or else the one that these settings would make."""
    url = places.chosen_store(store_url)
    where = places.address(address) if address else places.home_address(url, places.own_variant(url))
    try:
        running = sidecar.ask(where, "Start `ckptd serve` there, or unset CKPTD_ADDRESS to use an embedded one.")
    except ServiceError as error:
        running = None
        if address:
            message, _, remedy = str(error).partition(". ")
            yield Finding(check="sidecar", verdict="failed", message=f"{message}.", remedy=remedy or None)

    if running:
        yield sidecar.health(running, url if store_url or not address else None)
        yield sidecar.transport(running)
        yield from buffer.judge(buffer.Capacity.of_running(running.status.buffer), checkpoint_size)
    else:
        if not address:
            message = f"shared memory, with an embedded sidecar: a client would start one, as none serves {url}."
            yield Finding(check="transport", verdict="ok", message=message)
        try:
            given = {"--store": url, "--buffer-dir": buffer_dir, "--buffer-size": buffer_size}
            settings = config.from_environment("sidecar", given)
        except ValueError as error:
            message, _, remedy = str(error).partition(". ")
            yield Finding(check="settings", verdict="failed", message=f"{message.rstrip('.')}.", remedy=remedy or None)
        else:
            yield from (Finding(check="settings", verdict="warning", message=text) for text in settings.warnings)
            yield from buffer.judge_planned(settings, checkpoint_size)

    if store_url or not address:
        yield from store.check(url, checkpoint_size)
    else:
        yield Finding(
            check="store",
            verdict="skipped",
            message="its permissions and speed were not tried, as no --store was given.",
            remedy="Run `ckptd doctor --store URL` with the sidecar's credentials.",
        )
