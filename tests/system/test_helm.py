"""The Helm chart and the JobSet that uses it."""

import contextlib
import json
import os
import shutil
import subprocess
import types

import pytest
import yaml

from ckptd_service import config, host
from support.cluster import Network, Ranks, restore, save, wait
from support.kubernetes import BUFFER, Node, is_valid, of_kind, probe, request, stop
from support.processes import ROOT, certificate, eventually, need, output_of
from support.s3 import S3Server
from support.states import weights

CHART = ROOT / "deploy" / "helm" / "ckptd"
JOBSET = yaml.safe_load((ROOT / "deploy" / "jobset.yaml").read_text())
JOB = JOBSET["spec"]["replicatedJobs"][0]["template"]
TRAINER = JOB["spec"]["template"]["spec"]
TOKENS = {"token": "the-full-token", "read-token": "the-read-only-token"}

EVERYTHING = {
    "image": {"pullSecrets": ["by-name", {"name": "as-kubernetes-has-it"}], "pullPolicy": "Always"},
    "storeSecret": "keys",
    "env": {"AWS_REGION": "eu-west-1", "CKPTD_MAX_BANDWIDTH": "1GB/s", "CKPTD_STORE_TRIES": 1000000},
    "group": 1000680000,
    "hostNetwork": True,
    "spill": {"hostPath": "/mnt/nvme/ckptd", "size": "1.5 Ti"},
    "tls": {"secret": "tls", "serverName": "ckptd.test"},
    "nodeSelector": {"nvidia.com/gpu.present": True},
    "priorityClassName": "system-node-critical",
    "updateStrategy": {"type": "OnDelete"},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/ckptd", "on": True}},
    "podLabels": {"azure.workload.identity/use": True},
    "podAnnotations": {"note": "a: b"},
    "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}],
    "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    "store": "/shared/runs",
    "dashboard": {"enabled": True},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True},
}


def helm(*args, **values):
    command = [need("helm"), *args, CHART, "--values", "-"]
    given = json.dumps({"store": "s3://bucket/runs"} | values)
    return subprocess.run(command, input=given, capture_output=True, text=True, check=False)


def render(**values):
    done = helm("template", "ckptd", **values)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pod_of(manifests, kind="DaemonSet"):
    return of_kind(manifests, kind)["spec"]["template"]["spec"]


@pytest.mark.slow
@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["plain", "all"])
def test_it_passes_helm_lint_and_the_schemas(values, tmp_path):
    done = helm("lint", "--strict", **values)
    assert (done.returncode, "0 chart(s) failed" in done.stdout) == (0, True), done.stdout
    assert is_valid(render(**values), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"store": ""}, "--set store=s3://bucket/runs"),
        ({"store": "bucket/runs"}, "would be a folder inside the pod"),
        (EVERYTHING | {"store": "/shared-2/runs"}, "would be a folder inside the pod"),
        ({"bufferSize": 64}, "Write it like 64Gi"),
        ({"bufferSize": "64G"}, "Write it like 64Gi"),
        ({"extraMemory": "100Mi"}, "300Mi or more"),
        ({"hostPath": "/dev/shm/"}, "a folder of its own"),
        ({"spill": {"hostPath": "/mnt/nvme/"}}, "a folder of its own"),
        ({"spill": {"size": "1Ti"}}, "name the folder too"),
        ({"tls": {"secret": "tls"}}, "tls.serverName"),
        ({"ports": {"http": 8479}}, "must all differ"),
        ({"env": {"CKPTD_BUFFER_SIZE": "8Gi"}}, "such as bufferSize"),
        ({"image": {"repository": "ckptd:1", "tag": "2"}}, "has a tag already"),
        ({"buffersize": "64Gi"}, "buffersize"),
        ({"dashboard": {"enable": True}}, "enable"),
    ],
)
def test_a_bad_value_is_named(values, said):
    done = helm("template", "ckptd", **values)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ({"repository": "host:5000/ckptd"}, "host:5000/ckptd:0.2.0"),
        ({"repository": "team/ckptd:2"}, "team/ckptd:2"),
        ({"tag": 20261230}, "ckptd:20261230"),
        ({"tag": "sha256:abc"}, "ckptd@sha256:abc"),
    ],
)
def test_an_image_as_people_name_it(image, expected):
    pod = pod_of(render(image=image))
    assert {container["image"] for container in (*pod["initContainers"], *pod["containers"])} == {expected}


