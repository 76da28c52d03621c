"""Reads manifests, and does for a container what a kubelet would, as far as one host allows."""

import contextlib
import ctypes
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import yaml

from .processes import BIN, eventually

# Where the containers mount the node's folder.
BUFFER = "/run/ckptd/buffer"


def of_kind(manifests, kind):
    return next(document for document in yaml.safe_load_all(manifests) if document and document["kind"] == kind)


def is_valid(manifests, folder):
    """Kinds that are not Kubernetes' own pass unchecked."""
    (folder / "all.yaml").write_text(manifests)
    command = [BIN / "kubernetes-validate", "--strict", folder / "all.yaml"]
    return subprocess.run(command, check=False).returncode == 0


def request(namespace, port, path, scheme="HTTP", token=None, method="GET"):
    """From inside a network namespace. `None` if nothing listens."""

    def get():
        # It moves this thread alone.
        with open(f"/proc/{namespace.pid}/ns/net") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        headers = {"Host": "10.1.2.3"} | ({"Authorization": f"Bearer {token}"} if token else {})
        with contextlib.suppress(httpx.TransportError):
            # A kubelet checks no certificate either.
            return httpx.request(method, f"{scheme.lower()}://127.0.0.1:{port}{path}", headers=headers, verify=False)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(get).result()


def probe(*args, **options):
    return (reply := request(*args, **options)) and reply.status_code


class Node:
    """A host of a `Network`. `paths` has the folder that stands for each that a container mounts."""

    def __init__(self, name, namespace, paths, secrets):
        self.namespace = namespace
        self._fields = {"spec.nodeName": name, "status.hostIP": namespace.address}
        self._paths = paths
        self._secrets = secrets

    def _mounted(self, text):
        return re.sub("|".join(self._paths), lambda match: str(self._paths[match[0]]), text)

    def variables(self, container):
        found = {}
        for source in container.get("envFrom", ()):
            found |= self._secrets[source["secretRef"]["name"]]
        for variable in container.get("env", ()):
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    found[variable["name"]] = self._secrets[name][key]
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    found[variable["name"]] = self._fields[path]
                case _:
                    found[variable["name"]] = self._mounted(variable["value"])
        return found

    def start(self, pod, container, name):
        """Under its own uid, groups, host name and process ids. Only its right to read this Python is not a pod's."""
        env, security = self.variables(container), pod.get("securityContext", {}) | container.get("securityContext", {})
        words = [*container.get("command", ["ckptd"]), *container.get("args", ())]
        words = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], self._mounted(word)) for word in words]
        rights = [*security.get("capabilities", {}).get("add", ()), "dac_read_search"]
        kept = ",".join(["-all", *(f"+{right.lower()}" for right in rights)])
        groups = ",".join(map(str, [gid := security.get("runAsGroup", 0), *security.get("supplementalGroups", ())]))
        command = [*self.namespace.prefix, "unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        command += ["sh", "-c", f'echo {name} > /proc/sys/kernel/hostname && exec "$@"', "pod", "setpriv"]
        command += [f"--reuid={security['runAsUser']}", f"--regid={gid}", f"--groups={groups}", "--pdeathsig=KILL"]
        command += [f"--{kind}={kept}" for kind in ("inh-caps", "ambient-caps", "bounding-set")]
        return subprocess.Popen([*command, *words], env=os.environ | {"no_proxy": "*"} | env)

    def run_pod(self, pod, name, cleanup):
        """Its init containers, and then its container until the probes pass."""
        for container in pod.get("initContainers", ()):
            assert self.start(pod, container, name).wait() == 0
        (container,) = pod["containers"]
        process = self.start(pod, container, name)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            asked = container[kind]["httpGet"]
            eventually(lambda asked=asked: process.poll() is not None or probe(self.namespace, **asked) == 200)
        assert process.poll() is None
        return process


def stop(process):
    """As when its pod is deleted. Returns the container's status."""
    psutil.Process(process.pid).children()[0].terminate()
    return process.wait()
