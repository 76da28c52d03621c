from pathlib import Path

import pytest

from ckptd_proto import places


def test_stores_and_addresses_as_people_type_them():
    buckets = ["s3://b/runs", "s3://b/runs/", " S3://b//runs\n", "s3a://b/runs", Path("s3://b/runs")]
    assert {places.store_url(text) for text in buckets} == {"s3://b/runs"}
    folders = ["/no/a b", "/no/a b/", "file:///no/a%20b", "file:/no/a b", "/no/x/../a b"]
    assert {places.store_url(text) for text in folders} == {"/no/a b"}
    assert {places.address(text) for text in ["unix:/a/b", "unix:///a/b", "/a/b"]} == {"unix:/a/b"}
    assert {places.address(text) for text in ["80", ":80", "http://127.0.0.1:80/"]} == {"127.0.0.1:80"}
    assert places.address("[::1]:80") == "[::1]:80"


@pytest.mark.parametrize("form", ['"{}"', "'{}'", ' "{}"\r\n', "\u201c{}\u201d", "\ufeff{}", "\"'{}'\"", '" {} "'])
def test_quotes_that_an_env_file_leaves_on(form):
    for store in ("s3://b/runs", "/no/runs"):
        assert places.store_url(form.format(store)) == store
    assert places.address(form.format("unix:/a/b")) == "unix:/a/b"


SLIPS = [
    *("s3:bucket/runs", "S3:bucket", "s3//bucket/runs", "s3;//bucket", "s3:\\\\bucket", "gs:bucket", "./s3://bucket"),
    *("/work/s3:/bucket", "arn:aws:s3:::bucket", "bucket.s3.amazonaws.com/runs", "CKPTD_STORE=s3://b", '"s3://b'),
    *("$BUCKET/runs", "/data/${USER}", "$(STORE)", "{{ store }}", "<bucket>/runs", "%STORE%", "~nobody-here/runs"),
    *("/data/runs # fast disk", "/data/a\n/data/b", "None", "C:\\runs", "me@host:runs", "/data/runs'", '""'),
]


@pytest.mark.parametrize("typed", SLIPS)
def test_a_slip_never_becomes_a_folder(typed):
    with pytest.raises(ValueError, match="the store"):
        places.store_url(typed)


def test_odd_folders_that_are_meant(tmp_path, monkeypatch):
    for name in ("2026-01-01T10:00", "lr=0.1,bs=8", "100% (new)", "s3", "it's#1"):
        assert places.store_url(tmp_path / name) == str(tmp_path / name)
    (odd := tmp_path / "$odd").mkdir()
    monkeypatch.chdir(odd)
    assert places.store_url(places.store_url("runs")) == str(odd / "runs")
    # What the first release has made of a quoted store is not passed over in silence.
    (made := odd / '"s3:' / 'b"').mkdir(parents=True)
    with pytest.raises(ValueError, match="may hold checkpoints"):
        places.store_url('"s3://b"')
    assert places.store_url(made) == str(made)
