"""The main module of a `Job`, and a small stand-in for torchrun that forks its ranks."""

import importlib
import json
import os
import signal
import socket
import sys
import time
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


def _host_store(listener, launcher):
    address = listener.getsockname()
    # In torch 2.6, the libuv store can't take over a socket that already listens.
    _store = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
    )
    while os.getppid() == launcher:
        time.sleep(0.05)
    os._exit(0)


def _all_succeed(ranks):
    """Wait for the processes, given with their ranks, and end all when one fails."""
    failed = False
    while ranks:
        pid, status = os.wait()
        rank, code = ranks.pop(pid), os.waitstatus_to_exitcode(status)
        if code:
            print(f"rank {rank} ended with {signal.Signals(-code).name if code < 0 else code}", flush=True)
            failed = True
            for other in ranks:
                os.kill(other, signal.SIGTERM)
    return not failed


def launch_ranks():
    """Run `main` on WORLD_SIZE ranks. As with torchrun, their store outlives them, and they restart together."""
    size, launcher = os.environ["WORLD_SIZE"], os.getpid()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        if os.fork() == 0:
            _host_store(listener, launcher)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_USE_AGENT_STORE="True")
    for restart in range(1 + int(os.environ["TORCHELASTIC_MAX_RESTARTS"])):
        ranks = {}
        for rank in range(int(size)):
            if (pid := os.fork()) == 0:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), TORCHELASTIC_RESTART_COUNT=str(restart))
                reseed()
                return main()
            ranks[pid] = rank
        if _all_succeed(ranks):
            os._exit(0)
    os._exit(1)


if __name__ == "__main__":
    main()
