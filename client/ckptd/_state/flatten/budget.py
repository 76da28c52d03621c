"""Counts a state's items and text during the walk, so that one past the limits is refused before it costs memory."""

import json
from collections.abc import Collection

from ckptd_common import text
from ckptd_common.limits import MAX_KEYS, MAX_TREE_BYTES

from ..._exceptions import UnsupportedValue
from ..tree.paths import Path, show

_SLICE = 1 << 20


def _size_as_json(string: str) -> int:
    # In slices, as escapes can make it twelve times as long.
    escape = json.encoder.encode_basestring_ascii
    if len(string) <= _SLICE:
        return len(escape(string))
    return sum(len(escape(string[at : at + _SLICE])) for at in range(0, len(string), _SLICE))


class Budget:
    def __init__(self) -> None:
        self.items = 0
        self.text = 0

    def charge(self, path: Path, items: int = 0, size: int = 0) -> None:
        self.items += items
        self.text += size
        if self.items > MAX_KEYS:
            raise UnsupportedValue(
                f"{show(path) or 'the state'} takes the state past the limit of {MAX_KEYS:,} keys and items. "
                "Put long lists of numbers in a tensor or an array."
            )
        if self.text > MAX_TREE_BYTES:
            raise UnsupportedValue(
                f"{show(path) or 'the state'} takes the state's keys and plain values to {text.size(self.text)}, and "
                f"the limit is {text.size(MAX_TREE_BYTES)}. Put long lists in tensors, and long strings in bytes."
            )

    def charge_strings(self, path: Path, strings: Collection[str]) -> None:
        # First by their lengths, which is instant however long they are.
        least = sum(map(len, strings))
        self.charge(path, size=least)
        self.charge(path, size=sum(map(_size_as_json, strings)) - least)
