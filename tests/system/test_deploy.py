"""The files under deploy/, checked by their own tools and, as far as one host allows, run."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

import ckptd
from ckptd_service import config, host
from support.cluster import Namespace, Network, Remote, as_user
from support.kubernetes import is_valid, of_kind, probe
from support.processes import BIN, DOCTOR, ROOT, cli, eventually, need, output_of
from support.s3 import S3Server
from support.states import assert_same, weights

DEPLOY = ROOT / "deploy"
SECRET = "the-secret-token"


@pytest.fixture(scope="module")
def manifests():
    return output_of(need("kustomize"), "build", DEPLOY / "kubernetes")


@pytest.mark.slow
def test_the_job_takes_a_spill_volume_as_its_comment_says(tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "job")
    text = (folder / "kustomization.yaml").read_text()
    (folder / "kustomization.yaml").write_text(re.sub(r"^# (patches:|  - )", r"\1", text, flags=re.MULTILINE))
    manifests = output_of(need("kustomize"), "build", folder)
    assert is_valid(manifests, tmp_path)
    spec = of_kind(manifests, "Job")["spec"]["template"]["spec"]
    (sidecar,), (trainer,), volume = spec["initContainers"], spec["containers"], spec["volumes"][-1]
    flags = dict(arg.split("=") for arg in sidecar["args"][1:])
    assert config.parse_size(flags["--spill-size"]) < config.parse_size(volume["emptyDir"]["sizeLimit"])
    own, theirs = (container["volumeMounts"][-1] for container in (sidecar, trainer))
    assert own["name"] == theirs["name"] == volume["name"]
    assert flags["--spill-dir"] == theirs["mountPath"] == f"{own['mountPath']}/{theirs['subPath']}"


@pytest.mark.slow
def test_the_manifests_pass_their_schema(manifests, tmp_path):
    assert is_valid(manifests, tmp_path)
    assert not is_valid(manifests.replace("startupProbe", "startProbe"), tmp_path)


def test_the_job_waits_for_a_drain_and_counts_failures_for_each_pod(manifests):
    job = of_kind(manifests, "Job")["spec"]
    assert (job["podReplacementPolicy"], "backoffLimit" in job) == ("Failed", False)
    # Kubernetes takes a limit for each index only with these two.
    assert job["backoffLimitPerIndex"] > 0
    assert (job["completionMode"], job["template"]["spec"]["restartPolicy"]) == ("Indexed", "Never")


@pytest.mark.parametrize(
    ("torchrun", "tries", "status"),
    [
        ('[ "$(wc -l < tries)" = 3 ]', 3, 0),
        ("exit 5", 10, 1),
        ("trap 'exit 7' TERM; kill -TERM $PPID; while :; do sleep 0.1; done", 1, 7),
    ],
    ids=["recovers", "gives up", "is stopped"],
)
def test_the_jobs_trainer_starts_again_in_its_pod(manifests, tmp_path, torchrun, tries, status):
    (trainer,) = of_kind(manifests, "Job")["spec"]["template"]["spec"]["containers"]
    (tmp_path / "torchrun").write_text(f'#!/bin/sh\necho "$3" >> tries\n{torchrun}\n')
    (tmp_path / "torchrun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "JOB_COMPLETION_INDEX": "1"}
    assert subprocess.run(trainer["command"], cwd=tmp_path, env=env, check=False).returncode == status
    assert (tmp_path / "tries").read_text().split() == ["--node-rank=1"] * tries


@pytest.fixture
def pod(cleanup):
    """A network of its own, so that a sidecar may listen on every address, and a memory volume."""
    if not Network.is_possible():
        pytest.skip("needs network namespaces")
    pod = cleanup.enter_context(contextlib.closing(Namespace("127.0.0.1")))
    pod.volume = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckptd-test-", dir="/dev/shm"))
    os.chmod(pod.volume, 0o777)
    return pod


def start(pod, cleanup, args, variables):
    """Only the volume's path differs from what a container would get."""
    args = [arg.replace("/run/ckptd", pod.volume) for arg in args]
    env = os.environ | {name: value.replace("/run/ckptd", pod.volume) for name, value in variables.items()}
    sidecar = subprocess.Popen([*pod.prefix, BIN / "ckptd", *args], env=env)
    cleanup.callback(sidecar.wait)
    cleanup.callback(sidecar.kill)
    return sidecar


