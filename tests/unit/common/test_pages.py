from ckptd_common import pages


def test_the_cores_of_numa_nodes(tmp_path):
    for name, mask in {"node0": "00000001,0000000f\n", "node1": "00000002,000000f0\n", "node2": "0,0\n"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "cpumap").write_text(mask)
    (tmp_path / "possible").write_text("0-2\n")
    assert pages.numa_nodes(tmp_path) == {0: {0, 1, 2, 3, 32}, 1: {4, 5, 6, 7, 33}, 2: set()}
