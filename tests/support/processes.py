"""Sidecars, commands and jobs as real processes. They are forked from preloaded servers unless `fresh` is set."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ckptd

from .forkserver import Forked

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
BIN = Path(sys.executable).parent

# What the fork servers import. A sidecar's has no torch.
SERVICE = ("ckptd_service.cli", "ckptd_service.server", "ckptd_service.api.http", "ckptd_service.api.rest")
SERVICE += ("support.warm_service", "rich.progress", "rich.table", "pydantic.v1", "uvicorn.protocols.http.auto")
SERVICE += ("ckptd_service.stores.gcs", "ckptd_service.stores.azure_blobs")
TRAINER = ("ckptd", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.run", "hypothesis.strategies")
TRAINER += ("ckptd_service.cli", "ckptd._convert.export", "support.cluster", "support.entry", "support.parallel")
# One list for all their tests, as each other list costs a server of its own.
FRAMEWORKS = ("ckptd.accelerate", "ckptd.deepspeed", "ckptd.huggingface", "ckptd.lightning", "support.plain_deepspeed")
FRAMEWORKS += ("peft", "transformers.models.gpt2.modeling_gpt2", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")
FRAMEWORKS += ("peft.tuners.lora.bnb", "deepspeed.runtime.zero.muon.muon_optimizer")
TITAN, MEGATRON = ("support.cpu_titan", "ckptd.torchtitan"), ("support.cpu_megatron", "ckptd.megatron")

# For tests of what it says of a store. It would otherwise time 64 MiB each way.
DOCTOR = "doctor", "--checkpoint-size", "1Mi"

# For what must happen. Only a test that fails waits so long, however busy the machine is.
PATIENCE = 280

# One for all requests, as making one takes longer than a request does.
_http = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def eventually(condition, timeout=PATIENCE):
    """Poll until `condition()` is true, and return it."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(pause := min(0.1, 1.3 * pause))
    return result


def _own_ports():
    """Neither the kernel nor another worker of pytest hands these out, so each stays free until its server binds it."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + worker, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return random.SystemRandom().sample(ports, len(ports))


_ports = itertools.cycle(_own_ports())


def free_port():
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def is_listening(pid, port):
    """Asks the kernel, as the process may be in another network namespace."""
    lines = (line for table in ("tcp", "tcp6") for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines())
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in map(str.split, lines))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def embedded_sidecars(tmp_path):
    """The ids of those that a test has caused to start, known by their TMPDIR. Their sockets may be out of reach."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "ckptd_service.embedded" in process.cmdline() and process.environ().get("TMPDIR") == str(tmp_path):
                found.append(process.pid)
    return found


