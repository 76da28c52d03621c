"""For `ckptd doctor`: finds the settings that a bucket demands, and the rules of its own that bear on checkpoints."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import StoreError
from . import cautions
from .base import Body, Caution, Operation, Store
from .s3_settings import ARCHIVES, S3Settings, variable

# Calls a method of S3's on the bucket, and gives its answer, or an empty one.
Ask = Callable[..., dict[str, Any]]
_ACTIONS = {"list": "s3:ListBucket", "put": "s3:PutObject", "get": "s3:GetObject", "delete": "s3:DeleteObject"}


def _default_key(ask: Ask) -> str:
    rules = ask("get_bucket_encryption").get("ServerSideEncryptionConfiguration", {}).get("Rules", [])
    return next((rule.get("ApplyServerSideEncryptionByDefault", {}).get("KMSMasterKeyID", "") for rule in rules), "")


def _changes(ask: Ask, settings: S3Settings, operation: Operation, error: StoreError) -> list[dict[str, str]]:
    """The settings that are worth a try, the fewest first."""
    choices: list[list[dict[str, str]]] = []
    if error.code == "AccessDenied" and operation == "put":
        encryptions = [{"encryption": kind, "kms_key": ""} for kind in ("AES256", "aws:kms")]
        encryptions += [{"encryption": "aws:kms", "kms_key": key} for key in [_default_key(ask)] if key]
        classes = [{"storage_class": name} for name in ("INTELLIGENT_TIERING", "STANDARD_IA")]
        choices = [encryptions, [{"acl": "bucket-owner-full-control"}], classes]
    elif error.code == "AccessDenied" and operation == "list":
        choices = [[{"requester_pays": "true"}]]
    elif error.cause == "unreachable" and settings.addressing != "path":
        # The bucket's own host name may be what is missing.
        choices = [[{"addressing": "path"}]] if operation == "list" else []
    mixes = sorted(itertools.product(*([{}, *some] for some in choices)), key=lambda mix: sum(map(bool, mix)))
    return [{name: value for change in mix for name, value in change.items()} for mix in mixes[1:]]


def remedy(
    ask: Ask,
    settings: S3Settings,
    opened_with: Callable[[S3Settings], Store],
    operation: Operation,
    key: str,
    error: StoreError,
) -> str | None:
    """S3 does not say which condition of a policy a request fails, so this tries the usual ones. It may write `key`."""
    for change in _changes(ask, settings, operation, error):
        other = opened_with(dataclasses.replace(settings, **change))
        with contextlib.suppress(StoreError):
            other.put(key, Body.of(b"probe")) if operation == "put" else other.list(f"{key}/")
            new = {name: value for name, value in change.items() if value != getattr(settings, name)}
            steps = [f"set {variable(name)}={to}" if to else f"unset {variable(name)}" for name, to in new.items()]
            return f"It works if you {' and '.join(steps)}."
    if error.code != "AccessDenied":
        return None
    said = f"Allow {_ACTIONS[operation]} on {opened_with(settings).url}, as deploy/s3-policy.json does."
    if operation == "put" and settings.acl:
        said += " An ACL also takes s3:PutObjectAcl."
    if operation in ("put", "get"):
        said += " A KMS key takes kms:GenerateDataKey and kms:Decrypt."
    if operation == "put":
        said += f" If the bucket's policy demands a certain key, set {variable('kms_key')}."
    return said


def _filter(rule: dict[str, Any]) -> dict[str, Any]:
    only = rule.get("Filter", {})
    return {"Prefix": rule.get("Prefix", ""), **only.get("And", only)}


def _applies(rule: dict[str, Any], prefix: str) -> bool:
    """Whether it applies to any of the store's objects. ckptd tags none."""
    only = _filter(rule)
    is_on = rule.get("Status") == "Enabled" and not (only.get("Tag") or only.get("Tags"))
    return is_on and cautions.overlap(prefix, only["Prefix"])


def _covers(rule: dict[str, Any], prefix: str) -> bool:
    """Whether a rule that applies does so to all of them, the empty ones too."""
    only = _filter(rule)
    return prefix.startswith(only["Prefix"]) and not (
        only.get("ObjectSizeGreaterThan") or only.get("ObjectSizeLessThan")
    )


def _removes_old_versions(rule: dict[str, Any]) -> bool:
    # Most keys are written once, so a rule that keeps the newest few versions keeps them all.
    expiry = rule.get("NoncurrentVersionExpiration", {})
    return bool(expiry) and not expiry.get("NewerNoncurrentVersions")


def _takes_current(rule: dict[str, Any]) -> bool:
    archives = any(move.get("StorageClass") in ARCHIVES for move in rule.get("Transitions", []))
    return archives or bool(rule.get("Expiration", {}).keys() & {"Days", "Date"})


def rules_of_bucket(ask: Ask, settings: S3Settings, prefix: str, key: str) -> Iterator[Caution]:
    """The least permissions do not show a bucket's settings, but they do show the version of an object."""
    written = ask("head_object", Key=prefix + key, **settings.for_all)
    lock = ask("get_object_lock_configuration").get("ObjectLockConfiguration", {})
    rules = [rule for rule in ask("get_bucket_lifecycle_configuration").get("Rules", []) if _applies(rule, prefix)]
    if "Rule" in lock or "ObjectLockMode" in written:
        yield cautions.locked("Object Lock with a default retention")
    else:
        is_versioned, whole = written.get("VersionId", "null") != "null", [r for r in rules if _covers(r, prefix)]
        if is_versioned and not any(map(_removes_old_versions, whole)):
            yield cautions.VERSIONED
        # A bucket whose versioning is suspended goes on making markers.
        makes_markers = is_versioned or ask("get_bucket_versioning").get("Status") == "Suspended"
        if makes_markers and not any(rule.get("Expiration", {}).get("ExpiredObjectDeleteMarker") for rule in whole):
            yield cautions.DELETE_MARKERS
    if any(map(_takes_current, rules)):
        yield cautions.EXPIRING
