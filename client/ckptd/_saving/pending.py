"""One save on its way into the sidecar's buffer."""

import torch

from ckptd_common import names
from ckptd_proto.v1 import sidecar_pb2 as pb

from .. import _interrupts
from .._capture import copy, device
from .._capture.capture import Capture
from .._capture.chunks import ChunkReader, contents_of
from .._capture.overlap import Overlap
from .._capture.samples import Samples
from .._models import Checkpoint
from .._transports.base import Transport
from .._transports.destination import Destination
from . import metadata, provenance
from .arguments import Labels
from .checks import Checks
from .tracker import Progress


def _number(metric: float | torch.Tensor) -> float:
    return device.metrics_lane_of(metric.device).read(metric) if isinstance(metric, torch.Tensor) else metric


class PendingSave:
    """Owns a save's slot and its copy until the shard is sealed. It keeps none of the state's tensors.

    One thread uses it at a time: the trainer's calls `copy`, and then hands it to the sender's, which calls `deliver`
    and `release`. A background copy has only the `Destination`, and `deliver` first waits for it to end.
    """

    def __init__(
        self,
        writer: pb.Writer,
        transport: Transport,
        id: str,
        labels: Labels,
        capture: Capture,
        checks: Checks,
        samples: Samples,
    ) -> None:
        self.id = id
        self._writer = writer
        self._labels = labels
        # Only rank 0's are kept.
        self._metrics = labels.metrics if writer.rank == 0 else {}
        self._metrics_ready = copy.mark(copy.lanes(labels.on_devices if self._metrics else []), writer.timeout)
        self._plan, self._tree_size = capture.plan, len(capture.tree)
        self._checks, self._samples, self._job_size = checks, samples, capture.flat.job.size
        label_bytes = names.label_bytes(self._metrics, labels.tags, labels.aliases)
        label_bytes += checks.label_bytes + samples.label_bytes
        self._origin = {names.ORIGIN_KEY: labels.origin._asdict()} if labels.origin else {}
        if writer.rank == 0:
            label_bytes += provenance.LABEL_BYTES + metadata.size_of(labels.metadata) + metadata.size_of(self._origin)
        self.destination = Destination(transport, id, capture.size, label_bytes)
        known = {name: value for name, value in labels.metrics.items() if isinstance(value, float)}
        step, ranks = names.step_of(id), writer.world_size
        self.progress = Progress(
            Checkpoint(
                id,
                step,
                "incomplete",
                labels.tags,
                known,
                ranks,
                capture.size,
                0,
                aliases=tuple(alias for alias in labels.aliases if not names.is_path(alias)),
                paths=tuple(filter(names.is_path, labels.aliases)),
                metadata=labels.metadata,
            ),
            persists=labels.persist or bool(labels.tags),
            large=capture.plan.large if writer.rank == 0 and ranks > 1 else {},
        )

    def copy(self, capture: Capture, overlap: Overlap | None) -> None:
        """Copy the tensors into a slot. Then they may change, on whatever device and stream, unless `overlap` says."""
        self.progress.copying = overlap.start(capture, self.destination, self._samples) if overlap else None
        if self.progress.copying:
            return
        area, timeout = self.destination.area(), self._writer.timeout
        try:
            after = copy.mark(capture.lanes, timeout)
            ends = {**self._samples.copy(capture, after)}
            if area:
                ends |= copy.start(area, *capture.pairs(area), after)
                capture.write_rest(area)
            else:
                with _interrupts.no_other_save():
                    self.destination.send(ChunkReader(capture, after))
            copy.finish(ends)
        except BaseException as error:
            copy.drain(capture.lanes, self.destination, error, timeout)
            raise

    def deliver(self) -> None:
        """Return once the sidecar has sealed the shard."""
        if self.progress.copying:
            self.progress.copying.wait()
        copy.finish(self._metrics_ready)
        request = self._seal_request()
        self._checks.ask(self._plan, request, self._samples.digests())
        self._checks.hear(self.destination.deliver(request))
        self.progress.sealed = True

    def release(self) -> None:
        self._samples.release()
        self.destination.release()

    def _seal_request(self) -> pb.SealRequest:
        contents, labels = contents_of(self._plan.arrangement, self._tree_size), self._labels
        described = {}
        if self._writer.rank == 0:
            job = {metadata.RANKS_KEY: self._job_size} if self._job_size != self._writer.world_size else {}
            described = {**labels.metadata, names.OWN_KEY: provenance.provenance() | job | self._origin}
        return pb.SealRequest(
            writer=self._writer,
            checkpoint=self.id,
            chunks=contents.chunks,
            tree=contents.tree,
            pieces=contents.pieces,
            tags=labels.tags,
            persist=labels.persist,
            aliases=labels.aliases,
            metrics={name: _number(value) for name, value in self._metrics.items()},
            metadata=metadata.spelt(described),
        )