def save_and_restore(variables, transport):
    os.environ.update(variables)
    with ckptd.Checkpointer("run", transport=transport, timeout=60) as ckpt:
        ckpt.save(1, weights(1, 8)).wait()
        state = weights(0, 8)
        assert ckpt.restore(state).step == 1
    assert_same(state, weights(1, 8))


def save_and_restore_remotely(me, variables):
    save_and_restore(variables, "stream")


@pytest.mark.slow
def test_the_jobs_sidecar_serves_its_trainer(manifests, pod, cleanup, tmp_path):
    need("minio")
    (tmp_path / "minio" / "my-bucket").mkdir(parents=True)
    s3 = cleanup.enter_context(contextlib.closing(S3Server("minio", tmp_path / "minio", pod)))
    spec = of_kind(manifests, "Job")["spec"]["template"]["spec"]
    (sidecar,), (trainer,) = spec["initContainers"], spec["containers"]

    def variables(container):
        found = {v["name"]: v.get("value", "looks" if "READ" in v["name"] else SECRET) for v in container["env"]}
        return found | (of_kind(manifests, "ConfigMap")["data"] if "envFrom" in container else {})

    flags = dict(arg.split("=") for arg in sidecar["args"][1:])
    needed = config.parse_size(flags["--buffer-size"]) + host.OWN_MEMORY
    assert needed <= config.parse_size(sidecar["resources"]["limits"]["memory"])
    assert needed <= config.parse_size(spec["volumes"][0]["emptyDir"]["sizeLimit"])
    assert config.parse_seconds(flags["--drain-timeout"]) + 30 < spec["terminationGracePeriodSeconds"]

    process = start(pod, cleanup, sidecar["args"], variables(sidecar) | s3.env)
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        eventually(lambda kind=kind: probe(pod, **sidecar[kind]["httpGet"]) == 200)
    assert probe(pod, of_kind(manifests, "Service")["spec"]["ports"][0]["port"], "/metrics") == 401
    assert probe(pod, 8477, "/metrics", token="looks") == 200
    uid, groups = trainer["securityContext"]["runAsUser"], spec["securityContext"]["supplementalGroups"]
    assert uid != sidecar["securityContext"]["runAsUser"]
    theirs = {name: value.replace("/run/ckptd", pod.volume) for name, value in variables(trainer).items()}
    as_user(uid, groups, save_and_restore, theirs, "shm")
    process.terminate()
    assert process.wait(60) == 0


