"""The tasks that a node has for as long as it leads an attempt."""

import dataclasses
import functools

from ...core.attempt.leading import Leading
from ...core.events import Merge
from ...repository import layouts
from .chores import Chore, Scope
from .committer import Committer
from .links import LinkToMember
from .pruner import Pruner


class LeaderTasks:
    def __init__(self, scope: Scope, leading: Leading) -> None:
        self.leading = leading
        self.scope = scope = dataclasses.replace(scope, chores=[])
        self.pruner = Pruner(scope, leading)
        self._links: dict[str, LinkToMember] = {}
        Committer(scope, leading)
        Chore(scope, "merging layouts", lambda: leading.leader.merge, self._merge)

    def announce(self) -> None:
        """Keep a call open to each member and to no other node, and have each sent its view."""
        wanted = self.leading.members.links
        for node in [node for node, link in self._links.items() if link.status is not wanted.get(node)]:
            self._links.pop(node).close()
        for node, status in wanted.items():
            if node not in self._links:
                self._links[node] = LinkToMember(self.scope, self.leading.term, status)
            self._links[node].news.set()

    def stop(self) -> None:
        self.scope.stop()
        for link in self._links.values():
            link.close()

    async def _merge(self, merge: Merge) -> None:
        merged = await self.scope.context.pools.cpu.run(functools.partial(merge.work_out, layouts.merge))
        self.scope.attempt.tell_leader(merged)
