import os
from pathlib import Path

import pytest

from ckptd_service import host

NETWORK = ["nfs4", "lustre", "gpfs", "cifs", "fuse.gcsfuse"]


@pytest.mark.parametrize("kind", ["ext4", "xfs", "overlay", "tmpfs", *NETWORK])
def test_a_network_folder_is_told_from_a_local_one(tmp_path, monkeypatch, kind):
    device = tmp_path.stat().st_dev
    mounts = (
        "21 1 4095:1 / /other rw,relatime - ext4 /dev/sda1 rw\n"
        f"22 1 {os.major(device)}:{os.minor(device)} / /mnt/a\\040-\\040b rw shared:7 master:1 - {kind} source rw\n"
    )
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", lambda *_, **__: mounts)
        is_local = host.is_local(tmp_path / "not" / "made")
    assert is_local == (kind not in NETWORK)


def test_the_real_table_of_mounts_is_understood(fast_folder):
    assert host.is_memory(fast_folder)
    assert host.is_local(fast_folder)
    assert not host.is_local(Path("/proc"))
