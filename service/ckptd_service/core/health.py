"""Decides whether a checkpoint is suspect, from what the seals have found and from any mark."""

import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptd_proto import limits, text

from .floats import Oddity
from .models import Checkpoint
from .records import Baseline, Checked, Health, Mark

# More would not be read. A run that has diverged has NaN nearly everywhere.
_NAMED = 5
_LONGEST_PATH = 160
_OUTLINES_KEPT = 64


class Odd(NamedTuple):
    """A tensor that has NaN or Inf."""

    path: str
    worst: Oddity
    excused: Oddity


class Verdict(NamedTuple):
    health: Health = "unchecked"
    findings: tuple[str, ...] = ()
    baseline: Baseline | None = None
    # The places of the samples that differ.
    differing: tuple[str, ...] = ()


def fingerprint(path: str, oddity: Oddity) -> int:
    return zlib.crc32(f"{oddity.word} {path}".encode(errors="backslashreplace"))


def of_shard(odd: Iterable[Odd], tolerated: Container[int], outline: str, samples: Sequence[str]) -> Checked:
    """`tolerated` has the fingerprints of what earlier saves had by design."""
    found, designed, flagged = [], [], []
    for path, worst, excused in odd:
        # A tensor that has NaN by design may have Inf too.
        known = [number for kind in Oddity if kind >= worst and (number := fingerprint(path, kind)) in tolerated]
        if known or worst <= excused:
            designed += known or [fingerprint(path, worst)]
        else:
            found.append((text.printable(path, _LONGEST_PATH), worst.word))
            flagged.append(fingerprint(path, worst))
    baseline = _baseline(designed, flagged, [outline])
    return Checked(found=tuple(found[:_NAMED]), count=len(found), samples=tuple(samples), baseline=baseline)


def _baseline(tolerated: Iterable[int], flagged: Iterable[int], outlines: Iterable[str]) -> Baseline | None:
    if len(kept := tuple(dict.fromkeys(tolerated))) > limits.MAX_TOLERATED:
        return None
    # If there are many, nobody is going to mark the checkpoint as ok.
    few = tuple(dict.fromkeys(flagged))[: limits.MAX_TOLERATED // 16]
    return Baseline(tolerated=kept, flagged=few, outlines=tuple(dict.fromkeys(outlines))[:_OUTLINES_KEPT])


def _non_finite(shards: Mapping[int, Checked]) -> list[str]:
    ranks = defaultdict(list)
    for rank, checked in shards.items():
        for found in checked.found:
            ranks[found].append(rank)
    findings = [f"{path} has {word} on {text.ranks(some)}" for (path, word), some in list(ranks.items())[:_NAMED]]
    if (count := max([len(ranks), *(checked.count for checked in shards.values())])) > _NAMED:
        findings.append(f"{count - _NAMED} or more other tensors have NaN or Inf")
    return findings


def _drifted(shards: Mapping[int, Checked]) -> dict[str, str]:
    """A finding for each place whose samples differ."""
    # Ranks that share one object are taken together, so that thousands of them cost little.
    alike = defaultdict(list)
    for rank, checked in shards.items():
        alike[id(checked)].append(rank)
    places: dict[tuple[str, str], dict[str, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
    for ranks in alike.values():
        samples = shards[ranks[0]].samples
        for digest, place, path in (sample.split(" ", 2) for sample in samples if sample.count(" ") > 1):
            places[place, path][digest].append(ranks)
    findings = {}
    for (place, path), by_digest in places.items():
        if len(by_digest) > 1:
            *few, most = sorted(([r for some in groups for r in some] for groups in by_digest.values()), key=_support)
            others = text.ranks(rank for some in few for rank in some)
            findings[place] = f"{path} has drifted: it differs between {text.ranks(most)} and {others}"
    return findings


def _support(ranks: list[int]) -> tuple[int, int]:
    return len(ranks), -min(ranks)


def of_checkpoint(by_rank: Sequence[Checked | None]) -> Verdict:
    shards = {rank: checked for rank, checked in enumerate(by_rank) if checked}
    drifted = _drifted(shards)
    sentences = list(dict.fromkeys(drifted.values()))
    findings = _non_finite(shards) + sentences[:_NAMED]
    if len(sentences) > _NAMED:
        findings.append(f"{len(sentences) - _NAMED} or more other tensors have drifted")
    known, baseline = [checked.baseline for checked in shards.values() if checked.baseline], None
    if len(known) == len(by_rank):
        distinct = {id(one): one for one in known}.values()
        baseline = _baseline(
            (number for one in distinct for number in one.tolerated),
            (number for one in distinct for number in one.flagged),
            (outline for one in distinct for outline in one.outlines),
        )
    health: Health = "suspect" if findings else "ok" if len(shards) == len(by_rank) else "unchecked"
    return Verdict(health, tuple(findings), baseline, tuple(drifted)[:_NAMED])


def marked(checkpoint: Checkpoint, mark: Mark) -> Checkpoint:
    """A run that goes on from a checkpoint marked as ok takes what that one has to be there by design."""
    findings, baseline = tuple[str, ...](), checkpoint.baseline
    if mark.health == "suspect":
        findings = (f"it was marked as suspect{mark.reason and ': '}{mark.reason}", *checkpoint.findings)
    elif baseline:
        baseline = Baseline(tolerated=baseline.tolerated + baseline.flagged, outlines=baseline.outlines)
    changes = {"health": mark.health, "findings": findings, "mark": mark, "baseline": baseline}
    return checkpoint.model_copy(update=changes)
