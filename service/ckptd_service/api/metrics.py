"""`/metrics`: the sidecar's status as gauges, beside its counters."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..core.models import SidecarStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# `run` is the one label that users choose. Only runs that have or just had trainers here have it, and only this many.
MAX_RUNS = 64


class _Gauges(Collector):
    def __init__(self, status: SidecarStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status, buffer, risk = self._status, self._status.buffer, self._status.at_risk
        spill, through = status.spill, sum(one.nbytes - one.done_bytes for one in status.writing_through)
        build = GaugeMetricFamily("ckptd_build_info", "The version, as a label.", labels=["version"])
        build.add_metric([status.version], 1)
        yield build
        for name, help, value in (
            ("draining", "1 after SIGTERM.", status.state == "draining"),
            ("store_healthy", "0 while calls to the store keep failing.", status.store.healthy),
            ("buffer_budget_bytes", "The most that the buffer may hold.", buffer.budget_bytes),
            ("buffer_used_bytes", "All slots, also those that are kept for reuse.", buffer.used_bytes),
            ("buffer_busy_bytes", "Slots that are being written or read, or are not yet flushed.", buffer.busy_bytes),
            ("buffer_cache_bytes", "What restores have fetched, kept in free room.", buffer.cache_bytes),
            ("buffer_waiting_saves", "Saves that have waited for room for more than a second.", buffer.waiting_saves),
            (
                "spill_budget_bytes",
                "The most that the spill folder may hold, or 0.",
                spill.budget_bytes if spill else 0,
            ),
            ("spill_used_bytes", "All of its slots.", spill.used_bytes if spill else 0),
            ("spill_busy_bytes", "Those that are in use, or not yet flushed.", spill.busy_bytes if spill else 0),
            ("writing_through_bytes", "What the store still lacks of shards that are written through.", through),
            ("at_risk_checkpoints", "Checkpoints that are buffered and not yet durable.", risk.checkpoints),
            ("at_risk_bytes", "Their size, on all nodes.", risk.nbytes),
            ("at_risk_oldest_seconds", "The age of the oldest of them, or 0.", risk.oldest_seconds or 0),
            ("transfer_workers", "The processes that move shards.", status.transfers.workers),
        ):
            yield GaugeMetricFamily(f"ckptd_{name}", help, value)
        limits = GaugeMetricFamily("ckptd_transfer_connections", "How many it would run at once.", labels=["way"])
        limits.add_metric(["upload"], status.transfers.upload_connections)
        limits.add_metric(["download"], status.transfers.download_connections)
        yield limits
        yield from self._of_runs()

    def _of_runs(self) -> Iterator[GaugeMetricFamily]:
        attempts = {attempt.run: attempt for attempt in self._status.attempts if attempt.outlook}
        state = GaugeMetricFamily("ckptd_run_state", "1 for the state that the run is in.", labels=["run", "state"])
        ranks, step, unsaved, missing, failing, suspect, followed = families = [
            GaugeMetricFamily(f"ckptd_run_{name}", help, labels=["run"])
            for name, help in (
                ("connected_ranks", "The run's ranks on this node."),
                ("durable_step", "The step that it would resume from, were its nodes lost."),
                ("unsaved_seconds", "The training time since that step."),
                ("missing_ranks", "The ranks that its oldest open checkpoint waits for."),
                ("failing", "1 while a flush or retention fails, a node is silent, or the job is fenced or damaged."),
                ("suspect", "1 while its newest checkpoint is suspect."),
                ("followed_checkpoints", "Checkpoints that retention last spared only for followers."),
            )
        ]
        for outlook in self._status.runs[:MAX_RUNS]:
            run, attempt = outlook.run, attempts.get(outlook.run)
            state.add_metric([run, outlook.state], 1)
            ranks.add_metric([run], len(attempt.connected_ranks) if attempt else 0)
            failing.add_metric([run], bool(outlook.problem or (attempt and attempt.error)))
            if outlook.durable:
                step.add_metric([run], outlook.durable.step)
            if outlook.is_known and outlook.state != "unknown":
                unsaved.add_metric([run], outlook.unsaved_seconds or 0)
            if outlook.is_known:
                suspect.add_metric([run], outlook.resume is not None and outlook.resume.health == "suspect")
            if attempt:
                missing.add_metric([run], next((len(c.missing_ranks) for c in attempt.unfinished if not c.problem), 0))
                followed.add_metric([run], len(attempt.followed_steps))
        yield from (state, *families)


def render(status: SidecarStatus) -> bytes:
    return generate_latest(_Gauges(status)) + generate_latest(REGISTRY)
