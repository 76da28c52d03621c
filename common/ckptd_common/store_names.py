"""The spelling of stores. A slip must never become a local folder that nobody meant, and that dies with its pod."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from . import cloud_urls, containers, schemes
from .hiding import scrub
from .spelling import unquoted

DEFAULT_STORE = "./checkpoints"

# How the names of S3's directory buckets end, and those of their access points.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_REMOTE = "s3[an]?|gs|gcs|az|azure|abfss?|wasbs?|hdfs|oss|r2|minio|https?|file|arn"
_MEANT_REMOTE = f"It looks like a remote store, which is written {schemes.FORMS}."
# What shows that one part of a path is no folder's name.
_SLIPS = {
    rf"(?i)(^|[=\s])({_REMOTE})[:;]": _MEANT_REMOTE,
    r"(?i)\.(amazonaws\.com|googleapis\.com|windows\.net|cloud\.google\.com)$": _MEANT_REMOTE,
    r"(?i)(^|;)(AccountName|AccountKey|BlobEndpoint|UseDevelopmentStorage)=": (
        "It looks like Azure's connection string, which goes in AZURE_STORAGE_CONNECTION_STRING."
    ),
    r"\$[A-Za-z_{(]|\{\{|^\{\w*\}$|^%\w+%$|^<.*>$|^~": "It has a variable or a placeholder that was never filled in.",
    "^[\"'`\u201c\u2018]|[\"'`\u201d\u2019]$": "It has a stray quote.",
    r"\s#": "It has a comment at its end.",
    r"[\x00-\x1f]": "It has a line break or another control character.",
    r"^(export\s+)?CKPTD_\w+=|^--store": "It has the setting's own name in it.",
    r"^[A-Za-z]:(\\|$)|^[\w.-]+@[\w.-]+:": "It names another machine's folder.",
}


def _check_meant(text: str) -> None:
    path = Path(text)
    # A folder that is there counts as meant, if it is named by a path that says so.
    new = [part.name for part in (path, *path.parents) if part.name and not os.path.lexists(part)]
    if not text.startswith(("/", "./", "../")):
        new = list(path.parts)
    problem = next((why for pattern, why in _SLIPS.items() if any(re.search(pattern, name) for name in new)), None)
    if re.match(rf"(?i)({_REMOTE})//", text):
        problem = _MEANT_REMOTE
    if text in ("None", "null", "undefined"):
        problem = "It looks like a setting that was left unset."
    if problem:
        raise ValueError(
            f"the store {text!r} would be a folder on this machine. {problem} "
            "If you do mean a folder of that name, make it, and give its absolute path."
        )


def _folder(text: str) -> str:
    _check_meant(text)
    # A volume that is not mounted must not pass for an empty store.
    for path in (Path(text), *Path(text).parents):
        if os.path.islink(path) and not os.path.exists(path):
            raise ValueError(
                f"the store's {path} is a link to {os.readlink(path)}, which is missing. Mount or make it."
            )
    return os.path.realpath(text)


def _spelling(text: str | os.PathLike[str]) -> str:
    typed = os.fspath(text).strip()
    text = unquoted(typed)
    if text != typed and os.path.isdir(typed):
        raise ValueError(
            f"the store {typed} has its quotes left on, and the folder {os.path.abspath(typed)} has been made of that. "
            f"It may hold checkpoints. Give that path to go on there, or move them to {text} and remove it."
        )
    if not text:
        raise ValueError(f"the store is empty. Give a folder or {schemes.FORMS}, in CKPTD_STORE if that is set.")
    # pathlib squeezes "s3://bucket" into "s3:/bucket", which must not become a local folder.
    match = re.fullmatch(r"([A-Za-z][A-Za-z0-9+]+):(/+)(.*)", text, re.DOTALL)
    if match is None:
        return _folder(os.path.expanduser(text))
    scheme, slashes, rest = match.groups()
    if scheme.lower() == "file":
        if len(slashes) == 2 and not rest.startswith("localhost/"):
            raise ValueError(f"the store {text!r} names a host. Write file:///absolute/path, or the path alone.")
        return _folder("/" + unquote(rest.removeprefix("localhost/") if len(slashes) == 2 else rest))
    url = cloud_urls.remote_url(scheme, rest)
    if schemes.of(url) is schemes.S3 and cloud_urls.Location.of(url).bucket.endswith(_DIRECTORY_BUCKETS):
        raise ValueError(
            f"the store {url} is in a directory bucket (S3 Express One Zone). Its listings have no order, so retention "
            "could delete a checkpoint that is in use. Name a general purpose bucket; `aws s3 sync` takes runs there."
        )
    return url


def store_url(text: str | os.PathLike[str]) -> str:
    """Return a store's one spelling: `SCHEME://bucket[/prefix]`, or an absolute folder."""
    try:
        return _spelling(text)
    except ValueError as error:
        raise ValueError(scrub(str(error))) from None


def store_to_read(given: str | os.PathLike[str] | None) -> str:
    """The store that was given, that of CKPTD_STORE, or the default."""
    # An empty one is an error, or an unset "$BUCKET" would send a job's checkpoints to a node's own disk.
    return store_url(given if given is not None else os.environ.get("CKPTD_STORE", DEFAULT_STORE))


def chosen_store(given: str | os.PathLike[str] | None) -> str:
    """As `store_to_read`, for whoever may save there. It refuses a default that would not outlast its container."""
    url, is_named = store_to_read(given), given is not None or "CKPTD_STORE" in os.environ
    if not is_named and containers.goes_with_container(url, containers.mounts(), os.environ):
        raise ValueError(
            f"no store is given, and the default, {url}, would be lost with this container or pod. "
            f"Set CKPTD_STORE to a bucket or a folder on a volume. To use it anyway, set CKPTD_STORE={DEFAULT_STORE}."
        )
    return url


def is_missing_folder(url: str) -> bool:
    return schemes.of(url) is None and not os.path.exists(url)
