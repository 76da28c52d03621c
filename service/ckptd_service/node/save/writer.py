"""Who is making a call."""

from dataclasses import dataclass

from ..attempt.runner import AttemptRunner


@dataclass(frozen=True)
class Writer:
    """One client, as one rank of one attempt."""

    attempt: AttemptRunner
    rank: int
    client: str
    # Where it would like new slots to lie.
    numa_node: int | None = None

    @property
    def owner(self) -> tuple[str, int]:
        """How the buffer knows the slots that it has used."""
        return self.attempt.run, self.rank
