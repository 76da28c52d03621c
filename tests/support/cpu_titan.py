"""Importing this lets TorchTitan's real trainer run on CPU ranks. Nothing here touches its checkpoints.

As a script, it runs the script that its arguments name.
"""

import functools
import runpy
import sys
import time
import types
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


class _Device(types.ModuleType):
    """`torch.cpu`, with the memory statistics of a GPU."""

    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu",
            "get_device_properties": types.SimpleNamespace(total_memory=1 << 30),
            "memory_stats": {},
            "reset_peak_memory_stats": None,
            "empty_cache": None,
            "device_count": 64,
        }
        return (lambda *_: answers[name]) if name in answers else getattr(torch.cpu, name)


utils.device_type, utils.device_module = "cpu", _Device("cpu")
utils.get_local_device = lambda: torch.device("cpu")

# Its kernels for experts want triton at import, and torch must not see that stand-in.
sys.modules |= dict.fromkeys(("triton", "triton.language"), mock.MagicMock())
import torchtitan.models.llama3.config_registry  # noqa: E402
import torchtitan.trainer  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models.common import attention, decoder  # noqa: E402

del sys.modules["triton"], sys.modules["triton.language"]


@functools.wraps(attention.FlexAttention.forward)
def _attend(self, q, k, v, *, scale=None, enable_gqa=False, **_):
    """FlexAttention has no backward pass on a CPU."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa
    )
    return attended.transpose(1, 2)


attention.FlexAttention.forward = _attend
decoder.Decoder.get_attention_masks = lambda *_, **__: None
distributed.set_pg_timeouts = lambda *_, **__: None
# gloo has no weighted sum.
_divide = FSDPModule.set_gradient_divide_factor
FSDPModule.set_gradient_divide_factor = lambda self, factor: (
    _divide(self, factor),
    self.set_force_sum_reduction_for_comms(True),
)
# Rank 0 would sleep at the end.
torchtitan.trainer.time = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
