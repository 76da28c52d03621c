from pathlib import Path

from ckptd_proto import places


def test_stores_and_addresses_as_people_type_them():
    buckets = ["s3://b/runs", "s3://b/runs/", " S3://b//runs\n", "s3a://b/runs", Path("s3://b/runs")]
    assert {places.store_url(text) for text in buckets} == {"s3://b/runs"}
    folders = ["/no/a b", "/no/a b/", "file:///no/a%20b", "file:/no/a b", "/no/x/../a b"]
    assert {places.store_url(text) for text in folders} == {"/no/a b"}
    assert {places.address(text) for text in ["unix:/a/b", "unix:///a/b", "/a/b"]} == {"unix:/a/b"}
    assert {places.address(text) for text in ["80", ":80", "http://127.0.0.1:80/"]} == {"127.0.0.1:80"}
    assert places.address("[::1]:80") == "[::1]:80"
