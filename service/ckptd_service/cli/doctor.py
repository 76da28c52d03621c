"""`ckptd doctor`."""

from typing import Annotated

import typer

from ckptd_proto import text

from .. import config
from ..errors import ServiceError
from . import options, output


def doctor(
    store: options.Store = None,
    address: options.Address = None,
    buffer_dir: options.BufferDir = None,
    buffer_size: options.BufferSize = None,
    checkpoint_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What this node's ranks save together, to see whether it fits.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Check the store, the buffer and the way to the sidecar before a job needs them, and say how to fix them."""
    from ..doctor import examine

    try:
        size = config.parse_size(checkpoint_size) if checkpoint_size else None
    except ValueError as error:
        raise ValueError(f"--checkpoint-size: {error}") from None
    findings = []
    for finding in examine(store, address, buffer_dir, buffer_size, size):
        findings.append(finding)
        if not json:
            print(f"{finding.verdict:<8} {finding.check:<12} {finding.message}", flush=True)
            if finding.remedy:
                print(f"{'':<8} {'':<12} Fix: {finding.remedy}", flush=True)
    if json:
        output.as_json(findings)
    if failed := [finding.check for finding in findings if finding.verdict == "failed"]:
        raise ServiceError(f"{text.count(len(failed), 'check')} failed: {text.listing(failed)}.")
