"""The spelling of runs, tags, ids and refs. Each check raises `ValueError` with the remedy."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from .limits import MAX_METRICS, MAX_NAME_BYTES, MAX_NOTE_LENGTH, MAX_PATH_BYTES, MAX_STEP, MAX_TAGS
from .text import printable

HEALTHY = "healthy"
RESERVED_TAGS = ("latest", "best", HEALTHY)
# In a checkpoint's metadata: the key of what ckptd records, and under it that of where the run has started from.
OWN_KEY, ORIGIN_KEY = "ckptd", "origin"
HOW_TO_START_OVER = "To begin the run again, pass start_over=True, or a new word if that is set already."
# It sorts before every checkpoint's id.
BEFORE_ALL = "000000-00000000-000000000000-0000"

# Fixed widths make ids sort as text. A rollback's suffix starts with "r", above every hex digit.
ATTEMPT_PATTERN = r"[0-9]{6}-[0-9a-fr][0-9a-f]{7}"
CHECKPOINT_PATTERN = ATTEMPT_PATTERN + r"-[0-9]{12}-[0-9]{4}"
_ATTEMPT = re.compile(ATTEMPT_PATTERN)
_CHECKPOINT = re.compile(CHECKPOINT_PATTERN)
_NUMBER = re.compile(r"[+-]?[0-9]+")
_STEPS_BACK = re.compile(r"(.+?)\s*~\s*([0-9]{0,12})")
# Begins the path of a link to a checkpoint, from that checkpoint's folder.
LINK = "link:../"
# Among a checkpoint's paths while files that the script writes after the save call are not yet stored.
AWAITS_FILES = "files://pending"
_PATH = re.compile(rf"\.?/|[a-z0-9+]+://|{re.escape(LINK)}")
# A step, a score or a rate in a name.
_NUMBER_IN_NAME = re.compile(r"(?:(?<![a-zA-Z0-9])-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?")
# The longest float in JSON, and the colon before it.
_FLOAT_BYTES = 25


class CheckpointId(NamedTuple):
    attempt: str
    step: int
    repeat: int

    def __str__(self) -> str:
        return f"{self.attempt}-{self.step:012d}-{self.repeat:04d}"

    @classmethod
    def parse(cls, text: str) -> "CheckpointId":
        if not is_checkpoint_id(text):
            raise ValueError(f"{text[:80]!r} is not a checkpoint id. `ckptd ls RUN` lists them.")
        attempt, step, repeat = text.rsplit("-", 2)
        return cls(attempt, int(step), int(repeat))


def is_attempt_id(text: str) -> bool:
    return _ATTEMPT.fullmatch(text) is not None


def is_checkpoint_id(text: str) -> bool:
    return _CHECKPOINT.fullmatch(text) is not None


def attempt_after(attempt: str) -> str:
    """The very next id. It is above `attempt`, and yet whatever would have fenced that fences it too."""
    number, suffix = divmod((int(attempt[:6]) << 32) + int(attempt[7:], 16) + 1, 1 << 32)
    return f"{number:06d}-{suffix:08x}"


def is_rollback(attempt: str) -> bool:
    return "-r" in attempt


def attempt_of(checkpoint: str) -> str:
    return checkpoint.rsplit("-", 2)[0]


def step_of(checkpoint: str) -> int:
    return int(checkpoint.rsplit("-", 2)[1])


def _check_text(what: str, text: object, most: int = MAX_NAME_BYTES) -> str:
    if not isinstance(text, str):
        raise ValueError(f"a {what} must be a string, not {type(text).__name__}.")
    if not text.strip():
        raise ValueError(f"a {what} can't be empty.")
    # XML, in which S3 lists and deletes keys, can't carry the last two.
    if any(unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in "\ufffe\uffff" for char in text):
        raise ValueError(f"the {what} {text[:80]!r} has a control character. Remove it.")
    if len(text.encode()) > most:
        raise ValueError(f"the {what} {text[:40]!r}... is longer than {most} bytes. Shorten it.")
    return text


def _check_segment(what: str, text: object, remedy: str) -> str:
    # One spelling for an accented name, whichever system typed it.
    name = _check_text(what, unicodedata.normalize("NFC", text).strip() if isinstance(text, str) else text)
    if "/" in name or "\\" in name or name.startswith("."):
        raise ValueError(f"the {what} {name!r} can't contain a slash or start with a dot. {remedy}")
    return name


def run_name(text: object) -> str:
    """Return the run's name as stored. A trailing slash, as a shell completes it, is dropped."""
    if isinstance(text, str):
        text = text.strip().rstrip("/") or text
    return _check_segment("run name", text, "Use a plain name, and put folders in the store's URL.")


def stored_tag_name(text: object) -> str:
    """A tag that a run has already. Formats 1 and 2 may have some that `tag_name` refuses."""
    return _check_segment("tag", text, "Use a plain name such as 'epoch-3'.")


