import pytest

from ckptd_common.containers import goes_with_container, parse_mounts

DISK = "32 2 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw\n"
LAYERS = "32 2 0:50 / / rw - overlay overlay rw,lowerdir=/a:/b\n"
HOSTS = "40 32 254:0 /var/lib/docker/containers/1/hosts /etc/hosts rw - ext4 /dev/vda rw\n"
POD = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}


def volume(point, source="/srv"):
    return f"41 32 254:0 {source} {point} rw - ext4 /dev/vda rw\n"


@pytest.mark.parametrize(
    ("mounts", "variables", "is_lost"),
    [
        (DISK, {}, False),
        (DISK, {"container": "my-blobs"}, False),
        (DISK, POD, True),
        ("", POD, True),
        (DISK, {"container": "podman"}, True),
        (LAYERS, {}, True),
        (DISK + HOSTS, {}, True),
        (LAYERS + volume("/my"), POD, True),
        # On the same device as the root, too.
        (DISK + HOSTS + volume(r"/my\040work"), POD, False),
        (LAYERS + volume(r"/my\040work/checkpoints"), POD, False),
        (LAYERS + volume(r"/my\040work", "/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/code"), POD, True),
    ],
)
def test_a_folder_is_lost_with_a_container_unless_it_is_on_a_volume(mounts, variables, is_lost):
    assert goes_with_container("/my work/checkpoints", parse_mounts(mounts), variables) == is_lost