@pytest.mark.parametrize("size", ["512Mi", "64 GiB", "1.5Ti"])
def test_the_pod_has_memory_for_its_buffer_and_time_for_its_drain(size):
    pod = pod_of(render(bufferSize=size))
    (sidecar,) = pod["containers"]
    flags = dict(arg.split("=") for arg in sidecar["args"][1:])
    assert config.parse_size(flags["--buffer-size"]) == config.parse_size(size)
    assert config.parse_size(sidecar["resources"]["limits"]["memory"]) >= config.parse_size(size) + host.OWN_MEMORY
    assert config.parse_seconds(flags["--drain-timeout"]) < pod["terminationGracePeriodSeconds"]


def tolerates(pod, key):
    """Kubernetes' rule, for a NoSchedule taint with no value."""
    return any(t.get("key", key) == key and t.get("effect", "NoSchedule") == "NoSchedule" for t in pod["tolerations"])


def test_an_autoscaler_leaves_the_sidecar_time_to_flush():
    pod = pod_of(render())
    assert tolerates(pod, "nvidia.com/gpu")
    assert not any(tolerates(pod, key) for key in ("karpenter.sh/disrupted", "karpenter.sh/disruption"))
    assert helm("template", "ckptd", "--api-versions=karpenter.sh/v1").returncode == 0
    annotations = JOB["spec"]["template"]["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


@pytest.mark.slow
@pytest.mark.parametrize("toleration", [{}, {"effect": "NoSchedule"}, {"key": "karpenter.sh/disrupted"}])
def test_a_toleration_of_karpenters_taint_is_refused_where_that_runs(toleration):
    tolerations = [{"operator": "Exists"} | toleration]
    assert tolerates(pod_of(render(tolerations=tolerations)), "karpenter.sh/disrupted")
    done = helm("template", "ckptd", "--api-versions=karpenter.sh/v1", tolerations=tolerations)
    assert (done.returncode, "Karpenter's own taint" in done.stderr) == (1, True), done.stderr


def test_prometheus_gets_the_alerts_and_only_the_read_only_token():
    manifests = render(**EVERYTHING)
    alerts = yaml.safe_load((ROOT / "deploy" / "monitoring" / "alerts.yaml").read_text())
    assert of_kind(manifests, "PrometheusRule")["spec"] == alerts
    monitor, sidecars = of_kind(manifests, "PodMonitor")["spec"], of_kind(manifests, "DaemonSet")["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= sidecars["metadata"]["labels"].items()
    (endpoint,), (sidecar,) = monitor["podMetricsEndpoints"], sidecars["spec"]["containers"]
    assert endpoint["port"] in [port["name"] for port in sidecar["ports"]]
    assert {"name": "CKPTD_READ_TOKEN", "valueFrom": {"secretKeyRef": endpoint["authorization"]["credentials"]}} in (
        sidecar["env"]
    )
    assert {"name": "CKPTD_STORE_TRIES", "value": "1000000"} in sidecar["env"]


@pytest.mark.slow
def test_the_jobset_passes_its_schemas(tmp_path):
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec

    # Its model drops a field that it does not know. It lacks the Job's own, which is checked as a Job.
    spec = JOBSET["spec"] | {"replicatedJobs": [job | {"template": {}} for job in JOBSET["spec"]["replicatedJobs"]]}
    assert JobsetV1alpha2JobSetSpec.from_dict(spec).to_dict() == spec
    assert is_valid(json.dumps({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}} | JOB), tmp_path)
    name, job = JOBSET["metadata"]["name"], JOBSET["spec"]["replicatedJobs"][0]["name"]
    assert f"--master-addr={name}-{job}-0-0.{name} " in TRAINER["containers"][0]["command"][-1]


def become(me, uid, groups):
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)


def save_padded(me, step):
    me.ckpt.save(step, weights(step, 17)).wait("buffered")


def transport(me):
    """It is shared memory if this process has a slot mapped."""
    with open("/proc/thread-self/maps") as maps:
        return "shm" if ".slot" in maps.read() else "stream"


