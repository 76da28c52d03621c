"""Tasks that go on when whoever asked for them has gone."""

import asyncio
from collections.abc import Callable
from typing import Any


def let_run(task: asyncio.Future[Any], then: Callable[[], object] = lambda: None) -> None:
    """Call `then` at its end. Its error may be nobody's to hear, which asyncio is not to log."""

    def done(_: object) -> None:
        then()
        if not task.cancelled():
            task.exception()

    task.add_done_callback(done)
