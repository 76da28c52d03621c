"""What users are told about checkpoints, runs and a sidecar: the JSON of REST and of `--json`."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from ckptd_common import names

from .job_records import Ending
from .records import Baseline, Health, Mark, Metric, Model

Status = Literal["incomplete", "buffered", "durable", "failed"]
JobState = Literal["training", "crashed", "vanished", "silent", "stopped", "closed", "unknown"]
# A run is `idle` if the store has no job of it.
RunState = JobState | Literal["idle"]
Verdict = Literal["ok", "warning", "failed", "skipped"]
StoreFault = Literal["missing", "unreadable", "unwritable"]
Stage = Literal["unknown", "idle", "copying", "sealed", "uploaded", "durable", "failed", "unreachable"]


class Problem(Model):
    error: str = Field(description="The kind of error, such as `not_found`, `corrupt` or `unavailable`.")
    message: str


class Checkpoint(Model):
    id: str
    step: int
    status: Status
    tags: tuple[str, ...] = ()
    aliases: tuple[str, ...] = Field(default=(), description="The names that it was saved under.")
    paths: tuple[str, ...] = Field(default=(), description="The folders or files that a framework saved it to.")
    abandoned: bool = Field(default=False, description="It is off the run's current line.")
    metrics: dict[str, Metric] = Field(default={}, description='Values that are not finite are "NaN" or "[-]Infinity".')
    world_size: int = 0
    nbytes: int = Field(default=0, description="The size of its shards.")
    stored_bytes: int = Field(default=0, description="What it added to the store.")
    source: None = Field(default=None, description="Only the library's `restore` sets it.")
    missing_ranks: tuple[int, ...] = Field(default=(), description="A rank that is writing through is not missing.")
    replicated: bool = Field(
        default=False, description="It is buffered, and every shard has its copies on other nodes."
    )
    saved_at: datetime | None = None
    problem: Problem | None = Field(default=None, description="Why it will never be durable, or can't be read.")
    health: Health = Field(default="unchecked", description="`unchecked` if the first release had a part in it.")
    findings: tuple[str, ...] = Field(default=(), description="Why it is suspect.")
    notes: tuple[str, ...] = Field(default=(), description="What the checks saw that does not make it suspect.")
    mixed: bool = Field(default=False, description="Its ranks saved parts of a tensor that differed between them.")
    mark: Mark | None = Field(default=None, description="A person's verdict, which overrides that of the checks.")
    metadata: dict[str, Any] = Field(default={}, description="What ckptd records by itself is under `ckptd`.")
    baseline: Baseline | None = Field(default=None, exclude=True)

    @property
    def all_aliases(self) -> tuple[str, ...]:
        """As the records have them, with the paths."""
        return self.aliases + self.paths

    @property
    def superseded(self) -> bool:
        return self.problem is not None and self.problem.error == "superseded"

    @property
    def settled(self) -> bool:
        return self.status == "durable" or self.problem is not None

    @property
    def complete(self) -> bool:
        return self.status in ("buffered", "durable")


class PastJob(Model):
    """A process or a group of ranks that has resumed the run, or begun it."""

    id: str = Field(description="The attempt in which it began.")
    resumed_from: str | None = Field(description="A checkpoint's id.")
    resumed_step: int | None
    instead_of: str | None = Field(default=None, description="The checkpoint that it passed over in a crash loop.")
    started_at: datetime
    host: str = ""
    world_size: int = 0
    state: JobState = Field(default="unknown", description="`silent` if its sidecar no longer vouches for it.")
    ending: Ending | None = Field(description="It is null if the job is running, or nobody has seen it go.")
    ended_at: datetime | None = None
    error: str | None = Field(default=None, description="What it crashed with.")
    rank: int | None = Field(default=None, description="The rank that crashed first.")
    last_step: int | None = Field(default=None, description="That of its last save, if it has said.")
    listens: bool = Field(default=False, description="It is running, and takes requests to save.")


class SaveRequest(Model):
    """A request that a job save."""

    id: str
    run: str
    job: str = Field(description="The id of the job that was asked.")
    tag: str | None
    checkpoint: Checkpoint | None = Field(default=None, description="For a caller that waits: the durable answer.")


class Key(Model):
    """A tensor or another value of a checkpoint."""

    path: str
    type: str = Field(description="`tensor`, `ndarray`, `pickle`, `int`, `list` and so on.")
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    nbytes: int = Field(default=0, description="On all ranks together. It is 0 for a plain value or a tied tensor.")
    copies: int = Field(default=1, description="How many ranks, or groups of ranks, have saved one of their own.")
    tied_to: str | None = Field(default=None, description="The path under which the same tensor is stored.")


class Origin(Model):
    """The checkpoint of another run that a run has started from."""

    run: str
    id: str
    step: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Origin | None":
        return cls(**found._asdict()) if (found := names.Origin.of(checkpoint.metadata)) else None


class Score(Model):
    """How well a run has done, among the checkpoints that are left on its line."""

    metric: str
    mode: Literal["min", "max"]
    best: Metric
    best_id: str
    best_step: int
    latest: Metric = Field(description="That of the newest checkpoint that has one.")


class Run(Model):
    name: str
    latest: Checkpoint | None
    latest_durable: Checkpoint | None
    checkpoint_count: int
    tags: dict[str, str] = Field(description="The id that each tag names.")
    stale: str | None = Field(default=None, description="Why this comes from an earlier listing, if it does.")
    problem: Problem | None = Field(default=None, description="In a list of runs: why this one can't be read.")
    state: RunState = Field(default="unknown", description="As in its outlook.")
    last_job: PastJob | None = Field(default=None, description="The job that `state` is about.")
    origin: Origin | None = None
    score: Score | None = Field(default=None, description="By the rule `keep_best` that it was last saved with.")


class ResumePoint(Model):
    """A checkpoint that a job could resume from."""

    id: str
    step: int
    saved_at: datetime | None = None
    health: Health = "unchecked"
    findings: tuple[str, ...] = ()

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ResumePoint":
        return cls(**{name: getattr(checkpoint, name) for name in cls.model_fields})


class Outlook(Model):
    """Where a job of the run would resume, and what a failure would cost."""

    run: str
    state: RunState = Field(default="unknown", description="That of `job`. Without one it is `idle`, or `unknown`.")
    job: PastJob | None = Field(default=None, description="The one that is running, or else the last but for readers.")
    is_known: bool = Field(default=True, description="If false, the store has yet to answer, and null means unknown.")
    rolled_back_to: int | None = Field(default=None, description="The step, if nothing was saved since the rollback.")
    resume: ResumePoint | None = Field(default=None, description="What `latest` gives, with the buffers as they are.")
    healthy: ResumePoint | None = Field(default=None, description="If `resume` is suspect, the newest that is not.")
    replicated: ResumePoint | None = Field(default=None, description="With one node lost, if that is not `durable`.")
    durable: ResumePoint | None = Field(default=None, description="What it gives from the store alone.")
    unsaved_seconds: float | None = Field(
        default=None, description="The training time since `durable`. Only the job's own sidecars know it."
    )
    unsaved_steps: int | None = Field(default=None, description="From `durable` to the newest save.")
    problem: str | None = Field(default=None, description="Why a restore would fail, or go back beyond the last save.")
    warnings: tuple[str, ...] = Field(default=(), description="A crash loop, or signs that the run was removed.")
    checked_at: datetime | None = Field(default=None, description="When the store last answered about the run.")


class Attempt(Model):
    """One launch of a run, or one rollback."""

    id: str
    parent: str | None = Field(description="The position that it continues. That checkpoint may be gone.")
    world_size: int
    rollback: bool


class BufferStatus(Model):
    folder: str
    budget_bytes: int
    used_bytes: int = Field(description="All of its slots. They are kept for reuse, so this says little about room.")
    busy_bytes: int = Field(description="The slots that are being written or read, or are not yet flushed.")
    cache_bytes: int = Field(description="What restores have fetched. It lies in free room, and makes way for saves.")
    slots: int
    waiting_saves: int = Field(description="Saves that have waited for room for more than a second.")
    in_memory: bool
    volume_free_bytes: int
    memory_limit_bytes: int = Field(description="The least of the host's memory and the sidecar's cgroup limits.")


class ThroughStatus(Model):
    """A shard that is being written through."""

    run: str
    step: int
    rank: int
    nbytes: int
    done_bytes: int = Field(description="How much of it the store has.")
    window_bytes: int


class ShardCounts(Model):
    """How many shards of this node's ranks have gone to each tier since the sidecar started."""

    memory: int = 0
    spill: int = 0
    through: int = 0


