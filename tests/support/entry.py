"""The main module of a `Job`, and a small stand-in for torchrun that forks its ranks."""

import importlib
import json
import os
import signal
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from support.forkserver import reseed


def main():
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


def launch_ranks():
    """Run `main` on WORLD_SIZE ranks. As torchrun does, it hosts their store and ends all when one fails."""
    size = os.environ["WORLD_SIZE"]
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_USE_AGENT_STORE="True")
    ranks = {}
    for rank in range(int(size)):
        if (pid := os.fork()) == 0:
            listener.close()
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            reseed()
            return main()
        ranks[pid] = rank
    # After the forks, as it starts a thread.
    _store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    failed = False
    while ranks:
        pid, status = os.wait()
        rank, code = ranks.pop(pid), os.waitstatus_to_exitcode(status)
        if code:
            print(f"rank {rank} ended with {signal.Signals(-code).name if code < 0 else code}", flush=True)
            failed = True
            for other in ranks:
                os.kill(other, signal.SIGTERM)
    os._exit(failed)


if __name__ == "__main__":
    main()
