"""Looks in the leader's own store for an upload from each of the other nodes, which proves that they share it."""

import asyncio
import time
from collections.abc import Mapping

from ...core.attempt.members import Members
from ...core.messages import Commit
from ...repository.run import StoredRun
from ...stores.parallel import each
from ..context import NodeContext
from ..peers import one_store


class UploadCheck:
    """Every commit is checked, as a node can lose its mount in the middle of a job."""

    def __init__(self, context: NodeContext, run: StoredRun, members: Members) -> None:
        self._context, self._run, self._members = context, run, members
        # The nodes whose last upload never showed. They get no more time, until one does.
        self._apart: set[str] = set()

    async def refusal(self, commit: Commit) -> str:
        """Why it may not be written, if it may not. Raises `StoreError`, so that an outage only delays it."""
        context, store = self._context, self._run.store
        in_thread, waits = context.pools.records.run, context.waits
        unseen = {node: rank for node, rank in commit.uploaders.items() if node != context.peers.node}
        began, pause = time.monotonic(), waits.first_retry
        while unseen and (unseen := await in_thread(lambda: self._unseen(commit, unseen))):
            lag = waits.mount_lag if await in_thread(lambda: one_store.may_lag(store)) else waits.store_lag
            if (left := began + lag - time.monotonic()) <= 0 or self._apart & unseen.keys():
                self._apart = set(unseen)
                return one_store.refusal(store, self._members.host_of(min(unseen)), context.peers.host)
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, waits.longest_retry)
        self._apart = set()
        return ""

    def _unseen(self, commit: Commit, ranks: Mapping[str, int]) -> dict[str, int]:
        keys = [self._run.index_key(commit.checkpoint, rank, commit.record.indexes[rank]) for rank in ranks.values()]
        seen = each(lambda key: one_store.has_index(self._run.store, key), keys)
        unseen = {node: rank for (node, rank), is_seen in zip(ranks.items(), seen, strict=True) if not is_seen}
        # A deleter may have taken them, which the committer finds out and reports.
        return {} if unseen and self._run.is_deleted(commit.checkpoint) else unseen
