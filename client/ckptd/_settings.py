"""A Checkpointer's arguments, checked."""

import contextlib
import datetime
import math
import operator
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import torch.distributed as dist

from ckptd_common import names, spelling
from ckptd_proto.v1 import sidecar_pb2 as pb

# A Checkpointer's `process_group`.
GroupChoice: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"

_LARGEST = 2**31 - 1
_LONGEST_TIMEOUT = 365 * 86400.0
# A flag from a command line that was left as text must not begin a run again.
_NOT_WORDS = "", "true", "false", "yes", "no", "y", "n", "t", "f", "on", "off", "1", "0", "none", "null"
_LONGEST_WORD = 200
_ALMOST_A_RULE = re.compile(r"(?i)[:,=]\s*((min|max)\w*|(high|low)(est|er)?)\s*([:,]|$)|.:\s*[0-9]+$")
_LOWER_IS_BETTER = re.compile(r"(loss(es)?|errors?|perplexity|(?<![a-z])ppl)(?![a-z])")
_TURNS_IT_ROUND = re.compile(
    r"^\s*-|(?<![a-z])(neg|minus|inverse|acc|auc|f1|reward|score|scale|free|gain|drop(?![a-z])|reduc|improv|decreas)"
)


def whole_number(name: str, value: Any, least: int, hint: str = "") -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= operator.index(value) <= _LARGEST:
            return operator.index(value)
    raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}.{hint}")


def flag(name: str, value: Any) -> bool:
    # "false" from a command line would otherwise count as true.
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_seconds(name: str, value: Any) -> Any:
    """A duration in any of its forms as a number. Anything else is left for the caller to judge."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    try:
        return spelling.parse_seconds(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def patience(timeout: float | None, default: float) -> float:
    """Return an argument `timeout` as a number that every wait can take."""
    if not (timeout is None or _is_seconds(timeout)):
        raise ValueError(f"timeout must be a number of seconds, not {timeout!r}.")
    return default if timeout is None else min(timeout, _LONGEST_TIMEOUT)


def interval(name: str, value: Any) -> float:
    """Return a duration in seconds. `None` is never."""
    if (seconds := as_seconds(name, value)) is not None and not _is_seconds(seconds):
        raise ValueError(f"{name} must be seconds, a timedelta or text such as '20m', not {value!r}.")
    return math.inf if seconds is None else float(seconds)


def start_over_word(value: object) -> str:
    """Return the argument `start_over` as an attempt records it. It is empty for False."""
    if not isinstance(value, str):
        return "True" if flag("start_over", value) else ""
    if value.strip().lower() in _NOT_WORDS or len(value) > _LONGEST_WORD or not value.isprintable():
        raise ValueError(f"start_over must be True or False, or a short word such as 'second-try', not {value!r}.")
    return value


def _evident_mode(metric: str) -> str:
    """A wrong guess would delete the best checkpoint, so a name such as "neg_loss" is not evident."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()
    if _LOWER_IS_BETTER.search(words) and not _TURNS_IT_ROUND.search(words):
        return "min"
    raise ValueError(
        f"keep_best can't tell whether a higher or a lower {metric!r} is better. "
        f"Say which: ckptd.Best({metric!r}, mode='max'), or mode='min'."
    )


@dataclass(frozen=True)
class Best:
    """Keeps the `count` checkpoints with the lowest `metric` under mode="min", or the highest under mode="max".

    The mode may be left out only if the name says loss, error or perplexity, and is then "min".
    The newest `pending` checkpoints that lack the metric are kept too, as `record` may yet bring it.
    """

    metric: str
    _: KW_ONLY
    mode: Literal["min", "max"] | None = None
    count: int = 1
    pending: int = 8

    def __post_init__(self) -> None:
        names.check_metric_names({self.metric: 0})
        if self.mode is None:
            object.__setattr__(self, "mode", _evident_mode(self.metric))
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        object.__setattr__(self, "count", whole_number("count", self.count, 1))
        object.__setattr__(self, "pending", whole_number("pending", self.pending, 0))


def _best_rule(given: object) -> pb.Best:
    """Text is a metric's name, or a rule as `ckptd prune --keep-best` takes it."""
    if isinstance(given, str) and (rule := spelling.best_rule(given)):
        given = Best(rule[0], mode=rule[1], count=rule[2])
    elif isinstance(given, str) and not _ALMOST_A_RULE.search(given):
        given = Best(given)
    if not isinstance(given, Best):
        raise ValueError(
            f"keep_best must be a rule, not {given!r}. Write it like 'loss:min' or 'accuracy:max:3', "
            "or as ckptd.Best(metric, mode='max')."
        )
    return pb.Best(metric=given.metric, maximize=given.mode == "max", count=given.count, pending=given.pending)


def policy(
    keep_last: Any, keep_every: Any, keep_best: Any, compress: Any, persist_every: Any, replicas: Any
) -> pb.Writer:
    """Return the part of a Writer that says what the sidecar is to do with an attempt's saves."""
    unset, persist_every = " None leaves the rule out.", as_seconds("persist_every", persist_every)
    if not (persist_every is None or _is_seconds(persist_every)):
        raise ValueError(f"persist_every must be a number of seconds, or None for every save, not {persist_every!r}.")
    return pb.Writer(
        retention=pb.Retention(
            keep_last=0 if keep_last is None else whole_number("keep_last", keep_last, 1, unset),
            keep_every=0 if keep_every is None else whole_number("keep_every", keep_every, 1, unset),
            keep_best=None if keep_best is None else _best_rule(keep_best),
        ),
        compress=flag("compress", compress),
        persist_every=_LARGEST if persist_every == math.inf else persist_every,
        replicas=whole_number("replicas", replicas, 0),
    )


@dataclass(frozen=True)
class Settings:
    """A Checkpointer's arguments, checked. An adapter may replace `group` and `limit`."""

    run: str
    address: str | None
    store: str | None
    transport: str
    policy: pb.Writer
    overlap: bool
    start_over: str
    skip_unhealthy: bool
    allow_pickle: bool
    timeout: float
    group: GroupChoice
    # A framework's own rule, which adds to those of `policy`.
    limit: pb.Retention | None = None
    # Whether it is an adapter that has made `group` local. The framework's ranks must still save at one step.
    acts_alone: bool = False

    @property
    def best(self) -> pb.Best | None:
        return self.policy.retention.keep_best if self.policy.retention.HasField("keep_best") else None
