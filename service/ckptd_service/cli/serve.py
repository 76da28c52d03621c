"""`ckptd serve` and `ckptd dashboard`."""

from typing import Annotated

from .. import config
from . import options
from .options import setting

Http = Annotated[str, setting("http", "HOST:PORT", config.DEFAULT_HTTP, "For REST and the dashboard, or 'off'.")]
TlsCert = Annotated[
    str | None, setting("tls-cert", "FILE", "no TLS", "The certificate for every TCP listener, in PEM.")
]
TlsKey = Annotated[str | None, setting("tls-key", "FILE", "no TLS", "Its key.")]
LogFormat = Annotated[str | None, setting("log-format", "text|json", "text", "How to write the log.")]
LogLevel = Annotated[str | None, setting("log-level", "LEVEL", "info", "debug, info, warning or error.")]


def _run(settings: config.Settings) -> None:
    # The other commands start faster without it.
    from .. import server

    server.serve(settings)


def serve(
    store: options.Store = None,
    buffer_dir: options.BufferDir = None,
    buffer_size: options.BufferSize = None,
    listen: Annotated[
        list[str] | None,
        setting("listen", "ADDRESS", "the store's own socket", "unix:PATH or HOST:PORT for gRPC. May repeat."),
    ] = None,
    http: Http = config.DEFAULT_HTTP,
    advertise: Annotated[
        str | None,
        setting("advertise", "HOST[:PORT]", "the route to MASTER_ADDR", "Where other nodes' sidecars reach this one."),
    ] = None,
    group: Annotated[
        str | None, setting("group", "GROUP", "only this user", "Whose members may use the sockets and the buffer.")
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    drain_grace: Annotated[
        str | None,
        setting(
            "drain-grace", "TIME", f"{config.DRAIN_GRACE:.0f}s", "After SIGTERM, the wait for trainers' last saves."
        ),
    ] = None,
    drain_timeout: Annotated[
        str | None,
        setting("drain-timeout", "TIME", f"{config.DRAIN_TIMEOUT:.0f}s", "After SIGTERM, the wait for the store."),
    ] = None,
    log_format: LogFormat = None,
    log_level: LogLevel = None,
) -> None:
    """Run a sidecar. A listener beyond loopback needs CKPTD_TOKEN."""
    _run(
        config.settings(
            store=store,
            buffer_dir=buffer_dir,
            buffer_size=buffer_size,
            listen=listen or (),
            http=http,
            advertise=advertise,
            group=group,
            tls_cert=tls_cert,
            tls_key=tls_key,
            drain_grace=drain_grace,
            drain_timeout=drain_timeout,
            log_format=log_format,
            log_level=log_level,
        )
    )


def dashboard(
    store: options.Store = None,
    http: Annotated[str, setting("http", "HOST:PORT", config.DEFAULT_HTTP, "Where to serve it.")] = config.DEFAULT_HTTP,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    log_format: LogFormat = None,
    log_level: LogLevel = None,
) -> None:
    """Serve the dashboard and REST for all runs of a store, with no buffer and no trainers."""
    settings = config.settings(
        store=store,
        http=http,
        tls_cert=tls_cert,
        tls_key=tls_key,
        log_format=log_format,
        log_level=log_level,
        role="dashboard",
    )
    if settings.http is None:
        raise ValueError("--http: the dashboard needs an address, such as 127.0.0.1:8477.")
    _run(settings)
