"""What each of a state's tensors is for, which decides whether a NaN or Inf in it is a fault."""

import enum
import re

import torch

from .._state.flat import Flat
from .._state.optimizer import parameters_of
from .addresses import address_of, addresses_of, local_tensors

# Frameworks save state dicts, where only its name tells what a tensor is.
_TRAINED = re.compile(r"(^|[./])(weight|exp_avg|exp_avg_sq|momentum_buffer)($|[./])")
# Some models call their mask so.
_BIAS = re.compile(r"(^|[./])bias$")


class Role(enum.Enum):
    # A parameter that is trained, or an optimizer's state.
    TRAINED = enum.auto()
    # Some models keep their masks as such parameters.
    FROZEN = enum.auto()
    BUFFER = enum.auto()
    UNKNOWN = enum.auto()

    def given(self, path: str) -> "Role":
        if self is not Role.UNKNOWN:
            return self
        return Role.TRAINED if _TRAINED.search(path) else Role.FROZEN if _BIAS.search(path) else self


def roles_of(flat: Flat) -> list[Role]:
    """For each of `flat.tensors`."""
    parts = [part for module in flat.modules for part in module.modules()]
    parameters: list[torch.Tensor] = [p for part in parts for p in part._parameters.values() if p is not None]
    parameters += [p for optimizer in flat.optimizers for p in parameters_of(optimizer)]
    parameters += [tensor for tensor in flat.tensors if type(tensor) is torch.nn.Parameter]
    entries = (entry for optimizer in flat.optimizers for entry in optimizer.state.values() if isinstance(entry, dict))
    states = [value for entry in entries for value in entry.values() if isinstance(value, torch.Tensor)]
    known = {
        Role.BUFFER: [buffer for part in parts for buffer in part._buffers.values() if buffer is not None],
        Role.FROZEN: [p for p in parameters if not p.requires_grad],
        Role.TRAINED: [p for p in parameters if p.requires_grad] + states,
    }
    # One at a time, as a subclass may do anything when asked for its address.
    by_address = {address_of(t): role for role, some in known.items() for t in local_tensors(some)}
    by_address.pop(0, None)
    return [by_address.get(address, Role.UNKNOWN) for address in addresses_of(flat.tensors)]
