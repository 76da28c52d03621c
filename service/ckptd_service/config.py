"""A sidecar's settings: their defaults, their spellings and their checks."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from ckptd_proto import places, text

DEFAULT_HTTP = "127.0.0.1:8477"
DRAIN_GRACE = 25.0
DRAIN_TIMEOUT = 300.0
IDLE_EXIT = 60.0
# Below this, shared memory is a container's default, which DataLoader workers need for themselves.
TINY_SHARED_MEMORY = 1 << 30
MIN_BUFFER = 1 << 20

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    store: str
    buffer_dir: Path
    buffer_size: int
    listen: tuple[str, ...]
    http: tuple[str, int] | None
    # Where other nodes' sidecars reach this one. No host means to find one, and port 0 any free one.
    advertise: tuple[str | None, int]
    token: str | None
    drain_grace: float
    drain_timeout: float
    # Set for an embedded sidecar only.
    idle_exit: float | None
    warnings: tuple[str, ...]


def parse_size(value: str) -> int:
    """As in Kubernetes: `64G` and `64GB` are powers of 1000, `64Gi` and `64 GiB` powers of 1024."""
    plain = re.sub(r"(?<=[0-9])[_,](?=[0-9]{3}(?![0-9]))", "", value.strip())
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)\s*(?:([kmgt])(i)?)?(?:b|bytes)?", plain.lower())
    if match is None:
        raise ValueError(f"{value!r} is not a size. Write it like 64GiB, 64Gi, 1.5G or 512MB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_seconds(value: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(ms|s|secs?|seconds?|m|mins?|minutes?|h|hours?)?", value.strip().lower())
    if match is None:
        raise ValueError(f"{value!r} is not a duration. Write it like 90, 90s or 5m.")
    unit = match[2] or "s"
    return float(match[1]) * (0.001 if unit == "ms" else {"s": 1, "m": 60, "h": 3600}[unit[0]])


def parse_advertise(value: str) -> tuple[str | None, int]:
    value = re.sub(r"^(grpc|tcp|http)://", "", value.strip(), flags=re.IGNORECASE).rstrip("/")
    if value.count(":") > 1 and not value.startswith("["):
        value = f"[{value}]"
    try:
        host, port = places.host_port(value if re.search(r"(^|:)[0-9]+$", value) else f"{value}:0")
    except ValueError:
        raise ValueError(f"{value!r} is not an address. Write HOST, HOST:PORT or :PORT.") from None
    unnamed = re.fullmatch(r":?[0-9]*", value) or host in ("0.0.0.0", "::")
    return None if unnamed else host, port


def _parsed(flag: str, parse: Callable[[str], T], value: str) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None


def _memory_limit() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    files = [Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                group = Path(line[3:].lstrip("/"))
                files += [Path("/sys/fs/cgroup", part, "memory.max") for part in (group, *group.parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _volume_size(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).total


def _buffer_dir(store: str, given: str | None, embedded: bool) -> tuple[Path, tuple[str, ...]]:
    home = places.home(store)
    if given:
        folder = Path(given).expanduser().absolute()
        # One variable may serve the embedded sidecars of several stores.
        return (folder / home.name if embedded else folder), ()
    if home.parent == places.SHARED_MEMORY and _volume_size(home) >= TINY_SHARED_MEMORY:
        return home / "buffer", ()
    folder = places.log_file(store).with_suffix(".buffer")
    places.make_private(folder.parent)
    return folder, (
        f"{places.SHARED_MEMORY} is missing or under {text.size(TINY_SHARED_MEMORY)}, so checkpoints are "
        f"buffered on disk in {folder}, which is slower. Enlarge it (docker run --shm-size), "
        "or set CKPTD_BUFFER_DIR.",
    )


def _buffer_size(folder: Path, given: str | None) -> int:
    volume = _volume_size(folder)
    if not given:
        return min(volume, _memory_limit()) // 2
    size = _parsed("--buffer-size", parse_size, given)
    if size < MIN_BUFFER:
        raise ValueError(f"--buffer-size: {given!r} is only {text.size(size)}. Add a unit, as in 64GiB.")
    if size > volume:
        raise ValueError(
            f"--buffer-size: {text.size(size)} is more than the {text.size(volume)} of the volume that "
            f"holds {folder}. Lower it, or choose another --buffer-dir."
        )
    return size


def settings(
    *,
    store: str | None,
    buffer_dir: str | None = None,
    buffer_size: str | None = None,
    listen: Sequence[str] = (),
    http: str | None = None,
    advertise: str | None = None,
    drain_grace: str | None = None,
    drain_timeout: str | None = None,
    embedded: bool = False,
) -> Settings:
    """Turn what the user typed into settings, or raise a `ValueError` that names the setting."""
    url = _parsed("--store", places.store_url, store or places.DEFAULT_STORE)
    folder, warnings = _buffer_dir(url, buffer_dir, embedded)
    typed = [part for value in listen for part in value.split(",") if part.strip()]
    addresses = tuple(dict.fromkeys(_parsed("--listen", places.address, value) for value in typed))
    rest = None if not http or http.strip().lower() == "off" else _parsed("--http", places.host_port, http)
    token = os.environ.get("CKPTD_TOKEN", "").strip() or None
    if token and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("CKPTD_TOKEN: use printable ASCII without spaces, such as `openssl rand -hex 32` prints.")
    hosts = [("--listen", places.host_port(value)[0]) for value in addresses if not value.startswith("unix:")]
    for flag, host in hosts + ([("--http", rest[0])] if rest else []):
        if not token and not places.is_loopback(host):
            raise ValueError(f"{flag}: {host} can be reached from other hosts. Set CKPTD_TOKEN, or use 127.0.0.1.")

    def seconds(flag: str, value: str | None, default: float) -> float:
        return _parsed(flag, parse_seconds, value) if value else default

    return Settings(
        store=url,
        buffer_dir=folder,
        buffer_size=_buffer_size(folder, buffer_size),
        listen=addresses or (places.home_address(url),),
        http=rest,
        advertise=_parsed("--advertise", parse_advertise, advertise or ""),
        token=token,
        drain_grace=seconds("--drain-grace", drain_grace, DRAIN_GRACE),
        drain_timeout=seconds("--drain-timeout", drain_timeout, DRAIN_TIMEOUT),
        idle_exit=seconds("CKPTD_IDLE_EXIT", os.environ.get("CKPTD_IDLE_EXIT"), IDLE_EXIT) if embedded else None,
        warnings=warnings,
    )
