"""How long a sidecar waits for what, in seconds. `--waits` changes any of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Waits:
    # Between rounds of housekeeping, which also announce small changes to other nodes.
    tick: float = 0.2
    # From the start, before workers are made ready for a store that is not on this host.
    warm_up: float = 0.0
    # Before a failed flush or task is tried again. The pause doubles from the first to the longest.
    first_retry: float = 0.25
    longest_retry: float = 5.0
    # Between looks at a store that has failed.
    probe: float = 10.0
    # Between a leader's looks for a newer attempt, so that a rollback stops a job that rarely commits.
    successor: float = 10.0
    # Between a leaderless node's looks for commits that it has not heard of.
    commits: float = 2.0
    # Between a follower's looks for checkpoints that other nodes have committed.
    follow: float = 2.0
    # Between the looks for requests to save, while a job listens for those.
    requests: float = 3.0
    # For a store that hangs, before a dashboard or a client is answered from the last listing.
    dashboard: float = 3.0
    listing: float = 10.0
    # Between looks at where a running job would resume, while its metrics are being scraped.
    outlook: float = 60.0
    # Between the signs of life that a job's sidecar writes to the store. After three are missed, the job is silent.
    heartbeat: float = 30.0
    # For the store to take a reader's hold, or a commit that a restore has found owing.
    hold: float = 5.0
    # For the store to say that an attempt's first save comes too late.
    registration: float = 1.0
    # Before another node is called again.
    redial: float = 0.25
    # Before a silent node's shards stop counting. It is long enough for a sidecar to be restarted.
    peer_gone: float = 5.0
    # For another node's answer: one of the job that is restoring, one of an earlier job, and one that sends chunks.
    member: float = 20.0
    stranger: float = 2.0
    peer_read: float = 30.0
    # For what one node has written to show on another, before their stores count as different: in a bucket or on a
    # local disk, and on a network file system.
    store_lag: float = 5.0
    mount_lag: float = 120.0
    # For a sign of life from a flush that other nodes have begun, before a restore goes on without it.
    other_flush: float = 10.0
    # Before a save that has no room hurries the flushes. Ranks that are merely out of step wait for less.
    starved: float = 1.0
    # Before the slot of a rank that is not connected is taken back. After a restart it may reserve before it connects.
    claim: float = 2.0
    # For a reader that has stopped, before the chunks that it has yet to take make way for other readers' ones.
    reader: float = 30.0
    # Before the idle slots that a backlog has left are given back.
    spare: float = 10.0
    # Before the newest checkpoint of a job that has gone is dropped from memory. A restart takes minutes.
    cache: float = 900.0
    # For a trainer to unpin a slot that has been removed, before its memory is used again regardless.
    unpin: float = 30.0
    # For an error of the buffer's volume to pass, before it fails a save.
    buffer_error: float = 30.0
    # After an attempt's trainers have gone: before its nodes part and a job whose process can't be seen has vanished,
    # and before its incomplete saves are given up.
    hang_up: float = 10.0
    deserted: float = 60.0
    # Before a follower that has gone silent, and may only be suspended, loses its hold.
    silent_follower: float = 900.0
