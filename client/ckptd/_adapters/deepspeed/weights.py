"""An engine's weights under the model's own names, so that an export or an evaluator needs no DeepSpeed.

Below ZeRO-3 they are the very tensors of DeepSpeed's own file. So they are stored once, and the ranks share the
copying, which rank 0 would otherwise do alone. Under ZeRO-3 each rank adds its partition of the working weights.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ckptd import Replicated, Sharded
from ckptd.adapter import Agreed, flat_pieces


def are_whole(engine: Any) -> bool:
    """Whether all ranks mean the same tensor by a name, and have its values in memory."""
    offload, has_parts = engine.zero_offload_param(), engine.has_moe_layers or engine.pipeline_parallelism
    is_split = has_parts or engine.mp_world_size > 1 or engine.autotp_size() > 1
    return not (is_split or engine.zero_quantized_nontrainable_weights() or (offload and offload.device == "nvme"))


def _partition(parameter: Any) -> Sharded:
    local = parameter.ds_tensor.detach()
    ranks = dist.get_process_group_ranks(parameter.ds_process_group or dist.group.WORLD)
    pieces = flat_pieces(parameter.ds_shape, ranks.index(dist.get_rank()) * local.numel(), local)
    return Sharded(parameter.ds_shape, pieces, dtype=local.dtype, replica=0 not in ranks)


def shared_out(live: Mapping[str, Any]) -> Agreed:
    """What this rank saves of a state dict that was made with `keep_vars`."""
    leaves: dict[int, Any] = {}
    for value in live.values():
        if hasattr(value, "ds_id"):
            leaves[id(value)] = _partition(value)
        elif isinstance(value, torch.nn.Parameter) and value.requires_grad:
            leaves[id(value)] = Replicated(value.detach())
        elif dist.get_rank() == 0:
            leaves[id(value)] = value
    return Agreed({name: leaves[id(value)] for name, value in live.items() if id(value) in leaves})


def of(engine: Any, key: str, *, frozen: bool = True) -> dict[str, Agreed]:
    """To go before the engine's files in a state. It is empty unless they `are_whole`."""
    if not are_whole(engine):
        return {}
    live = getattr(engine.module, "_orig_mod", engine.module).state_dict(keep_vars=True)
    is_frozen = {name for name, one in live.items() if isinstance(one, torch.nn.Parameter) and not one.requires_grad}
    return {key: shared_out({name: value for name, value in live.items() if frozen or name not in is_frozen})}
