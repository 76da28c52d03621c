import json
from urllib.parse import quote_plus

import pytest

from ckptd_common.hiding import scrub


@pytest.mark.parametrize("url", ["https://{}@host", "git+ssh://{}@host", "gs://{}@bucket", "az://user:{}@ours"])
def test_what_comes_before_a_host_is_masked_under_any_scheme(url):
    assert "token" not in scrub(url.format("token"))


def test_an_azure_container_is_no_secret():
    assert scrub("can't list az://box@ours/runs") == "can't list az://box@ours/runs"


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "my.secret", "GITHUB_PAT", "VAULT_SECRET_ID", "TOKEN_2"]
)
@pytest.mark.parametrize("value", ["hf_abcdefgh", "two words/and'\"\\é", "line one of a key\nline two"])
def test_a_secret_variable_is_masked_however_it_is_quoted(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    said = f"x{value}x {value!r} {json.dumps(value)} {quote_plus(value)}"
    assert scrub(said) == "x***x '***' \"***\" ***"


@pytest.mark.parametrize(
    ("name", "value", "said", "left"),
    [
        ("DB_PASSWORD", "hunter2", "hunter2 or hunter22", "*** or hunter22"),
        ("DATABASE_URL", "postgres://me:a%2Blong-one@db/x", "wrong: a+long-one", "wrong: ***"),
        ("API_KEYS", "first-of-two-long-keys,second-of-two-long-keys", "second-of-two-long-keys?", "***?"),
        ("UNRELATED", "", "Authorization: Bearer from_a_file_0123456789", "Authorization: Bearer ***"),
    ],
)
def test_short_secrets_and_parts_of_variables_are_masked(monkeypatch, name, value, said, left):
    monkeypatch.setenv(name, value)
    assert scrub(said) == left


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("TOKENIZER", "meta-llama/Llama"), ("MAX_TOKENS", "100000000"), ("PAD_TOKEN_ID", "50256")),
        *(("PWD", "/a/folder/that/has/gone"), ("HF_TOKEN_PATH", "cache/token"), ("SORT_KEY", "step")),
        *(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true"), ("GOOGLE_APPLICATION_CREDENTIALS", __file__)),
    ],
)
def test_other_variables_are_left(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert scrub(f"it is {value}.") == f"it is {value}."
