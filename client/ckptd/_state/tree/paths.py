"""Key paths: where in a state something is."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from ..._exceptions import UnsupportedValue

Path = tuple[Hashable, ...]


def show(path: Path) -> str:
    """As users write it in `keys` and `skip`."""
    return "/".join(map(str, path))


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Begin the message of an `UnsupportedValue` with `subject`. Code that knows no key path leaves that out."""
    try:
        yield
    except UnsupportedValue as error:
        raise UnsupportedValue(f"{subject} {error}") from error.__cause__


def unique(path: Path) -> str:
    """Like `show`, but no two paths share a spelling."""

    def escape(text: str) -> str:
        return text.replace("%", "%25").replace("/", "%2F").replace("@", "%40").replace("#", "%23")

    parts = (escape(key) if type(key) is str else "#" + escape(repr(key)) for key in path)
    return "/".join(parts).encode(errors="backslashreplace").decode()


class Prefixes:
    """The prefixes given as `keys` or `skip`. Inside a module, "model/head" also covers "model/head.bias"."""

    def __init__(self, argument: str, prefixes: str | Iterable[str]) -> None:
        given = [prefixes] if isinstance(prefixes, str) else list(prefixes)
        if not all(isinstance(prefix, str) and prefix.strip("/") for prefix in given):
            raise ValueError(f"`{argument}` takes key paths such as 'model' or 'optimizer/state', not {given!r}.")
        self._all = [prefix.strip("/") for prefix in given]
        self.unused = set(self._all)

    def __bool__(self) -> bool:
        return bool(self._all)

    def cover(self, path: Path, dotted: bool = False) -> bool:
        if not self._all:
            return False
        text = show(path)
        hits = [p for p in self._all if p == text or (dotted and text.startswith(p + "."))]
        self.unused.difference_update(hits)
        return bool(hits)

    def lie_below(self, path: Path) -> bool:
        return bool(self._all) and (not path or any(p.startswith(show(path) + "/") for p in self._all))
