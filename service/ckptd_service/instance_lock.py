"""Locks the buffer's folder and the sockets, so that only one sidecar uses them at a time."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from ckptd_proto import places

from .buffer import files, lock
from .config import Settings

PROBE_FILE = "ckptd.probe"


@contextlib.contextmanager
def occupy(settings: Settings) -> Iterator[str]:
    """Take sole use of the buffer and the sockets, and clear them away afterwards. Yields the probe's text."""
    home = places.home(settings.store)
    sockets = [Path(address.removeprefix("unix:")) for address in settings.listen if address.startswith("unix:")]
    with contextlib.ExitStack() as stack:
        if any(path.is_relative_to(home) for path in (settings.buffer_dir, *sockets)):
            files.make_folder(home, settings.group)
            places.check_private(home)
            stack.callback(_remove_if_empty, home)
        if settings.idle_exit is not None or settings.buffer_dir.is_relative_to(home):
            stack.callback(_remove_if_empty, settings.buffer_dir)
        # Binding would prove nothing, as gRPC replaces a socket that is in use.
        claims = [("--listen", path, path.with_name(path.name + ".lock")) for path in sockets]
        for flag, path, lock_file in [
            *claims,
            ("--buffer-dir", settings.buffer_dir, settings.buffer_dir / "ckptd.lock"),
        ]:
            try:
                stack.enter_context(
                    lock.exclusive(
                        lock_file, settings.group, f"{flag}: another sidecar uses {path}. Stop it, or choose another."
                    )
                )
            except OSError as error:
                raise ValueError(f"{flag}: can't use {path}: {error.strerror}. Choose another.") from None
        for path in (*sockets, settings.buffer_dir / PROBE_FILE):
            if path in sockets and path.exists() and not path.is_socket():
                raise ValueError(f"--listen: {path} exists and is not a socket. Choose another path.")
            stack.callback(path.unlink, missing_ok=True)
        # A client that can open this file for writing, and finds the probe in it, can use the slots too.
        probe = secrets.token_hex(16)
        try:
            files.write(settings.buffer_dir / PROBE_FILE, probe.encode(), settings.group)
        except OSError as error:
            raise ValueError(f"--buffer-dir: can't write to {settings.buffer_dir}: {error.strerror}.") from None
        yield probe


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
