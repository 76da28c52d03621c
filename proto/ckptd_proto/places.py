"""The spelling of addresses, and where a store's own sidecar lives on a host."""

import contextlib
import hashlib
import ipaddress
import os
import re
import stat
import string
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from ckptd_common import schemes
from ckptd_common.spelling import unquoted
from ckptd_proto import PROTOCOL

SHARED_MEMORY = Path("/dev/shm")
TLS_SCHEME = "grpcs://"
_MAX_SOCKET_BYTES = 107
_PLAIN_SCHEMES = ("grpc", "tcp", "http")
_SECURE_SCHEMES = ("grpcs", "tls", "https")
_HOST_CHARACTERS = set(string.ascii_lowercase + string.digits + "._-:")


def is_secure(text: str) -> bool:
    """Whether an address as typed asks for TLS."""
    return text.strip().lower().startswith(tuple(f"{scheme}://" for scheme in _SECURE_SCHEMES))


def split_address(text: str) -> tuple[str, int | None]:
    """Parse a host, a port or both, with or without a scheme. A host that is left out is empty."""
    # A template puts either kind of IP address in brackets, and urlsplit allows them only for IPv6.
    typed = re.sub(r"\[([0-9.]+)\]", r"\1", text.strip())
    with contextlib.suppress(ValueError):
        url = urlsplit(typed if "://" in typed else f"//:{typed}" if typed.isdecimal() else f"//{typed}")
        host, has_more = url.hostname or "", url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        if url.scheme in ("", *_PLAIN_SCHEMES, *_SECURE_SCHEMES) and set(host) <= _HOST_CHARACTERS and not has_more:
            return host, url.port
    raise ValueError(f"{text!r} is not an address. Write HOST:PORT, or unix:PATH for gRPC.")


def host_port(text: str) -> tuple[str, int]:
    """Parse `HOST:PORT`. A port alone means loopback."""
    host, port = split_address(text)
    if port is None:
        raise ValueError(f"{text!r} is not an address, as it has no port. Write HOST:PORT, or unix:PATH for gRPC.")
    return host or "127.0.0.1", port


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address(text: str | os.PathLike[str]) -> str:
    """Return a gRPC address in its one spelling: `unix:/absolute/path`, `HOST:PORT` or `grpcs://HOST:PORT`."""
    text = unquoted(os.fspath(text))
    if not text.startswith(("unix:", "/", ".", "~")) and not text.endswith(".sock"):
        return (TLS_SCHEME if is_secure(text) else "") + join_host_port(*host_port(text))
    path = text.removeprefix("unix://").removeprefix("unix:")
    if not path:
        raise ValueError(f"{text!r} names no socket. Write unix:PATH.")
    path = os.path.abspath(os.path.expanduser(path))
    if len(os.fsencode(path)) > _MAX_SOCKET_BYTES:
        raise ValueError(f"the socket path {path} is longer than {_MAX_SOCKET_BYTES} bytes. Choose a shorter one.")
    return f"unix:{path}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()[:12]


def environment_digest(store: str) -> str:
    """Tells whether two processes would reach `store` with the same settings, and speak the same protocol."""
    scheme = schemes.of(store)
    names = sorted(name for name in os.environ if scheme and name.startswith(scheme.variable_prefixes))
    return _digest(str(PROTOCOL), *(f"{name}={os.environ[name]}" for name in names))


def home(store: str, variant: str = "") -> Path:
    """The folder for the socket of this user's sidecar for `store` on this host.

    While that one serves a client with other credentials, a second has its `environment_digest` as the `variant`.
    """
    # The same bucket name at another endpoint is another store.
    endpoint = scheme.endpoint if (scheme := schemes.of(store)) else ""
    # Not TMPDIR if it can be helped: schedulers give each job its own.
    root = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else Path(tempfile.gettempdir())
    return root / f"ckptd-{os.getuid()}-{_digest(store, endpoint.rstrip('/'), *filter(None, [variant]))}"


def own_variant(store: str) -> str:
    """The variant whose sidecar has this process's credentials, if there is one. It may have their buffer."""
    variant = environment_digest(store)
    return variant if schemes.of(store) and home(store, variant).exists() else ""


def home_address(store: str, variant: str = "") -> str:
    return address(home(store, variant) / "grpc.sock")


def sidecar_address(given: str | None, store: str) -> str:
    """Where a command finds its sidecar: at the address that is given, or else at the store's own socket."""
    return address(given) if given else home_address(store, own_variant(store))


def shared_buffer(address: str, buffer_dir: str, probe_file: str, probe: str) -> Path | None:
    """Where this process can open the buffer that a sidecar's greeting describes, if anywhere."""
    folders = [Path(buffer_dir)]
    if address.startswith("unix:"):
        # Containers often mount the volume that has both the socket and the buffer at different paths.
        beside = Path(address.removeprefix("unix:")).parent
        folders += [beside, beside / folders[0].name]
    return next((folder for folder in folders if _has_probe(folder / probe_file, probe)), None)


def shared_spill(spill_dir: str, probe_file: str, probe: str) -> Path | None:
    """The spill folder that a sidecar's greeting describes, if it has one and this process can open it."""
    return Path(spill_dir) if spill_dir and _has_probe(Path(spill_dir, probe_file), probe) else None


def _has_probe(path: Path, probe: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError), open(path, "r+") as file:
        return file.read(100) == probe
    return False


def log_file(store: str, variant: str = "") -> Path:
    """Where an embedded sidecar logs. It is on disk, so that it can outlive the sidecar."""
    return Path(tempfile.gettempdir(), f"ckptd-{os.getuid()}", f"{home(store, variant).name.rsplit('-')[-1]}.log")


def check_private(folder: Path) -> None:
    """Refuse a folder with a guessable name that someone else made first."""
    try:
        info = folder.lstat()
    except FileNotFoundError:
        return
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o022:
        raise ValueError(f"{folder} is not a folder that only this user can write. Have it removed.")


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    check_private(folder)