class StoreStatus(Model):
    url: str
    healthy: bool = Field(description="Nothing is known to be wrong.")
    has_answered: bool = Field(default=True, description="Whether any call has succeeded since the sidecar started.")
    error: str | None
    fault: StoreFault | None = Field(default=None, description="Null while it is healthy, or the kind is not known.")
    consequence: str | None = Field(default=None, description="What `error` means for saves and restarts.")
    failing_since: datetime | None
    last_error: str | None = Field(description="It stays after the store has recovered.")
    last_error_at: datetime | None
    uploaded_bytes: int = Field(description="Since the sidecar started.")
    upload_bytes_per_second: float | None = Field(description="Of the last uploads, idle time aside.")


class Owed(Model):
    run: str
    id: str
    step: int
    nbytes: int
    replicated: bool


class AtRisk(Model):
    """What the loss of this sidecar's buffer would cost."""

    checkpoints: int
    nbytes: int
    oldest_seconds: float | None


class RankStatus(Model):
    rank: int
    host: str | None = None
    connected: bool = False
    stage: Stage = Field(
        default="unknown", description="How far its last save has got; `unreachable` if its sidecar does not answer."
    )
    step: int | None = None
    nbytes: int = 0
    last_activity: datetime | None = None
    last_error: str | None = None


class Job(Model):
    run: str
    attempt: str
    world_size: int
    leader: str | None = Field(description="The host of the sidecar that leads.")
    ranks: tuple[RankStatus, ...]
    error: str | None = Field(default=None, description="Why only this node's ranks are known, if so.")


