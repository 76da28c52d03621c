"""Watches whether the store works, and says what it would mean for a job if not."""

import asyncio
import logging
import time
from datetime import datetime, timezone

from ...core.job_ledger import JobLedger
from ...core.models import StoreFault, StoreStatus
from ...errors import StoreError
from ...stores.folder import GONE, FolderStore
from ..node import Node
from .queries import Runs

log = logging.getLogger(__name__)

_CONSEQUENCES: dict[StoreFault | None, str] = {
    "missing": "Saves stay in the buffer, and no job can resume here. One with a new sidecar would begin from nothing.",
    "unreadable": "Saves stay in the buffer, and no job can resume until the store answers.",
    "unwritable": "Saves stay in the buffer. A job can still resume, and on these nodes from those saves too.",
    None: "Saves stay in the buffer. Whether a job could resume is not known yet.",
}


class StoreHealth:
    """Owns the verdict on the store. Only the event loop may touch it."""

    def __init__(self, node: Node, runs: Runs, ledger: JobLedger) -> None:
        self._node = node
        self._runs = runs
        self._ledger = ledger
        self._folder = node.store.inner if isinstance(node.store.inner, FolderStore) else None
        if self._folder and any(job.was_stored for job in ledger.to_keep):
            self._folder.must_exist = True

    def forget_folder(self) -> None:
        """Let a missing folder count as a new store again, unless a job still needs the old one."""
        if self._folder and not self._node.owed() and all(job.ending for job in self._ledger.to_keep):
            self._folder.must_exist = False

    async def watch(self) -> None:
        """Learn early of a store that is misconfigured or has gone, and later of its recovery."""
        while True:
            was_well = self._runs.read_trouble is None
            # A folder costs nothing to ask.
            if self._folder or self._trouble() or not self._runs.answered_at:
                try:
                    await self._runs.ask_store(lambda: self._node.store.list(".probe/"))
                except StoreError as error:
                    if was_well:
                        log.error("%s", error)
            await asyncio.sleep(self._node.settings.waits.probe)

    def _trouble(self) -> tuple[str, float, StoreFault | None] | None:
        """What is wrong, since when, and of which kind it is."""
        node, runs = self._node, self._runs
        flush = next(filter(None, (attempt.trouble for attempt in node.attempts.values())), None)
        found: tuple[str, float, StoreFault | None] | None = None
        # A store that hangs raises no error until the calls time out, which takes minutes.
        silence = time.time() - since if (since := node.meter.silent_since) else 0.0
        if runs.read_trouble:
            error, began = runs.read_trouble
            found = str(error), began, "missing" if error.code == GONE else "unreadable"
        elif since and silence >= node.settings.waits.listing:
            found = f"no call to {node.settings.store} has succeeded for {silence:.0f} s.", since, None
        if flush:
            can_read = runs.answered_at > flush.since
            return flush.message, flush.since, found[2] if found else "unwritable" if can_read else None
        return found

    def status(self) -> StoreStatus:
        meter, (error, since, fault) = self._node.meter, self._trouble() or (None, None, None)
        rate, last = meter.upload_rate, meter.last_error
        return StoreStatus(
            url=self._node.settings.store,
            healthy=error is None,
            has_answered=meter.succeeded_at > 0,
            error=error,
            fault=fault,
            # A dashboard's trouble with the store may be its own.
            consequence=None if self._node.settings.store_only else error and _CONSEQUENCES[fault],
            failing_since=datetime.fromtimestamp(since, timezone.utc) if since else None,
            last_error=last[0] if last else None,
            last_error_at=datetime.fromtimestamp(last[1], timezone.utc) if last else None,
            uploaded_bytes=meter.uploaded_bytes,
            # The meter leaves out the pauses that a cap makes.
            upload_bytes_per_second=rate and min(rate, self._node.settings.max_bandwidth or rate),
        )
