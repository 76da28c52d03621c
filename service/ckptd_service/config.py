"""A sidecar's settings: what each flag's value means, as people type it."""

import contextlib
import difflib
import grp
import os
import re
import socket
import ssl
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Literal, TypeVar

from ckptd_common import store_names, text, tls
from ckptd_common.spelling import parse_seconds, unquoted
from ckptd_proto import places

from . import flags, host, logs
from .waits import Waits

IDLE_EXIT = 60.0
# Below this, shared memory is a container's default, which DataLoader workers need for themselves.
TINY_SHARED_MEMORY = 1 << 30
# In a sidecar's home: a link to its buffer.
BUFFER_LINK = "last-buffer"
# In a buffer: a link to its spill folder.
SPILL_LINK = "last-spill"
MIN_BUFFER = 1 << 20
_MOST_CONNECTIONS = 1024
_LEAST_BANDWIDTH = 10**6

_VARIABLES = [
    *map(flags.variable, flags.FLAGS),
    *(f"CKPTD_{n}" for n in ("ADDRESS", "TOKEN", "READ_TOKEN", "TLS_CA", "TLS_NAME", "IDLE_EXIT", "STORE_TRIES")),
    *(f"CKPTD_S3_{n}" for n in ("ENCRYPTION", "KMS_KEY", "STORAGE_CLASS", "ACL", "REQUESTER_PAYS", "ADDRESSING")),
]

Role = Literal["sidecar", "embedded", "dashboard"]
T = TypeVar("T")
V = TypeVar("V")


@dataclass(frozen=True)
class Tls:
    cert: Path
    key: Path
    # The key and the certificate, as they were at start-up.
    pem: tuple[bytes, bytes] = field(repr=False)
    # For calls to other nodes' sidecars.
    trust: tls.Trust


@dataclass(frozen=True)
class Settings:
    store: str
    # Where this user's clients look for the store's sidecar.
    home: Path
    buffer_dir: Path
    buffer_size: int
    spill_dir: Path | None
    spill_size: int
    listen: tuple[str, ...]
    http: tuple[str, int] | None
    # Where other nodes' sidecars reach this one. No host means to find one, and port 0 any free one.
    advertise: tuple[str | None, int]
    node_name: str
    # For shards' bytes, on the advertised host. 0 means any free port.
    bulk_port: int
    max_connections: int | None
    # In bytes a second.
    max_bandwidth: float | None
    token: str | None = field(repr=False)
    # It opens what only describes runs and the sidecar.
    read_token: str | None = field(repr=False)
    tls: Tls | None
    # Its members may use the sockets and the slots too, and the ports that need no token.
    group: int | None
    log_format: str
    log_level: str
    drain_grace: float
    drain_timeout: float
    waits: Waits
    # Set for an embedded sidecar only.
    idle_exit: float | None
    warnings: tuple[str, ...]

    @property
    def buffer_memory(self) -> int:
        """How much memory the slots may take."""
        budgets = (self.buffer_dir, self.buffer_size), (self.spill_dir, self.spill_size)
        return sum(size for folder, size in budgets if folder and host.is_memory(folder))

    @property
    def store_only(self) -> bool:
        """It takes no trainers and has no buffer, and only shows the store."""
        return not self.listen