class Finding(Model):
    """The outcome of one of `ckptd doctor`'s checks."""

    check: str
    verdict: Verdict
    message: str
    remedy: str | None = None

    @classmethod
    def of(cls, check: str, verdict: Verdict, message: str, remedy: str | None = None) -> "Finding":
        return cls(check=check, verdict=verdict, message=message, remedy=remedy)


class Removal(Model):
    """What a deletion removed, or would remove."""

    run: str
    deleted: tuple[str, ...] = Field(description="The ids.")
    spared: dict[str, str] = Field(default={}, description="Ids that the policy does not keep, and why each stays.")
    freed_bytes: int = 0
    compacted: int = Field(default=0, description="How many small objects of past history it has cleared away.")
    dry_run: bool = False


class Damage(Model):
    object: str
    message: str
    checkpoints: tuple[str, ...] = Field(description="The ids of those that it affects.")


class Verification(Model):
    run: str
    checkpoints: int
    objects: int
    nbytes: int
    damage: tuple[Damage, ...]
    suspect: dict[str, tuple[str, ...]] = Field(default={}, description="The findings of each suspect one, by id.")


class CheckpointUsage(Model):
    id: str
    step: int
    nbytes: int
    own_bytes: int = Field(description="What no other checkpoint uses, and deleting it would free.")


class Usage(Model):
    """What a run takes in its store."""

    run: str
    checkpoints: tuple[CheckpointUsage, ...]
    nbytes: int = Field(description="What its checkpoints would take if each were stored whole.")
    stored_bytes: int = Field(description="All objects below the run's name, each once.")
    shared_bytes: int = Field(description="What several checkpoints use.")
    unused_bytes: int = Field(description="Data that no checkpoint uses: flushes that are under way or were cut off.")
    other_bytes: int = Field(description="Records, and files that ckptd did not write.")


class Copied(Model):
    run: str = Field(description="Its name in the other store.")
    store: str
    copied: tuple[str, ...] = Field(description="The ids.")
    present: tuple[str, ...] = Field(description="Those that were there already.")
    left_out: dict[str, str] = Field(description="Those that have been deleted in either store, and in which.")
    damaged: dict[str, str] = Field(description="Those that could not be copied, and why.")
    written_bytes: int
    latest: str | None = Field(description="The id of the copy's latest checkpoint, from which a job would resume.")


class FollowerStatus(Model):
    run: str
    pid: int | None = Field(description="As the follower itself sees it.")
    step: int | None = Field(description="That of the checkpoint that it has in hand.")
    held_steps: tuple[int, ...] = Field(description="What it has yet to finish with, when it last asked for one.")


class AttemptStatus(Model):
    run: str
    id: str
    world_size: int
    role: Literal["leader", "follower"]
    connected_ranks: tuple[int, ...]
    deserted: bool = Field(description="Its trainers have died, and none has followed. It is listed for an hour.")
    durable_step: int | None = Field(description="As in its outlook.")
    unsaved_seconds: float = Field(description="As in its outlook.")
    unfinished: tuple[Checkpoint, ...] = Field(description="Its incomplete and failed checkpoints.")
    error: str | None
    fenced: Literal["rollback", "newer_job"] | None = Field(default=None, description="Why it may save no more.")
    findings: tuple[str, ...] = Field(default=(), description="Those of its newest checkpoint, if that is suspect.")
    followed_steps: tuple[int, ...] = Field(default=(), description="What retention last spared only for followers.")
    outlook: Outlook | None = Field(default=None, description="Of a run's attempts, only its current job's has one.")


class TransferStatus(Model):
    workers: int = Field(description="The processes that move shards just now. They start once there is much to move.")
    max_workers: int = Field(description="What the cores and the memory allow for.")
    upload_connections: int = Field(description="How many uploads it would run at once. It adapts to the link.")
    download_connections: int
    max_connections: int
    max_bandwidth: float | None = Field(description="In bytes a second, each way.")
    drain_timeout: float = Field(description="How long it waits for the store after SIGTERM, in seconds.")


class SidecarStatus(Model):
    version: str
    host: str
    pid: int
    time: datetime = Field(description="The sidecar's clock, to tell ages by.")
    state: Literal["serving", "draining"]
    embedded: bool
    store_only: bool = Field(description="It is `ckptd dashboard`, which takes no trainers and has no buffer.")
    buffer: BufferStatus
    spill: BufferStatus | None = Field(default=None, description="The spill folder, if it has one.")
    writing_through: tuple[ThroughStatus, ...] = ()
    shards: ShardCounts = ShardCounts()
    store: StoreStatus
    transfers: TransferStatus
    queue: tuple[Owed, ...] = Field(
        description="What is buffered and not yet durable. Across nodes, also what is still incomplete."
    )
    at_risk: AtRisk
    attempts: tuple[AttemptStatus, ...]
    runs: tuple[Outlook, ...] = Field(default=(), description="Those with a job here, or one that has lately failed.")
    warnings: tuple[str, ...]
    addresses: tuple[str, ...] = Field(default=(), description="Where it listens for trainers.")
    followers: tuple[FollowerStatus, ...] = Field(default=(), description="Those that use this sidecar.")
