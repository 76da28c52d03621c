"""Brings a copy's tags, late metrics, marks and added files up to date.

What has changed in the source since the last copy is changed in the target too. All else stays as it is there.
"""

from collections.abc import Callable, Iterable, Set

from ..core import records
from ..errors import NotFound
from . import edits
from .copies import CopyRecord
from .history import History


class Labels:
    """`last` is what the last copy from this source has left. `put` writes to the target."""

    def __init__(
        self, source: History, target: History, last: CopyRecord | None, put: Callable[[str, bytes], None]
    ) -> None:
        self._source = source
        self._target = target
        self._put = put
        self.written_bytes = 0
        self._is_known = last is not None
        # Both are as in `CopyRecord`. Without one, a tag came from the source if that has ever had it.
        named = {entry.name for entry in source.listing.tags}
        self.tags = dict(last.tags) if last else {name: id for name, id in target.tags.items() if name in named}
        self.late = {id: entry for id, entry in last.late.items() if id in target.durable} if last else {}

    def copy_late(self, id: str) -> None:
        """Raises `Corrupt`, or `NotFound` if the source is deleting the checkpoint."""
        there = set(self._target.late_entries.get(id, ()))
        try:
            self._copy_entries(id, self._source.late_entries.get(id, ()), there)
        except NotFound:
            # A newer record has replaced one since the listing.
            self._copy_entries(id, [e for e in self._source.run.metrics_entries() if e.startswith(id)], there)

    def _copy_entries(self, id: str, entries: Iterable[str], there: set[str]) -> None:
        source, before = self._source.run, self.late.get(id, "")
        for entry in sorted(entries):
            if entry not in there:
                data = source.store.get(key := source.metrics_key(entry))
                for part in records.decode(records.MetricsRecord, data, source.store.name(key)).parts:
                    self._put(self._target.run.part_key(id, part), content := source.part(id, part))
                    self.written_bytes += len(content)
                name = entry
                if self._is_known and before < entry < (newest := max(there, default="")):
                    # It is new, and so must not be overridden by what was recorded in the target earlier.
                    name = f"{id}.{int(newest.split('.')[1]) + 1:06d}.{entry.split('.')[2]}"
                self._put(self._target.run.metrics_key(name), data)
                there.add(name)
            self.late[id] = max(entry, self.late.get(id, ""))

    def copy_tags(self, now: History, new: Set[str], only: str | None) -> None:
        """`now` is the target with the `new` checkpoints. A copy of `only` one takes no tag from any other."""
        for name in sorted({*self._source.tags, *self.tags}):
            id, last = self._source.tags.get(name), self.tags.get(name)
            if id is not None and id in now.durable:
                if now.tags.get(name) != id and (id != last or id in new):
                    edits.tag(now, name, id)
                self.tags[name] = id
            elif last and id != last and only in (None, last):
                if now.tags.get(name) == last:
                    edits.untag(now, name)
                del self.tags[name]
