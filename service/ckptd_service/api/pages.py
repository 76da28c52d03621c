"""REST's paging and filters. A page is a JSON array, and its `Link` header leads to the next."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ckptd_common import limits, names

from ..core import trees
from ..core.models import Attempt, Checkpoint, Key, PastJob, Status
from ..errors import Corrupt
from ..repository import jobs
from ..repository.history import History
from ..stores.parallel import each

MAX_PAGE = 1000

Step = Annotated[int, Field(ge=0, le=limits.MAX_STEP)]


class Page(NamedTuple):
    # The `after` of the next page, if there is one.
    next: str | None
    total: int | None = None


class _Query(BaseModel):
    # A mistyped filter must not pass for one that matches everything.
    model_config = ConfigDict(extra="forbid")


class RunQuery(_Query):
    limit: int = Field(default=100, ge=1, le=MAX_PAGE)
    after: str = Field(default="", description="Only names that sort after this.")
    q: str = Field(default="", description="Only names that contain this, in any case.")

    def wants(self, name: str) -> bool:
        return name > self.after and self.q.casefold() in name.casefold()


class IdQuery(_Query):
    limit: int = Field(default=MAX_PAGE, ge=1, le=MAX_PAGE)
    order: Literal["asc", "desc"] = Field(default="asc", description="`asc` is oldest first.")
    after: str = Field(default="", description="Only those that come after this id, in that order.")

    def cut(self, ids: Sequence[str]) -> tuple[list[str], Page]:
        if self.after and not (names.is_attempt_id(self.after) or names.is_checkpoint_id(self.after)):
            raise ValueError(f"after: {self.after[:40]!r} is not an id. For steps, use min_step and max_step.")
        backwards = self.order == "desc"
        rest = [id for id in ids if not self.after or (id < self.after if backwards else id > self.after)]
        chosen = sorted(rest, reverse=backwards)[: self.limit]
        return chosen, Page(chosen[-1] if len(rest) > len(chosen) else None, len(ids))


class CheckpointQuery(IdQuery):
    status: list[Status] = Field(default=[], description="May repeat.")
    min_step: Step = 0
    max_step: Step = limits.MAX_STEP
    tagged: bool | None = None
    abandoned: bool | None = None


class KeyQuery(_Query):
    limit: int = Field(default=MAX_PAGE, ge=1, le=100 * MAX_PAGE)
    after: int = Field(default=0, ge=0, description="Leave out so many of the first.")
    key: str = Field(default="", description="Only what is at or below this path, such as `optimizer/state`.")
    q: str = Field(default="", description="Only paths that contain this, in any case.")
    rank: int | None = Field(default=None, ge=0, description="Only what this rank has, which is quicker to find.")

    def cut(self, keys: list[Key]) -> tuple[list[Key], Page]:
        keys = [key for key in trees.below(keys, self.key) if self.q.casefold() in key.path.casefold()]
        end = self.after + self.limit
        return keys[self.after : end], Page(str(end) if end < len(keys) else None, len(keys))


def past_jobs(history: History, query: IdQuery) -> tuple[list[PastJob], Page]:
    """In the order of their starts, which is not always that of their ids."""
    ordered = jobs.of(history.require()).all[:: -1 if query.order == "desc" else 1]
    ids = ["", *(job.id for job in ordered)]
    if query.after not in ids:
        raise ValueError(f"after: {query.after[:40]!r} is not the id of one of the run's jobs.")
    rest = ordered[ids.index(query.after) :]
    chosen = rest[: query.limit]
    return list(chosen), Page(chosen[-1].id if rest[query.limit :] else None, len(ordered))


def checkpoints(history: History, query: CheckpointQuery) -> tuple[list[Checkpoint], Page]:
    """It filters by the listing alone, so that only one page's records are read."""
    ids, tagged = list(history.require().known), set(history.tags.values())
    if (query.min_step, query.max_step) != (0, limits.MAX_STEP):
        ids = [id for id in ids if query.min_step <= names.step_of(id) <= query.max_step]
    if query.status:
        ids = [id for id in ids if history.status(id) in query.status]
    if query.tagged is not None:
        ids = [id for id in ids if (id in tagged) == query.tagged]
    if query.abandoned is not None:
        ids = [id for id in ids if history.is_abandoned(id) == query.abandoned]
    chosen, page = query.cut(ids)
    return sorted(history.checkpoints(chosen), key=lambda found: found.id, reverse=query.order == "desc"), page


def describe_attempts(history: History, ids: Sequence[str]) -> list[Attempt]:
    """One whose record is damaged is left out."""

    def describe(id: str) -> Attempt | None:
        try:
            record = history.attempt(id)
        except Corrupt:
            return None
        return Attempt(id=id, parent=record.parent, world_size=record.world_size, rollback=names.is_rollback(id))

    return list(filter(None, each(describe, ids)))


def attempts(history: History, query: IdQuery) -> tuple[list[Attempt], Page]:
    chosen, page = query.cut(list(history.require().attempts))
    return describe_attempts(history, chosen), page
