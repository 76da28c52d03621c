"""The main module of a `Job`."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

if __name__ == "__main__":
    # Code that must run before ckptd is imported.
    exec(os.environ["JOB_PRELUDE"])
    module, function, results, args = sys.argv[1:]
    rank = os.environ.get("RANK")
    if rank:
        # torchrun's store outlives a restart, and gloo would find the last workers' addresses in it.
        store, _, size = next(dist.rendezvous("env://"))
        # Its restart count is no name for a launch: a node that restarts to follow another doesn't count that.
        launch = dist.PrefixStore(str(store.add(f"launches/{rank}", 1)), store)
        dist.init_process_group("gloo", store=launch, rank=int(rank), world_size=size)
    result = getattr(importlib.import_module(module), function)(*json.loads(args))
    Path(results, f"{rank or 0}.json").write_text(json.dumps(result))
    if rank:
        dist.barrier()
        dist.destroy_process_group()
