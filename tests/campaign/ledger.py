"""What the ranks have saved and been told, and so the oldest checkpoint that a restore may give."""

import json
import time

STAGES = ("buffered", "replicated", "durable")
# A position is a launch and a step.
NOTHING = (0, 0)


class Ledger:
    def __init__(self, journal, replicas):
        journal.touch()
        self._journal, self._read = journal, 0
        self._replicas = replicas
        self._digests = {}
        self._floors = dict.fromkeys(STAGES, NOTHING)
        self._last_loss = 0.0
        self.events = []

    def follow(self):
        with open(self._journal, "rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        for event in map(json.loads, lines):
            self.events.append(event)
            kind = event["event"]
            if kind == "saving":
                self._digests[event["launch"], event["step"], event["rank"]] = event["digest"]
            # A report may be on its way while the buffer that it speaks of is lost.
            elif kind == "durable" or (kind in STAGES and event["began"] > self._last_loss):
                self._floors[kind] = max(self._floors[kind], (event["launch"], event["step"]))
        return self

    def of(self, kind, launch):
        return [event for event in self.follow().events if (event["event"], event["launch"]) == (kind, launch)]

    def lose_buffers(self, count):
        """Call it once they are gone. A copy on another node outlasts one loss, and is not made again at once."""
        floors = self.follow()._floors
        survives = floors["replicated"] if count <= self._replicas else NOTHING
        floors["buffered"], floors["replicated"] = max(survives, floors["durable"]), floors["durable"]
        self._last_loss = time.monotonic()

    def check(self, launch):
        """Raises unless every rank restored the same checkpoint, bit for bit, and one that is new enough."""
        restored = self.of("restored", launch)
        (position,) = {tuple(event["position"] or NOTHING) for event in restored}
        floor = self._floor_before_launch
        assert position >= floor, f"launch {launch} restored {position}, though {floor} was promised"
        for event in restored if position != NOTHING else ():
            assert event["digest"] == self._digests[(*position, event["rank"])], f"{position} has changed: {event}"
        return position

    def note_launch(self):
        """Call it while no rank is running."""
        self._floor_before_launch = max(self.follow()._floors.values())

    @property
    def durable(self):
        return self.follow()._floors["durable"]
