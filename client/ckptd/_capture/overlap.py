"""Decides which tensors only an optimizer's step changes, and so may be left to a background copy."""

import itertools

import torch

from .._log import Once
from .._state.objects import members
from .._state.objects.optimizer import innermost, parameters_of
from .._state.tree.flat import PLAIN_TENSORS, Flat
from .._threads import QueueThread
from .._transports.destination import Destination
from . import copy
from .addresses import address_of, addresses_of, local_tensors
from .background import Background, Split, gate
from .capture import Capture, CopyPlan
from .samples import Samples

# What must be copied at once is set aside in clones, if it is no more than this.
_ASIDE_BYTES = 8 << 20


class Overlap:
    """Decides for each save what may wait, and owns the thread that copies it."""

    def __init__(self, timeout: float, *, speaks: bool) -> None:
        self._timeout = timeout
        self._speaks = speaks
        self._once = Once()
        self._last: tuple[object, Split] | None = None
        self._previous: Background | None = None
        self._thread = QueueThread("copy")
        gate.open()

    def close(self) -> None:
        self._thread.close()
        gate.close()

    def _say(self, reason: str) -> None:
        if self._speaks:
            self._once.say(f"overlap=True, but {reason}")

    def _is_gated(self, optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> bool:
        """Whether its steps are sure to pass the hook that makes them wait for a copy."""
        name = type(optimizer).__name__
        on_device = bool(copy.lanes(parameters[:1]))
        if callable(getattr(innermost(optimizer), "train", None)):
            # As with the schedule-free ones.
            reason = "its train() and eval() may change them too"
        elif any("_fsdp_flattened" in vars(p) or "_is_flat_param" in vars(p) for p in parameters):
            reason = "FSDP1 gives them other memory in each forward pass"
        elif on_device and gate.graphs_came_first:
            reason = "a CUDA graph was made before the first restore, prepare or save, and may hold its step"
        elif (seen := gate.seen.get(id(parameters[0]))) is not None:
            reason = "" if seen else "its step is captured in a CUDA graph"
        elif any(group.get("capturable") for group in optimizer.param_groups):
            reason = "it is capturable, and no step of it has been seen outside a CUDA graph yet"
        else:
            # On a device even an optimizer that is not capturable, such as SGD, may be in a graph.
            hooked = not on_device and getattr(type(optimizer).step, "hooked", False)
            reason = "" if hooked else "no step of it has been seen to run torch's step hooks yet"
        if reason:
            self._say(f"the parameters and state of {name} are copied at once, as {reason}.")
        return not reason

    def _watched(self, flat: Flat) -> list[torch.Tensor]:
        watched: list[torch.Tensor] = []
        if not flat.optimizers:
            self._say("everything is copied at once, as the state has no optimizer to wait for the copy.")
        for optimizer in flat.optimizers:
            if (parameters := parameters_of(optimizer)) and self._is_gated(optimizer, parameters):
                entries = [entry.values() for entry in optimizer.state.values() if isinstance(entry, dict)]
                values = list(itertools.chain.from_iterable(entries))
                is_plain = PLAIN_TENSORS.issuperset(map(type, values))
                watched += parameters
                watched += values if is_plain else [value for value in values if isinstance(value, torch.Tensor)]
        return watched

    def _renormalized(self, flat: Flat) -> set[int]:
        kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
        found = [
            m.weight for root in flat.modules for m in members.modules(root) if isinstance(m, kinds) and m.max_norm
        ]
        if found:
            self._say("embeddings with max_norm are copied at once, as a forward pass rescales them.")
        return set(addresses_of(local_tensors(list(found))))

    def _split(self, plan: CopyPlan, flat: Flat, live: list[torch.Tensor]) -> Split:
        addresses = addresses_of(live)
        # An inference tensor has no version counter.
        excluded = {
            0,
            *self._renormalized(flat),
            *(a for a, t in zip(addresses, live, strict=True) if t.is_inference()),
        }
        sizes = {address: t.nbytes for address, t in zip(addresses, live, strict=True) if address not in excluded}
        waits = [sizes.get(address_of(tensor)) == tensor.nbytes for tensor in flat.tensors]
        aside = sorted({source for source in plan.sources if not waits[source]})
        return Split(
            now=[blob for blob, source in enumerate(plan.sources) if not waits[source]],
            later=[blob for blob, source in enumerate(plan.sources) if waits[source]],
            waits=waits,
            aside=aside if sum(flat.tensors[source].nbytes for source in aside) <= _ASIDE_BYTES else None,
            unwatched=[at for at, address in enumerate(addresses) if address in excluded],
        )

    def _divide(self, capture: Capture) -> tuple[Split, list[torch.Tensor]]:
        """What may wait, and the live tensors behind that."""
        flat, watched = capture.flat, self._watched(capture.flat)
        live = local_tensors(watched)
        given = capture.plan, addresses_of(flat.tensors), addresses_of(live)
        if self._last is None or self._last[0] != given:
            self._last = given, self._split(capture.plan, flat, live)
        for at in reversed(self._last[1].unwatched):
            del watched[at]
        return self._last[1], watched

    def prepare(self, capture: Capture) -> None:
        """Work the split out ahead of the first save. Why it would copy at once may be past by then, so is not said."""
        speaks, self._speaks = self._speaks, False
        try:
            self._divide(capture)
        finally:
            self._speaks = speaks

    def start(self, capture: Capture, destination: Destination, samples: Samples) -> Background | None:
        """Begin a background copy, unless everything must be copied at once."""
        previous, self._previous = self._previous, None
        # If the last save was like this one and found room, this one is unlikely to be refused a slot.
        is_steady = previous is not None and previous.got_its_slot() and previous.plan is capture.plan
        split, watched = self._divide(capture)
        if not split.later:
            return None
        clone = split.aside if is_steady else None
        # Outside memory a shard is sent in order, so no part of it can go ahead.
        if clone is None and destination.area() is None and (clone := split.aside) is None:
            self._say("a save that memory has no room for blocks, as too much of its state may change at any moment.")
            return None
        background = Background(capture, destination, samples, watched, self._timeout)
        background.start(self._thread, capture, split, clone)
        self._previous = background
        return background
