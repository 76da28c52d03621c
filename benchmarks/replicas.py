"""The CPU time that two sidecars spend on each other's copies, beside that of bare TCP."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash

import ckptd
from ckptd_common import memory_file

from . import harness, serving

FLOOR = "bare TCP"
BLOCK = 512 << 10


def _bare(slot: int, size: int) -> float:
    """Both ends' CPU time: sendfile at one, and at the other recv_into memory that is in the cache, and a checksum."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender, receiver = socket.create_connection(listener.getsockname()), listener.accept()[0]

    def send() -> None:
        with sender, open(slot, "rb", closefd=False) as file:
            sender.sendfile(file, 0, size)

    block, began = memoryview(bytearray(BLOCK)), time.process_time()
    (sending := threading.Thread(target=send)).start()
    with receiver:
        while count := receiver.recv_into(block, BLOCK, socket.MSG_WAITALL):
            xxhash.xxh3_128_digest(block[:count])
    sending.join()
    return time.process_time() - began


def _rank(rank: int, folder: Path, sidecars: list[serving.Sidecar], size: int, repeats: int) -> None:
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    logging.getLogger("ckptd").setLevel(logging.WARNING)
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    torch.manual_seed(rank)
    state, spent, pids = harness.tensors(size), defaultdict(list), [sidecar.pid for sidecar in sidecars]
    slot = memory_file.create("slot")
    harness.fill_like_a_slot(slot, list(state.values()))
    with ckptd.Checkpointer("run", address=sidecars[rank].address, replicas=1, persist_every=86400) as ckpt:
        ckpt.save(0, state).wait()
        for step in range(1, 2 * (2 + repeats), 2):
            for later, (name, count) in enumerate(
                (("ckptd", len(state)), ("ckptd, a tenth changed", len(state) // 10))
            ):
                harness.change(dict(list(state.items())[:count]))
                time.sleep(0.2)
                dist.barrier()
                began = harness.cpu_seconds(*pids)
                dist.barrier()
                ckpt.save(step + later, state).wait("buffered")
                dist.barrier()
                spent[name].append((harness.cpu_seconds(*pids) - began) / 2)
            if rank == 0:
                spent[FLOOR].append(_bare(slot, os.fstat(slot).st_size))
    if rank == 0:
        (folder / "spent.json").write_text(json.dumps(spent))
    dist.destroy_process_group()


def run(folder: Path, repeats: int, tiny: bool) -> None:
    size = 10**6 if tiny else 800 * 10**6
    with contextlib.ExitStack() as stack:
        sidecars = [stack.enter_context(serving.sidecar(folder / "store")) for _ in range(2)]
        harness.on_ranks(2, _rank, folder, sidecars, size, repeats)
    spent = json.loads((folder / "spent.json").read_text())
    costs = {name: [seconds / size * 1e9 for seconds in some[2:]] for name, some in spent.items()}
    harness.costs(f"Both sidecars' CPU for a replicated save, seal included: {size / 1e9:.2f} GB a node", costs, FLOOR)