def parse_size(value: str) -> int:
    """As in Kubernetes: `64G` and `64GB` are powers of 1000, `64Gi` and `64 GiB` powers of 1024."""
    # A comma is refused, as 1,250 is a thousand times more in some countries than in others.
    plain = value.strip().lower()
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)\s*(?:([kmgt])(i)?)?(?:b|bytes)?", plain)
    if match is None:
        raise ValueError(f"{value!r} is not a size. Write it like 64GiB, 64Gi, 1.5G or 512MB, without separators.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def _whole(value: str, least: int, most: int) -> int:
    digits = value.strip().removesuffix(".0")
    if not (re.fullmatch(r"[0-9]{1,9}", digits) and least <= int(digits) <= most):
        raise ValueError(f"{value!r} is not a whole number from {least} to {most}, in plain digits.")
    return int(digits)


def parse_connections(value: str) -> int:
    return _whole(value, 1, _MOST_CONNECTIONS)


def parse_bandwidth(value: str) -> float | None:
    """In bytes a second, or `None` for no cap. Links are sold in bits, so the unit must say which is meant."""
    if value.strip().lower() in ("0", "off", "none", "unlimited"):
        return None
    pattern = r"(.*?[0-9]\s*(?:[kmgt]i?)?)(bits?|bytes?|b|)\s*(/\s*s|/\s*sec|ps|)"
    match = re.fullmatch(pattern, value.strip(), re.IGNORECASE)
    example = "Write it like 2GB/s, 500MiB/s or 10Gbit/s, without separators."
    try:
        amount, unit, per = match.groups() if match else ("", "", "")
        count = parse_size(amount)
    except ValueError:
        raise ValueError(f"{value!r} is not a rate. {example}") from None
    # "Gbps" and "gbps" are bits, "GBps" is bytes, and so is "GB/s". "Gb/s" is bits, but "gb/s" may be either.
    in_bits = unit.lower().startswith("bit") or (unit == "b" and (per.lower() == "ps" or not amount.islower()))
    if not unit or (unit == "b" and not in_bits) or (unit, per) == ("B", "PS"):
        raise ValueError(f"{value!r} could be bits or bytes. {example}")
    if (rate := count / 8 if in_bits else float(count)) < _LEAST_BANDWIDTH:
        raise ValueError(f"{value!r} is only {text.size(rate)} a second. Give 1MB/s or more.")
    return rate


def parse_waits(value: str) -> Waits:
    known, chosen = [wait.name for wait in fields(Waits)], {}
    for part in filter(str.strip, value.split(",")):
        typed, _, duration = part.partition("=")
        if not duration.strip():
            raise ValueError(f"{part.strip()!r} is not NAME=TIME. Write it like peer_gone=30s.")
        if (name := typed.strip().lower().replace("-", "_")) not in known:
            raise ValueError(f"there is no wait called {typed.strip()!r}. The names: {', '.join(known)}.")
        chosen[name] = parse_seconds(duration)
        if not chosen[name] and getattr(Waits, name):
            raise ValueError(f"{name} must be more than 0. Write it like {name}=10ms.")
    return Waits(**chosen)


def parse_advertise(value: str) -> tuple[str | None, int]:
    is_bare_ipv6 = value.count(":") > 1 and "[" not in value and "/" not in value
    try:
        name, port = places.split_address(f"[{value.strip()}]" if is_bare_ipv6 else value)
    except ValueError:
        raise ValueError(f"{value!r} is not an address. Write HOST, HOST:PORT or :PORT.") from None
    return None if name in ("", "0.0.0.0", "::") else name, port or 0


def parsed(flag: str, parse: Callable[[V], T], value: V) -> T:
    """An error names the flag."""
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None


def last_spill(buffer: Path) -> Path | None:
    """The spill folder of the last sidecar on this buffer, if it has left slots there."""
    with contextlib.suppress(OSError):
        if any((folder := (buffer / SPILL_LINK).readlink()).glob("*.slot")):
            return folder
    return None


def _last_buffer(home: Path) -> Path | None:
    """Where the sidecar before this one has left slots. Another job may have started it, with other variables."""
    with contextlib.suppress(OSError, ValueError):
        places.check_private(home)
        if any((folder := (home / BUFFER_LINK).readlink()).glob("*.slot")) or last_spill(folder):
            return folder
    return None


def _buffer_dir(store: str, variant: str, given: str | None, embedded: bool) -> tuple[Path, tuple[str, ...]]:
    home = places.home(store, variant)
    if (embedded or not given) and (last := _last_buffer(home)):
        return last, ()
    if given:
        folder = Path(given).expanduser().absolute()
        # One variable may serve the embedded sidecars of several stores.
        return (folder / home.name if embedded else folder), ()
    if home.parent == places.SHARED_MEMORY and host.volume(home).total >= TINY_SHARED_MEMORY:
        return home / "buffer", ()
    folder = places.log_file(store, variant).with_suffix(".buffer")
    places.make_private(folder.parent)
    return folder, (
        f"{places.SHARED_MEMORY} is missing or under {text.size(TINY_SHARED_MEMORY)}, so checkpoints are "
        f"buffered on disk in {folder}, which is slower. Enlarge it (docker run --shm-size), "
        "or set CKPTD_BUFFER_DIR.",
    )


def _budget(name: str, folder: Path, given: str, memory: int) -> int:
    """The value of `--buffer-size` or of `--spill-size`. `memory` is how much of that is left for it."""
    size, volume = parsed(f"--{name}-size", parse_size, given), host.volume(folder).total
    if size < MIN_BUFFER:
        raise ValueError(
            f"--{name}-size: {given!r} is only {text.size(size)}. Give 1MiB or more, with a unit, as in 64GiB."
        )
    if size > volume:
        raise ValueError(
            f"--{name}-size: {text.size(size)} is more than the {text.size(volume)} of the volume that "
            f"holds {folder}. Lower it, or choose another --{name}-dir."
        )
    if size > memory and host.is_memory(folder):
        raise ValueError(
            f"--{name}-size: {text.size(size)} is more than the {text.size(memory)} of memory that this process "
            "may use, so the kernel would kill it. Lower it, or raise the container's limit."
        )
    return size


def _buffer_size(folder: Path, given: str | None) -> int:
    memory = host.memory_limit()
    return _budget("buffer", folder, given, memory) if given else min(host.volume(folder).total, memory) // 2


def _spill_dir(buffer: Path, given: Mapping[str, str], subfolder: str) -> tuple[Path | None, tuple[str, ...]]:
    """An embedded sidecar has a `subfolder`, as one variable may serve those of several stores."""
    typed, last = given.get("--spill-dir"), last_spill(buffer)
    if not typed:
        if given.get("--spill-size") and not last:
            raise ValueError("--spill-size: there is no spill folder. Name one with --spill-dir (CKPTD_SPILL_DIR).")
        return last, ()
    if "://" in typed:
        raise ValueError(f"--spill-dir: {typed} is not a folder's path. Choose a folder on a local disk.")
    folder = Path(typed).expanduser().absolute() / subfolder
    if os.path.realpath(folder) == os.path.realpath(buffer):
        raise ValueError(f"--spill-dir: {typed} is the buffer's own folder. Choose one on a local disk.")
    if not last or os.path.realpath(last) == os.path.realpath(folder):
        return folder, ()
    left = f"the last sidecar on this buffer has left checkpoints in {last}"
    if subfolder:
        # No user could start it with that folder, stop it, and start it again.
        return last, (f"{left}, so this one spills there too, and not to {typed}.",)
    raise ValueError(f"--spill-dir: {left}. Start with that folder, and stop the sidecar once they are flushed.")


def room_for_slots(folder: Path) -> int:
    """What the folder's volume has free, and what its slots have taken already."""
    return host.volume(folder).free + sum(slot.stat().st_size for slot in folder.glob("*.slot"))


def _spill_size(folder: Path, given: str | None, buffer_memory: int) -> int:
    if given:
        return _budget("spill", folder, given, max(0, host.memory_limit() - buffer_memory))
    if host.is_memory(folder):
        raise ValueError(f"--spill-dir: {folder} is in memory too. Choose a local disk, or set --spill-size.")
    return room_for_slots(folder) // 2


def _tls(cert: str | None, key: str | None) -> Tls | None:
    if not (cert or key):
        return None
    if not (cert and key):
        missing, given = ("--tls-key", "--tls-cert") if cert else ("--tls-cert", "--tls-key")
        raise ValueError(f"{missing}: it is needed, as {given} is set.")
    own = tls.certificates("--tls-cert", cert)
    paths = Path(cert).expanduser(), Path(key).expanduser()
    try:
        # Without a password, OpenSSL would ask the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*paths, password="")
    except ssl.SSLError:
        raise ValueError(f"--tls-key: {key} is not the key of {cert}, in PEM and without a password.") from None
    except OSError as error:
        raise ValueError(f"--tls-key: can't read {key}: {error.strerror}.") from None
    trust = tls.trust_from_environment()
    return Tls(*paths, (paths[1].read_bytes(), own), trust._replace(roots=trust.roots or own))


def _group(value: str) -> int:
    try:
        gid = int(value) if value.strip().isdecimal() else grp.getgrnam(value.strip()).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {value!r}. Give its number.") from None
    if gid >= 2**32 - 1 or (os.geteuid() != 0 and gid not in (os.getegid(), *os.getgroups())):
        raise ValueError(f"this user is not in the group {value}. Choose one that both it and the trainer's are in.")
    return gid


def _choice(flag: str, value: str | None, choices: Sequence[str], default: str) -> str:
    chosen = (value or default).strip().lower()
    chosen = "warning" if chosen == "warn" else chosen
    if chosen not in choices:
        raise ValueError(f"{flag}: {value!r} is not one of {', '.join(choices)}.")
    return chosen


def _token(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip() or None
    if token and not re.fullmatch(r"[!-~]+", token):
        raise ValueError(f"{variable}: use printable ASCII without spaces, such as `openssl rand -hex 32` prints.")
    return token


def _node_name(value: str) -> str:
    if len(value) > 253 or not value.isprintable():
        raise ValueError(f"{value[:40]!r} is not a name. Give the host's, in at most 253 characters.")
    return value.strip()


def _cautions(folder: Path, group: int | None, store: str, role: str) -> Iterator[str]:
    if role == "dashboard" and store_names.is_missing_folder(store):
        yield f"there is no store at {store} yet. Check --store."
    if (link := folder / SPILL_LINK).is_symlink() and not link.exists():
        yield f"the last sidecar's spill folder {link.readlink()} is gone, with any checkpoint that was only there."
    if group is not None and folder.is_dir():
        status = folder.stat()
        if not status.st_mode & (stat.S_IXOTH | stat.S_IXGRP * (status.st_gid == group)):
            yield f"--group can't enter {folder}, which was there already. Run `chgrp {group}` and `chmod 750` on it."


def _listeners(listen: str, secure: bool) -> tuple[str, ...]:
    typed = [part for part in listen.split(",") if part.strip()]
    addresses = [parsed("--listen", places.address, value) for value in typed]
    if not secure and any(address.startswith(places.TLS_SCHEME) for address in addresses):
        raise ValueError("--listen: TLS needs --tls-cert and --tls-key.")
    return tuple(dict.fromkeys(address.removeprefix(places.TLS_SCHEME) for address in addresses))


def _http(value: str | None, secure: bool) -> tuple[str, int] | None:
    if not value or value.strip().lower() == "off":
        return None
    if places.is_secure(value) and not secure:
        raise ValueError("--http: TLS needs --tls-cert and --tls-key.")
    return parsed("--http", places.host_port, value)


def _misspelt() -> Iterator[str]:
    """Only near misses, as Kubernetes sets variables of this prefix for a Service called ckptd."""
    for name in sorted(name for name in os.environ if name.startswith("CKPTD_") and name not in _VARIABLES):
        known = [known.removeprefix("CKPTD_") for known in _VARIABLES]
        is_for_s3 = re.match("CKPTD_S3_(?!PORT|SERVICE_)", name)
        for near in difflib.get_close_matches(name.removeprefix("CKPTD_"), known, 1, 0 if is_for_s3 else 0.8):
            yield f"{name} is not a setting, and is ignored. Did you mean CKPTD_{near}?"


def settings(given: Mapping[str, str], role: Role, variant: str = "") -> Settings:
    """Turn what the user typed, by flag, into settings. Raises a `ValueError` that names the flag."""
    given = {flag: value if flag == "--store" or value is None else unquoted(value) for flag, value in given.items()}

    def optional(flag: str, parse: Callable[[str], T], default: T) -> T:
        return parsed(flag, parse, given[flag]) if given.get(flag) else default

    choose = store_names.store_to_read if role == "dashboard" else store_names.chosen_store
    url, embedded = parsed("--store", choose, given.get("--store")), role == "embedded"
    token, read_token = _token("CKPTD_TOKEN"), _token("CKPTD_READ_TOKEN")
    if token and token == read_token:
        raise ValueError("CKPTD_READ_TOKEN: it is the same as CKPTD_TOKEN, so it would allow everything. Make another.")
    secure = _tls(given.get("--tls-cert"), given.get("--tls-key"))
    rest, addresses = _http(given.get("--http"), bool(secure)), _listeners(given.get("--listen", ""), bool(secure))
    hosts = [("--listen", places.host_port(value)[0]) for value in addresses if not value.startswith("unix:")]
    for flag, name in hosts + ([("--http", rest[0])] if rest and not read_token else []):
        if not token and not places.is_loopback(name):
            raise ValueError(f"{flag}: {name} can be reached from other hosts. Set CKPTD_TOKEN, or use 127.0.0.1.")
    has_buffer = role != "dashboard"
    folder, warnings = (
        _buffer_dir(url, variant, given.get("--buffer-dir"), embedded) if has_buffer else (Path(os.devnull), ())
    )
    size = _buffer_size(folder, given.get("--buffer-size")) if has_buffer else 0
    subfolder = places.home(url, variant).name if embedded else ""
    spill, of_spill = _spill_dir(folder, given, subfolder) if has_buffer else (None, ())
    gid = optional("--group", _group, None)
    idle_exit = os.environ.get("CKPTD_IDLE_EXIT") or str(IDLE_EXIT)
    return Settings(
        store=url,
        home=places.home(url, variant),
        buffer_dir=folder,
        buffer_size=size,
        spill_dir=spill,
        spill_size=_spill_size(spill, given.get("--spill-size"), size * host.is_memory(folder)) if spill else 0,
        listen=addresses or (places.home_address(url, variant),) if has_buffer else (),
        http=rest,
        advertise=parsed("--advertise", parse_advertise, given.get("--advertise", "")),
        node_name=optional("--node-name", _node_name, "") or socket.gethostname(),
        bulk_port=optional("--bulk-port", lambda value: _whole(value, 0, 65535), 0),
        max_connections=optional("--max-connections", parse_connections, None),
        max_bandwidth=optional("--max-bandwidth", parse_bandwidth, None),
        token=token,
        read_token=read_token,
        tls=secure,
        group=gid,
        log_format=_choice("--log-format", given.get("--log-format"), logs.FORMATS, "text"),
        log_level=_choice("--log-level", given.get("--log-level"), logs.LEVELS, "info"),
        drain_grace=optional("--drain-grace", parse_seconds, flags.DRAIN_GRACE),
        drain_timeout=optional("--drain-timeout", parse_seconds, flags.DRAIN_TIMEOUT),
        waits=optional("--waits", parse_waits, Waits()),
        idle_exit=parsed("CKPTD_IDLE_EXIT", parse_seconds, idle_exit) if embedded else None,
        warnings=(*warnings, *of_spill, *_cautions(folder, gid, url, role), *_misspelt()),
    )


def from_environment(role: Role, given: Mapping[str, str | None], variant: str = "") -> Settings:
    """As `ckptd serve` would take them from its variables, but for `--listen`, and with REST off by default."""
    typed = {flag: given.get(flag) or os.environ.get(flags.variable(flag), "") for flag in flags.FLAGS}
    return settings(typed | {"--listen": ""}, role, variant)
