"""`ckptd doctor`."""

import signal
from typing import Annotated

import typer

from ckptd_common import spelling, text

from .. import config
from ..errors import ServiceError
from . import options, output


def _stop_in_good_order() -> None:
    """Have a scheduler's signal, or a lost terminal, end it as Ctrl-C does. It then removes what it has written."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))


def doctor(
    store: options.Store = None,
    address: options.Address = None,
    buffer_dir: options.BufferDir = None,
    buffer_size: options.BufferSize = None,
    spill_dir: Annotated[str | None, options.of_sidecar("--spill-dir")] = None,
    spill_size: Annotated[str | None, options.of_sidecar("--spill-size")] = None,
    checkpoint_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="What this node's ranks save together, to see where it goes and the stall."),
    ] = None,
    json: options.Json = False,
    grace_period: Annotated[
        str | None, typer.Option(metavar="TIME", show_default="no limit", help="From SIGTERM until the node is gone.")
    ] = None,
    max_connections: Annotated[str | None, options.of_sidecar("--max-connections")] = None,
    max_bandwidth: Annotated[str | None, options.of_sidecar("--max-bandwidth")] = None,
    drain_timeout: Annotated[str | None, options.of_sidecar("--drain-timeout")] = None,
) -> None:
    """Check the store, the buffer and the way to the sidecar before a job needs them, and say how to fix them."""
    from ..doctor import examine

    size, grace, *_ = (
        config.parsed(flag, parse, spelling.unquoted(typed)) if typed else None
        for flag, parse, typed in (
            ("--checkpoint-size", config.parse_size, checkpoint_size),
            ("--grace-period", spelling.parse_seconds, grace_period),
            ("--max-connections", config.parse_connections, max_connections),
            ("--max-bandwidth", config.parse_bandwidth, max_bandwidth),
            ("--drain-timeout", spelling.parse_seconds, drain_timeout),
        )
    )
    if grace is not None and not size:
        raise ValueError("--grace-period needs --checkpoint-size, to tell whether a flush of that size fits.")
    given = {"--store": store, "--buffer-dir": buffer_dir, "--buffer-size": buffer_size}
    given |= {"--spill-dir": spill_dir, "--spill-size": spill_size}
    given |= {"--max-connections": max_connections, "--max-bandwidth": max_bandwidth, "--drain-timeout": drain_timeout}
    _stop_in_good_order()
    findings = []
    for finding in examine(address, given, int(size or 0), grace):
        findings.append(finding)
        if not json:
            print(f"{finding.verdict:<8} {finding.check:<12} {finding.message}", flush=True)
            if finding.remedy:
                print(f"{'':<8} {'':<12} Fix: {finding.remedy}", flush=True)
    if json:
        output.as_json(findings)
    if failed := [finding.check for finding in findings if finding.verdict == "failed"]:
        raise ServiceError(f"{text.count(len(failed), 'check')} failed: {text.listing(failed)}.")
