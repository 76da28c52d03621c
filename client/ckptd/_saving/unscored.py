"""Says why retention deletes nothing, if the metric of `keep_best` never comes."""

from collections.abc import Container

from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import CkptdError, NotFound
from .._log import log
from .._rpc.connection import BRIEF_SECONDS, Sidecar


class Unscored:
    """Counts the saves that lack the metric, until one has it. Only the user's thread may touch it."""

    def __init__(self, sidecar: Sidecar, run: str, best: pb.Best | None) -> None:
        self._sidecar, self._run, self._best = sidecar, run, best
        self._saves = 0

    def note(self, names: Container[str], *, of_save: bool) -> None:
        if (best := self._best) is None:
            return
        self._saves += of_save
        if best.metric in names:
            self._best = None
        elif self._saves > best.pending:
            self._saves = 0
            self._ask(best)

    def _ask(self, best: pb.Best) -> None:
        """An evaluator in another process may be recording it."""
        request = pb.ResolveRequest(run=self._run, ref="best", best=best, unless_followed=True)
        try:
            reply = self._sidecar.call(lambda stub, options: stub.Resolve(request, **options), BRIEF_SECONDS)
            if not reply.HasField("checkpoint"):
                return
        except NotFound:
            log.warning(
                "keep_best goes by %r, which none of the last %d saves has, and nobody has recorded. "
                "Retention deletes nothing until one has it, so check the name.",
                best.metric,
                best.pending + 1,
            )
        except CkptdError:
            # The store is away, so it is asked again after as many saves.
            return
        self._best = None
