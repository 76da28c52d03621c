"""Patches that let frameworks shard on CPU ranks."""

import functools
import os

import torch


def fsdp1_gathers():
    """FSDP1's offload makes no copy of what is on the CPU already, and then frees it. Only its own files need this."""
    from torch.distributed.fsdp.api import OptimStateDictConfig, StateDictConfig

    StateDictConfig.offload_to_cpu = OptimStateDictConfig.offload_to_cpu = property(lambda _: False, lambda *_: None)


def accelerate_shards():
    """Accelerate takes FSDP on a CPU for plain DDP, without a word."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    stock = AcceleratorState.__init__

    @functools.wraps(stock)
    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            # FSDP1 takes "cpu:0" for another device.
            self.device = PartialState._shared_state["device"] = torch.device("cpu")
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init
    fsdp1_gathers()


def forget_accelerate():
    """It keeps its settings for the whole process, in a singleton and in variables."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def whole_weights(model):
    """By name, without ckptd. Every rank calls it."""
    import deepspeed
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    from support.states import raw

    model.state_dict()
    with FSDP.summon_full_params(model), deepspeed.zero.GatheredParameters(list(model.parameters())):
        values = {name: getattr(p, "full_tensor", p.detach)() for name, p in model.named_parameters()}
        return {
            name.removeprefix("module."): raw(value.to(torch.float32, copy=True)).hex()
            for name, value in values.items()
        }


def is_sharded(model):
    """Whether this rank has less than the whole of its largest parameter."""
    model.state_dict()
    for parameter in model.parameters():
        if hasattr(parameter, "ds_tensor") and parameter.ds_tensor.numel() < parameter.ds_numel:
            return True
        if isinstance(parameter, torch.distributed.tensor.DTensor) and parameter.to_local().numel() < parameter.numel():
            return True
    flat = [module._handle.flat_param for module in model.modules() if getattr(module, "_handle", None)]
    return any(one.numel() < one._unpadded_unsharded_size.numel() for one in flat)


def lightning_shards():
    """Lightning refuses FSDP and DeepSpeed without a GPU, and names their device by its number."""
    import deepspeed
    from lightning.pytorch import strategies
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    _AcceleratorConnector._check_strategy_and_fallback = lambda _: None
    strategies.DeepSpeedStrategy.setup_environment = strategies.DDPStrategy.setup_environment
    strategies.deepspeed._validate_device_index_selection = lambda _: None
    start = deepspeed.initialize
    deepspeed.initialize = lambda args=None, **kwargs: start(**kwargs)
    stock = FSDP.__init__
    FSDP.__init__ = lambda *args, **kwargs: stock(*args, **kwargs | {"device_id": torch.device("cpu")})
    fsdp1_gathers()
