"""What is in a Lightning checkpoint, on its way to a run and back."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ckptd import CkptdError
from ckptd.adapter import Verbatim

from ..._state.restore.state_dicts import is_loaders

# The keys of the tensors.
WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"
# A sharded strategy's checkpoint has what its own files call the weights, and the weights that a hook took out.
SHARDED_KEY, LEFT_OUT_KEY = "ckptd_sharded", "ckptd_left_out"
# The names of the hyperparameters that were saved as their state dicts.
_FLATTENED_KEY = "ckptd_flattened"
# In format 2, a callback's checkpoint has its folder.
FOLDER_KEY = "ckptd_folder"
# In the fit loop's state: its loader's global position, and what each rank adds to a save on request.
PLACE_KEY, REQUESTED_KEY = "ckptd_place", "ckptd_requested"
_OWN_KEYS = (SHARDED_KEY, LEFT_OUT_KEY, _FLATTENED_KEY, FOLDER_KEY)
_ARGUMENT_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


class _Missing:
    """Stands for a hyperparameter that was an object, so that no constructor takes a state dict for it."""

    def __init__(self, name: str) -> None:
        self.about = name

    def __getattr__(self, _: str) -> NoReturn:
        raise CkptdError(
            f"the hyperparameter {self.about!r} is an object, which is saved only with allow_pickle=True. "
            f"Pass it: load_from_checkpoint(path, {self.about}=...)."
        )


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | list | tuple):
        for value in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(value)
    else:
        yield tree


def to_save(values: Mapping[str, Any], allow_pickle: bool) -> dict[str, Any]:
    """`save_hyperparameters` often takes in whole modules. No resume reads those, so they are no reason to refuse."""
    lenient = {} if allow_pickle else {key: values[key] for key in _ARGUMENT_KEYS if key in values}
    state = {key: value if key in lenient else Verbatim(value) for key, value in values.items()}
    flattened = [
        [key, name]
        for key, some in lenient.items()
        for name, value in (some.items() if type(some) is dict else ())
        if any(hasattr(leaf, "state_dict") and not isinstance(leaf, type) for leaf in leaves(value))
    ]
    return state | ({_FLATTENED_KEY: flattened} if flattened else {})


def from_saved(saved: Mapping[str, Any], *, to_construct: bool = False) -> dict[str, Any]:
    loaded = {key: value for key, value in saved.items() if key not in _OWN_KEYS}
    for name in saved.get(LEFT_OUT_KEY, ()) if WEIGHTS in loaded else ():
        loaded[WEIGHTS].pop(name, None)
    for key, name in saved.get(_FLATTENED_KEY, ()) if to_construct else ():
        loaded[key][name] = _Missing(name)
    return loaded


def places_in_data(tree: Any, *, but_global: bool) -> Iterator[Any]:
    """The stateful loaders' states in a checkpoint. An empty one has its loader start from the beginning.

    `but_global` leaves out the one that has a global position.
    """
    if isinstance(tree, dict) and is_loaders(tree):
        yield tree
    elif isinstance(tree, dict) and not (but_global and PLACE_KEY in tree):
        for key, value in tree.items():
            yield from [value] if key == "combined_loader" else places_in_data(value, but_global=but_global)
    elif isinstance(tree, list):
        for value in tree:
            yield from places_in_data(value, but_global=but_global)
