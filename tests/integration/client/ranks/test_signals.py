"""Signals as jobs really get them: to every process at once, and at any instruction."""

import contextlib
import inspect
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

import ckptd
from support.processes import eventually, free_port, is_running
from support.states import AtCopy, assert_same, train, training, weights

TRAINER = """
import os, sys, pathlib, torch, torch.distributed as dist, ckptd

if __name__ == "__main__":
    address, start_method, epoch = sys.argv[1:]
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(torch.rand(int(epoch), 4), num_workers=2, multiprocessing_context=start_method)
    batches = (batch for _ in iter(int, 1) for batch in loader)
    with ckptd.Checkpointer("run", address=address) as ckpt:
        for step in range(1, 10**9):
            # More than the workers have ready, as with gradient accumulation.
            total = sum(next(batches) for _ in range(10))
            if dist.is_initialized():
                dist.all_reduce(total)
            if ckpt.should_stop(step):
                ckpt.save(step, {"total": total, "next": next(batches)})
                break
            if step == 3:
                print("training", flush=True)
    print("stopped at", step, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "start_method", "epoch", "number"),
    [
        (2, "fork", 10**5, signal.SIGTERM),
        (1, "fork", 4, signal.SIGTERM),
        (1, "spawn", 10**5, signal.SIGUSR1),
        (1, "forkserver", 10**5, signal.SIGTERM),
    ],
)
def test_a_job_with_loader_workers_makes_its_last_save(serve, cleanup, tmp_path, ranks, start_method, epoch, number):
    """torchrun signals each rank's process group, and Slurm every process of the job."""
    sidecar, log = serve(), tmp_path / "log"
    (tmp_path / "train.py").write_text(TRAINER)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *[*torchrun, f"--master-port={free_port()}"] * (ranks > 1), tmp_path / "train.py"]
    with open(log, "w") as output:
        job = subprocess.Popen([*command, sidecar.address, start_method, str(epoch)], stdout=output, stderr=output)
    cleanup.callback(job.kill)
    eventually(lambda: log.read_text().count("training") == ranks or job.poll() is not None)
    everyone = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    for process in everyone[:1] if ranks > 1 else everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    job.wait(280)
    eventually(lambda: not any(is_running(process.pid) for process in everyone))
    (last,) = sidecar.client().checkpoints()
    assert (last.status, log.read_text().count(f"stopped at {last.step}")) == ("durable", ranks), log.read_text()
    assert "DataLoader worker" not in log.read_text()


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            threading.Event().wait()
        helper = subprocess.Popen(["sleep", "1000"])
        helper.terminate()
        return helper.wait()


def end_children(address, run):
    ckpt = ckptd.Checkpointer(run, address=address)
    ckpt.should_stop(0)
    ready = multiprocessing.Event()
    # In C code that no signal interrupts, where a Python handler would never run.
    child = multiprocessing.get_context("fork").Process(target=lambda: (ready.set(), sum(iter(int, 1))))
    child.start()
    ready.wait()
    child.terminate()
    child.join()
    batches = iter(torch.utils.data.DataLoader(Stuck(), num_workers=1))
    helper = next(batches).item()
    ckpt.close()
    (worker,) = batches._workers
    worker.terminate()
    worker.join()
    return child.exitcode, helper, worker.exitcode


def test_other_children_can_still_be_ended(shared_sidecar, run, launch):
    assert launch(end_children, shared_sidecar.address, run).results() == [[-signal.SIGTERM, -signal.SIGTERM, 0]]


def interrupt_often(address, run, transport, overlap, rounds):
    chance, state, interrupted = random.Random(0), training() | weights(0), 0
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ckptd.Checkpointer(run, address=address, transport=transport, overlap=overlap, keep_last=2) as ckpt:
        train(state)
        ckpt.save(0, state).wait()
        for step in range(1, rounds):
            call = chance.choice([lambda s=step: ckpt.save(s, state).wait("buffered"), lambda: ckpt.restore(state)])
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.01))
                # Until it strikes, so that it does on a machine of any speed.
                while True:
                    call()
            except KeyboardInterrupt:
                interrupted += 1
            state.update(weights(step))
            ckpt.save(step, state).wait("buffered")
            assert_same(ckpt.load(keys=["w", "seed"]), weights(step))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return interrupted


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "overlap"), [("shm", True), ("stream", False)])
def test_ctrl_c_at_any_moment_leaves_the_checkpointer_working(shared_sidecar, run, launch, transport, overlap):
    rounds = int(os.environ.get("CKPTD_TEST_FUZZ_CASES", "300")) // 10
    job = launch(interrupt_often, shared_sidecar.address, run, transport, overlap, rounds)
    assert job.results() == [rounds - 1]