def need(program):
    """Its path. The test is skipped without it, except where every test must run."""
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CKPTD_TEST_REQUIRE_TOOLS") else pytest.skip)(f"{program} is not on PATH")
    return path


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def certificate(folder, name):
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", f"/CN={name}"]
    command += ["-addext", f"subjectAltName=DNS:{name}", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return {"CKPTD_TLS_CERT": str(cert), "CKPTD_TLS_KEY": str(key)}


def _after_torch(preload):
    return (TRAINER, preload) if preload else (TRAINER,)


def _fork_command(args, streams, env, preload=(), **options):
    preload = _after_torch(preload) if args[0] in ("export", "import") else (SERVICE,)
    return Forked(preload, "ckptd_service.cli:main", ["ckptd", *map(str, args)], streams, os.environ | env, **options)


def cli(*args, env=None, cwd=None, input="", preload=()):
    """Run `ckptd` to its end."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        streams[0].write(input)
        streams[0].seek(0)
        process = _fork_command(args, streams, env or {}, preload, cwd=cwd)
        stack.callback(process.kill)
        code = process.wait(PATIENCE)
        for stream in streams:
            stream.seek(0)
        return subprocess.CompletedProcess(args, code, streams[1].read(), streams[2].read())


def cli_json(*args, env=None):
    done = cli(*args, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Sidecar:
    """`ckptd serve`, with a buffer of its own in shared memory."""

    def __init__(self, store, *flags, env=None, namespace=None):
        self.namespace = namespace
        # The log of each launch, oldest first.
        self._logs = []
        self._expected_error = None
        self.store = str(store)
        self.folder = Path(tempfile.mkdtemp(prefix="ckptd-test-", dir="/dev/shm"))
        self.buffer = self.folder / "buffer"
        self.address = f"unix:{self.folder}/grpc.sock"
        self.flags = flags
        self.env = env or {}
        self.process = None
        self._clients = []

    def _command(self):
        places = ["--store", self.store, "--buffer-dir", self.buffer, "--listen", self.address]
        return ["serve", *places, "--http", "127.0.0.1:0", "--buffer-size", "1Gi"]

    def start(self, **options):
        self.spawn(**options)
        return self.await_ready()

    def spawn(self, *, fresh=False):
        args, namespace = [*self._command(), *self.flags], self.namespace and self.namespace.pid
        with open(self.folder / f"log-{len(self._logs)}", "w") as log, open(os.devnull) as nothing:
            self._logs.append(Path(log.name))
            if fresh:
                self.process = subprocess.Popen(
                    [BIN / "ckptd", *args], stdout=log, stderr=log, env=os.environ | self.env
                )
            else:
                self.process = _fork_command(args, [nothing, log, log], self.env, namespace=namespace)

    def await_ready(self):
        eventually(lambda: "serving " in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"https?://127\.0\.0\.1:\d+(?=;)", self.log)[0]
        return self

    @property
    def log(self):
        """Of the last launch."""
        return self._logs[-1].read_text()

    def kill(self, *, wipe=False):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL
        if wipe:
            shutil.rmtree(self.buffer)

    def restart(self, *, wipe=False):
        self.kill(wipe=wipe)
        return self.start()

    def expect_traceback(self, error):
        """Otherwise a traceback in the log of any launch fails the test."""
        self._expected_error = error

    def close(self):
        for client in self._clients:
            with contextlib.suppress(ckptd.CkptdError):
                client.close(timeout=0)
        if self.process:
            self.process.kill()
            self.process.wait()
        logs = "".join(path.read_text() for path in self._logs)
        shutil.rmtree(self.folder)
        expected = len(re.findall(rf"\n +{self._expected_error}: ", logs)) if self._expected_error else 0
        assert logs.count("Traceback") == expected, logs

    def client(self, run="run", **options):
        self._clients.append(ckptd.Checkpointer(run, address=self.address, **{"timeout": 60} | options))
        return self._clients[-1]

    def request(self, method, path, **options):
        return _http.request(method, self.url + path, **options)

    def get(self, path):
        token = self.env.get("CKPTD_TOKEN")
        reply = self.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metrics(self):
        """By each sample's name and the values of its labels."""
        families = text_string_to_metric_families(self.request("GET", "/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def run_folder(self, run):
        return Path(self.store, run)

    def slots(self):
        return sorted(self.buffer.glob("*.slot"))

    def windows(self):
        return sorted(self.buffer.glob("*.window"))


class Dashboard(Sidecar):
    """`ckptd dashboard`."""

    def _command(self):
        return ["dashboard", "--store", self.store, "--http", "127.0.0.1:0"]


class Job:
    """Runs a function of a test module in a new process, or on `ranks` ranks.

    A `fresh` job starts a new Python, under the real torchrun if it has ranks. So does one with `launcher` (flags for
    torchrun), `prelude` (code that runs before ckptd is imported) or `prefix` (a command to run under). Any other is
    forked, from a server that has also imported the modules that the test's module lists in `PRELOAD`, or
    `preload`, and its ranks are started again after a failure up to `restarts` times.
    """

    def __init__(
        self,
        function,
        *args,
        ranks=None,
        env=None,
        fresh=False,
        launcher=(),
        prelude="",
        prefix=(),
        restarts=0,
        preload=None,
    ):
        self._results = Path(tempfile.mkdtemp(prefix="ckptd-test-"))
        argv = [TESTS / "support" / "entry.py", function.__module__, function.__name__]
        argv += [self._results, json.dumps(args, default=str)]
        env = os.environ | {"PYTHONPATH": str(TESTS), "JOB_PRELUDE": prelude} | (env or {})
        with open(self._results / "output", "w") as output, open(os.devnull) as nothing:
            if fresh or launcher or prelude or prefix:
                command = [*prefix, sys.executable]
                if ranks:
                    command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--monitor-interval=0.1"]
                    command += [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
                # Importing ckptd has set it here, and a user's process starts without it.
                env.pop("GRPC_ENABLE_FORK_SUPPORT", None)
                self.process = subprocess.Popen([*command, *argv], stdout=output, stderr=output, env=env)
            else:
                preload = _after_torch(preload or getattr(sys.modules[function.__module__], "PRELOAD", ()))
                target, env = (
                    ("launch_ranks", env | {"WORLD_SIZE": str(ranks), "TORCHELASTIC_MAX_RESTARTS": str(restarts)})
                    if ranks
                    else ("main", env)
                )
                self.process = Forked(preload, f"support.entry:{target}", argv, [nothing, output, output], env)

    @property
    def output(self):
        return (self._results / "output").read_text()

    def wait(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(PATIENCE)
        pytest.fail(f"the job did not end:\n{self.output[-8000:]}")

    def results(self):
        """What the function returned on each rank."""
        assert self.wait() == 0, self.output[-8000:]
        # A forked job would miss the exit status that ckptd sets when a save fails at exit.
        assert not re.search(r"^ckptd\.\w+: ", self.output, re.MULTILINE), self.output[-8000:]
        files = sorted(self._results.glob("*.json"), key=lambda file: int(file.stem))
        return [json.loads(file.read_text()) for file in files]

    def close(self):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
        shutil.rmtree(self._results)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def paths_in(folder):
    """Unlike `rglob`, it bears a sidecar removing folders meanwhile."""
    return sorted(Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files)


def flip(path, offset=None):
    """Damage one bit of a file, in place."""
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2 if offset is None else offset)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))


def error_of(call):
    with pytest.raises((ckptd.CkptdError, ValueError)) as caught:
        call()
    return f"{type(caught.value).__name__}: {caught.value}"