def tag_name(text: object) -> str:
    """A new tag or alias. It must not read as any other kind of ref."""
    name = stored_tag_name(text)
    if name.lower() in RESERVED_TAGS:
        raise ValueError(f"{name!r} is reserved, so it can't be a tag or an alias. Choose another name.")
    if _NUMBER.fullmatch(name) or is_checkpoint_id(name):
        raise ValueError(f"the tag {name!r} would read as a step or an id. Add a word, as in 'v{name}'.")
    if _STEPS_BACK.fullmatch(name):
        raise ValueError(f"the tag {name!r} would read as a count of checkpoints back. Leave the ~ out.")
    return name


def is_path(alias: object) -> bool:
    """Whether it is a framework's: a whole path, a URL, a path from the job's folder after "./", or a link."""
    return isinstance(alias, str) and _PATH.match(alias) is not None


def alias_name(text: object) -> str:
    return _check_text("path", text, MAX_PATH_BYTES) if is_path(text) else tag_name(text)


def family(path: str) -> str:
    """Paths that differ only in their numbers have the same."""
    return _NUMBER_IN_NAME.sub("0", path)


def families(aliases: Iterable[str]) -> set[str]:
    """Those of a checkpoint. Paths from the job's folder come first, as that folder may move between launches."""
    paths = [alias for alias in aliases if is_path(alias) and alias != AWAITS_FILES]
    is_below = any(path.startswith("./") for path in paths)
    return {family(path) for path in paths if path.startswith(("./", LINK)) or not is_below}


def tag_names(tags: Iterable[object], check: Callable[[object], str] = tag_name) -> tuple[str, ...]:
    names = tuple(sorted({check(tag) for tag in tags}))
    if len(names) > MAX_TAGS:
        raise ValueError(f"a save takes at most {MAX_TAGS} tags, and as many aliases, and this one has {len(names)}.")
    return names


def label_bytes(metrics: Collection[str], tags: Iterable[str], aliases: Iterable[str]) -> int:
    """The most that a save's metrics, tags and aliases take in a record."""
    return len(json.dumps([*metrics, *tags, *aliases], ensure_ascii=False).encode()) + _FLOAT_BYTES * len(metrics)


def check_metric_names(metrics: Mapping[str, object]) -> None:
    if len(metrics) > MAX_METRICS:
        raise ValueError(
            f"a save takes at most {MAX_METRICS} metrics, and this one has {len(metrics)}. Put the rest in the state."
        )
    for name in metrics:
        _check_text("metric name", name)


def ref_name(text: str) -> str:
    """Return a ref in its one spelling: `latest`, `best`, `healthy`, an id, a step in decimal, a tag or a path."""
    if is_path(text):
        return alias_name(text)
    text = text.strip()
    if text.lower() in RESERVED_TAGS:
        return text.lower()
    if is_checkpoint_id(text):
        return text
    if _NUMBER.fullmatch(text):
        if len(text) > 20 or not 0 <= int(text) <= MAX_STEP:
            raise ValueError(f"{text[:40]} is not a step. For the newest checkpoint, use 'latest'.")
        return str(int(text))
    return _check_segment("ref", text, "A ref is 'latest', 'best', a step, a tag or an id.")


def is_step_or_id(ref: str) -> bool:
    """For what `ref_name` has returned."""
    return is_checkpoint_id(ref) or _NUMBER.fullmatch(ref) is not None


def steps_back(ref: str) -> tuple[str, int] | None:
    """Split `REF~N`. As in git, `REF~` is `REF~1`."""
    match = None if is_path(ref) else _STEPS_BACK.fullmatch(ref)
    return (ref_name(match[1]), int(match[2] or 1)) if match else None


def verdict(health: object, reason: object) -> tuple[Literal["ok", "suspect"], str]:
    """A mark's health and reason as stored."""
    word = health.strip().lower() if isinstance(health, str) else None
    if word not in ("ok", "suspect"):
        raise ValueError(f"a checkpoint is marked as 'ok' or 'suspect', not {health!r:.40}.")
    if not isinstance(reason, str) or len(reason) > MAX_NOTE_LENGTH:
        raise ValueError(f"the reason must be text of at most {MAX_NOTE_LENGTH} characters.")
    return "ok" if word == "ok" else "suspect", printable(" ".join(reason.split()), MAX_NOTE_LENGTH)


def is_at_or_below(path: str, key: str) -> bool:
    """`key` is a key path as typed. "model/head" also covers "model/head.bias", and an empty one covers all."""
    key = key.strip().strip("/")
    return not key or path == key or path.startswith((key + "/", key + "."))


class Origin(NamedTuple):
    """The checkpoint of another run that a run has started from."""

    run: str
    id: str
    step: int

    @classmethod
    def of(cls, metadata: Mapping[str, object]) -> "Origin | None":
        """Each checkpoint has it in its metadata."""
        own = metadata.get(OWN_KEY)
        found = own.get(ORIGIN_KEY) if isinstance(own, Mapping) else None
        run, id = (found.get("run"), found.get("id")) if isinstance(found, Mapping) else (None, None)
        return (
            cls(run, id, step_of(id)) if isinstance(run, str) and isinstance(id, str) and is_checkpoint_id(id) else None
        )
