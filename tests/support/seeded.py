"""Settings under which a property test tries the same cases at every run."""

from hypothesis import settings

SEEDED = settings(derandomize=True, max_examples=300, deadline=None, database=None)
