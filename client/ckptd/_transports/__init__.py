"""Moves a shard's bytes to and from the sidecar. Nothing here knows of tensors."""

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Unavailable
from .._rpc.connection import Sidecar
from .base import Transport
from .shm import SharedMemory
from .stream import Stream


def shares_memory(sidecar: Sidecar, choice: str) -> bool:
    if choice == "shm" and sidecar.buffer_dir is None:
        raise Unavailable(
            f"transport='shm' needs the sidecar's buffer, {sidecar.hello.buffer_dir}, which this process can't "
            "open. Mount it at the same path and run as the sidecar's user or in its --group, or use transport='auto'."
        )
    return choice != "stream" and sidecar.buffer_dir is not None


def open_transport(sidecar: Sidecar, writer: pb.Writer, choice: str) -> Transport:
    return (SharedMemory if shares_memory(sidecar, choice) else Stream)(sidecar, writer)
