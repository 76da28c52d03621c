"""Tells whether a folder goes when this process's container does."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

_LAYERED = ("overlay", "fuse.fuse-overlayfs", "aufs")
# Container runtimes mount these one by one. A file such as /.dockerenv proves nothing: it stays in a virtual machine
# that was made from an image.
_MOUNTED_BY_RUNTIMES = {PurePath("/etc/hosts"), PurePath("/etc/hostname"), PurePath("/run/.containerenv")}
_EMPTY_DIR = "kubernetes.io~empty-dir"


class Mount(NamedTuple):
    point: PurePath
    # The folder of its file system that is seen there.
    source: PurePath
    kind: str


def parse_mounts(mountinfo: str) -> list[Mount]:
    def path(field: str) -> PurePath:
        return PurePath(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))

    lines = [line.split(" ") for line in mountinfo.split("\n") if line]
    return [Mount(path(fields[4]), path(fields[3]), fields[fields.index("-") + 1]) for fields in lines]


def mounts() -> list[Mount]:
    with contextlib.suppress(OSError):
        return parse_mounts(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))
    return []


def mount_of(folder: str | PurePath, among: Sequence[Mount]) -> Mount:
    """Of several on one point, the last hides the others."""
    above = [mount for mount in reversed(among) if PurePath(folder).is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts), default=Mount(PurePath("/"), PurePath("/"), ""))


def goes_with_container(folder: str, among: Sequence[Mount], variables: Mapping[str, str]) -> bool:
    """`folder` is absolute, and has no links."""
    mount = mount_of(folder, among)
    if mount.point != PurePath("/"):
        return _EMPTY_DIR in mount.source.parts
    return (
        "KUBERNETES_SERVICE_HOST" in variables
        or variables.get("container") in ("docker", "podman", "oci")
        or mount.kind in _LAYERED
        or any(other.point in _MOUNTED_BY_RUNTIMES for other in among)
    )
