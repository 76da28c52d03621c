import pytest

from ckptd_proto.hiding import scrub


@pytest.mark.parametrize("url", ["https://{}@host", "git+ssh://{}@host", "gs://{}@bucket", "az://user:{}@ours"])
def test_what_comes_before_a_host_is_masked_under_any_scheme(url):
    assert "token" not in scrub(url.format("token"))


def test_an_azure_container_is_no_secret():
    assert scrub("can't list az://box@ours/runs") == "can't list az://box@ours/runs"
