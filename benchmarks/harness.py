"""The model, the store and the tables that the parts share."""

import contextlib
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import certifi
import psutil
import torch
from torch.utils._pytree import tree_leaves
from transformers import GPT2Config, GPT2LMHeadModel

from ckptd_service.buffer import memory

T = TypeVar("T")


def gpt2(tiny: bool) -> GPT2LMHeadModel:
    """GPT-2 124M with random weights, which cost as much to copy as trained ones."""
    config = GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=4096, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config if tiny else GPT2Config())


def pretrained_gpt2(tiny: bool) -> GPT2LMHeadModel:
    return gpt2(tiny) if tiny else GPT2LMHeadModel.from_pretrained("openai-community/gpt2")


def stepped_adamw(model: torch.nn.Module) -> torch.optim.AdamW:
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def training_state(tiny: bool) -> dict:
    model = gpt2(tiny)
    return {"model": model, "optimizer": stepped_adamw(model)}


def plain(state: dict) -> dict:
    return {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state.items()}


def tensors_of(state: dict) -> list[torch.Tensor]:
    return list({t.data_ptr(): t for t in tree_leaves(plain(state)) if isinstance(t, torch.Tensor)}.values())


def describe(state: dict) -> str:
    tensors = tensors_of(state)
    return f"{len(tensors):,} tensors, {sum(tensor.nbytes for tensor in tensors) / 1e9:.2f} GB"


def change(state: dict) -> None:
    """Or an incremental flush would have nothing to do."""
    for tensor in tensors_of(state):
        tensor.mul_(1.001)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Minio(NamedTuple):
    store: str
    port: int
    # The whole environment for a process that is to reach it, and no other service.
    env: dict[str, str]

    def through(self, port: int) -> dict[str, str]:
        """The environment for going through a relay."""
        return self.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


def _certify(folder: Path) -> Path:
    """Give MinIO a certificate. Returns a bundle of the usual authorities and that one, as long as a real node's."""
    folder.mkdir()
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=benchmark"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    command += ["-keyout", "private.key", "-out", "public.crt"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (bundle := folder / "bundle.pem").write_text(
        Path(certifi.where()).read_text() + (folder / "public.crt").read_text()
    )
    return bundle


@contextlib.contextmanager
def minio(folder: Path, *, tls: bool = False) -> Iterator[Minio]:
    port, folder = free_port(), folder / "minio"
    (folder / "bucket").mkdir(parents=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    secrets = "MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    env |= dict.fromkeys(secrets, "benchmark") | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    if tls:
        env |= {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{port}", "AWS_CA_BUNDLE": str(_certify(folder / ".certs"))}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / ".certs", folder]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield Minio("s3://bucket", port, env)
        finally:
            server.kill()


def empty_trash(folder: Path) -> None:
    """MinIO keeps deleted objects for minutes."""
    for deleted in (folder / "minio/.minio.sys/tmp/.trash").glob("*"):
        shutil.rmtree(deleted, ignore_errors=True)


def settle() -> None:
    """Let one method's writes and clean-up end before the next is timed."""
    if Results.matter:
        time.sleep(0.2)
        os.sync()


def peak_memory(pid: int | str) -> int:
    """The most memory that the process ever had resident, in bytes."""
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def family(pid: int) -> list[psutil.Process]:
    """A sidecar and its workers."""
    return [psutil.Process(pid), *psutil.Process(pid).children()]


def cpu_seconds(*pids: int) -> float:
    """Of these sidecars so far, with their workers."""
    return sum(sum(process.cpu_times()[:2]) for pid in pids for process in family(pid))


def tensors(size: float, count: int = 100) -> dict[str, torch.Tensor]:
    return {str(number): torch.rand(int(size / count / 4)) for number in range(count)}


def fill_like_a_slot(fd: int, tensors: Sequence[torch.Tensor]) -> int:
    """So that a floor has the same huge pages as ckptd. Returns the size."""
    memory.allocate(fd, sum(tensor.nbytes for tensor in tensors), in_memory=True)
    return sum(os.write(fd, tensor.numpy()) for tensor in tensors)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Results:
    """What the part that is running has printed, and the timings behind it by title."""

    # They do not under --tiny.
    matter: ClassVar[bool] = True
    text: ClassVar[list[str]] = []
    seconds: ClassVar[dict[str, Mapping[str, Sequence[float]]]] = {}


def say(text: str) -> None:
    Results.text.append(text)
    print(f"\n{text}", flush=True)


def table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    first, *rest = ("| " + " | ".join(map(str, row)) + " |" for row in (headings, *rows))
    say("\n".join([f"{title}:", "", first, "|---" * len(headings) + "|", *rest]))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if abs(seconds) >= 0.02 else 1}f}"


def spread(figures: Sequence[float], write: Callable[[float], str] = "{:.2f}".format) -> str:
    """The median, with the range."""
    return f"{write(statistics.median(figures))} ({write(min(figures))} to {write(max(figures))})"


def timings(title: str, seconds: Mapping[str, Sequence[float]], baseline: str) -> None:
    Results.seconds[title] = seconds
    unit = statistics.median(seconds[baseline])
    rows = []
    for name, some in seconds.items():
        median = statistics.median(some)
        ratio = f"{median / unit:.{2 if abs(median) >= unit / 10 else 3}f}"
        rows.append([name, milliseconds(median), f"{milliseconds(min(some))} to {milliseconds(max(some))}", ratio])
    table(title, ["", "median, ms", "range, ms", f"ratio to {baseline}"], rows)


def costs(title: str, per_gigabyte: Mapping[str, Sequence[float]], baseline: str | None = None) -> None:
    rows = []
    for name, some in per_gigabyte.items():
        median = statistics.median(some)
        ratio = [f"{median / max(1e-9, statistics.median(per_gigabyte[baseline])):.2f}"] if baseline else []
        rows.append([name, f"{median:.3f}", f"{min(some):.3f} to {max(some):.3f}", *ratio])
    table(title, ["", "median, s/GB", "range, s/GB", *[f"ratio to {baseline}"] * bool(baseline)], rows)


def best(seconds: Mapping[str, Sequence[float]], among: Iterable[str]) -> str:
    return min(among, key=lambda name: statistics.median(seconds[name]))


def on_ranks(count: int, work: Callable[..., object], *args: object) -> None:
    """Each is given its rank first. They are forked, so this process must not have computed or saved anything yet."""
    torch.multiprocessing.start_processes(work, args, count, start_method="fork")


def in_new_process(work: Callable[..., T], *args: object) -> T:
    """One that has imported torch, and has touched nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ckptd", "benchmarks.harness"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *args).result()
