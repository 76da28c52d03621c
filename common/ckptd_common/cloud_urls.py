"""The spellings of a bucket and a prefix that people paste, and the one that ckptd uses for each."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from . import schemes

_PUBLIC_AZURE = "blob.core.windows.net"
# Only Azure's own hosts, as they are sent tokens. Not ACCOUNT-secondary, which lags behind.
_AZURE_HOST = re.compile(
    r"([a-z0-9]{3,24})(?:\.privatelink)?(\.z[0-9]+)?\.(?:blob|dfs)\."
    r"(core\.windows\.net|core\.usgovcloudapi\.net|core\.chinacloudapi\.cn|storage\.azure\.net)"
)
_GOOGLE_HOST = re.compile(r"(?:(.+)\.)?storage\.googleapis\.com|storage\.cloud\.google\.com")
_CONSOLE = "console.cloud.google.com/storage/browser/"
_BUCKETS = {
    schemes.S3: r"[A-Za-z0-9._-]{1,255}",
    schemes.GCS: r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]",
    schemes.AZURE: r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]",
}
_HINTS = {
    schemes.S3: "; the endpoint goes in AWS_ENDPOINT_URL",
    schemes.GCS: ", with the bucket's name in lower case",
    schemes.AZURE: " or az://container@account/prefix. A container has 3 to 63 lower-case letters, digits and hyphens",
}


class Location(NamedTuple):
    bucket: str
    # It ends in a slash, unless it is empty.
    prefix: str
    # Azure's storage account, if the URL names it: alone, or as its host outside the public cloud.
    account: str

    @classmethod
    def of(cls, url: str) -> "Location":
        """`url` is in its one spelling."""
        first, _, prefix = url.partition("://")[2].partition("/")
        bucket, _, account = first.partition("@")
        return cls(bucket, prefix and prefix + "/", account)


def azure_host(account: str) -> str:
    return account if "." in account else f"{account}.{_PUBLIC_AZURE}"


def is_same_store(url: str, other: str) -> bool:
    """One of two spellings may leave Azure's account to the variables."""
    if schemes.of(url) is schemes.of(other) is schemes.AZURE:
        one, two = Location.of(url), Location.of(other)
        return one[:2] == two[:2] and (one.account == two.account or not (one.account and two.account))
    return url == other


def _account(host: str) -> str | None:
    if match := _AZURE_HOST.fullmatch(host := host.lower()):
        return f"{match[1]}{match[2] or ''}.blob.{match[3]}".removesuffix(f".{_PUBLIC_AZURE}")
    return host if re.fullmatch(r"[a-z0-9]{3,24}", host) else None


def _from_web(rest: str) -> tuple[schemes.Scheme | None, str]:
    """What would follow the store's own scheme, for an address from a browser or a portal."""
    if rest.lower().startswith(_CONSOLE):
        return schemes.GCS, unquote(re.split("[;?]", rest[len(_CONSOLE) :])[0])
    host, _, path = rest.partition("/")
    if match := _GOOGLE_HOST.fullmatch(host.lower()):
        return schemes.GCS, f"{match[1] or ''}/{unquote(path.partition('?')[0])}"
    return (schemes.AZURE if _AZURE_HOST.fullmatch(host.lower()) else None), unquote(rest)


def remote_url(scheme: str, rest: str) -> str:
    """The one spelling of SCHEME://REST."""
    text, kind = f"{scheme}://{rest}", schemes.named(scheme)
    if scheme.lower() in ("http", "https"):
        kind, rest = _from_web(rest)
    if kind is None:
        raise ValueError(
            f"the store {text!r} is neither a folder nor {schemes.FORMS}. "
            "A server's own address goes in a variable: AWS_ENDPOINT_URL for one that speaks S3, "
            "STORAGE_EMULATOR_HOST for Google's emulator, or AZURE_STORAGE_SERVICE_ENDPOINT."
        )
    if kind is schemes.AZURE and "?" in rest:
        raise ValueError(
            f"the store {text.partition('?')[0]!r} is followed by a query. A store's name is shown in logs, so "
            "leave that out. If it is a SAS token, put it in AZURE_STORAGE_SAS_TOKEN."
        )
    bucket, *parts = [part for part in rest.split("/") if part] or [""]
    account: str | None = ""
    if kind is schemes.AZURE and "@" in bucket:
        bucket, _, host = bucket.partition("@")
        account = _account(host)
    elif kind is schemes.AZURE and "." in bucket and parts:
        account, bucket = _account(bucket), parts.pop(0)
    if account is None or not re.fullmatch(_BUCKETS[kind], bucket) or {".", ".."} & {bucket, *parts}:
        raise ValueError(f"the store {text!r} has no valid bucket and prefix. Write {kind.form}{_HINTS[kind]}.")
    return f"{kind.name}://" + "/".join([bucket + (account and f"@{account}"), *parts])
