"""Lists a store's runs."""

import contextlib
import os

from ckptd_proto.v1 import sidecar_pb2 as pb

from ._checkpointer import Checkpointer, session_of
from ._interrupts import deferring
from ._models import Run, from_message
from ._settings import Best


def _run(message: pb.Run) -> Run:
    latest, best = (from_message(one) if one.id else None for one in (message.latest, message.best))
    return Run(
        name=message.name,
        state=message.state,
        checkpoint_count=message.checkpoint_count,
        latest=latest,
        best=best,
        metric=message.metric or None,
        best_score=best.metrics.get(message.metric) if best else None,
        latest_score=message.latest_score if best else None,
        origin=latest.origin if latest else None,
        problem=message.problem or None,
    )


@deferring
def runs(store: str | os.PathLike[str] | None = None, *, metric: Best | str | None = None) -> list[Run]:
    """Describe the runs of a store, by name. Any process may call it, alone.

    `store` is as for a Checkpointer. `metric` is what to score them by, written as `keep_best` is. By default each run
    goes by its own `keep_best`.
    """
    # Only its connection is used, so the name is no run's.
    with contextlib.closing(Checkpointer("runs", store=store, keep_best=metric, process_group="local")) as ckpt:
        session = session_of(ckpt)
        request = pb.RunsRequest(best=session.settings.best)
        return session.run.sidecar.call(lambda stub, options: list(map(_run, stub.Runs(request, **options))))