@pytest.mark.slow
def test_the_compose_files_sidecar_saves_to_its_store(pod, cleanup, tmp_path):
    env = os.environ | {"CKPTD_TOKEN": SECRET, "S3_PASSWORD": "password"}
    resolved = yaml.safe_load(output_of(need("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", env=env))
    service, s3 = (resolved["services"][name] for name in ("ckptd", "s3"))
    args = [arg.replace("/data", str(tmp_path)) for arg in s3["command"]]
    args += [f"-{part}.localSocket={pod.volume}/{part}.sock" for part in ("filer", "s3")]
    server = subprocess.Popen([*pod.prefix, need("weed"), *args], env=env | s3["environment"], cwd=tmp_path)
    cleanup.callback(server.wait)
    cleanup.callback(server.kill)
    need("wget")
    health = [*pod.prefix, "sh", "-c", s3["healthcheck"]["test"][1]]
    for _ in range(2):
        eventually(lambda: subprocess.run(health, env=env, check=False).returncode == 0)
    assert probe(pod, s3["ports"][0]["target"], "/checkpoints") == 403

    variables = {name: value.replace("//s3:", "//127.0.0.1:") for name, value in service["environment"].items()}
    start(pod, cleanup, ["serve"], variables | {"CKPTD_BUFFER_DIR": "/run/ckptd/buffer"})
    rest, grpc = (port["target"] for port in service["ports"])
    eventually(lambda: probe(pod, rest, "/readyz") == 200)
    cleanup.callback((trainer := Remote(namespace=pod.pid)).kill)
    trainer(save_and_restore_remotely, {"CKPTD_ADDRESS": f"127.0.0.1:{grpc}", "CKPTD_TOKEN": SECRET})
    assert "All are sound" in output_of(*pod.prefix, BIN / "ckptd", "verify", "run", env=env | variables)


def test_the_scripts_pass_shellcheck():
    assert output_of(need("shellcheck"), DEPLOY / "slurm.sbatch", *(ROOT / ".ci").iterdir()) == ""


@pytest.mark.slow
def test_the_policy_is_enough_and_has_nothing_to_spare(minio, serve):
    bucket = minio.bucket()
    store, policy = f"s3://{bucket}/runs", (DEPLOY / "s3-policy.json").read_text().replace("my-bucket", bucket)
    sidecar = serve(store=store, env=minio.under(policy))
    with sidecar.client(keep_last=1) as ckpt:
        assert ckpt.restore({}) is None
        for step in (1, 2):
            ckpt.save(step, weights(step))
    assert [c.step for c in sidecar.client().checkpoints()] == [2]
    assert_same(sidecar.restart(wipe=True).client().load(), weights(2))
    assert cli(*DOCTOR, "--store", store, env=sidecar.env).returncode == 0
    for action in re.findall(r"s3:\w+(?=\")", policy):
        lacking = policy.replace(action, "s3:GetBucketTagging" if "Bucket" in action else "s3:GetObjectTagging")
        assert f"Allow {action} " in cli(*DOCTOR, "--store", store, env=minio.under(lacking)).stdout


def test_the_alerts_and_the_grafana_queries_parse_and_name_real_metrics(shared_sidecar, tmp_path):
    alerts = yaml.safe_load((DEPLOY / "monitoring" / "alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((DEPLOY / "monitoring" / "grafana.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    as_rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "queries.yaml").write_text(yaml.dump({"groups": [{"name": "grafana", "rules": as_rules}]}))
    output_of(need("promtool"), "check", "rules", DEPLOY / "monitoring" / "alerts.yaml", tmp_path / "queries.yaml")
    used = set(re.findall(r"\b(?:ckptd|process)_\w+", " ".join([*queries, *(alert["expr"] for alert in alerts)])))
    offered = re.findall(r"^(?:# TYPE )?(\w+)", shared_sidecar.request("GET", "/metrics").text, re.MULTILINE)
    assert len(used) > 10
    assert used <= set(offered)


def test_each_alert_fires_and_none_does_on_a_healthy_sidecar(tmp_path):
    rules = DEPLOY / "monitoring" / "alerts.yaml"
    # Each has a series, its healthy values and its bad ones, a minute apart.
    cases = {
        "CkptdStoreFailing": ("ckptd_store_healthy{}", "1x20", "0x20"),
        "CkptdFlushBehind": ("ckptd_at_risk_oldest_seconds{}", "60x20", "1500+60x20"),
        "CkptdNoRecentCheckpoint": ("ckptd_run_unsaved_seconds{}", "0+60x20", "7000+60x20"),
        "CkptdTrainersGone": ("ckptd_run_connected_ranks{}", "8x15 0x5", "8x5 0x15"),
        "CkptdCheckpointFailed": ('ckptd_checkpoints_total{outcome="failed"}', "0x20", "0x10 1x10"),
        "CkptdSuspectCheckpoint": ("ckptd_run_suspect{}", "0x20", "0x18 1 1"),
        "CkptdDamagedData": ("ckptd_damaged_reads_total{}", "0x20", "0x10 1x10"),
        "CkptdTrainingWaits": ("ckptd_buffer_waiting_saves{}", "0x18 1 1", "1x20"),
        "CkptdRunFailing": ("ckptd_run_failing{}", "0x20", "1x20"),
        "CkptdSidecarDown": ("up{}", "1x20", "1x10 0x10"),
    }
    assert list(cases) == re.findall(r"alert: (\w+)", rules.read_text())

    def scenario(bad):
        series = [{"series": s, "values": ill if name == bad else well} for name, (s, well, ill) in cases.items()]
        firing = [{"labels": f'{{alertname="{bad}"}}', "value": 1}] if bad else []
        query = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "20m",
            "exp_samples": firing,
        }
        series.append({"series": "ckptd_build_info", "values": "1x10"})
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    (tmp_path / "test.yaml").write_text(
        yaml.dump({"rule_files": [str(rules)], "tests": list(map(scenario, [None, *cases]))})
    )
    output_of(need("promtool"), "test", "rules", tmp_path / "test.yaml")


def slim_python(buildah, folder):
    """A stand-in for python:3.11-slim that needs no registry. It trusts the authorities that this host does."""
    # The hook spares the package that would merge /usr, and so Perl.
    merged = "--hook-dir=/usr/share/mmdebstrap/hooks/merged-usr"
    output_of(
        need("mmdebstrap"), "--variant=essential", merged, "--include=python3-venv,libstdc++6", "bookworm", folder
    )
    for unused in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man"):
        shutil.rmtree(folder / unused)
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", folder / "etc/ssl/certs")
    (folder / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n")
    container = buildah("from", "scratch")
    buildah("copy", container, folder, "/")
    buildah("commit", "--rm", container, "slim-python")
    shutil.rmtree(folder)
    return "slim-python"


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_the_image_serves_a_save_and_a_restore(tmp_path, cleanup):
    cleanup.callback(shutil.rmtree, tmp_path)

    def buildah(*args):
        storage = ["--storage-driver", "vfs", "--root", tmp_path / "images", "--runroot", tmp_path / "state"]
        done = subprocess.run([need("buildah"), *storage, *args], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    need("buildah")
    base = slim_python(buildah, tmp_path / "base")
    buildah(
        "bud",
        "--isolation=chroot",
        "--format=docker",
        "--pull-never",
        f"--build-arg=BASE_IMAGE={base}",
        "--tag=ckptd",
        ROOT,
    )
    image = json.loads(buildah("inspect", "--type=image", "ckptd"))["Docker"]["config"]
    root = Path(buildah("mount", buildah("from", "--pull-never", "ckptd")))
    size = int(output_of("du", "--summarize", "--bytes", root).split()[0])
    print(f"The image has {size / 1e6:.0f} MB.")
    assert size < 350e6
    assert not list(root.glob("opt/ckptd/lib/*/site-packages/torch*"))
    sdks = "import ckptd_service.stores.gcs, ckptd_service.stores.azure_blobs, azure.identity"
    output_of("chroot", root, "/opt/ckptd/bin/python", "-c", sdks)

    # As an engine would run it: as its own user, as process 1, and with its variables alone.
    uid = int(image["User"].partition(":")[0])
    (root / "checkpoints").mkdir()
    os.chown(root / "checkpoints", uid, uid)
    inside = ["chroot", f"--userspec={image['User']}", root, "env", "-i", *image["Env"], "CKPTD_BUFFER_SIZE=64Mi"]
    inside.append("CKPTD_STORE=/checkpoints")
    confine = ["unshare", "--net", "--pid", "--kill-child", f"--mount-proc={root}/proc"]
    engine = subprocess.Popen(
        [*confine, *inside, "CKPTD_HTTP=0.0.0.0:8477", f"CKPTD_TOKEN={SECRET}", *image["Entrypoint"], *image["Cmd"]]
    )
    cleanup.callback(engine.wait)
    cleanup.callback(engine.kill)
    health = [*inside, f"CKPTD_TOKEN={SECRET}", *image["Healthcheck"]["Test"][1:]]
    eventually(lambda: subprocess.run(health, capture_output=True, check=False).returncode == 0)
    status = json.loads(output_of(*health, "--json"))
    assert (status["pid"], uid > 0) == (1, True)

    short = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckptd-test-")), "volume")
    short.symlink_to(root / "run/ckptd")
    as_user(0, [], save_and_restore, {"CKPTD_ADDRESS": f"unix:{short}/buffer/grpc.sock", "CKPTD_TOKEN": SECRET}, "shm")
    psutil.Process(engine.pid).children()[0].terminate()
    assert engine.wait(60) == 0
    assert subprocess.run(health, capture_output=True, check=False).returncode == 1
    assert cli("verify", "run", "--store", root / "checkpoints").stdout.endswith("All are sound.\n")
