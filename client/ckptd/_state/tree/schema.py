"""The forms that a tree's nodes and table may have. A checksum shows only that its writer meant them.

Each check raises an error that `values.parsing` turns into `Corrupt`.
"""

import math
from typing import Any

import torch

from . import containers, values
from .values import Json

_MAX_DIMENSIONS = 64
_TENSORS = ("tensor", "parameter")
_BYTES = ("ndarray", "bytes", "bytearray", "pickle")


def _require(holds: object, claim: str) -> None:
    if not holds:
        raise ValueError(f"not {claim}")


def _is_count(value: Json) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_shape(value: Json, itemsize: int) -> bool:
    if not (type(value) is list and len(value) <= _MAX_DIMENSIONS and all(map(_is_count, value))):
        return False
    # Even an empty tensor has strides, which must not overflow.
    return _is_count(math.prod(filter(None, value)) * max(1, itemsize))


def check_entry(entry: Json, layout: dict[str, Any]) -> None:
    name, shape, place, device, distributed = entry[:5]
    _require(type(name) is type(device) is str and type(distributed) is bool, "an entry of the table")
    _require(not name.startswith(("qint", "quint")), "a dtype whose bytes say all")
    _require(_is_shape(shape, values.torch_dtype(name).itemsize), "a shape")
    if isinstance(place, str):
        _require(layout[place][:2] == [name, shape], "the tensor that the layout has")
    else:
        _require(_is_count(place), "an offset")
    if len(entry) > 5:
        _check_form(entry[5], shape)


def _check_form(form: Json, shape: list[int]) -> None:
    _require(sorted(form.get("order", range(len(shape)))) == list(range(len(shape))), "an order of dimensions")
    if "view" in form:
        base, offset, stride = form["view"]
        _require(all(map(_is_count, [base, offset, *stride])) and len(stride) == len(shape), "a view")


def check_made_of_parts(node: Json) -> None:
    shape = node["shape"]
    _require("i" not in node and _is_shape(shape, values.torch_dtype(node["dtype"]).itemsize), "a shape")
    if node["t"] == "subclass":
        _require(type(node["class"]) is str and _is_shape(node["stride"], 0), "a class and its strides")
    for box in node["boxes"] if node["t"] == "shard" else ():
        _require(len(box) == 3 and all(_is_shape(part, 0) and len(part) == len(shape) for part in box), "a box")


def check_role(node: Json) -> None:
    _require(all(isinstance(node.get(key, ""), str) for key in ("class", "config")), "text")
    order = node.get("order", [])
    _require(type(order) is list and all(type(group) is list for group in order), "an order of parameters")
    if (place := node.get("place")) is not None:
        _require(type(place) is list and len(place) == 5, "a loader's place")
        samples, seed, epoch, ranks, taken = place
        is_whole = all(type(number) is int for number in (samples, seed or 0, epoch, ranks, taken))
        _require(is_whole and ranks > 0 and 0 <= taken <= samples, "a loader's place")


def check_container(node: Json) -> None:
    kind, items = node["t"], node["v"]
    _require(type(items) is list and "i" not in node, "a list of items")
    if containers.is_sequence(kind):
        _require("k" not in node, "a sequence")
    else:
        _require(type(node["k"]) is list and len(node["k"]) == len(items), "a key for each item")
    _require("metadata" not in node or kind == "ordered_dict", "a state dict")


def check_stored(node: Json, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if node["t"] in _TENSORS:
        _require(not node.get("grad") or dtype.is_floating_point or dtype.is_complex, "able to have a gradient")
        _require(type(node.get("attributes", {})) is dict, "a tensor's attributes")
    elif node["t"] in _BYTES:
        _require(dtype is torch.uint8 and len(shape) == 1, "bytes")
    if node["t"] == "ndarray":
        itemsize = values.numpy_dtype(node["dtype"]).itemsize
        _require(_is_shape(node["shape"], itemsize) and math.prod(node["shape"]) * itemsize == shape[0], "its size")


def check_plain(node: Json) -> None:
    _require(not isinstance(node, list), "a node")
    _require(not isinstance(node, dict) or node["t"] not in (*_TENSORS, "ndarray", "bytearray"), "in the table")
