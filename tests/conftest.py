import contextlib
import gc
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

pytest.register_assert_rewrite("support")

# Before torch, which reads the number of threads as it is imported.
import support.environment  # noqa: E402, F401

# isort: split
import ckptd  # noqa: E402
from ckptd import _exit  # noqa: E402
from ckptd_common import store_names  # noqa: E402
from ckptd_proto import places  # noqa: E402
from support.clouds import Azurite, Gcs  # noqa: E402
from support.processes import Job, Sidecar, embedded_sidecars, eventually, is_running, need  # noqa: E402
from support.s3 import Proxy, S3Server  # noqa: E402

_FRAMEWORKS = ("test_accelerate", "test_huggingface", "test_lightning", "test_megatron", "test_torchtitan")


def pytest_ignore_collect(collection_path, config):
    """These have only slow tests, and take seconds to import."""
    return (config.option.markexpr == "not slow" and collection_path.stem.startswith(_FRAMEWORKS)) or None


def pytest_collection_modifyitems(items):
    """Tests that take minutes go first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    # The collector would otherwise go through all of torch's objects again and again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_environment():
    """Frameworks set variables such as LOCAL_RANK, which a later test's processes would take for torchrun's."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _no_checkpointer_stays_open():
    """It would keep its share of the shared sidecar's buffer, or call one that has ended again and again."""
    yield
    for end_session in list(_exit._open.get(os.getpid(), ())):
        with contextlib.suppress(ckptd.CkptdError):
            end_session(None, timeout=0)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def fast_folder(cleanup):
    """A folder in memory, for a store that takes thousands of synced writes."""
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckptd-test-", dir="/dev/shm")))


@pytest.fixture(params=["shm", "stream"])
def transport(request):
    return request.param


@pytest.fixture
def run():
    return f"run-{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def shared_sidecar():
    """For tests that do it no harm. Its store and its address last, but its buffer may be emptied between tests."""
    # It idles through most tests, so its housekeeping goes at the usual pace.
    waits = os.environ["CKPTD_WAITS"].replace("tick=50ms,", "")
    with (
        tempfile.TemporaryDirectory(prefix="ckptd-test-", dir="/dev/shm") as store,
        contextlib.closing(Sidecar(store, "--waits", waits)) as sidecar,
    ):
        yield sidecar.start()


@pytest.fixture(autouse=True)
def _shared_sidecar_stays_small(request):
    """Its housekeeping goes through all slots and attempts, and hundreds of runs would make that most of its work."""
    if "shared_sidecar" in request.fixturenames:
        sidecar = request.getfixturevalue("shared_sidecar")
        if len(sidecar.slots()) > 20:
            sidecar.restart(wipe=True)


@pytest.fixture
def connect(shared_sidecar, run, cleanup):
    """Makes Checkpointers for one new run."""
    return lambda **options: cleanup.enter_context(shared_sidecar.client(run, **options))


@pytest.fixture
def ckpt(request, connect):
    """It takes each transport in turn only if the test also uses the fixture `transport`."""
    return connect(transport=request.getfixturevalue("transport") if "transport" in request.fixturenames else "auto")


@pytest.fixture
def serve(cleanup, tmp_path):
    def start(*flags, store=tmp_path / "store", env=None, **options):
        return cleanup.enter_context(contextlib.closing(Sidecar(store, *flags, env=env))).start(**options)

    return start


@pytest.fixture
def launch(cleanup):
    return lambda *args, **options: cleanup.enter_context(contextlib.closing(Job(*args, **options)))


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with contextlib.closing(S3Server("moto", tmp_path_factory.mktemp("moto"))) as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    """In memory, as it syncs every small object. A test that stores gigabytes starts one of its own."""
    need("minio")
    with (
        tempfile.TemporaryDirectory(prefix="ckptd-test-", dir="/dev/shm") as folder,
        contextlib.closing(S3Server("minio", Path(folder))) as server,
    ):
        yield server


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    need("weed")
    with contextlib.closing(S3Server("seaweedfs", tmp_path_factory.mktemp("weed"))) as server:
        yield server


@pytest.fixture(scope="session")
def s3(request):
    """The most real S3 server that there is."""
    real = shutil.which("minio") or os.environ.get("CKPTD_TEST_REQUIRE_TOOLS")
    return request.getfixturevalue("minio" if real else "moto")


@pytest.fixture(scope="session")
def gcs():
    with contextlib.closing(Gcs()) as server:
        yield server


@pytest.fixture(scope="session")
def azurite():
    with contextlib.closing(Azurite()) as server:
        yield server


@pytest.fixture(params=["gcs", "azurite"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", "moto", "minio", "gcs", "azurite", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def any_store(request, tmp_path):
    """A store's URL, and the variables that reach it. A test may name fewer kinds, with `indirect=True`."""
    if request.param == "folder":
        return str(tmp_path / "store"), {}
    server = request.getfixturevalue(request.param)
    return server.store(), server.env


@pytest.fixture
def proxy(s3, cleanup):
    return cleanup.enter_context(contextlib.closing(Proxy(s3)))


@pytest.fixture
def serve_s3(serve, s3, proxy):
    """Starts sidecars on one new bucket, behind `proxy`. botocore does not retry, so that faults show at once."""
    store = f"s3://{s3.bucket()}/runs"
    return lambda *flags, env=None: serve(*flags, store=store, env=proxy.env | {"AWS_MAX_ATTEMPTS": "1"} | (env or {}))


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """Takes a store, and sees to it that its embedded sidecar is gone afterwards."""
    homes = []
    # As long as a test may take, so that a slow relaunch still finds the sidecar.
    monkeypatch.setenv("CKPTD_IDLE_EXIT", "10m")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def watch(store=tmp_path / "store"):
        homes.append(places.home(store_names.store_url(store)))
        return str(store)

    yield watch
    for pid in embedded_sidecars(tmp_path):
        with contextlib.suppress(psutil.NoSuchProcess):
            sidecar = psutil.Process(pid)
            # One with other credentials has a home of its own.
            sockets = [Path(end.laddr) for end in sidecar.net_connections("unix")]
            homes += [path.parent for path in sockets if path.name == "grpc.sock"]
            sidecar.kill()
        eventually(lambda pid=pid: not is_running(pid))
    for home in homes:
        shutil.rmtree(home, ignore_errors=True)
