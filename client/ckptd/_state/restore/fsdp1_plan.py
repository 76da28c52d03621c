"""Plans the restore of an FSDP1 module's optimizer: each saved parameter's state goes into its place in a flat one."""

from collections.abc import Hashable
from typing import Any

import torch

from ..objects.fsdp1 import Original
from ..objects.fsdp1_optimizer import unflattened_groups
from ..objects.optimizer import ParameterNames
from ..tree.flat import is_dense
from ..tree.paths import show
from ..tree.saved import Cursor
from .optimizer_plan import OptimizerPlan


class FlatOptimizerPlan(OptimizerPlan):
    """It plans for the original parameters, and then hands the optimizer what that makes for its own."""

    def plan(self, names: ParameterNames, skipped_tensors: set[Hashable], unsettled: set[int]) -> None:
        own, groups = self._parameters, unflattened_groups(self._optimizer, names)
        # By the id of the optimizer's parameter.
        self._entries: dict[int, dict[Any, Any]] = {}
        self._scalars: dict[tuple[int, Hashable], Cursor] = {}
        self._parameters = [member for group in groups for member in group]
        self._sizes = list(map(len, groups))
        super().plan(names, skipped_tensors, unsettled)
        for number, member in enumerate(self._parameters):
            if not isinstance(member, Original) and number in self._loaded["state"]:
                self._entries[id(member)] = self._loaded["state"][number]
        if self._builder.skip.lie_below(self._cursor.path) or skipped_tensors:
            for parameter in own:
                if id(parameter) not in self._entries and self._optimizer.state.get(parameter):
                    self._entries[id(parameter)] = self._optimizer.state[parameter]
        self._parameters, numbers = own, iter(range(len(own)))
        self._loaded["state"] = {n: self._entries[id(p)] for n, p in enumerate(own) if id(p) in self._entries}
        for group, live in zip(self._loaded["param_groups"], self._optimizer.param_groups, strict=True):
            group["params"] = [next(numbers) for _ in live["params"]]

    def _entry(self, entry: Cursor, parameter: Any) -> Any:
        if not isinstance(parameter, Original):
            return super()._entry(entry, parameter)
        if parameter.is_stepped_here:
            made = self._entries.setdefault(id(parameter.optimized), {})
            for name in entry.child_keys():
                self._place(entry.child(name), parameter, made)
        return None

    def _place(self, cursor: Cursor, original: Original, made: dict[Any, Any]) -> None:
        name, stored = cursor.path[-1], cursor.sample.stored
        if stored and cursor.sample.shape == tuple(original.shape) and (stored.shape or name != "step"):
            if name not in made:
                made[name] = self._memory(original, name, stored.dtype)
            self._builder.read_pieces(cursor, original.part_of(made[name]))
        elif cursor.sample.shape or cursor.sample.is_container:
            raise self._mismatch(
                f"has a parameter of shape {list(original.shape)} where the checkpoint has {show(cursor.path)}, "
                f"{cursor.sample}. FSDP1 takes only state that has a value for each element."
            )
        elif (first := self._scalars.setdefault((id(original.optimized), name), cursor)) is cursor:
            made[name] = self._builder.value(cursor)
        elif not first.agreed().same_as(cursor.agreed()):
            raise self._mismatch(
                f"has one flat parameter for {show(first.path)} and {show(cursor.path)}, which differ. "
                "Wrap the model with use_orig_params=True."
            )

    def _memory(self, original: Original, name: Hashable, dtype: torch.dtype) -> torch.Tensor:
        """The live tensor if it fits: a device has no room for a second, and skipped parameters keep their part."""
        live: torch.Tensor = self._optimizer.state.get(original.optimized, {}).get(name)
        if is_dense(live) and live.is_contiguous() and (live.dtype, live.shape) == (dtype, original.state_shape):
            return live
        return torch.zeros(original.state_shape, dtype=dtype, device=original.stretch.device)
