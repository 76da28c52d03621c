"""Those who share a node with the job: other jobs, an evaluator and a dashboard. Each notes what it finds wrong."""

import contextlib
import itertools
import json
import logging
import random
import threading
import time

import httpx
import torch

import ckptd
from support.states import weights

from .trainer import weights_digest

# The larger two start a transfer worker, and the largest does not fit in the buffer beside the job.
_MEGABYTES = [1, 1, 34, 42]


def _neighbour(address, memory):
    """A short job. Its steps go on from launch to launch, so that no two checkpoints are alike."""
    with ckptd.Checkpointer("neighbour", address=address, keep_last=1, timeout=20) as ckpt:
        state = {}
        found = ckpt.restore(state, rest=True)
        assert (found.step if found else 0) >= memory["durable"], f"step {memory['durable']} was durable"
        assert not found or torch.equal(state["w"], weights(found.step, found.metadata["megabytes"])["w"])
        step, megabytes = next(memory["steps"]), random.Random(memory["durable"]).choice(_MEGABYTES)
        ckpt.save(step, weights(step, megabytes), metadata={"megabytes": megabytes}).wait()
        memory["durable"] = step
    time.sleep(1)
    return "saves by a neighbour"


def _evaluator(address, memory):
    with ckptd.Checkpointer("run", address=address, timeout=20) as ckpt:
        for found in itertools.islice(ckpt.follow(newest_only=True, timeout=5), 3):
            assert weights_digest(dict(ckpt.tensors(found))) == found.metadata["weights"], f"{found.id} has changed"
            ckpt.record(found, {"score": found.step})
            memory["note"]("checkpoints read by an evaluator")
            time.sleep(0.5)


def keep_company(_, addresses, journal):
    logging.disable(logging.ERROR)

    def note(what, **fields):
        with open(journal, "a") as file:
            file.write(json.dumps({"what": what} | fields) + "\n")

    def repeat(work, address):
        memory = {"durable": 0, "steps": itertools.count(1), "note": note}
        while True:
            try:
                if done := work(address, memory):
                    note(done)
            except Exception as error:
                # The faults make calls fail, but none damages anything.
                if isinstance(error, ckptd.Corrupt) or not isinstance(error, ckptd.CkptdError):
                    note("wrong", error=f"{work.__name__}: {error!r}")
                time.sleep(0.5)

    for work, address in zip((_neighbour, _evaluator), addresses, strict=True):
        threading.Thread(target=repeat, args=(work, address), daemon=True).start()


@contextlib.contextmanager
def watching(nodes):
    """Asks each node what its page would. An unexpected error leaves a traceback in that node's log."""
    stopped = threading.Event()

    def watch():
        for node, path in itertools.cycle(itertools.product(nodes, ["/dashboard/runs/run", "/dashboard/runs"])):
            if stopped.wait(0.5):
                return
            with contextlib.suppress(httpx.TransportError):
                node.request("GET", path, timeout=2)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
