"""The parts of a node that its attempts share."""

from pathlib import Path

from .. import host
from ..buffer.buffer import Buffer
from ..buffer.recovery import Recovered
from ..config import Settings, Tls
from ..repository.catalog import Catalog
from ..stores import Store
from ..stores.metered import Meter, MeteredStore
from ..transfer.allowance import Allowance
from ..transfer.bulk_socket import Contexts
from ..transfer.engine import Engine
from .peers.bulk import Bulk
from .peers.calls import Peers
from .runtime.pools import Pools
from .runtime.signal import Signal
from .runtime.tasks import Supervisor


def _contexts(tls: Tls | None) -> Contexts:
    if tls is None:
        return Contexts()
    # PEM is ASCII, but the comments around it need not be.
    return Contexts(b"\n".join(tls.pem).decode("ascii", "ignore"), (tls.trust.roots or b"").decode("ascii", "ignore"))


class NodeContext:
    """A node without its attempts, which is all that their tasks see of it."""

    def __init__(self, settings: Settings, store: Store, recovered: Recovered) -> None:
        self.settings, self.waits = settings, settings.waits
        self.pools, self.tasks = Pools(), Supervisor(settings.waits)
        self.meter = Meter()
        self.store = MeteredStore(store, self.meter)
        self.engine = Engine(store, self.meter, Allowance.of(settings), _contexts(settings.tls))
        # Clients then read its files themselves. Any other store needs the engine's many connections, or its caps.
        folder, is_capped = store.local_path(""), bool(settings.max_connections or settings.max_bandwidth)
        self.store_is_near = folder is not None and host.is_local(Path(folder)) and not is_capped
        self.catalog = Catalog(self.store)
        self.buffer = Buffer(settings, recovered.slots, self.pools.cpu.run)
        self.peers = Peers(settings)
        self.bulk = Bulk(settings, self.engine, self.tasks)
        # Fires when a slot may have come free. All other news goes to one attempt's own signal.
        self.room = Signal()
