"""A sidecar's flags, declared once. `ckptd serve` and the variables are made from this table."""

from dataclasses import dataclass

from ckptd_common import schemes, store_names

DEFAULT_HTTP = "127.0.0.1:8477"
DRAIN_GRACE = 25.0
DRAIN_TIMEOUT = 300.0
MAX_CONNECTIONS = 256


@dataclass(frozen=True)
class Flag:
    metavar: str
    # In words, for --help.
    default: str
    help: str
    repeats: bool = False
    # Whether `ckptd dashboard` takes it too.
    for_dashboard: bool = False


# `config.settings` says what each value means.
FLAGS = {
    "--store": Flag("URL", store_names.DEFAULT_STORE, f"A folder, {schemes.FORMS}.", for_dashboard=True),
    "--buffer-dir": Flag("DIR", "in /dev/shm", "Where shards wait. Best in memory."),
    "--buffer-size": Flag("SIZE", "half of the memory or the volume", "The buffer's budget, such as 64GiB."),
    "--spill-dir": Flag("DIR", "none", "A folder on a local disk, for shards that the buffer has no room for."),
    "--spill-size": Flag("SIZE", "half of its free space", "The spill folder's budget, such as 500GB."),
    "--listen": Flag("ADDRESS", "the store's own socket", "unix:PATH or HOST:PORT for gRPC. May repeat.", repeats=True),
    "--http": Flag("HOST:PORT", DEFAULT_HTTP, "For REST and the dashboard, or 'off'.", for_dashboard=True),
    "--advertise": Flag("HOST[:PORT]", "the route to MASTER_ADDR", "Where other nodes' sidecars reach this one."),
    "--node-name": Flag("NAME", "the host's name", "What other nodes know it by. Keep it the same across restarts."),
    "--bulk-port": Flag("PORT", "any free one", "Where they send and fetch shards' bytes, on the same host."),
    "--max-connections": Flag("COUNT", str(MAX_CONNECTIONS), "The most uploads and downloads at once."),
    "--max-bandwidth": Flag("RATE", "no cap", "For the store and other nodes together, each way: 2GB/s or 10Gbit/s."),
    "--group": Flag(
        "GROUP",
        "only this user",
        "Whose members may use the sockets, the buffer and loopback ports.",
        for_dashboard=True,
    ),
    "--tls-cert": Flag("FILE", "no TLS", "The certificate for every TCP listener, in PEM.", for_dashboard=True),
    "--tls-key": Flag("FILE", "no TLS", "Its key.", for_dashboard=True),
    "--drain-grace": Flag("TIME", f"{DRAIN_GRACE:.0f}s", "After SIGTERM, the wait for trainers' last saves."),
    "--drain-timeout": Flag("TIME", f"{DRAIN_TIMEOUT:.0f}s", "After SIGTERM, the wait for the store."),
    "--log-format": Flag("text|json", "text", "How to write the log.", for_dashboard=True),
    "--log-level": Flag("LEVEL", "info", "debug, info, warning or error.", for_dashboard=True),
    "--waits": Flag(
        "NAME=TIME,...", "as in the docs", "The sidecar's other waits, such as peer_gone=30s. May repeat.", repeats=True
    ),
}


def variable(flag: str) -> str:
    return "CKPTD_" + flag.removeprefix("--").upper().replace("-", "_")
