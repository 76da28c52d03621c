"""What the parts of a node share."""

from dataclasses import dataclass

from ..buffer.pool import Buffer
from ..repository.catalog import Catalog
from .peers import Peers
from .pools import Pools
from .signal import Signal


@dataclass(frozen=True)
class Means:
    buffer: Buffer
    catalog: Catalog
    pools: Pools
    peers: Peers
    changed: Signal
