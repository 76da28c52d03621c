"""Keeps secrets out of logs and messages."""

import os
import re

from . import schemes
from .spelling import unquoted

_VARIABLES = ("CKPTD_TOKEN", "CKPTD_READ_TOKEN", *(name for scheme in schemes.ALL for name in scheme.secret_variables))
# Hiding a shorter one would garble ordinary words, and so give it away.
_SHORTEST = 8
_URL_USER = re.compile(r"(?<!\w)(\w*)://([^/\s@]+)@")
# The parts of a signed URL, or of Azure's connection string, that give access.
_NAMED = re.compile(r"(?i)(?<![a-z])(sig|signature|accountkey|sharedaccesssignature|access_token)=[^\s&;'\"<)]+")


def _without_user(match: re.Match[str]) -> str:
    is_container = schemes.named(match[1]) is schemes.AZURE and ":" not in match[2]
    return match[0] if is_container else f"{match[1]}://***@"


def scrub(text: str) -> str:
    """Libraries quote their settings in errors, and servers quote the requests."""
    for name in _VARIABLES:
        if len(secret := unquoted(os.environ.get(name, ""))) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _NAMED.sub(r"\1=***", _URL_USER.sub(_without_user, text))
