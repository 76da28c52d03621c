"""Sends part of a file to a socket with no copy through this process."""

import os
import select
import socket


def send(connection: socket.socket, fd: int, offset: int, size: int) -> bool:
    """Returns false if the file is too short. `socket.sendfile` would move the file's position, which others share."""
    writable, end, patience = select.poll(), offset + size, connection.gettimeout()
    writable.register(connection, select.POLLOUT)
    while offset < end:
        if not writable.poll(patience and 1000 * patience):
            raise TimeoutError("timed out")
        try:
            if not (count := os.sendfile(connection.fileno(), fd, offset, end - offset)):
                return False
        except BlockingIOError:
            continue
        offset += count
    return True
