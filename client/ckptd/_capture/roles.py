"""What each of a state's tensors is for, which decides whether a NaN or Inf in it is a fault."""

import enum
import re

import torch

from .._state.objects import members
from .._state.objects.optimizer import parameters_of
from .._state.tree.flat import Flat
from .._state.tree.paths import Path, show
from .addresses import address_of, addresses_of, local_tensors

# Frameworks save state dicts, where only its name tells what a tensor is.
_MOMENT = re.compile(r"(^|[./])(exp_avg|exp_avg_sq|momentum_buffer)($|[./])")
# DeepSpeed's master weights.
_MASTER = re.compile(r"/(fp32_flat_groups|single_partition_of_fp32_groups|fp32_groups|fp32_groups_flat)(/|$)")
# An entry of any optimizer's state dict.
_BY_POSITION = re.compile(r"(^|/)state/\d+/")
_WEIGHT = re.compile(r"(^|[./])weight($|[./])")


class Role(enum.Enum):
    """The values are the protocol's. The sidecar knows what each may have."""

    # One that is trained.
    PARAMETER = "parameter"
    OPTIMIZER = "optimizer"
    # The model computes with it, and it is not known to be trained.
    BUFFER = "buffer"
    # Data, tables and statistics that the script keeps beside its model.
    OTHER = "other"

    @property
    def is_trained(self) -> bool:
        return self in (Role.PARAMETER, Role.OPTIMIZER)


def _by_address(flat: Flat) -> dict[int, Role]:
    """The roles that live modules and optimizers give their tensors."""
    parameters = [p for module in flat.modules for p in members.parameters(module)]
    parameters += [p for optimizer in flat.optimizers for p in parameters_of(optimizer)]
    parameters += [t for t in flat.tensors if type(t) is torch.nn.Parameter or (t.requires_grad and t.is_leaf)]
    entries = (entry for optimizer in flat.optimizers for entry in optimizer.state.values() if isinstance(entry, dict))
    states = [value for entry in entries for value in entry.values() if isinstance(value, torch.Tensor)]
    buffers = [buffer for module in flat.modules for buffer in members.buffers(module)]
    known = {
        # An optimizer's lone number may be a least loss so far, which starts as Inf.
        Role.BUFFER: buffers + [p for p in parameters if not p.requires_grad] + [s for s in states if not s.dim()],
        Role.OPTIMIZER: [state for state in states if state.dim()],
        Role.PARAMETER: [p for p in parameters if p.requires_grad],
        # bitsandbytes may pack 4-bit weights into a floating tensor, where some of them read as NaN.
        Role.OTHER: [p.data for p in parameters if vars(p).get("quant_state") is not None],
    }
    # One at a time, as a subclass may do anything when asked for its address.
    by_address = {address_of(t): role for role, some in known.items() for t in local_tensors(some)}
    by_address.pop(0, None)
    return by_address


def _guess(path: Path, *, may_be_model: bool, is_in_module: bool) -> Role:
    name = show(path)
    if _MOMENT.search(name):
        return Role.OPTIMIZER
    if _MASTER.search(name) or ((may_be_model or is_in_module) and _WEIGHT.search(name)):
        return Role.PARAMETER
    return Role.BUFFER if may_be_model or _BY_POSITION.search(name) else Role.OTHER


def roles_of(flat: Flat) -> list[Role | None]:
    """For each of `flat.tensors`. It is `None` for one that needs no check."""
    by_address = _by_address(flat)
    roles = [by_address.get(address) for address in addresses_of(flat.tensors)]
    sharded = {place for _, _, place, _, is_sharded, *_ in flat.table if is_sharded}
    places = {own.source: (own.path, own.shape, False) for own in flat.own}
    for shared in flat.shared:
        sources = [part.source for part in shared.parts] + [copy.source for copy in shared.copies]
        places |= dict.fromkeys(sources, (shared.path, shared.shape, shared.key in sharded))
    # A lone number is a metric, such as a gradient's norm, which is Inf at each step that a GradScaler skips.
    unknown = {source: (path, is_sharded) for source, (path, shape, is_sharded) in places.items() if shape}
    unknown = {source: place for source, place in unknown.items() if roles[source] is None}
    # Without a live model, the weights are in the dicts that have that name in them, or else anywhere.
    has_model = any(p.requires_grad for module in flat.modules for p in members.parameters(module))
    state_dicts = {path[:-1] for path, _ in unknown.values() if _WEIGHT.search(show(path))}
    for source, (path, is_sharded) in unknown.items():
        may_be_model = is_sharded or (not has_model and (path[:-1] in state_dicts or not state_dicts))
        is_in_module = any(path[:depth] in flat.module_paths for depth in range(len(path)))
        roles[source] = _guess(path, may_be_model=may_be_model, is_in_module=is_in_module)
    return roles
