"""A store in a local or network folder."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckptd_common import containers

from ..errors import NotFound, StoreError
from .base import Body, Listener, Store, fill

_PARTIAL = ".ckptd-partial-"
_TRIES = 5
# The `code` of the error for a store whose folder was there and is no longer.
GONE = "FolderGone"
_REFUSALS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENOENT}


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        # Some network file systems can't sync a folder, and don't need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except FileNotFoundError:
        return []


def _files(entries: Sequence[os.DirEntry[str]], prefix: str) -> Iterator[tuple[str, int]]:
    for entry in entries:
        if entry.is_dir():
            yield from _files(_entries(entry.path), f"{prefix}{entry.name}/")
        elif not entry.name.startswith(_PARTIAL):
            try:
                size = entry.stat().st_size
            except FileNotFoundError:
                # Still listed: what replaced it may have come too late for this listing.
                size = 0
            yield prefix + entry.name, size


class FolderStore(Store):
    def __init__(self, url: str, listener: Listener | None = None) -> None:
        self.url = url
        self._listener = listener
        self._root = Path(url)
        # Where its volume was mounted when the folder was first seen.
        self._volume: Path | None = None
        # Once the folder has been seen, it is never made again. A worker's was there before the worker.
        self.must_exist = listener is not None

    def _check_is_reachable(self, key: str) -> None:
        """A folder that is gone or not mounted must not pass for an empty store, nor its place take a checkpoint."""
        path, must_exist = self._root / key, self.must_exist
        there = next(part for part in (path, *path.parents) if os.path.lexists(part))
        if os.path.islink(there) and not os.path.exists(there):
            problem = f"{there} is a link to {os.readlink(there)}, which is missing."
            raise StoreError(problem, "refused", remedy="Mount or make that, or remove the link.")
        if self._volume is None and there.is_relative_to(self._root):
            point = Path(containers.mount_of(self._root, containers.mounts()).point)
            # A folder that is mounted within its own device looks like any other, and is not watched.
            self._volume = point if os.path.ismount(point) else Path("/")
        if self._volume and not os.path.ismount(self._volume):
            raise StoreError(f"the store's volume at {self._volume} is gone.", "unreachable", remedy="Mount it again.")
        if there.is_relative_to(self._root):
            self.must_exist = True
        elif must_exist:
            remedy = "Put it back. To go on with an empty store instead, make the folder."
            raise StoreError(f"the store's folder {self.url} is gone.", "unreachable", GONE, remedy)

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and (isinstance(error, FileNotFoundError) or self._is_foreign(key, error)):
                self._check_is_reachable(key)
                raise NotFound(f"{self.name(key)} is missing.") from None
            refused = error.errno in _REFUSALS
            raise StoreError(
                f"can't {verb} {self.name(key)}: {error.strerror}.",
                "refused" if refused else "unreachable",
                remedy="Check the store's path and permissions." if refused else "Check the store's volume.",
            ) from error

    def _is_foreign(self, key: str, error: OSError) -> bool:
        """Whether someone's own file is where a run would have a folder, or the reverse. On S3 both could be there."""
        run = self._root / key.partition("/")[0]
        return isinstance(error, NotADirectoryError | IsADirectoryError) and run.is_dir()

    def _entries_of(self, prefix: str) -> Sequence[os.DirEntry[str]]:
        try:
            return _entries(self._root / prefix)
        except OSError as error:
            if self._is_foreign(prefix, error):
                return []
            raise

    def put(self, key: str, body: Body) -> None:
        path = self._root / key
        with self._errors("write", key):
            for tries_left in reversed(range(_TRIES)):
                self._check_is_reachable(key)
                try:
                    self._write(path, body)
                    self._check_is_reachable(key)
                    return
                except (FileNotFoundError, FileExistsError):
                    # A deleter has just removed the folder, as it was empty.
                    if not tries_left:
                        raise

    def _write(self, path: Path, body: Body) -> None:
        partial = path.with_name(_PARTIAL + secrets.token_hex(8))
        # Another writer may have made a folder without having synced it yet, so all are synced.
        folders = [f for f in path.parents if f.is_relative_to(self._root) or not f.exists()]
        if not self._root.exists():
            folders.append(folders[-1].parent)
        for folder in reversed(folders):
            if not self.must_exist or self._root in folder.parents:
                folder.mkdir(exist_ok=True)
        try:
            with open(partial, "xb") as file:
                for part in body.sent(self._listener):
                    file.write(part)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        for folder in folders:
            _sync_folder(folder)

    def get(self, key: str) -> bytes:
        with self._errors("read", key), open(self._root / key, "rb") as file:
            self._check_size(key, size := os.fstat(file.fileno()).st_size)
            if len(data := file.read(size)) < size:
                raise OSError(errno.EIO, "it gave fewer bytes than it has")
            return data

    def read_into(self, key: str, offset: int, into: memoryview) -> int:
        with self._errors("read", key), open(self._root / key, "rb") as file:
            file.seek(offset)
            return fill(into, file.readinto, self._listener)

    def list(self, prefix: str, after: str = "") -> dict[str, int]:
        with self._errors("list", prefix):
            entries = [entry for entry in self._entries_of(prefix) if entry.name > after or entry.is_dir()]
            found = dict(_files(entries, ""))
            self._check_is_reachable(prefix)
            return found

    def folders(self, prefix: str) -> Sequence[str]:
        with self._errors("list", prefix):
            found = sorted(entry.name for entry in self._entries_of(prefix) if entry.is_dir())
            self._check_is_reachable(prefix)
            return found

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._errors("delete", key):
                (self._root / key).unlink(missing_ok=True)
        for folder in {Path(key).parent for key in keys}:
            self._check_is_reachable(str(folder))
            with self._errors("delete", str(folder)), contextlib.suppress(FileNotFoundError):
                _sync_folder(self._root / folder)
            self._remove_if_empty(folder)

    def _remove_if_empty(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            for inside in (folder, *folder.parents)[:-1]:
                (self._root / inside).rmdir()

    def discard_partial(self, prefix: str, older_than: float = 0) -> None:
        with self._errors("delete", prefix):
            # Not rglob, which fails if another sweeper removes a folder under it.
            for folder, _, files in os.walk(self._root / prefix):
                for partial in (Path(folder, name) for name in files if name.startswith(_PARTIAL)):
                    with contextlib.suppress(FileNotFoundError):
                        if not older_than or partial.lstat().st_mtime < time.time() - older_than:
                            partial.unlink()
                    self._remove_if_empty(partial.parent.relative_to(self._root))
        self._remove_if_empty(Path(prefix))

    def local_path(self, key: str) -> str:
        return str(self._root / key)
