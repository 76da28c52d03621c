"""Plans how loaders and generators go on, where each rank can't simply take its own back."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from ..._exceptions import StateMismatch
from ..objects import loaders, rng, seeding
from ..objects.loaders import Place
from ..tree.paths import show
from ..tree.saved import Cursor, TreeNode
from . import ownership, state_dicts
from .build import Builder

Finish = Callable[[], Any]


def _place_in(node: TreeNode) -> Place | None:
    found = node.roles.get("object", {}).get("place")
    return Place(*found) if found else None


class Resizing:
    """Takes over the objects that it can carry to any ranks, and leaves all others to the rest of the plan."""

    def __init__(self, builder: Builder, checkpoint_id: str) -> None:
        self._builder = builder
        self._salt = seeding.salt_of(checkpoint_id)
        # By key path, for each generator that all ranks saved alike: a digest of its state in this process now.
        self.seeds: dict[str, int] = {}
        # Those of them that differ between the ranks now. It is set before any `Finish` runs.
        self.apart: Collection[str] = ()

    def plan(self, live: Any, access: rng.Stateful, cursor: Cursor) -> Finish | None:
        if cursor.take_first or self._builder.skip.lie_below(cursor.path):
            return None
        if (sampler := loaders.sampler_of(live)) is not None and (place := _place_in(cursor.sample)):
            return self._loader(live, sampler, cursor, place)
        is_rng = isinstance(live, rng.RNG) and state_dicts.is_rngs(cursor.sample.children)
        if cursor.saved.rank is None and (is_rng or rng.generator_kind(live)) and not cursor.is_replicated:
            return self._generator(live, access, cursor)
        return None

    def _loader(self, live: Any, sampler: Any, cursor: Cursor, place: Place) -> Finish:
        is_as_saved = cursor.own is not None and place.ranks == sampler.num_replicas
        saved = self._builder.bare_value(cursor) if is_as_saved else None
        if not is_as_saved and (order := loaders.order_of(sampler)) != place.order:
            raise ownership.misplaced(cursor, f"went through {place.order}, and now has {order}")
        if not is_as_saved and any(_place_in(node) != place for node in cursor.everyone):
            raise ownership.misplaced(cursor, "had got further on some ranks than on others")

        def finish() -> Any:
            loaders.go_on(live, place, self._salt, saved)
            return live

        return finish

    def _shared(self, cursor: Cursor, now: Any) -> dict[str, Any]:
        """The generator's saved state by its key path, if several ranks had it in common."""
        if len(cursor.everyone) > 1:
            with contextlib.suppress(StateMismatch), cursor.saved.refusing_at_once():
                state = self._builder.read_now(cursor)
                self.seeds[show(cursor.path)] = seeding.digest(now)
                return {show(cursor.path): state}
        return {}

    def _generator(self, live: Any, access: rng.Stateful, cursor: Cursor) -> Finish:
        """One that the ranks had in common goes on, unless the script has now seeded them apart."""
        now, is_whole = access.state_dict(), not isinstance(live, rng.RNG)
        parts = {None: cursor} if is_whole else {key: cursor.child(key) for key in cursor.child_keys()}
        shared = {key: self._shared(part, now if is_whole else now.get(key)) for key, part in parts.items()}

        def finish() -> Any:
            seeding.reseed(live, self._salt, on_devices="accelerator" in parts)
            kept = {key: state for key, one in shared.items() for path, state in one.items() if path not in self.apart}
            if kept:
                access.load_state_dict(kept[None] if is_whole else access.state_dict() | kept)
            return live

        return finish
