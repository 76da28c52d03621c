"""Spreads work for a thousand nodes over many rounds of the event loop, so that this node's own ranks get theirs."""

import asyncio
from collections import deque

_PER_ROUND = 8


class Turns:
    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        # In this round of the loop.
        self._given = 0

    async def take(self) -> None:
        """Return at once, unless many have in this round. The caller then does a little work before it awaits."""
        loop = asyncio.get_running_loop()
        if not self._given:
            loop.call_soon(self._next_round)
        if self._given < _PER_ROUND:
            self._given += 1
            return
        self._waiting.append(turn := loop.create_future())
        await turn

    def _next_round(self) -> None:
        self._given = 0
        while self._waiting and self._given < _PER_ROUND:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self._given += 1
        if self._given:
            asyncio.get_running_loop().call_soon(self._next_round)
