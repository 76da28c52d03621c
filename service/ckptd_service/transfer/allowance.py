"""What the engine may use of a node: processes, memory, connections and bandwidth."""

from dataclasses import dataclass

from .. import flags, host
from ..config import Settings

_MOST_WORKERS = 16
# A worker takes about a third of this. The rest is for its transfers, and for whatever shares the limit.
_MEMORY_FOR_A_WORKER = 200 * 10**6
# For the transfers of each direction.
_LEAST_MEMORY, _MOST_MEMORY = 64 << 20, 1 << 30


@dataclass(frozen=True)
class Allowance:
    workers: int
    # For the buffers of the transfers under way, in each direction.
    memory: int
    # To the store, in both directions together.
    connections: int
    # In bytes a second, in each direction.
    bandwidth: float | None
    # To and from other nodes.
    streams: int

    @classmethod
    def within(cls, cores: int, spare_memory: int, connections: int | None, bandwidth: float | None) -> "Allowance":
        """`spare_memory` is what the sidecar may use beside its buffer. `host.OWN_MEMORY` allows for one worker."""
        beyond = spare_memory - host.OWN_MEMORY
        # A limit of exactly that much may have been rounded down to whole pages, or from mebibytes.
        workers = 0 if beyond < -host.OWN_MEMORY // 20 else 1 + max(0, beyond) // _MEMORY_FOR_A_WORKER
        return cls(
            workers=min(workers, cores, _MOST_WORKERS),
            memory=min(_MOST_MEMORY, _LEAST_MEMORY + max(0, beyond) // 4),
            connections=connections or flags.MAX_CONNECTIONS,
            bandwidth=bandwidth,
            streams=max(4, min(cores, 32)),
        )

    @classmethod
    def of(cls, settings: Settings) -> "Allowance":
        spare = host.memory_limit() - settings.buffer_memory
        return cls.within(host.cores(), spare, settings.max_connections, settings.max_bandwidth)
