"""What the sidecar counts as it happens. Every label has a fixed set of values."""

from prometheus_client import Counter, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

checkpoints = Counter("ckptd_checkpoints", "Checkpoints that were settled, by how.", ["outcome"])
shards = Counter("ckptd_shards", "Shards of this node's ranks, by the tier that they went to.", ["tier"])
suspect = Counter("ckptd_suspect_checkpoints", "Checkpoints with NaN or Inf, or with replicas that differ.")
durable_delay = Histogram(
    "ckptd_durable_delay_seconds",
    "The time from a checkpoint's first seal until it is durable.",
    buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000),
)
damaged_reads = Counter("ckptd_damaged_reads", "Reads that ended in damaged or missing bytes.")
task_failures = Counter("ckptd_task_failures", "Unexpected errors in background tasks, which were then run again.")
store_requests = Counter("ckptd_store_requests", "Calls to the store, retries aside.", ["operation", "outcome"])
store_duration = Histogram(
    "ckptd_store_request_duration_seconds",
    "How long calls to the store took, retries included.",
    ["operation"],
    buckets=(0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100),
)
store_bytes = Counter("ckptd_store_bytes", "Bytes that were written to the store, or read from it.", ["direction"])

# A series that appears only at its first event hides that event from rate() and increase().
for _outcome in ("durable", "superseded", "incomplete", "failed"):
    checkpoints.labels(_outcome)
for _tier in ("memory", "spill", "through"):
    shards.labels(_tier)
for _operation in ("put", "get", "list", "delete"):
    store_duration.labels(_operation)
    for _outcome in ("ok", "error"):
        store_requests.labels(_operation, _outcome)
bytes_written, bytes_read = store_bytes.labels("written"), store_bytes.labels("read")
