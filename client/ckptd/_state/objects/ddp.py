"""Which parameters DDP keeps equal on all ranks. Only those may be saved in parts, one from each rank."""

from typing import Any

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
# These give every rank the same gradient. Nothing is known of any other.
_AVERAGING = {
    _HOOKS + name for name in ("default_hooks", "powerSGD_hook", "quantization_hooks", "mixed_precision_hooks")
}


def _averages(hook: Any, state: Any) -> bool:
    # One of these may only wrap the hook of local SGD, whose state it is then given.
    is_local = type(state).__module__ == _HOOKS + "post_localSGD_hook"
    return getattr(hook, "__module__", None) in _AVERAGING and not is_local


def kept_equal(ddp: Any, began_with: frozenset[int] | None = None) -> frozenset[int]:
    """The ids of the parameters whose gradients a DDP module averages.

    `began_with` is what this returned just after the module was wrapped, if the caller was there.
    """
    if not ddp.require_backward_grad_sync or not all(_averages(*entry) for entry in ddp._comm_hooks):
        return frozenset()
    trained = frozenset(id(parameter) for parameter in ddp._module_parameters if parameter.requires_grad)
    if began_with is not None:
        return trained & began_with
    # DDP never takes on a parameter that is unfrozen later. It tells only how many it began with, and not which.
    logged = ddp._get_ddp_logging_data() if getattr(ddp, "logger", None) else {}
    return trained if logged.get("num_parameter_tensors", len(trained)) == len(trained) else frozenset()
