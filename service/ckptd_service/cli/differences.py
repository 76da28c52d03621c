"""Prints what `ckptd diff` has found. It is given the same as `--json` prints."""

from collections.abc import Mapping
from typing import Any

from ckptd_common import text

from . import output

_SHOWN = 30
_LONGEST_VALUE = 60


def _tensor_row(change: Mapping[str, Any]) -> list[str]:
    notes = [f"{change['before']} -> {change['after']}"] * (change["before"] != change["after"])
    if change["non_finite_before"] or change["non_finite_after"]:
        notes.append(f"NaN or Inf: {change['non_finite_before']:,} -> {change['non_finite_after']:,}")
    relative = "" if change["relative"] is None else f"{change['relative']:.3g}"
    share = f"{100 * change['changed'] / change['elements']:.3g}%"
    # It leaves out what is not finite, which may be all that has changed.
    largest = f"{change['largest']:.3g}" if change["largest"] else ""
    return [text.printable(change["path"]), relative, largest, share, "; ".join(notes)]


def _weight(change: Mapping[str, Any]) -> tuple[bool, float]:
    """A new NaN comes first. A tensor that was all zeros has no relative change, and comes last."""
    return change["non_finite_after"] > change["non_finite_before"], change["relative"] or 0.0


def _value_row(change: Mapping[str, Any]) -> list[str]:
    sides = ("(absent)" if change[side] is None else change[side] for side in ("before", "after"))
    return [text.printable(change["path"]), *(text.printable(side, _LONGEST_VALUE) for side in sides)]


def _table(headings: list[str], rows: list[list[str]], *, every: bool) -> None:
    if rows:
        print()
        output.table(headings, rows if every else rows[:_SHOWN])
    if rows[_SHOWN:] and not every:
        print(f"... and {len(rows) - _SHOWN:,} more, which --all lists.")


def show(found: Mapping[str, Any], *, every: bool) -> None:
    sides = found["first"], found["second"]
    runs = [f" of {side['run']!r}" * (sides[0]["run"] != sides[1]["run"]) for side in sides]
    old, new = (f"{side['step']}{run}" for side, run in zip(sides, runs, strict=True))
    tensors = found["tensors"] if every else sorted(found["tensors"], key=_weight, reverse=True)
    changed = f"{text.count(len(tensors), 'tensor')} and {text.count(len(found['values']), 'other key')}"
    print(f"From step {old} to step {new}, {changed} changed. {found['unchanged']:,} stayed the same.")
    _table(["TENSOR", "RELATIVE", "LARGEST", "CHANGED", ""], list(map(_tensor_row, tensors)), every=every)
    for heading, part in (("KEY", "values"), ("METRIC", "metrics"), ("METADATA", "metadata")):
        _table([heading, f"STEP {old}", f"STEP {new}"], list(map(_value_row, found[part])), every=every)
    for side, name in zip(sides, (old, new), strict=True):
        if side["findings"]:
            print(f"\nStep {name} is suspect: {'; '.join(side['findings'])}.")
