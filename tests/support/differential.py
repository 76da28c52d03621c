"""Does the same with PyTorch's own files and with ckptd, trains on, and compares every bit."""

import io

import torch

from .states import assert_same


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def state_dicts(state):
    return {key: value.state_dict() for key, value in state.items()}


def advance(step, state, steps, seed):
    """Returns what each step did."""
    torch.manual_seed(seed)
    return [through_a_file(step(state)) for _ in range(steps)]


def assert_resumes_like_torch(ckpt, build, step, *, into=None, before=3, after=3, compare=state_dicts):
    """`build` makes a state, and `into` the one to restore if that differs. Returns the one that ckptd restored.

    `step` trains a state once, and returns anything that shows how.
    """
    torch.manual_seed(0)
    saved = build()
    advance(step, saved, before, seed=1)
    file = through_a_file(state_dicts(saved))
    ckpt.save(before, saved)

    def fresh():
        torch.manual_seed(2)
        return (into or build)()

    theirs, ours = fresh(), fresh()
    for key, value in theirs.items():
        value.load_state_dict(file[key])
    assert ckpt.restore(ours).step == before
    assert_same(compare(ours), compare(theirs))
    assert_same(advance(step, ours, after, seed=3), advance(step, theirs, after, seed=3))
    assert_same(compare(ours), compare(theirs))
    return ours


def descend(state, *inputs):
    """One step on a loss that every output feeds. Returns the outputs and the rates."""
    optimizer, outputs = state.get("optimizer"), []

    def closure():
        outputs[:] = [t for t in torch.utils._pytree.tree_leaves(state["model"](*inputs)) if t is not None]
        loss = sum((output.float() - 0.5).square().mean() for output in outputs)
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
        return loss

    loss = optimizer.step(closure) if optimizer else closure()
    if isinstance(schedule := state.get("schedule"), torch.optim.lr_scheduler.ReduceLROnPlateau):
        schedule.step(loss.item())
    elif schedule:
        schedule.step()
    return [output.detach() for output in outputs], optimizer and [group["lr"] for group in optimizer.param_groups]


def vectors(state):
    return descend(state, torch.rand(8, 4))


def with_optimizer(model, optimizer=torch.optim.Adam, **options):
    parameters = list(model.parameters())
    return {"model": model} | ({"optimizer": optimizer(parameters, **{"lr": 0.01} | options)} if parameters else {})
