"""Locks the buffer's folders and the sockets, so that only one sidecar uses them at a time."""

import contextlib
import secrets
from pathlib import Path

from ckptd_proto import places

from .buffer import files
from .buffer.lock import Lock
from .config import BUFFER_LINK, SPILL_LINK, Settings, last_spill
from .errors import InUse

PROBE_FILE, SPILL_PROBE_FILE = "ckptd.probe", "ckptd.spill-probe"


class InstanceLock:
    """Its files can be removed under it, as logind does at a logout, and another sidecar may then take their place."""

    def __init__(self, settings: Settings) -> None:
        # A client that can open the probe's file for writing, and finds this in it, can use the slots too.
        self.probe = secrets.token_hex(16)
        self._settings = settings
        sockets = [Path(address.removeprefix("unix:")) for address in settings.listen if address.startswith("unix:")]
        self._sockets = sockets
        self._is_at_home = any(path.is_relative_to(settings.home) for path in (settings.buffer_dir, *sockets))
        # Binding would prove nothing, as gRPC replaces a socket that is in use.
        self._locks = [("--listen", path, Lock(path.with_name(path.name + ".lock"))) for path in sockets]
        self._probes = {"--buffer-dir": settings.buffer_dir / PROBE_FILE}
        if settings.spill_dir:
            self._probes["--spill-dir"] = settings.spill_dir / SPILL_PROBE_FILE
        self._locks += [(flag, at.parent, Lock(at.with_name("ckptd.lock"))) for flag, at in self._probes.items()]

    @property
    def is_held(self) -> bool:
        return all(lock.is_held for *_, lock in self._locks)

    @property
    def missing_sockets(self) -> list[Path]:
        return [path for path in self._sockets if not path.is_socket()]

    def take(self) -> None:
        """Take whatever is not held, or no longer. Raises `InUse`, or another `ValueError`."""
        settings = self._settings
        if self._is_at_home:
            files.make_folder(settings.home, settings.group)
            places.check_private(settings.home)
        for flag, path, lock in self._locks:
            try:
                if not lock.take(settings.group):
                    raise InUse(f"{flag}: another sidecar uses {path}. Stop it, or choose another.")
            except OSError as error:
                raise ValueError(f"{flag}: can't use {path}: {error.strerror}. Choose another.") from None
        for path in self._sockets:
            if path.exists() and not path.is_socket():
                raise ValueError(f"--listen: {path} exists and is not a socket. Choose another path.")
        for flag, path in self._probes.items():
            try:
                files.write(path, self.probe.encode(), settings.group)
            except OSError as error:
                raise ValueError(f"{flag}: can't write to {path.parent}: {error.strerror}.") from None

    def link_buffer(self) -> None:
        """Lead the next sidecar to these folders. Call it once they are known not to be another store's."""
        settings = self._settings
        if self._has_link and self.is_held:
            _link("--listen", settings.home / BUFFER_LINK, settings.buffer_dir)
        if settings.spill_dir and self.is_held:
            _link("--buffer-dir", settings.buffer_dir / SPILL_LINK, settings.spill_dir)

    @property
    def _has_link(self) -> bool:
        home = self._settings.home
        return any(path.parent == home for path in self._sockets) and self._settings.buffer_dir != home / "buffer"

    def release(self) -> None:
        """Clear away what is still this sidecar's."""
        settings = self._settings
        with contextlib.suppress(OSError):
            if self.is_held:
                for path in (*filter(Path.is_socket, self._sockets), *self._probes.values()):
                    path.unlink(missing_ok=True)
                if not last_spill(settings.buffer_dir):
                    (settings.buffer_dir / SPILL_LINK).unlink(missing_ok=True)
                left = (
                    p for p in settings.buffer_dir.iterdir() if p.suffix in (".slot", ".job") or p.name == SPILL_LINK
                )
                if self._has_link and not any(left):
                    (settings.home / BUFFER_LINK).unlink(missing_ok=True)
        for *_, lock in self._locks:
            lock.release()
        if settings.idle_exit is not None or settings.buffer_dir.is_relative_to(settings.home):
            _remove_if_empty(settings.buffer_dir)
        if settings.idle_exit is not None and settings.spill_dir:
            _remove_if_empty(settings.spill_dir)
        if self._is_at_home:
            _remove_if_empty(settings.home)


def _link(flag: str, link: Path, folder: Path) -> None:
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
    except OSError as error:
        raise ValueError(f"{flag}: can't write to {link.parent}: {error.strerror}.") from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
