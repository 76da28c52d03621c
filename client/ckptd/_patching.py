"""Gives an object or a module another attribute for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
