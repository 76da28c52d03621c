"""Keeps secrets out of logs, messages and the records of a run."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from . import schemes
from .spelling import unquoted

_MASK = "***"
_KNOWN = {name for scheme in schemes.ALL for name in scheme.secret_variables}
# Whole words of a name, so that TOKENIZER and MAX_TOKENS are none. The first kind may end a word, as in PGPASSWORD.
_SECRET_WORD = (
    r"(?:[a-z0-9]*(?:token|secrets?|passwords?|passwd|passphrase|credentials?|(?:api|access|secret|private)keys?)"
    r"|keys?|pass|pwd|pw|pat|creds?|auth|authorization|bearer|jwt|cookies?|dsn|sas|webhook|connection_?string)[0-9]*"
)
_SECRET_NAME = re.compile(rf"(?i)(?:^|[^a-z0-9]){_SECRET_WORD}(?:$|[^a-z0-9])")
_ENDS_SECRET = re.compile(r"(?i)(?:token|secret|password|passwd|_pass|_pwd)$")
# These say where a secret is, or how to use it.
_ABOUT_A_SECRET = re.compile(r"(?i)^PWD$|_(?:file|path|dir|sock|name|type|mode|method)$|^CKPTD_(?:TLS|S3_KMS)_KEY$")
_SWITCHES = {"true", "false", "none", "null", "auto", "enabled", "disabled"}
# A value shorter than the second is masked only if its name leaves no doubt, and only as a word of its own.
_SHORTEST, _SHORTEST_WITHIN_WORDS = 4, 8
_URL_USER = re.compile(r"(?<!\w)(\w*)://([^/\s@]+)@")
# The parts of a signed URL, or of Azure's connection string, that give access.
_NAMED = re.compile(
    r"(?i)(?<![a-z])(sig|signature|accountkey|sharedaccesssignature|access_token|security-token)=([^\s&;'\"<)]+)"
)
_BEARER = re.compile(r"(?i)\b(Bearer) [\w.~+/=-]{16,}")


@functools.cache
def _first_variables() -> list[tuple[str, str]]:
    """A careful program takes a secret out of `os.environ` once it has read it."""
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return [(name, value) for name, _, value in (entry.partition("=") for entry in entries)]
    return []


def _secrets_in(name: str, value: str) -> Iterator[str]:
    # Whatever its name, a variable may hold a URL with a password, or a connection string.
    parts = [unquote(user.partition(":")[2]) for _, user in _URL_USER.findall(value)]
    parts += [secret for _, secret in _NAMED.findall(value)]
    if name in _KNOWN or (_SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name)):
        # A key in base64 may begin with a slash too, but has no dot.
        is_path = value.startswith(("/", "./", "~/")) and ("." in value or os.path.exists(value))
        if is_path or value.lower() in _SWITCHES:
            return
        if len(value) >= _SHORTEST and _ENDS_SECRET.search(name):
            yield value
        # A message may quote one line of a key, or one of several tokens.
        parts += [value, *(part for part in re.split(r"[\s,]+", value) if len(part) >= 2 * _SHORTEST_WITHIN_WORDS)]
    yield from (part for part in parts if len(part) >= _SHORTEST_WITHIN_WORDS)


def _spellings(secret: str) -> set[str]:
    """As it is, and as `repr`, JSON and URLs have it."""
    raw = os.fsencode(secret)
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}


@functools.lru_cache(maxsize=1)
def _secrets(variables: tuple[tuple[str, str], ...]) -> list[str]:
    """The longest first, as one may be a part of another."""
    found = (secret for name, value in variables for secret in _secrets_in(name, unquoted(value)))
    return sorted({spelling for secret in found for spelling in _spellings(secret)}, key=len, reverse=True)


def masker(shortest: int = _SHORTEST) -> Callable[[str], str]:
    """A function that masks the values of this process's variables that look secret, from that length on."""
    # Another thread may be removing one.
    variables = *_first_variables(), *((name, os.environ.get(name, "")) for name in os.environ)
    secrets = [secret for secret in _secrets(variables) if len(secret) >= shortest]

    def mask(text: str) -> str:
        for secret in (secret for secret in secrets if secret in text):
            is_long = len(secret) >= _SHORTEST_WITHIN_WORDS
            text = re.sub(re.escape(secret) if is_long else rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, text)
        return text

    return mask


def _without_user(match: re.Match[str]) -> str:
    is_container = schemes.named(match[1]) is schemes.AZURE and ":" not in match[2]
    return match[0] if is_container else f"{match[1]}://{_MASK}@"


def scrub(text: str) -> str:
    """Libraries quote their settings in errors, and servers quote the requests. Call it before a text is cut."""
    text = _URL_USER.sub(_without_user, masker()(text))
    return _BEARER.sub(rf"\1 {_MASK}", _NAMED.sub(rf"\1={_MASK}", text))
