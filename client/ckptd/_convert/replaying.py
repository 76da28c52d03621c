"""Makes the tensors of a model's files from a checkpoint, by the recipe that was recorded at the save."""

import functools
from collections.abc import Mapping

import torch

from .._exceptions import Corrupt, UnsupportedValue
from .._state.pretrained import recipe
from .._state.tree import casting, values
from .._state.tree.saved import Cursor, Stored
from .._state.tree.values import Json
from .archives import Archive
from .safetensors_files import FileTensor
from .source import Source


class Misfit(Exception):
    """The weights are not those of the model that was recorded. The message says how they differ."""


class Replaying:
    """`leaves` are the saved weights by name. Call it under `values.parsing`."""

    def __init__(self, source: Source, archive: Archive, leaves: Mapping[str, Cursor], dtype: torch.dtype | None):
        self._source, self._archive, self._leaves = source, archive, leaves
        self._steps: list[Json] = archive.recipe["steps"]
        self._stored = {n: self._find(step) for n, step in enumerate(self._steps) if step and "saved" in step}
        self._check_names(archive.recipe["names"])
        self._kept = casting.of_quantization(leaves)
        # The weights may have been cast on their way into the state.
        cast = (stored.dtype for n, stored in self._stored.items() if stored.dtype != self._dtype_of(n))
        self.dtype = dtype or next(cast, None)
        self._replay = recipe.Replay(self._steps, self._read)

    def _dtype_of(self, number: int) -> torch.dtype:
        return values.torch_dtype(self._steps[number]["dtype"])

    def _find(self, step: Json) -> Stored:
        name, *parts = step["saved"]
        if name not in self._leaves:
            raise Misfit(f"they lack {name}")
        node = self._source.one_value(self._leaves[name])
        for part in parts:
            if node.kind != "subclass":
                raise Misfit(f"{name} is not quantized")
            node = node.inner.children["tensors"].children[part]
        recorded = values.torch_dtype(step["dtype"])
        is_cast = node.stored and casting.target(recorded, node.stored.dtype) == node.stored.dtype
        if not (node.stored and is_cast and node.shape == tuple(step["shape"])):
            raise Misfit(f"{name} is {node}, and not a {step['dtype']} {step['shape']} tensor")
        return node.stored

    def _check_names(self, firsts: dict[str, str]) -> None:
        for name, leaf in self._leaves.items():
            if name not in firsts:
                raise Misfit(f"the model has no {name}")
            first = self._leaves.get(firsts[name], leaf)
            if first is not leaf and not self._source.one_value(leaf).same_as(self._source.one_value(first)):
                raise Misfit(f"{name} differs from {firsts[name]}, to which the model ties it")

    def _read(self, number: int) -> torch.Tensor:
        if stored := self._stored.get(number):
            return self._source.whole(stored).to(self._dtype_of(number))
        data = bytearray(self._archive.constants[str(number)])
        flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        return flat.view(self._dtype_of(number)).view(self._steps[number]["shape"])

    def _make(self, key: str, reference: Json) -> torch.Tensor:
        try:
            made = self._replay.tensor(reference)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise Corrupt(f"the recipe for {key} is malformed: {error!r:.200}.") from None
        if (list(made.shape), values.dtype_name(made.dtype)) != (reference["shape"], reference["dtype"]):
            raise Corrupt(f"the recipe for {key} is malformed: it gives another shape or dtype than it says.")
        return made

    def entries(self, references: dict[str, Json]) -> dict[str, FileTensor]:
        """For one file. Those that are made from the same tensor come one after another."""
        found = []
        for key, reference in references.items():
            needed = recipe.needed_for(self._steps, reference)
            if odd := {self._steps[n]["op"] for n in needed if "op" in self._steps[n]} - recipe.OPERATIONS.keys():
                raise UnsupportedValue(f"{key} takes the operation {min(odd):.60}, which this ckptd lacks. Upgrade it.")
            names = [self._steps[n]["saved"] for n in needed if n in self._stored]
            is_kept = any(name in self._kept or parts for name, *parts in names)
            dtype = casting.target(values.torch_dtype(reference["dtype"]), None if is_kept else self.dtype)
            stored = None if "stride" in reference else self._stored.get(reference["step"])
            shape = stored.shape if stored else tuple(map(int, reference["shape"]))
            entry = FileTensor(stored or functools.partial(self._make, key, reference), shape, dtype)
            found.append((needed[0], key, entry))
        return {key: entry for _, key, entry in sorted(found, key=lambda one: one[0])}
