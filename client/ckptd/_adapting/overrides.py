"""Finding a user's own code in a framework's classes, and stepping in beneath it."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any


def is_known_code(function: Any, packages: Collection[str]) -> bool:
    """Whether it was written in one of these packages or modules, in torch or in ckptd. So must its decorator be."""
    # Unlike __module__, a decorator does not copy the globals.
    modules = (getattr(one, "__globals__", {}).get("__name__", "") for one in (function, inspect.unwrap(function)))
    known = tuple(f"{name}." for name in (*packages, "torch", "ckptd"))
    return all(f"{module}.".startswith(known) for module in modules)


def own_code(value: Any, methods: Iterable[str], packages: Collection[str]) -> str:
    """The first of these methods that a subclass or a patch from elsewhere has replaced, as "Class.method", or ""."""
    for name in methods:
        for owner in (value, *type(value).__mro__):
            if name in vars(owner) and not is_known_code(vars(owner)[name], packages):
                return f"{(type(value) if owner is value else owner).__name__}.{name}"
    return ""


def stand_in_for(owner: Any, name: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """From now on, calls of a class's or a module's function go to `stand_in`. That is given the stock one first."""
    stock: Callable[..., Any] = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: stand_in(stock, *args, **kwargs)))
    return stock


@contextlib.contextmanager
def beneath(owner: Any, name: str, subject: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """In this block, calls of a class's or a module's function about `subject` go to `stand_in`, after all overrides.

    It is given the stock function first. `subject` is an object or a path among the positional arguments.
    """

    def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(one is subject or (isinstance(one, str | os.PathLike) and Path(one) == subject) for one in args)
        return stand_in(stock, *args, **kwargs) if is_ours else stock(*args, **kwargs)

    stock = stand_in_for(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, stock)
