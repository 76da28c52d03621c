from pathlib import Path

import pytest

from ckptd_service import host

NETWORK = ["nfs4", "lustre", "gpfs", "cifs", "fuse.gcsfuse"]


@pytest.mark.parametrize("kind", ["ext4", "xfs", "overlay", "tmpfs", *NETWORK])
def test_a_network_folder_is_told_from_a_local_one(tmp_path, monkeypatch, kind):
    mounts = (
        "21 1 4095:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
        f"22 1 0:50 / {tmp_path}/a\\040-\\040b rw shared:7 master:1 - {kind} source rw\n"
    )
    (tmp_path / "link").symlink_to("a - b")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda _: mounts.encode())
        is_local = host.is_local(tmp_path / "link" / "not" / "made")
    assert is_local == (kind not in NETWORK)


def test_the_real_table_of_mounts_is_understood(fast_folder):
    assert host.is_memory(fast_folder)
    assert host.is_local(fast_folder)
    assert not host.is_local(Path("/proc"))
