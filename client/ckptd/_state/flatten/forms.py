"""How tensors lie in memory, where that matters to whoever gets them back, as it does after `torch.load`.

The order of a matrix's strides changes the last bits of its products, and a write to a flat buffer must still
reach the views of it.
"""

import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any

from ..objects.memo import Memo
from ..tree.flat import Flat, Strided
from ..tree.paths import Path

Form = dict[str, list[Any]]


def _is_row_major(tensor: Strided) -> bool:
    steps = [(size, step) for size, step in zip(tensor.shape, tensor.stride, strict=True) if size > 1]
    return all(step == math.prod(size for size, _ in steps[at + 1 :]) for at, (_, step) in enumerate(steps))


def _end(tensor: Strided) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride, strict=True))
    return tensor.address + (last + 1) * tensor.dtype.itemsize


def _forms(numbers: Iterable[tuple[Hashable, int]]) -> dict[int, Form]:
    tensors = [(key, number) for key, number in numbers if type(key) is Strided and not (key.conj or key.neg)]
    # A buffer then comes before all that lies inside it.
    tensors.sort(key=lambda entry: (entry[0].address, -_end(entry[0]), not _is_row_major(entry[0])))
    forms: dict[int, Form] = {}
    # The last tensor that has no holes and is in row-major order, and its number.
    base, base_number = None, 0
    for tensor, number in tensors:
        if 0 in tensor.shape:
            continue
        if base and (tensor.dtype, tensor.device) == (base.dtype, base.device) and _end(tensor) <= _end(base):
            offset = (tensor.address - base.address) // tensor.dtype.itemsize
            forms[number] = {"view": [base_number, offset, list(tensor.stride)]}
        elif _is_row_major(tensor):
            base, base_number = tensor, number
        elif 0 not in tensor.stride:
            forms[number] = {"order": sorted(range(len(tensor.shape)), key=lambda dim: -tensor.stride[dim])}
    return forms


def note_forms(flat: Flat, first: int, memo: Memo, path: Path) -> None:
    """Mark the tensors of one state dict that are views of another, or are not in row-major order.

    `first` is how many tensors `flat.numbers` had before that state dict was walked.
    """
    keys = list(itertools.islice(flat.numbers, first, None))
    numbers = list(itertools.islice(flat.numbers.values(), first, None))
    found = memo.value((path, "forms"), (keys, numbers), lambda: _forms(zip(keys, numbers, strict=True)))
    for number, form in found.items():
        flat.table[number] = [*flat.table[number], form]
