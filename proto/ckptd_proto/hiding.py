"""Keeps secrets out of logs and messages."""

import os
import re

from . import schemes

_VARIABLES = ("CKPTD_TOKEN", *(name for scheme in schemes.ALL for name in scheme.secret_variables))
# Hiding a shorter one would garble ordinary words, and so give it away.
_SHORTEST = 8
_URL_PASSWORD = re.compile(r"(?i)\b((?:https?|socks\w*|s3a?)://)[^/\s@]+@|(://)[^/\s@:]*:[^/\s@]+@")
# The parts of a signed URL, or of Azure's connection string, that give access.
_NAMED = re.compile(r"(?i)(?<![a-z])(sig|signature|accountkey|sharedaccesssignature|access_token)=[^\s&;'\"<)]+")


def scrub(text: str) -> str:
    """Libraries quote their settings in errors, and servers quote the requests."""
    for name in _VARIABLES:
        if len(secret := os.environ.get(name, "").strip().strip("\"'")) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _NAMED.sub(r"\1=***", _URL_PASSWORD.sub(r"\1\2***@", text))
