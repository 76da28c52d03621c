"""What a bucket that is locked down may demand of each request."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptd_common.spelling import unquoted

_ENCRYPTIONS = {
    **dict.fromkeys(("aes256", "aes-256", "sse-s3"), "AES256"),
    **dict.fromkeys(("aws:kms", "kms", "sse-kms"), "aws:kms"),
    **dict.fromkeys(("aws:kms:dsse", "dsse-kms"), "aws:kms:dsse"),
}
_ACLS = "private public-read authenticated-read bucket-owner-read bucket-owner-full-control"
_STYLES = {"path": "path", "path-style": "path", "virtual": "virtual", "virtual-hosted": "virtual", "auto": ""}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on", "requester"), "true") | dict.fromkeys(
    ("0", "false", "no", "off"), ""
)
# The classes that can't be read at once.
ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")


def variable(setting: str) -> str:
    return f"CKPTD_S3_{setting.upper()}"


def _typed(setting: str) -> str:
    return unquoted(os.environ.get(variable(setting), ""))


def _chosen(setting: str, choices: Mapping[str, str], remedy: str) -> str:
    if not (typed := _typed(setting)):
        return ""
    if (plain := typed.lower().replace("_", "-")) not in choices:
        raise ValueError(f"{variable(setting)}: {typed!r} is not known. {remedy}")
    return choices[plain]


@dataclass(frozen=True)
class S3Settings:
    """Each is as S3 spells it, and empty if the bucket's own default holds."""

    encryption: str = ""
    kms_key: str = ""
    storage_class: str = ""
    acl: str = ""
    requester_pays: str = ""
    addressing: str = ""

    @classmethod
    def from_environment(cls) -> "S3Settings":
        encryption, key = _chosen("encryption", _ENCRYPTIONS, "Write AES256 or aws:kms."), _typed("kms_key")
        if key and not re.fullmatch(r"[!-~]+", key):
            raise ValueError(f"{variable('kms_key')}: {key!r} is no key. Give its ARN, its id or alias/NAME.")
        if key and encryption == "AES256":
            raise ValueError(
                f"{variable('kms_key')} is set, and {variable('encryption')}=AES256 uses no key. Unset one."
            )
        # Other services have classes of their own, so the server judges the name.
        storage_class = re.sub("[- ]", "_", _typed("storage_class").upper())
        if storage_class in ARCHIVES or not re.fullmatch(r"[A-Z0-9_]*", storage_class):
            raise ValueError(
                f"{variable('storage_class')}: a checkpoint could not be read from {storage_class!r}. "
                "Choose a class such as STANDARD_IA, INTELLIGENT_TIERING or GLACIER_IR."
            )
        return cls(
            encryption=encryption or (key and "aws:kms"),
            kms_key=key,
            storage_class=storage_class,
            acl=_chosen("acl", {acl: acl for acl in _ACLS.split()}, "Write one such as bucket-owner-full-control."),
            requester_pays=_chosen("requester_pays", _SWITCH, "Write true or false."),
            addressing=_chosen("addressing", _STYLES, "Write path or virtual."),
        )

    @property
    def for_all(self) -> dict[str, Any]:
        """Arguments for each call of botocore's."""
        return {"RequestPayer": "requester"} if self.requester_pays else {}

    @property
    def for_writes(self) -> dict[str, Any]:
        """Further arguments for an upload."""
        given = {"ServerSideEncryption": self.encryption, "SSEKMSKeyId": self.kms_key}
        given |= {"StorageClass": self.storage_class, "ACL": self.acl}
        return {name: value for name, value in given.items() if value}
