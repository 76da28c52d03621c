"""`ckptd doctor`."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from ckptd_proto import spelling, text

from .. import config
from ..errors import ServiceError
from . import options, output

T = TypeVar("T")


def _parsed(flag: str, parse: Callable[[str], T], typed: str | None) -> T | None:
    try:
        return parse(typed) if typed else None
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None


def doctor(
    store: options.Store = None,
    address: options.Address = None,
    buffer_dir: options.BufferDir = None,
    buffer_size: options.BufferSize = None,
    checkpoint_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What this node's ranks save together, to see whether it fits.")
    ] = None,
    json: options.Json = False,
    grace_period: Annotated[
        str | None,
        typer.Option(metavar="TIME", show_default="the drain's timeout", help="From SIGTERM until the node is gone."),
    ] = None,
    max_connections: Annotated[str | None, options.of_sidecar("--max-connections")] = None,
    max_bandwidth: Annotated[str | None, options.of_sidecar("--max-bandwidth")] = None,
) -> None:
    """Check the store, the buffer and the way to the sidecar before a job needs them, and say how to fix them."""
    from ..doctor import examine

    size = _parsed("--checkpoint-size", config.parse_size, checkpoint_size)
    grace = _parsed("--grace-period", spelling.parse_seconds, grace_period)
    if grace is not None and not size:
        raise ValueError("--grace-period needs --checkpoint-size, to tell whether a flush of that size fits.")
    given = {"--store": store, "--buffer-dir": buffer_dir, "--buffer-size": buffer_size}
    given |= {"--max-connections": max_connections, "--max-bandwidth": max_bandwidth}
    findings = []
    for finding in examine(address, given, size, grace):
        findings.append(finding)
        if not json:
            print(f"{finding.verdict:<8} {finding.check:<12} {finding.message}", flush=True)
            if finding.remedy:
                print(f"{'':<8} {'':<12} Fix: {finding.remedy}", flush=True)
    if json:
        output.as_json(findings)
    if failed := [finding.check for finding in findings if finding.verdict == "failed"]:
        raise ServiceError(f"{text.count(len(failed), 'check')} failed: {text.listing(failed)}.")
