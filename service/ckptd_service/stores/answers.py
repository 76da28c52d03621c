"""Judges a remote store's answers. A status of 200 or 404 proves nothing: a proxy may have sent it, or cut it short."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")

REMEDY = "If that lasts, check the store's address and any proxy in front of it."
_RANGE = re.compile(r"bytes ([0-9]+)-(-?[0-9]+)/([0-9]+)")


class WrongAnswer(Exception):
    """The answer is not whole, or not the store's own. The call is worth another try."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise WrongAnswer(otherwise)


def check_is_no_page(headers: Mapping[str, str]) -> None:
    is_page = headers.get("content-type", "").startswith("text/html") and headers.get("content-length") != "0"
    require(not is_page, "the answer is a web page")


def range_header(offset: int, most: int | None) -> str:
    """Even a whole object is asked for as a range, as the answer then says twice how long it is."""
    return f"bytes={offset}-{'' if most is None else offset + most - 1}"


def size_of_range(headers: Mapping[str, str], offset: int, most: int | None, *, is_of_object: bool) -> int:
    """How many bytes to take from the answer to `range_header`. Fewer than `most` means that the object ends there.

    `is_of_object` says whether it has a header that the store sends only with an object.
    """
    check_is_no_page(headers)
    length = headers.get("content-length", "")
    if not (found := _RANGE.fullmatch(headers.get("content-range", ""))):
        # A server may answer with the whole object.
        require(is_of_object and length.isdecimal(), "the answer is not an object")
        require(offset == 0, "a range was asked for, and the whole object came")
        return int(length) if most is None else min(most, int(length))
    first, last, total = map(int, found.groups())
    size = max(0, (total if most is None else min(total, offset + most)) - offset)
    require((first, max(0, last + 1 - first)) == (offset, size), "the answer has another range than was asked for")
    require(length in ("", str(size)), f"the answer has {length} bytes of {size}")
    return size


def all_pages(fetch: Callable[[str], tuple[T, str]]) -> Iterator[T]:
    """`fetch` takes a page's token, and returns the page and the next token. The first and the last are empty."""
    token, seen = "", set()
    while token not in seen:
        seen.add(token)
        page, token = fetch(token)
        yield page
        if not token:
            return
    raise WrongAnswer("the listing's pages go round in a circle")
