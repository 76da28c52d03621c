"""The reports that Ray may not have heard of yet. They wait in its storage, so that a restart can make them again."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from pyarrow import fs
from ray.air._internal.json import SafeFallbackEncoder


class Unheard:
    """One file of metrics for each checkpoint, named by its id."""

    def __init__(self, filesystem: Any, folder: str) -> None:
        self._filesystem, self._folder = filesystem, folder

    def add(self, id: str, metrics: Mapping[str, Any]) -> None:
        data = json.dumps(metrics, cls=SafeFallbackEncoder, skipkeys=True).encode()
        self._filesystem.create_dir(self._folder)
        with self._filesystem.open_output_stream(f"{self._folder}/{id}") as file:
            file.write(data)

    def _ids(self) -> list[str]:
        entries = self._filesystem.get_file_info(fs.FileSelector(self._folder, allow_not_found=True))
        return sorted(entry.base_name for entry in entries)

    def forget_up_to(self, last: str) -> None:
        """Ray hears of them in order."""
        for id in self._ids():
            if id <= last:
                self._filesystem.delete_file(f"{self._folder}/{id}")

    def read(self) -> dict[str, dict[str, Any]]:
        """The metrics by id, oldest first."""
        found = {}
        for id in self._ids():
            # A kill may have cut the file short.
            with contextlib.suppress(ValueError), self._filesystem.open_input_stream(f"{self._folder}/{id}") as file:
                found[id] = json.loads(file.read())
        return found
