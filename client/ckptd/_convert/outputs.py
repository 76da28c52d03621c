"""The files of one export."""

import contextlib
import filecmp
import os
from collections.abc import Iterator
from pathlib import Path


class Outputs:
    """Files appear under their names only once all are whole."""

    def __init__(self, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._replaced: list[Path] = []
        self._folders: list[Path] = []
        self.paths: dict[Path, Path] = {}

    def replace(self, path: Path) -> None:
        """Note a file that must not outlast this export."""
        if path.is_dir() or (path.exists() and not self._overwrite):
            remedy = "Name a file in it." if path.is_dir() else "Pass --force to replace it."
            raise ValueError(f"{path} already exists. {remedy}")
        self._replaced.append(path)

    def _partial(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.paths[path] = path.with_name(f".{path.name}.{os.getpid()}.partial")
        return self.paths[path]

    def add(self, path: Path) -> Path:
        self.replace(path)
        return self._partial(path)

    def add_folder(self, path: Path) -> None:
        """One that stays empty."""
        self._folders.append(path)

    @property
    def removed(self) -> list[Path]:
        """The files that are there now, and that nothing takes the place of."""
        return sorted(path for path in set(self._replaced).difference(self.paths) if path.exists())

    def copy(self, content: bytes, path: Path) -> None:
        """A file that is there already with these very bytes is no conflict."""
        (partial := self._partial(path)).write_bytes(content)
        if not (path.is_file() and filecmp.cmp(partial, path, shallow=False)):
            self.replace(path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
            for partial in self.paths.values():
                with open(partial, "rb") as file:
                    os.fsync(file.fileno())
            # These go first, so that an export that is cut short leaves no mix of two models.
            for path in set(self._replaced).difference(self.paths if len(self.paths) == 1 else ()):
                path.unlink(missing_ok=True)
            for path, partial in self.paths.items():
                partial.replace(path)
            for path in self._folders:
                path.mkdir(parents=True, exist_ok=True)
        finally:
            for partial in self.paths.values():
                partial.unlink(missing_ok=True)


def plain_name(name: object) -> str:
    """A checkpoint must not choose where its files go."""
    text = str(name).replace(os.sep, "_")
    return text if text.strip(".") else "_"


def plain_path(name: str) -> Path:
    """As `plain_name`, for one that may have folders."""
    return Path(*(plain_name(part) for part in name.split("/") if part))
