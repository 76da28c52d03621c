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
        build = GaugeMetricFamily("ckptd_build_info", "The version, as a label.", labels=["version"])
        build.add_metric([status.version], 1)
        yield build
        for name, help, value in (
            ("draining", "1 after SIGTERM.", status.state == "draining"),
            ("store_healthy", "0 while calls to the store keep failing.", status.store.healthy),
            ("buffer_budget_bytes", "The most that the buffer may hold.", buffer.budget_bytes),
            ("buffer_used_bytes", "All slots, also those that are kept for reuse.", buffer.used_bytes),
            ("buffer_busy_bytes", "Slots that are being written or read, or are not yet flushed.", buffer.busy_bytes),
            ("buffer_waiting_saves", "Saves that have waited for room for more than a second.", buffer.waiting_saves),
            ("at_risk_checkpoints", "Checkpoints that are buffered and not yet durable.", risk.checkpoints),
            ("at_risk_bytes", "Their size, on all nodes.", risk.nbytes),
            ("at_risk_oldest_seconds", "The age of the oldest of them, or 0.", risk.oldest_seconds or 0),
        ):
            yield GaugeMetricFamily(f"ckptd_{name}", help, value)
        if transfers := status.transfers:
            yield GaugeMetricFamily("ckptd_transfer_workers", "The processes that move shards.", transfers.workers)
            limits = GaugeMetricFamily("ckptd_transfer_connections", "How many it would run at once.", labels=["way"])
            limits.add_metric(["upload"], transfers.upload_connections)
            limits.add_metric(["download"], transfers.download_connections)
            yield limits
        yield from self._of_runs()

    def _of_runs(self) -> Iterator[GaugeMetricFamily]:
        jobs = {a.run: (a, a.outlook) for a in self._status.attempts if a.outlook and (a.connected_ranks or a.deserted)}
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
        for run, (attempt, outlook) in sorted(jobs.items())[:MAX_RUNS]:
            ranks.add_metric([run], len(attempt.connected_ranks))
            if attempt.durable_step is not None:
                step.add_metric([run], attempt.durable_step)
            unsaved.add_metric([run], attempt.unsaved_seconds)
            missing.add_metric([run], next((len(c.missing_ranks) for c in attempt.unfinished if not c.problem), 0))
            failing.add_metric([run], bool(attempt.error or outlook.problem))
            suspect.add_metric([run], outlook.resume is not None and outlook.resume.health == "suspect")
            followed.add_metric([run], len(attempt.followed_steps))
        yield from families


def render(status: SidecarStatus) -> bytes:
    return generate_latest(_Gauges(status)) + generate_latest(REGISTRY)