@pytest.mark.slow
@pytest.mark.parametrize("tls", [{}, EVERYTHING["tls"]], ids=["plain", "tls"])
def test_trainers_are_all_killed_and_replaced_and_resume_from_memory(tls, cleanup, tmp_path, fast_folder):
    if not Network.is_possible():
        pytest.skip("needs network namespaces")
    need("minio")
    network = cleanup.enter_context(contextlib.closing(Network()))
    (tmp_path / "minio" / "bucket").mkdir(parents=True)
    s3 = cleanup.enter_context(contextlib.closing(S3Server("minio", tmp_path / "minio", network.switch)))
    dashboard, brief = {"enabled": True, "allowChanges": False}, {"CKPTD_DRAIN_GRACE": "1s"}
    spill = {"hostPath": "/mnt/nvme/ckptd", "size": "64Mi"}
    manifests = render(storeSecret="keys", bufferSize="16Mi", dashboard=dashboard, tls=tls, env=brief, spill=spill)
    sidecars, scheme = pod_of(manifests), "HTTPS" if tls else "HTTP"
    assert TRAINER["volumes"][0]["hostPath"]["path"] == sidecars["volumes"][0]["hostPath"]["path"]
    files = certificate(tmp_path, "ckptd.test")
    for name, variable in {"tls.crt": "CKPTD_TLS_CERT", "ca.crt": "CKPTD_TLS_CERT", "tls.key": "CKPTD_TLS_KEY"}.items():
        shutil.copyfile(files[variable], tmp_path / name)

    fast_folder.chmod(0o755)
    nodes = []
    for name in ("node-a", "node-b"):
        (fast_folder / name).mkdir()
        (disk := fast_folder / f"disk-of-{name}").mkdir()
        paths = {BUFFER: fast_folder / name, "/var/lib/ckptd/spill": disk, "/run/ckptd-tls": tmp_path}
        nodes.append(Node(name, network.host(), paths, {"ckptd": TOKENS, "keys": s3.env}))
    waiting = nodes[0].start(TRAINER, TRAINER["initContainers"][0], "train-node-0-0")
    cleanup.callback(waiting.kill)
    pods = [node.run_pod(sidecars, f"ckptd-first-{number}", cleanup) for number, node in enumerate(nodes)]
    assert waiting.wait() == 0

    def launch(placement, uid):
        places = []
        for node in placement:
            env = node.variables(TRAINER["containers"][0]) | {"no_proxy": "*"}
            places.append(types.SimpleNamespace(namespace=node.namespace, env=env, address=env["CKPTD_ADDRESS"]))
        ranks = cleanup.enter_context(contextlib.closing(Ranks(places, persist_every=3600)))
        ranks(become, uid, TRAINER["securityContext"]["supplementalGroups"])
        return ranks

    ranks = launch(nodes, TRAINER["securityContext"]["runAsUser"])
    ranks.reach(1)
    assert [c.status for c in ranks.reach(2, "buffered")] == ["buffered"] * 2
    assert ranks(transport) == ["shm"] * 2
    ranks.close()
    ranks = launch(nodes, 2000)
    # Each has a part of the replicated weights from the other.
    assert ranks(restore, skip=["shared", "frozen"]) == [(2, "memory")] * 2
    assert ranks(restore) == [(2, "peer")] * 2
    ranks.reach(3, "buffered")
    ranks.close()
    ranks = launch(nodes[::-1], 3000)
    assert ranks(restore) == [(3, "peer")] * 2

    # Each sidecar gets another pod under the running job, by an update or after it was killed.
    for step, (node, pod) in enumerate(zip(nodes, pods, strict=True), 4):
        ranks.reach(step, "buffered")
        if tls:
            pod.kill()
        else:
            assert stop(pod) == 0
        eventually(lambda node=node: probe(node.namespace, 8477, "/healthz", scheme) is None)
        pods[step - 4] = node.run_pod(sidecars, f"ckptd-second-{step}", cleanup)
        assert [c.status for c in ranks(wait, step)] == ["durable"] * 2
    ranks(save, 6)
    ranks(wait, 6, "buffered")
    job = request(nodes[0].namespace, 8477, "/v1/runs/run/ranks", scheme, TOKENS["read-token"]).json()
    assert [rank["host"] for rank in job["ranks"]] == ["node-b", "node-a"]
    for step in range(7, 10):
        ranks(save_padded, step)
    assert request(nodes[0].namespace, 8477, "/v1/status", scheme, TOKENS["read-token"]).json()["shards"]["spill"] >= 3
    assert probe(nodes[0].namespace, 8477, "/metrics", scheme, TOKENS["read-token"]) == 200
    ranks.close()
    assert [stop(pod) for pod in pods] == [0, 0]
    assert not list(fast_folder.glob("*/*.slot"))

    nodes[0].run_pod(pod_of(manifests, "Deployment"), "ckptd-dashboard", cleanup)
    outlook = request(nodes[0].namespace, 8477, "/v1/runs/run/outlook", scheme, TOKENS["read-token"]).json()
    assert outlook["durable"]["step"] == 9
    assert probe(nodes[0].namespace, 8477, "/v1/flush", scheme, TOKENS["token"], "POST") == 401


def test_the_chart_and_the_package_have_one_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == output_of("ckptd", "--version").strip()
