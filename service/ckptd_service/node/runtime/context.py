"""What the parts of a node share."""

from dataclasses import dataclass

from ...buffer.pool import Buffer
from ...repository.catalog import Catalog
from ...transfer.engine import Engine
from ...waits import Waits
from .bulk import Bulk
from .peers import Peers
from .pools import Pools
from .signal import Signal
from .tasks import Supervisor


@dataclass(frozen=True)
class NodeContext:
    buffer: Buffer
    catalog: Catalog
    pools: Pools
    engine: Engine
    peers: Peers
    bulk: Bulk
    tasks: Supervisor
    waits: Waits
    # Fires when a slot may have come free. All other news goes to one attempt's own signal.
    room: Signal
