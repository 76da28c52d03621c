"""Ray Train and Tune with ckptd. Kill a worker at any time: Ray starts another, which goes on from memory.

python examples/with_ray.py          # two workers train one model
python examples/with_ray.py --tune   # three trials try three learning rates
"""

import argparse
import os

import ray.train.torch
import ray.tune
import torch

import ckptd
import ckptd.ray

# Ray runs each worker in a temporary folder, so these need whole paths.
STORE, RESULTS = os.path.abspath("checkpoints"), os.path.abspath("ray_results")


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))


def train_epoch(model, optimizer):
    for _ in range(20):
        points = torch.randn(32, 16, device=next(model.parameters()).device)
        loss = torch.nn.functional.mse_loss(model(points), points.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def train(run, model, config):
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    state = {"model": model, "optimizer": optimizer, "rng": ckptd.RNG()}
    with ckptd.Checkpointer(run, store=STORE) as ckpt:
        found = ckptd.ray.restore(ckpt, state)
        for epoch in range(found.step + 1 if found else 1, config["epochs"] + 1):
            loss = train_epoch(model, optimizer)
            ckptd.ray.report(ckpt.save(epoch, state), {"loss": loss, "epoch": epoch})


def worker(config):
    context, model = ray.train.get_context(), ray.train.torch.prepare_model(new_model())
    torch.manual_seed(1 + context.get_world_rank())
    train(context.get_experiment_name(), model, config)


def trial(config):
    train(f"sweep-{ray.tune.get_context().get_trial_id()}", new_model(), config)


def fit(epochs, worker=worker):
    trainer = ray.train.torch.TorchTrainer(
        worker,
        train_loop_config={"lr": 0.01, "epochs": epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            name="ray-example",
            storage_path=RESULTS,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    )
    return trainer.fit()


def tune(epochs, trial=trial):
    tuner = ray.tune.Tuner(
        trial,
        param_space={"lr": ray.tune.grid_search([0.0001, 0.01, 0.001]), "epochs": epochs},
        tune_config=ray.tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, max_concurrent_trials=1),
        run_config=ray.tune.RunConfig(
            storage_path=RESULTS,
            checkpoint_config=ray.tune.CheckpointConfig(num_to_keep=2),
            failure_config=ray.tune.FailureConfig(max_failures=3),
        ),
    )
    return tuner.fit().get_best_result()


def open_model(result):
    model = new_model()
    best = ckptd.ray.pointer(result.checkpoint)
    with ckptd.Checkpointer(best.run, store=best.store) as ckpt:
        ckpt.read({"model": model}, best.id)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    result = (tune if args.tune else fit)(args.epochs)
    print(f"loss {result.metrics['loss']:.4f}, from {ckptd.ray.pointer(result.checkpoint)}: {open_model(result)}")
