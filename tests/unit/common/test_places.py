from pathlib import Path

import pytest

from ckptd_common import cloud_urls, store_names
from ckptd_proto import places


def test_stores_and_addresses_as_people_type_them():
    buckets = ["s3://b/runs", "s3://b/runs/", " S3://b//runs\n", "s3a://b/runs", Path("s3://b/runs")]
    assert {store_names.store_url(text) for text in buckets} == {"s3://b/runs"}
    folders = ["/no/a b", "/no/a b/", "file:///no/a%20b", "file:/no/a b", "/no/x/../a b"]
    assert {store_names.store_url(text) for text in folders} == {"/no/a b"}
    assert {places.address(text) for text in ["unix:/a/b", "unix:///a/b", "/a/b"]} == {"unix:/a/b"}
    assert {places.address(text) for text in ["80", ":80", "http://127.0.0.1:80/"]} == {"127.0.0.1:80"}
    assert places.address("[::1]:80") == "[::1]:80"


@pytest.mark.parametrize("form", ['"{}"', "'{}'", ' "{}"\r\n', "\u201c{}\u201d", "\ufeff{}", "\"'{}'\"", '" {} "'])
def test_quotes_that_an_env_file_leaves_on(form):
    for store in ("s3://b/runs", "/no/runs"):
        assert store_names.store_url(form.format(store)) == store
    assert places.address(form.format("unix:/a/b")) == "unix:/a/b"


PASTED = {
    "gs://our.bucket/a b": [
        *("gcs://our.bucket/a b/", "GS://our.bucket//a b", "https://storage.googleapis.com/our.bucket/a%20b"),
        *("https://our.bucket.storage.googleapis.com/a%20b", "https://storage.cloud.google.com/our.bucket/a%20b?x=1"),
        "https://console.cloud.google.com/storage/browser/our.bucket/a%20b;tab=objects?project=ours",
    ],
    "az://box/a b": ["azure://box/a b/", "abfs://box/a b", Path("az://box/a b")],
    "az://box@ours/a b": [
        *("abfss://box@ours.dfs.core.windows.net/a b", "wasbs://box@ours.blob.core.windows.net/a b"),
        *("https://Ours.blob.core.windows.net/box/a%20b/", "https://ours.dfs.core.windows.net/box/a%20b"),
        *("azure://ours.blob.core.windows.net/box/a b", "https://ours.privatelink.blob.core.windows.net/box/a b"),
    ],
    "az://box@ours.blob.core.usgovcloudapi.net": ["abfss://box@ours.dfs.core.usgovcloudapi.net/"],
}


@pytest.mark.parametrize("url", PASTED)
def test_the_spellings_of_google_and_azure(url):
    assert {store_names.store_url(text) for text in [url, *PASTED[url]]} == {url}


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("https://ours.blob.core.windows.net/box?sp=r&sig=SECRET", "AZURE_STORAGE_SAS_TOKEN"),
        ("https://elsewhere.test/box?sp=r&sig=SECRET", "neither a folder"),
        ("ours.blob.core.windows.net/box?sig=SECRET", "looks like a remote store"),
        ("AccountName=ours;AccountKey=SECRET/SECRET==", "AZURE_STORAGE_CONNECTION_STRING"),
        ("s3://user:SECRET@bucket", "no valid bucket"),
        ("abfss://box@ours.dfs.core.windows.net.elsewhere.test", "no valid bucket"),
        ("https://ours-secondary.blob.core.windows.net/box", "neither a folder"),
        ("https://ours.blob.core.windows.net/", "no valid bucket"),
        ("az://My_Box/runs", "lower-case"),
        ("gs://Bucket", "lower case"),
    ],
)
def test_a_store_that_is_refused_is_quoted_without_its_secret(typed, said):
    with pytest.raises(ValueError, match=said) as raised:
        store_names.store_url(typed)
    assert "SECRET" not in str(raised.value)


def test_an_azure_account_may_go_unsaid_on_one_side():
    assert cloud_urls.is_same_store("az://box/runs", "az://box@ours/runs")
    assert not cloud_urls.is_same_store("az://box@other/runs", "az://box@ours/runs")
    assert not cloud_urls.is_same_store("az://box/runs", "gs://box/runs")


SLIPS = [
    *("s3:bucket/runs", "S3:bucket", "s3//bucket/runs", "s3;//bucket", "s3:\\\\bucket", "gs:bucket", "./s3://bucket"),
    *("/work/s3:/bucket", "arn:aws:s3:::bucket", "bucket.s3.amazonaws.com/runs", "CKPTD_STORE=s3://b", '"s3://b'),
    *("$BUCKET/runs", "/data/${USER}", "$(STORE)", "{{ store }}", "<bucket>/runs", "%STORE%", "~nobody-here/runs"),
    *("/data/runs # fast disk", "/data/a\n/data/b", "None", "C:\\runs", "me@host:runs", "/data/runs'", '""'),
]


@pytest.mark.parametrize("typed", SLIPS)
def test_a_slip_never_becomes_a_folder(typed):
    with pytest.raises(ValueError, match="the store"):
        store_names.store_url(typed)


def test_odd_folders_that_are_meant(tmp_path, monkeypatch):
    for name in ("2026-01-01T10:00", "lr=0.1,bs=8", "100% (new)", "s3", "it's#1"):
        assert store_names.store_url(tmp_path / name) == str(tmp_path / name)
    (odd := tmp_path / "$odd").mkdir()
    monkeypatch.chdir(odd)
    assert store_names.store_url(store_names.store_url("runs")) == str(odd / "runs")
    # What the first release has made of a quoted store is not passed over in silence.
    (made := odd / '"s3:' / 'b"').mkdir(parents=True)
    with pytest.raises(ValueError, match="may hold checkpoints"):
        store_names.store_url('"s3://b"')
    assert store_names.store_url(made) == str(made)
