"""The aliases that a framework has removed lately."""

import threading

_REMEMBERED = 256


class ReleasedAliases:
    """Thread-safe. A sidecar keeps them in memory only, so a restarted one is told again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The id of the newest save at the time of each removal, the oldest removal first.
        self._ids: dict[str, str] = {}

    def add(self, alias: str, id: str) -> None:
        with self._lock:
            self._ids.pop(alias, None)
            self._ids[alias] = id
            if len(self._ids) > _REMEMBERED:
                del self._ids[next(iter(self._ids))]

    def recent(self) -> dict[str, str]:
        with self._lock:
            return dict(self._ids)
