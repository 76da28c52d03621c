"""Whether the sidecar's flushes reach the store, and when that is bad enough to raise."""

import time

# With the sidecar's pauses, about four seconds: long enough for credentials to be renewed.
_REFUSALS_BEFORE_RAISING = 5


class StoreHealth:
    """The tracker's lock guards it."""

    def __init__(self) -> None:
        # Why flushes fail just now.
        self.error = ""
        self._refusals = 0
        self._failing_since = self._last_refused = 0.0
        self._raised = False

    def hear(self, error: str, refusals: int) -> bool:
        """Take in the sidecar's news, and return whether the store has just begun to fail."""
        changed = bool(error) != bool(self.error)
        if changed:
            self._failing_since, self._raised = time.monotonic(), False
        if refusals > self._refusals:
            self._last_refused = time.monotonic()
        self.error, self._refusals = error, refusals
        return changed and bool(error)

    @property
    def refuses(self) -> bool:
        """Whether it keeps refusing, which waiting is unlikely to mend."""
        return self._refusals >= _REFUSALS_BEFORE_RAISING

    def has_refused_since(self, moment: float) -> bool:
        # A refusal that was already on its way says nothing of what the user may have just put right.
        return self.refuses and self._last_refused > moment + 1

    def take_lasting_error(self, patience: float) -> str | None:
        """The error, once for each spell of failures, if it is a refusal or has lasted `patience` seconds."""
        if self._raised or not self.error or not (self.refuses or time.monotonic() - self._failing_since > patience):
            return None
        self._raised = True
        return self.error
