"""Plans the restore of an object that is known only by its `state_dict` and `load_state_dict`."""

from collections.abc import Callable
from typing import Any

import torch

from ..._patching import replacing
from ..objects import devices
from ..objects.rng import RNG, Stateful, stateful
from ..tree.saved import Cursor
from .build import ABSENT, Builder
from .optimizer_plan import state_by_position

# Plans a value of the state, and returns what finishes it after the reads.
Fill = Callable[[Any, Cursor], Callable[[], Any]]


class ObjectPlan:
    """Gives the object new tensors, as `torch.load` would, except for large ones on a device.

    A device has no room for a second copy of those. They are read into the object's own, as DCP does it.
    """

    def __init__(self, builder: Builder, live: Any, access: Stateful, cursor: Cursor, fill: Fill) -> None:
        self._builder, self._live, self._access, self._cursor, self._fill = builder, live, access, cursor, fill
        self._nested: list[Callable[[], Any]] = []
        self._refilled: list[torch.Tensor] = []
        self._new: Any = None
        nodes, resized = list(cursor.sample.walk()), cursor.saved.rank is None
        tensors = [node.tensor for node in nodes if node.tensor]
        self.is_heavy = any(t.device != "cpu" and t.nbytes >= devices.WORTH_SPARING for t in tensors)
        # Asked only when needed: a data loader's state_dict() starts its workers.
        needed = any(t.distributed or (resized and t.dtype.is_floating_point) for t in tensors)
        needed |= any(node.is_made_of_parts or node.roles.keys() - {"replicated"} for node in nodes[1:])
        needed |= cursor.sample.is_dcps
        self.like = access.state_dict() if needed or self.is_heavy or builder.skip.lie_below(cursor.path) else ABSENT

    def _build(self, refillable: dict[int, torch.Tensor], nested: list[Callable[[], Any]] | None) -> Any:
        def adopt(inner: Any, place: Cursor) -> bool:
            """An import, or an earlier release, has saved an object in this one's state dict by its own."""
            is_object = stateful(inner) is not None and not isinstance(inner, RNG)
            if is_object and nested is not None:
                nested.append(self._fill(inner, place))
            return is_object

        builder, like = self._builder, self.like
        if isinstance(self._live, torch.optim.Optimizer):
            like = state_by_position(self._live, self._cursor, like)
        with replacing(builder, "adopt", adopt), replacing(builder, "refillable", refillable):
            return builder.bare_value(self._cursor, like)

    def plan(self, refillable: dict[int, torch.Tensor] | None = None) -> None:
        """`refillable` has, by id, the live tensors that may be read into."""
        own = {id(t): t for t in devices.tensors_in(self.like) if id(t) in refillable} if refillable else {}
        self._new, self._refilled = self._build(own, self._nested), list(own.values())

    def apply(self) -> Any:
        for step in self._nested:
            step()
        before = list(map(devices.summary, self._refilled))
        self._access.load_state_dict(self._new)
        if before != list(map(devices.summary, self._refilled)):
            # It may have cleared its tensors first, and with them what it was given. So it gets new ones after all.
            with self._builder.reading_apart([]):
                self._new = self._build({}, None)
                self._builder.saved.shards.read(self._builder.reads)
            self._access.load_state_dict(self._new)
        return self._live
