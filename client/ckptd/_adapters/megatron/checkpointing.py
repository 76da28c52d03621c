"""`save` and `load` in place of those of `megatron.core.dist_checkpointing`.

As in Megatron's own format, the state is flat: each tensor and object is under the key that Megatron gives it,
wherever a rank has it in its dict. That is what makes it the same under every split.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import utils
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, merge, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factory_merges, is_main_replica
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess, save_preprocess

from ckptd import Checkpoint, Checkpointer, Save, Sharded, StateMismatch, UnsupportedValue
from ckptd.adapter import Agreed, Connector, IfSaved, Verbatim

# Rank 0's values that are not sharded.
_COMMON = "megatron"
# Ends the key of the saved shape of a tensor that may be loaded with another, such as a padded vocabulary.
_SHAPE = " shape"


def _own_copy(sharded_state_dict: Any) -> Any:
    """Megatron's helpers change the dict that they are given, and the records in it."""
    if not isinstance(sharded_state_dict, dict):
        raise TypeError(f"this needs a sharded state dict, not a {type(sharded_state_dict).__name__}.")
    copied = dict_list_map_outplace(lambda v: copy.copy(v) if isinstance(v, ShardedTensor) else v, sharded_state_dict)
    utils.force_all_tensors_to_non_fp8(copied)
    return copied


def _clear_padding(tree: Any) -> None:
    """The distributed optimizer fills the gaps between parameters with new memory, whose stray bits may spell NaN."""
    is_padding = isinstance(tree, dict) and getattr(tree.get("padding"), "obj", None) is True
    for value in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        if is_padding and isinstance(value, ShardedTensor):
            value.data = torch.zeros_like(value.data)
        _clear_padding(value)


def _by_key(sharded: Any) -> tuple[dict[str, list[Any]], list[Any]]:
    """The tensors' records by key, and the objects'."""
    tensors, objects = defaultdict(list), []
    for record in nested_values(sharded):
        if isinstance(record, ShardedObject):
            objects.append(record)
        else:
            tensors[record.key].append(record)
    return tensors, objects


def _sharded(records: Iterable[Any], shape: tuple[int, ...], dtype: torch.dtype) -> Sharded:
    """Each one's data as a box of the whole tensor, where layers may be stacked, as far as it lies within `shape`."""
    pieces = []
    for record in records:
        data = record.data.detach()[(None,) * record.prepend_axis_num + (...,)]
        data = data[(..., *(slice(max(0, size - at)) for at, size in zip(record.global_offset, shape, strict=True)))]
        pieces += [(record.global_offset, data)] if data.numel() else []
    return Sharded(shape, pieces, dtype=dtype)


def save(
    ckpt: Checkpointer,
    step: int,
    sharded_state_dict: dict[str, Any],
    *,
    content_metadata: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    tags: Iterable[str] = (),
    persist: bool = False,
    aliases: Iterable[str] = (),
    metadata: Mapping[str, Any] | None = None,
) -> Save:
    """Copy what `sharded_state_dict` holds, and return. Every rank calls it, and none waits for another.

    `content_metadata` comes back from `load` under that key. The other arguments are `Checkpointer.save`'s.
    """
    if not isinstance(ckpt, Checkpointer):
        raise TypeError(f"the first argument must be a ckptd.Checkpointer, not a {type(ckpt).__name__}.")
    _clear_padding(copied := _own_copy(sharded_state_dict))
    # The sidecar checks that the pieces fit together, which spares Megatron's own check and its collectives.
    sharded, common = save_preprocess(copied, validate_access_integrity=False)
    tensors, objects = _by_key(sharded)
    state: dict[str, Any] = {}
    for key, records in tensors.items():
        main, shape = [record for record in records if is_main_replica(record.replica_id)], records[0].global_shape
        if any(record.data is None for record in main):
            raise UnsupportedValue(f"{key} has no data. Save the sharded state dict that the model returns.")
        state[key] = _sharded(main, shape, records[0].dtype)
        state |= {key + _SHAPE: Agreed(tuple(shape))} if records[0].allow_shape_mismatch else {}
    state |= {one.unique_key: Agreed(Verbatim(one.data)) for one in objects if is_main_replica(one.replica_id)}
    if not dist.is_initialized() or dist.get_rank() == 0:
        if content_metadata is not None:
            # The same dict tells a model which process group to shard over.
            plain = {key: one for key, one in content_metadata.items() if not isinstance(one, dist.ProcessGroup)}
            common = common | {"content_metadata": plain}
        state[_COMMON] = Verbatim(common)
    return ckpt.save(step, state, metrics=metrics, tags=tags, persist=persist, aliases=aliases, metadata=metadata)


def _saved_shapes(connector: Connector, ref: Any, tensors: dict[str, list[Any]]) -> tuple[Any, dict[str, Any]]:
    state: dict[str, Any] = {_COMMON: IfSaved()}
    state |= {key + _SHAPE: IfSaved() for key, records in tensors.items() if records[0].allow_shape_mismatch}
    found = connector.read(state, ref, quiet=True)
    if found.checkpoint and isinstance(state[_COMMON], IfSaved):
        raise StateMismatch(f"step {found.checkpoint.step} was not saved by ckptd.megatron.save. Use ckpt.restore.")
    saved = {key: state.get(key + _SHAPE) for key in tensors}
    return found, {key: shape if type(shape) is tuple else tensors[key][0].global_shape for key, shape in saved.items()}


def load(
    ckpt: Checkpointer, sharded_state_dict: dict[str, Any], ref: str | int | Checkpoint = "latest"
) -> dict[str, Any] | None:
    """Return the state dict that Megatron's own `load` would, and continue the run from there. Every rank calls it.

    The tensors of `sharded_state_dict` are filled in place. Returns `None` only for `latest` of a new run.
    """
    connector = Connector(ckpt)
    sharded, local, factories = load_preprocess(_own_copy(sharded_state_dict))
    sharded = utils.extract_sharded_base(sharded)[0]
    tensors, objects = _by_key(sharded)
    found, shapes = _saved_shapes(connector, ref, tensors)
    if found.checkpoint is None:
        found.resume()
        return None
    state: dict[str, Any] = dict.fromkeys([_COMMON, *(one.unique_key for one in objects)])
    for key, records in tensors.items():
        for record in records:
            record.init_data("cpu")
        state[key] = _sharded(records, shapes[key], records[0].dtype)
    try:
        found = connector.read(state, ref)
    except StateMismatch as error:
        raise StateMismatch(
            f"{error} Here, leave it out of the sharded state dict instead. Under another split that goes for the "
            'generators\' states, and for a distributed optimizer that was not saved as "fully_reshardable".'
        ) from None
    for key, records in tensors.items():
        for record in records:
            _zero_beyond(record, shapes[key])
    found.resume()
    loaded = dict_list_map_outplace(lambda r: state[r.unique_key] if isinstance(r, ShardedObject) else r.data, sharded)
    result: dict[str, Any] = apply_factory_merges(merge(merge(state[_COMMON], local), loaded), factories)
    return result


def _zero_beyond(record: Any, shape: tuple[int, ...]) -> None:
    """Clear what the checkpoint had no values for."""
    data = record.data.detach()[(None,) * record.prepend_axis_num + (...,)]
    for dim, (at, size) in enumerate(zip(record.global_offset, shape, strict=True)):
        if (kept := max(0, size - at)) < data.shape[dim]:
            data.narrow(dim, kept, data.shape[dim] - kept).zero_()
