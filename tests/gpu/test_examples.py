"""The frameworks' examples on a real GPU, with none of the patches that a CPU needs."""

import importlib.util
import os
import runpy
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ckptd
from support.processes import ROOT, free_port, output_of
from support.states import assert_same

# The same data and first weights in each launch, and kernels that repeat themselves.
_SEEDED = """
import runpy, sys, torch
torch.manual_seed(0)
torch.use_deterministic_algorithms(True, warn_only=True)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
_FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
EXAMPLES = {
    "accelerate": ("accelerate", "accelerate", [], {"ACCELERATE_MIXED_PRECISION": "fp16"}),
    "accelerate-fsdp2": ("accelerate", "accelerate", [], _ONE_RANK | _FSDP),
    "trainer": ("huggingface", "transformers", [], {}),
    "trainer-fsdp2": ("huggingface", "transformers", ["--fsdp"], _ONE_RANK),
    "trainer-zero3": ("huggingface", "deepspeed", ["--zero", "3"], _ONE_RANK),
    "zero2": ("deepspeed", "deepspeed", ["--stage", "2"], _ONE_RANK),
    "zero3": ("deepspeed", "deepspeed", ["--stage", "3"], _ONE_RANK),
    "torchtitan": ("torchtitan", "torchtitan", [], _ONE_RANK),
}


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


@pytest.mark.parametrize("case", EXAMPLES)
def test_an_example_goes_on_exactly_from_the_store_alone(serve, tmp_path, case):
    name, package, flags, variables = EXAMPLES[case]
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    sidecar = serve()
    env = os.environ | variables | {"CKPTD_ADDRESS": sidecar.address, "DS_ACCELERATOR": "cuda"}
    env |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo"}

    def train(folder):
        folder.mkdir()
        command = [sys.executable, "-c", _SEEDED, ROOT / "examples" / f"with_{name}.py", "--steps", "10", *flags]
        said = output_of(*command, cwd=folder, env=env | {"MASTER_PORT": str(free_port())})
        return said, floats(sidecar.client(f"{name}-example", allow_pickle=True).load(10))

    _, unbroken = train(tmp_path / "first")
    sidecar.client(f"{name}-example").rollback(5)
    sidecar.restart(wipe=True)
    said, resumed = train(tmp_path / "second")
    assert "restored step 5" in said
    assert len(unbroken) > 1
    assert_same(resumed, unbroken)


def fit_twice(address, folder):
    import lightning as L

    autoencoder = runpy.run_path(str(ROOT / "examples" / "with_lightning.py"))["Autoencoder"]

    def fit(steps, callback, *plugins):
        torch.manual_seed(steps)
        options = {"callbacks": [callback(folder, save_last=True)], "plugins": list(plugins), "logger": False}
        trainer = L.Trainer(accelerator="cuda", devices=1, precision="16-mixed", max_steps=steps, **options)
        trainer.fit(model := autoencoder(), torch.utils.data.DataLoader(torch.randn(80, 32), 16), ckpt_path="last")
        return model.state_dict(), trainer.optimizers[0].state_dict(), trainer.precision_plugin.state_dict()

    for steps in (10, 20):
        with ckptd.Checkpointer("run", address=address, overlap=True) as ckpt:
            ours = fit(steps, ckptd.lightning.ModelCheckpoint, ckptd.lightning.CheckpointIO(ckpt))
    assert_same(ours, [fit(steps, L.pytorch.callbacks.ModelCheckpoint) for steps in (10, 20)][-1])


def test_lightning_goes_on_as_from_its_own_files(serve, launch, tmp_path):
    """Those are the measure, as even they do not give the unbroken run."""
    job = launch(fit_twice, serve().address, tmp_path / "files", fresh=True)
    assert job.results() and "restored step 10" in job.output
