"""The checkpoint that is being exported, with all that its writers share."""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from .._exceptions import StateMismatch
from .._loading.reader import Reader
from .._pieces import Box
from .._state.restore.build import Builder
from .._state.restore.merged import MergedTreeBuilder
from .._state.tree.paths import Prefixes, show
from .._state.tree.saved import Cursor, Read, Stored, StoredTree, TreeNode
from . import safe_globals
from .outputs import Outputs

_BATCH_BYTES = 256 << 20
# Is told the bytes done and the bytes in all.
OnProgress = Callable[[int, int], None]


class Source:
    """`rank` is whose values to take, if the user has said."""

    def __init__(
        self, reader: Reader, rank: int | None, outputs: Outputs, on_progress: OnProgress, *, allow_pickle: bool
    ) -> None:
        self.reader = reader
        self.rank = rank
        self.outputs = outputs
        self.on_progress = on_progress
        self.saved = StoredTree(reader, rank or 0, allow_pickle=allow_pickle)
        self.builder = MergedTreeBuilder(self.saved)
        self.root = self.saved.root()
        self.notes: list[str] = []

    def one_value(self, cursor: Cursor) -> TreeNode:
        """Without a rank, never one pipeline stage's layer in place of another's of the same name."""
        try:
            return cursor.agreed(trust_own=self.rank is not None)
        except StateMismatch:
            raise StateMismatch(
                f"{show(cursor.path)} differs between the ranks that saved it. Choose one with --rank."
            ) from None

    def _filled(self, builder: Builder, cursor: Cursor) -> Any:
        builder.keeps_forms = True
        safe_globals.admit_packages(node.json["class"] for node in cursor.sample.walk() if node.kind == "subclass")
        with builder.saved.for_a_moment():
            tree = builder.value(cursor)
        total, done = sum(read.tensor.nbytes for read in builder.reads), 0
        batch: list[Read] = []
        for read in builder.reads:
            batch.append(read)
            before, done = done, done + read.tensor.nbytes
            if read is builder.reads[-1] or done // _BATCH_BYTES > before // _BATCH_BYTES:
                self.reader.read(batch)
                self.on_progress(done, total)
                batch = []
        return tree

    def value(self, cursor: Cursor) -> Any:
        """Whole, and in memory."""
        return self._filled(MergedTreeBuilder(self.saved), cursor)

    def whole(self, stored: Stored) -> torch.Tensor:
        with self.saved.for_a_moment():
            self.saved.vouch_for(stored, on_host=True)
        made = torch.empty(stored.shape, dtype=stored.dtype)
        self.reader.read([Read(stored, Box.whole(stored.shape), made)])
        return made

    def get(self, key: Hashable) -> Any:
        """A top-level value, or `None`."""
        return self.value(cursor) if (cursor := self.root.child(key)).exists else None

    def of_each_rank(self, key: Hashable) -> Iterator[tuple[int, Cursor]]:
        for rank in range(self.reader.world_size):
            if (cursor := StoredTree(self.reader, rank, allow_pickle=self.saved.allow_pickle).root().child(key)).own:
                yield rank, cursor

    def own_value(self, cursor: Cursor) -> Any:
        """For a cursor from `of_each_rank`."""
        return self._filled(Builder(cursor.saved, Prefixes("skip", ())), cursor)

    def write_torch(self, path: Path, tree: Any) -> None:
        # Through a file object, whose errors say what went wrong.
        with open(self.outputs.add(path), "wb") as stream:
            torch.save(tree, stream)


def number_parameters(tree: Any) -> None:
    """Give every optimizer's state the integer keys that its own state_dict() has."""
    if isinstance(tree, dict) and isinstance(tree.get("state"), dict) and isinstance(tree.get("param_groups"), list):
        keys = [key for group in tree["param_groups"] for key in group.get("params", ())]
        numbers = {key: number for number, key in enumerate(keys)} | {str(key): n for n, key in enumerate(keys)}
        if tree["state"].keys() <= numbers.keys():
            tree["state"] = {numbers[key]: tree["state"][key] for key in sorted(tree["state"], key=numbers.__getitem__)}
            for group in tree["param_groups"]:
                group["params"] = [numbers[key] for key in group["params"]]
    elif isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            number_parameters(child)
