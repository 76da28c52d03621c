"""Lightning with ckptd. Stop it at any time and start it again.

python examples/with_lightning.py
"""

import argparse

import lightning as L
import torch

import ckptd


class Autoencoder(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.GELU(), torch.nn.Linear(8, 32))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    trainer = L.Trainer(
        max_steps=args.steps,
        devices=args.devices,
        logger=False,
        plugins=[ckptd.lightning.CheckpointIO(ckptd.Checkpointer("lightning-example"))],
        callbacks=[ckptd.lightning.ModelCheckpoint(monitor="loss", save_top_k=2, save_last=True)],
    )
    trainer.fit(Autoencoder(), torch.utils.data.DataLoader(torch.randn(80, 32), batch_size=16), ckpt_path="last")
    print(f"done at step {trainer.global_step}")
