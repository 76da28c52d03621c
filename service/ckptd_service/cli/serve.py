"""`ckptd serve`."""

from typing import Annotated, Any

import typer

from .. import config
from . import options


def _setting(flag: str, metavar: str, default: str, help: str) -> Any:
    variable = "CKPTD_" + flag.upper().replace("-", "_")
    return typer.Option(f"--{flag}", envvar=variable, metavar=metavar, show_default=default, help=help)


def serve(
    store: options.Store = None,
    buffer_dir: Annotated[
        str | None, _setting("buffer-dir", "DIR", "in /dev/shm", "Where shards wait. Best on a memory volume.")
    ] = None,
    buffer_size: Annotated[
        str | None, _setting("buffer-size", "SIZE", "half of the memory", "The buffer's budget, such as 64GiB.")
    ] = None,
    listen: Annotated[
        list[str] | None,
        _setting("listen", "ADDRESS", "the store's own socket", "unix:PATH or HOST:PORT for gRPC. May repeat."),
    ] = None,
    http: Annotated[
        str, _setting("http", "HOST:PORT", config.DEFAULT_HTTP, "For REST, or 'off'.")
    ] = config.DEFAULT_HTTP,
    advertise: Annotated[
        str | None,
        _setting("advertise", "HOST[:PORT]", "the route to MASTER_ADDR", "Where other nodes' sidecars reach this one."),
    ] = None,
    drain_grace: Annotated[
        str | None,
        _setting(
            "drain-grace", "TIME", f"{config.DRAIN_GRACE:.0f}s", "After SIGTERM, the wait for trainers' last saves."
        ),
    ] = None,
    drain_timeout: Annotated[
        str | None,
        _setting("drain-timeout", "TIME", f"{config.DRAIN_TIMEOUT:.0f}s", "After SIGTERM, the wait for the store."),
    ] = None,
) -> None:
    """Run a sidecar. A listener beyond loopback needs CKPTD_TOKEN."""
    settings = config.settings(
        store=store,
        buffer_dir=buffer_dir,
        buffer_size=buffer_size,
        listen=listen or (),
        http=http,
        advertise=advertise,
        drain_grace=drain_grace,
        drain_timeout=drain_timeout,
    )
    # The other commands start faster without it.
    from .. import server

    server.serve(settings)
