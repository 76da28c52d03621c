"""A checkpoint as one process sees it whole, with the parts that other pipeline stages hold."""

from collections.abc import Hashable, Iterator
from typing import Any

from ..._exceptions import NotFound
from ..tree import containers
from ..tree.paths import Prefixes, show
from ..tree.saved import Cursor
from .build import ABSENT, Builder, StateAllocator


def name_below(top: Cursor, leaf: Cursor) -> str:
    """As a state dict names it."""
    return ".".join(map(str, leaf.path[len(top.path) :] or leaf.path[-1:]))


class MergedTreeBuilder(Builder):
    """A `Builder` that sees the keys of all pipeline stages, and not only those of one rank."""

    def keys(self, cursor: Cursor) -> list[Hashable]:
        own = cursor.child_keys()
        if self.saved.shards.world_size == 1 or containers.is_sequence(cursor.sample.kind):
            return own
        in_parts = any(map(cursor.within, ("module", "optimizer", "replicated")))
        present = set(own)
        everyones = list(dict.fromkeys(key for node in cursor.everyone for key in node.children))
        others = {k for k in everyones if k not in present and (in_parts or cursor.child(k).sample.belongs_to_all)}
        # In the order of the ranks, which is that of the stages.
        return [key for key in everyones if key in present or key in others] if others else own

    def leaves(self, cursor: Cursor) -> Iterator[Cursor]:
        if cursor.sample.is_container:
            for key in self.keys(cursor):
                yield from self.leaves(cursor.child(key))
        else:
            yield cursor

    def value(self, cursor: Cursor, like: Any = ABSENT, allocate: StateAllocator | None = None) -> Any:
        members = self._all_members(cursor)
        return super().value(cursor, like, allocate) if members is None else members

    def _all_members(self, cursor: Cursor) -> list[Hashable] | None:
        """An optimizer's group lists only the parameters of the rank that saved it."""
        if cursor.path[-3:-2] != ("param_groups",) or cursor.path[-1] not in ("params", "param_names"):
            return None
        optimizer = cursor.lineage()[-4].sample.roles.get("optimizer", {})
        if "order" in optimizer and cursor.path[-1] == "params":
            order: list[Hashable] = optimizer["order"][cursor.path[-2]]
            return order
        names = [child.json for node in cursor.everyone for child in node.children.values()]
        return list(dict.fromkeys(names)) if names and all(isinstance(name, str) for name in names) else None

    def find(self, key: str) -> Cursor:
        """The value at a key path as users write it."""
        cursor, wanted = self.saved.root(), key.strip("/")
        while show(cursor.path) != wanted:
            children = [cursor.child(name) for name in self.keys(cursor)]
            below = [c for c in children if (wanted + "/").startswith(show(c.path) + "/")]
            if not below:
                known = ", ".join(show(child.path) for child in children[:20])
                raise NotFound(f"the checkpoint has no key {key!r}. It has: {known}. Write paths as 'model/0.bias'.")
            cursor = max(below, key=lambda child: len(show(child.path)))
        return cursor

    def select(self, keys: Prefixes) -> Any:
        """Only what `keys` name, with the containers above it."""
        tree = self._select(self.saved.root(), keys)
        for key in sorted(keys.unused):
            self.find(key)
        return tree

    def _select(self, cursor: Cursor, keys: Prefixes) -> Any:
        contents = {}
        dotted = cursor.within("module") or cursor.within("optimizer")
        for key in self.keys(cursor):
            child = cursor.child(key)
            if keys.cover(child.path, dotted):
                contents[key] = self.value(child)
            elif child.sample.is_container and keys.lie_below(child.path):
                contents[key] = self._select(child, keys)
        return self.assemble(cursor.sample, contents)
