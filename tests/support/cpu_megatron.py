"""Importing this lets Megatron-Core train on CPU ranks. It answers for CUDA, and for the Adam of Apex.

As a script, it runs the script that its arguments name.
"""

import contextlib
import functools
import runpy
import sys
import warnings

import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401
    from megatron.core import tensor_parallel
    from megatron.core.optimizer import DistributedOptimizer


def _on_cpu(make):
    @functools.wraps(make)
    def made(*args, **kwargs):
        return make(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return made


def _type(self, *args, _stock=torch.Tensor.type, **kwargs):
    """Its optimizers tell a dtype by this name."""
    return _stock(self, *args, **kwargs) if args or kwargs else _stock(self).replace("torch.", "torch.cuda.")


def _state_dict(self, _stock=DistributedOptimizer.state_dict):
    """With torch's Adam it fails before the first step."""
    for parameter in (parameter for group in self.optimizer.param_groups for parameter in group["params"]):
        zeros = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
        self.optimizer.state.setdefault(parameter, zeros | {"step": torch.tensor(0.0)})
    return _stock(self)


def _moments(self, parameter, _stock=DistributedOptimizer._get_main_param_and_optimizer_states):
    """It takes all of a parameter's state to go by element, and torch's Adam has a counter there."""
    return {name: tensor for name, tensor in _stock(self, parameter).items() if name != "step"}


def _load_state_dict(self, state, _stock=DistributedOptimizer.load_state_dict):
    """With torch's Adam it gives all parameters one counter, which each of them would then count up."""
    _stock(self, state)
    for entry in self.optimizer.state.values():
        entry["step"] = entry["step"].clone()


def _set_moments(self, parameter, saved):
    for name, tensor in _moments(self, parameter).items():
        tensor.detach().copy_(saved[name])


DistributedOptimizer._get_main_param_and_optimizer_states = _moments
DistributedOptimizer._set_main_param_and_optimizer_states = _set_moments
DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict = _state_dict, _load_state_dict
for name in ("tensor", "zeros", "ones", "empty", "arange"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))
torch.Tensor.type, torch.Tensor.cuda = _type, lambda self, *_, **__: self
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = torch.cuda.set_device = lambda *_: None
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
tensor_parallel.model_parallel_cuda_manual_seed = lambda *_: None

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
