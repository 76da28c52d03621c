"""The client's errors, and their names in the protocol."""

from ckptd_common.hiding import scrub


class CkptdError(Exception):
    """The base of ckptd's errors. Bad arguments raise `ValueError` or `TypeError` instead."""


class NotFound(CkptdError):
    """The ref or key names nothing."""


class Corrupt(CkptdError):
    """Stored bytes are damaged or missing, and there is no sound copy."""


class Unhealthy(Corrupt):
    """The checkpoint is suspect, and was not asked for by its step or id."""


class Unavailable(CkptdError):
    """The sidecar or the store can't be reached, or refuses."""


class BufferFull(CkptdError):
    """The sidecar's buffer has no room for the shard."""


class Timeout(CkptdError):
    """A rank or the store did not do its part in time."""


class StateMismatch(CkptdError):
    """The state does not fit the checkpoint, or the ranks' states don't fit each other."""

    # If the cause is another number of ranks: the key path that a restore must skip.
    to_skip = ""


def of_other_ranks(where: str, message: str) -> StateMismatch:
    error = StateMismatch(message)
    error.to_skip = where
    return error


class UnsupportedValue(CkptdError):
    """The state holds something that could not be loaded again."""


class RunExists(CkptdError):
    """A first save would bury the checkpoints of a run that was not restored."""


class Fenced(CkptdError):
    """A newer attempt has taken the run over."""


class Protected(CkptdError, ValueError):
    """The checkpoint is the latest, is tagged or is in use, so it was not deleted."""


class NoRoom(BufferFull, Timeout):
    """A wait for room in the buffer ran out, which callers may think of as either."""


class Stuck(Timeout):
    """A device has not got through its work in time."""


class Deleted(NotFound):
    """The checkpoint went after its ref was resolved."""


class Superseded(NotFound):
    """Under `persist_every`, a newer save took this one's place."""


class SlotGone(CkptdError):
    """The sidecar no longer has the slot. The transports deal with this."""


_BY_KIND: dict[str, type[Exception]] = {
    "invalid": ValueError,
    "not_found": NotFound,
    "deleted": Deleted,
    "superseded": Superseded,
    "protected": Protected,
    "corrupt": Corrupt,
    "unhealthy": Unhealthy,
    "unavailable": Unavailable,
    "no_room": NoRoom,
    "buffer_full": BufferFull,
    "timeout": Timeout,
    "state_mismatch": StateMismatch,
    "fenced": Fenced,
    "slot_gone": SlotGone,
    "unauthorized": Unavailable,
    # These pass only between ranks.
    "unsupported_value": UnsupportedValue,
    "": CkptdError,
}


def from_wire(kind: str, message: str) -> Exception:
    return _BY_KIND.get(kind, CkptdError)(message)


def to_wire(error: BaseException) -> tuple[str, str]:
    """Return an error's kind and message, for another rank. That may lack the variables to mask secrets by."""
    kind, message = next((kind for kind, its in _BY_KIND.items() if its is type(error)), None), scrub(str(error))
    return ("", f"{type(error).__name__}: {message}") if kind is None else (kind, message)
