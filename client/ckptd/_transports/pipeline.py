"""Takes batches of chunks in a few threads, while many more wait for the sidecar to bring the next ones."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .._threads import start_daemon

B = TypeVar("B")
R = TypeVar("R")


def run(
    batches: Sequence[B],
    ask: Callable[[B], contextlib.AbstractContextManager[R]],
    askers: int,
    take: Callable[[B, R], None],
    takers: int,
) -> None:
    """`take` is given each batch, and what `ask` has for it, within `ask`'s block.

    Askers write to nothing of the caller's, so after a failure only the takers are waited for.
    """
    if len(batches) == 1:
        with ask(batches[0]) as answer:
            return take(batches[0], answer)
    pool = ThreadPoolExecutor(takers, thread_name_prefix="ckptd-read")
    waiting, endings = deque[B | None]([*batches, *[None] * askers]), queue.SimpleQueue[BaseException | None]()

    def keep_asking() -> None:
        try:
            while (batch := waiting.popleft()) is not None:
                with ask(batch) as answer:
                    pool.submit(take, batch, answer).result()
            endings.put(None)
        except BaseException as error:
            endings.put(error)

    try:
        for _ in [start_daemon("ask", keep_asking) for _ in batches[:askers]]:
            if error := endings.get():
                raise error
    finally:
        # From now on it refuses work, which ends the askers.
        pool.shutdown(cancel_futures=True)
