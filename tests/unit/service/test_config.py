import dataclasses

import pytest

from ckptd_service import config
from ckptd_service.waits import Waits


def test_sizes_as_people_type_them():
    for size, spellings in {
        64 * 2**30: ["64Gi", "64GiB", "64 GiB", " 64gib ", "65536Mi", "68719476736"],
        64 * 10**9: ["64G", "64GB", "64 gb", "64g", "64e9", "0.064T", "64\u00a0GB"],
    }.items():
        assert [config.parse_size(spelling) for spelling in spellings] == [size] * len(spellings)
    for unclear in ("", "1,5G", "65,536 MiB", "64_000", "-1G", "64 Gx", "50%"):
        with pytest.raises(ValueError, match="not a size"):
            config.parse_size(unclear)


def test_durations_as_people_type_them():
    assert {config.parse_seconds(text) for text in ("90", "90s", " 1m30s", "1.5 Min", "1 min 30 s", "90000ms")} == {90}
    for unclear in ("", "-1", "1m30", "1:30"):
        with pytest.raises(ValueError, match="not a duration"):
            config.parse_seconds(unclear)


def test_waits_as_people_type_them():
    spellings = ["peer_gone=90,tick=50ms", " Peer-Gone = 1m30s , tick=0.05 ,", "tick=1s,peer_gone=90s,tick=50 ms"]
    assert {config.parse_waits(text) for text in spellings} == {dataclasses.replace(Waits(), peer_gone=90, tick=0.05)}
    for unclear, complaint in [
        ("peer_gon=1s", "no wait called 'peer_gon'. The names: tick, "),
        ("30s", "is not NAME=TIME"),
        ("tick=", "is not NAME=TIME"),
        ("tick=1s peer_gone=2s", "not a duration"),
        ("tick=0", "must be more than 0"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            config.parse_waits(unclear)


def test_rates_as_people_type_them():
    in_bits = ["10Gbit/s", "10 Gbit", "10Gbps", "10 gbps", "10Gb/s", "10000 Mbit/s", " 10 Gbits/sec "]
    in_bytes = ["1.25GB/s", "1.25 GBps", "1250MB/s", "1250 MB / s", "1.25GB", "1.25\u00a0GB/s"]
    assert {config.parse_bandwidth(text) for text in in_bits + in_bytes} == {1.25e9}
    assert config.parse_bandwidth("500MiB/s") == 500 * 2**20
    assert {config.parse_bandwidth(text) for text in ("0", "off", "None", "unlimited")} == {None}
    for unclear, complaint in [
        *((text, "bits or bytes") for text in ("10G", "10gb/s", "10 GBPS", "1000000000")),
        *((text, "not a rate") for text in ("fast", "50%", "-1GB/s", "1,250MB/s", "1GB/min")),
        ("10kB/s", "1MB/s or more"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            config.parse_bandwidth(unclear)


def test_counts_of_connections_as_people_type_them():
    assert {config.parse_connections(text) for text in ("64", " 64 ", "064")} == {64}
    for unclear in ("-1", "1.5", "many", "5000"):
        with pytest.raises(ValueError, match=unclear):
            config.parse_connections(unclear)


def test_addresses_to_advertise_as_people_type_them():
    for expected, spellings in {
        (None, 0): ["", "0.0.0.0", "::", ":0"],
        (None, 7000): ["7000", ":7000", "0.0.0.0:7000", "[::]:7000"],
        ("node-a.svc", 0): ["node-a.svc", " Node-A.svc ", "grpc://node-a.svc/"],
        ("10.0.0.1", 7000): ["10.0.0.1:7000", "tcp://10.0.0.1:7000"],
        ("10.7.0.2", 8479): ["10.7.0.2:8479", "[10.7.0.2]:8479"],
        ("fd00::1", 0): ["fd00::1", "[fd00::1]"],
    }.items():
        assert {config.parse_advertise(text) for text in spellings} == {expected}
    for unclear in ("$(POD_IP):7000", "node a", "node:70000", "node:http", "me@node", "node/path", "s3://node", "[::1"):
        with pytest.raises(ValueError, match="not an address"):
            config.parse_advertise(unclear)


def spill_of(tmp_path, folder=None, size=None, role="sidecar"):
    given = {"--store": str(tmp_path / "store"), "--buffer-dir": str(tmp_path / "buffer"), "--buffer-size": "1Mi"}
    settings = config.settings(given | {"--spill-dir": folder, "--spill-size": size}, role)
    return settings.spill_dir, settings.spill_size


def test_a_spill_folder_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for typed in ("my spill", "./my spill/", "~/my spill", f'"{tmp_path}/my spill"', "my spill\r"):
        assert spill_of(tmp_path, typed, " 2 MiB") == (tmp_path / "my spill", 2 << 20)
    assert spill_of(tmp_path, "", "") == (None, 0)
    assert spill_of(tmp_path, "spill", "2Mi", "embedded")[0].parent == tmp_path / "spill"


@pytest.mark.parametrize(
    ("folder", "size", "complaint"),
    [
        (None, "1G", "--spill-size: there is no spill folder"),
        ("buffer/", None, "--spill-dir: buffer/ is the buffer's own folder"),
        ("s3://bucket/spill", None, "is not a folder's path"),
        ("spill", "500", "--spill-size: '500' is only 500 B"),
        ("spill", "50%", "--spill-size: '50%' is not a size"),
        ("spill", "9000T", "--spill-size: .* more than the .* of the volume .* another --spill-dir"),
        ("/dev/shm/spill", None, "--spill-dir: /dev/shm/spill is in memory too"),
    ],
)
def test_a_spill_folder_that_will_not_do(tmp_path, monkeypatch, folder, size, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=complaint):
        spill_of(tmp_path, folder, size)
