"""Storage plug-ins for torch.distributed.checkpoint, so that code written for it changes one argument.

dcp.save(state, storage_writer=ckptd.dcp.StorageWriter(ckpt, step))
dcp.load(state, storage_reader=ckptd.dcp.StorageReader(ckpt))
"""

from ._adapters.dcp.reader import StorageReader
from ._adapters.dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
