"""The sidecar's errors. Bad arguments are plain `ValueError`s."""

from typing import Literal

from ckptd_common.hiding import scrub


class ServiceError(Exception):
    # The protocol's Error.kind, and the `error` of a REST reply.
    kind = "unspecified"


class NotFound(ServiceError):
    kind = "not_found"


class Deleted(NotFound):
    """The checkpoint was there when it was looked up, and has been deleted since."""

    kind = "deleted"


class Outdated(NotFound):
    """A checkpoint that the answer rests on was deleted after the run was listed. A new listing will do."""


class Corrupt(ServiceError):
    kind = "corrupt"


class Unreadable(Corrupt):
    """A file of the buffer is there, but reading it fails just now."""


class Unhealthy(ServiceError):
    """The ref names a suspect checkpoint."""

    kind = "unhealthy"


class Unavailable(ServiceError):
    kind = "unavailable"


class NewerFormat(ServiceError):
    kind = "newer_format"


class StoreError(ServiceError):
    """The store did not do what was asked. It never means that an object is missing."""

    kind = "unavailable"

    def __init__(
        self, problem: str, cause: Literal["refused", "unreachable", "busy"], code: str = "", remedy: str = ""
    ) -> None:
        # It reaches trainers and the REST API, and not only the log.
        self.problem, self.remedy = scrub(problem), scrub(remedy)
        super().__init__(f"{self.problem} {self.remedy}".strip())
        # The store's own name for the error, if it gave one.
        self.code = code
        self.cause = cause


class PeerError(ServiceError):
    """Another node's sidecar does not answer, or refuses."""

    kind = "unavailable"


class Timeout(ServiceError):
    kind = "timeout"


class Protected(ServiceError):
    """The checkpoint may not be deleted."""

    kind = "protected"


class BufferFull(ServiceError):
    """The shard can never fit."""

    kind = "buffer_full"


class NoRoom(ServiceError):
    """The shard would fit, but no room came free in time."""

    kind = "no_room"


class SlotGone(ServiceError):
    """The slot is no longer this writer's, who reserves another and fills it again."""

    kind = "slot_gone"


class Fenced(ServiceError):
    kind = "fenced"


class Changed(ServiceError):
    """The run has moved, so a change would no longer do what its caller has agreed to."""

    kind = "changed"


class Unanswered(ServiceError):
    """No job takes a request to save, or the one that was asked has made no checkpoint for it."""

    kind = "unanswered"


class Unauthorized(ServiceError):
    kind = "unauthorized"


class Forbidden(ServiceError):
    kind = "forbidden"


class ReadOnly(ServiceError):
    kind = "read_only"


class Stopping(ServiceError):
    """The sidecar is about to exit. Clients treat it as a dropped connection."""


class InUse(ValueError):
    """Another sidecar holds the buffer or the socket."""
