"""How the tensors in a model's files are made from those of its state dict, as plain data.

A recipe has `steps`. Each makes one contiguous tensor: it is `saved` in the checkpoint under that name, or is a
`constant` that comes with the recipe, or is the result of an `op` on earlier steps. A reference names a step, and may
say which view of it is meant. A recipe comes from a store, so it can name only the operations below.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..tree import values
from ..tree.values import Json

_aten = torch.ops.aten
OPERATIONS = {
    str(op): op
    for op in (
        # What renaming, splitting and fusing take.
        *(_aten.clone.default, _aten._to_copy.default, _aten.cat.default, _aten.stack.default, _aten.index.Tensor),
        *(_aten.index_select.default, _aten.flip.default, _aten.new_zeros.default, _aten.constant_pad_nd.default),
        # What PEFT computes for learnt prompts and for VB-LoRA.
        *(_aten.embedding.default, _aten.addmm.default, _aten.relu.default, _aten.tanh.default),
        *(_aten.topk.default, _aten._softmax.default),
    )
}


def references(argument: Json) -> Iterator[Json]:
    if isinstance(argument, list):
        for item in argument:
            yield from references(item)
    elif isinstance(argument, dict) and "step" in argument:
        yield argument


def needed_for(steps: list[Json], reference: Json) -> list[int]:
    """The steps that it takes, in order."""
    found: set[int] = set()
    left = [reference]
    while left:
        if (number := left.pop()["step"]) not in found:
            found.add(number)
            left += references([steps[number].get("args"), *steps[number].get("kwargs", {}).values()])
    return sorted(found)


def with_tensors(argument: Json, tensor_for: Callable[[Json], torch.Tensor]) -> Any:
    if isinstance(argument, list):
        return [with_tensors(item, tensor_for) for item in argument]
    if isinstance(argument, dict):
        return tensor_for(argument) if "step" in argument else values.torch_dtype(argument["dtype"])
    return argument


class Replay:
    """Makes tensors by a recipe. `read` gives the value of a step that is no operation."""

    def __init__(self, steps: list[Json], read: Callable[[int], torch.Tensor]) -> None:
        self._steps = steps
        self._read = read
        self._made: dict[int, torch.Tensor] = {}

    def tensor(self, reference: Json) -> torch.Tensor:
        needed = needed_for(self._steps, reference)
        # The parts of a fused tensor come one after another, so it is read once, and then let go.
        self._made = {number: self._made[number] for number in needed if number in self._made}
        for number in needed:
            if number not in self._made:
                self._made[number] = self._run(number).contiguous()
        return self._view(reference)

    def _run(self, number: int) -> torch.Tensor:
        if "op" not in (step := self._steps[number]):
            return self._read(number)
        kwargs = {name: with_tensors(value, self._view) for name, value in step["kwargs"].items()}
        result = OPERATIONS[step["op"]](*with_tensors(step["args"], self._view), **kwargs)
        made: torch.Tensor = result if isinstance(result, torch.Tensor) else result[step["result"]]
        return made

    def _view(self, reference: Json) -> torch.Tensor:
        made = self._made[reference["step"]]
        if "as" in reference:
            made = made.reshape(-1).view(values.torch_dtype(reference["as"]))
        if "stride" in reference:
            made = made.as_strided(reference["shape"], reference["stride"], made.storage_offset() + reference["offset"])
        return made