def wait_for_ever(address, call, marker):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ckpt = ckptd.Checkpointer("run", address=address, timeout=10**6)
    save = ckpt.save(1, weights(1, 3))
    save.wait("buffered")
    calls = {"wait": save.wait, "save": lambda: ckpt.save(2, weights(2, 3)), "restore": lambda: ckpt.restore({})}
    try:
        Path(marker).touch()
        calls[call]()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    return ckpt.save(3, weights(3, 3)).wait().status


@pytest.mark.slow
@pytest.mark.parametrize(("call", "held"), [("wait", "^PUT .*pack"), ("save", "^PUT .*pack"), ("restore", "deleted")])
def test_ctrl_c_ends_a_wait(serve_s3, proxy, launch, tmp_path, call, held):
    sidecar, marker = serve_s3("--buffer-size", "4Mi"), tmp_path / "waiting"
    hold = proxy.inject(held, when=lambda _: call != "restore" or marker.exists())
    job = launch(wait_for_ever, sidecar.address, call, marker)
    eventually(lambda: marker.exists() and hold.fired)
    if call == "save":
        eventually(lambda: sidecar.get("/v1/status")["buffer"]["waiting_saves"])
    os.kill(job.process.pid, signal.SIGINT)
    eventually(lambda: "interrupted" in job.output)
    hold.lift()
    assert job.results() == ["durable"]


def look_up_for_ever(address):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ckptd.Checkpointer("other", address=address, timeout=10**6).get()
    return "interrupted"


def test_ctrl_c_ends_a_wait_in_the_thread_that_polls_for_grpc(serve_s3, proxy, launch):
    """With no attempt, no other thread does. That thread's wait starts over at every signal."""
    sidecar = serve_s3()
    hold = proxy.inject("^GET .*other")
    job = launch(look_up_for_ever, sidecar.address)
    eventually(lambda: hold.fired)
    os.kill(job.process.pid, signal.SIGINT)
    assert job.results() == ["interrupted"]


def test_a_handler_that_saves_waits_for_the_save_that_it_has_interrupted(ckpt):
    """As Lightning's does when Slurm requeues a job."""
    before = signal.signal(signal.SIGUSR2, lambda *_: ckpt.save(2, weights(2)))
    try:
        with AtCopy(lambda: signal.raise_signal(signal.SIGUSR2)):
            ckpt.save(1, weights(1))
    finally:
        signal.signal(signal.SIGUSR2, before)
    ckpt.flush()
    for step in (1, 2):
        assert_same(ckpt.load(step), weights(step))


def signal_a_worker_without_should_stop():
    heard = multiprocessing.Event()
    signal.signal(signal.SIGUSR1, lambda *_: heard.set())
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    os.kill(batches._workers[0].pid, signal.SIGUSR1)
    heard.wait()
    return len(list(batches))


def test_a_worker_keeps_the_programs_own_handler(launch):
    assert launch(signal_a_worker_without_should_stop).results() == [99]


def never_ask_whether_to_stop(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        ckpt.save(1, weights(1))
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    (worker,) = batches._workers
    # Or torch would raise at some instruction or other.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # From another process, as torch lets a worker's parent end it quietly.
    subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)
    worker.join()
    return worker.exitcode, inspect.isbuiltin(torch.utils.data._utils.signal_handling._set_worker_signal_handlers)


@pytest.mark.slow
def test_without_should_stop_torch_and_its_workers_are_left_as_they_are(shared_sidecar, run, launch):
    job = launch(never_ask_whether_to_stop, shared_sidecar.address, run, fresh=True)
    assert job.results() == [[-signal.SIGTERM, True]]


def ask_whether_to_stop(address, run):
    with ckptd.Checkpointer(run, address=address) as ckpt:
        before = ckpt.should_stop(1)
        signal.raise_signal(signal.SIGTERM)
        return before, ckpt.should_stop(2)


@pytest.mark.slow
def test_a_torch_that_has_renamed_its_private_function_still_works(shared_sidecar, run, launch):
    prelude = "import torch; del torch.utils.data._utils.signal_handling._set_worker_signal_handlers"
    job = launch(ask_whether_to_stop, shared_sidecar.address, run, prelude=prelude)
    assert job.results() == [[False, True]]
    assert "ends its DataLoader workers before the last save" in job.output
