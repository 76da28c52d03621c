"""JSON for the messages between processes, checked against their types on arrival."""

import functools
from typing import Any, TypeVar

import pydantic

T = TypeVar("T")


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def dump(value: object) -> bytes:
    kind: Any = type(value)
    return _adapter(kind).dump_json(value)


def parse(kind: type[T], data: bytes) -> T:
    value: T = _adapter(kind).validate_json(data)  # type: ignore[arg-type]
    return value
