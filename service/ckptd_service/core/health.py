"""Decides whether a checkpoint is suspect, from what the seals have found and from any mark."""

import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptd_common import limits, text

from .floats import Oddity
from .models import Checkpoint
from .records import Baseline, Checked, CommitRecord, Health, Mark

# More would not be read. A run that has diverged has NaN nearly everywhere.
_NAMED = 5
_LONGEST_PATH = 160
_OUTLINES_KEPT = 64
# It starts a sample from a rank that has saved all of that tensor.
_WHOLE = "="


class _Rule(NamedTuple):
    # The worst that a tensor has by design, if it has that when it is first saved.
    designed: Oddity
    # The worst that is only noted, if it comes later.
    harmless: Oddity


# By role. A suspect checkpoint stops a job, so nothing counts that a sound run may have.
_RULES = {
    "optimizer": _Rule(Oddity.NONE, Oddity.NONE),
    # Such as a CRF's table of transitions, of which some are forbidden.
    "parameter": _Rule(Oddity.MINUS_INF, Oddity.NONE),
    # Masks and observers have Inf, and 4-bit weights that are packed into floats have any bits.
    "buffer": _Rule(Oddity.NAN, Oddity.INF),
    "other": _Rule(Oddity.NAN, Oddity.NAN),
}


class Odd(NamedTuple):
    """A tensor that has NaN or Inf."""

    path: str
    worst: Oddity
    role: str
    is_first: bool


class Verdict(NamedTuple):
    health: Health = "unchecked"
    findings: tuple[str, ...] = ()
    baseline: Baseline | None = None
    # The places of the samples that differ.
    differing: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # Whether a tensor was put together from the parts of ranks that differ.
    mixed: bool = False

    @property
    def shown(self) -> dict[str, Any]:
        """The fields that a checkpoint and its commit have too."""
        return {name: value for name, value in self._asdict().items() if name != "differing"}


def _fingerprint(word: str, path: str) -> int:
    return zlib.crc32(f"{word} {path}".encode(errors="backslashreplace"))


def of_shard(odd: Iterable[Odd], tolerated: Container[int], outline: str, samples: Sequence[str]) -> Checked:
    """`tolerated` has the fingerprints of what earlier saves had by design."""
    found, noted, designed, flagged = [], [], [], []
    for path, worst, role, is_first in odd:
        rule, described = _RULES.get(role, _RULES["optimizer"]), (text.printable(path, _LONGEST_PATH), worst.word)
        # The second excuses nothing. It only records that the tensor had NaN when it was first saved.
        own, never_sound = _fingerprint(worst.word, path), _fingerprint("first", path)
        # A tensor that has NaN by design may have Inf too.
        known = [number for kind in Oddity if kind >= worst and (number := _fingerprint(kind.word, path)) in tolerated]
        if known or (is_first and worst <= rule.designed):
            designed += known or [own]
        elif worst <= rule.harmless:
            noted.append(described)
        else:
            found.append(described)
            # No mark excuses NaN in a trained tensor that was sound once, or a diverged run would pass for healthy.
            if worst < Oddity.NAN or rule.harmless > Oddity.NONE:
                flagged.append(own)
            elif is_first or never_sound in tolerated:
                flagged.append(own)
                designed.append(never_sound)
    return Checked(
        found=tuple(found[:_NAMED]),
        count=len(found),
        noted=tuple(noted[:_NAMED]),
        samples=tuple(samples),
        baseline=_baseline(designed, flagged, [outline]),
    )


def _baseline(tolerated: Iterable[int], flagged: Iterable[int], outlines: Iterable[str]) -> Baseline | None:
    if len(kept := tuple(dict.fromkeys(tolerated))) > limits.MAX_TOLERATED:
        return None
    # If there are many, nobody is going to mark the checkpoint as ok.
    few = tuple(dict.fromkeys(flagged))[: limits.MAX_TOLERATED // 16]
    return Baseline(tolerated=kept, flagged=few, outlines=tuple(dict.fromkeys(outlines))[:_OUTLINES_KEPT])


def _sentences(by_rank: Mapping[int, Sequence[tuple[str, str]]]) -> list[str]:
    ranks = defaultdict(list)
    for rank, some in by_rank.items():
        for found in some:
            ranks[found].append(rank)
    return [f"{path} has {word} on {text.ranks(some)}" for (path, word), some in ranks.items()]


def _non_finite(shards: Mapping[int, Checked]) -> list[str]:
    findings = _sentences({rank: checked.found for rank, checked in shards.items()})
    if (count := max([len(findings), *(checked.count for checked in shards.values())])) > _NAMED:
        findings[_NAMED:] = [f"{count - _NAMED} or more other tensors have NaN or Inf"]
    return findings


class _Drift(NamedTuple):
    place: str
    sentence: str
    # Whether the checkpoint has one rank's copy all the same.
    is_whole: bool


def _drifted(shards: Mapping[int, Checked]) -> list[_Drift]:
    """One for each place whose samples differ."""
    # Ranks that share one object are taken together, so that thousands of them cost little.
    alike = defaultdict(list)
    for rank, checked in shards.items():
        alike[id(checked)].append(rank)
    places: dict[tuple[str, str], dict[str, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
    whole = set()
    for ranks in alike.values():
        samples = shards[ranks[0]].samples
        for digest, place, path in (sample.split(" ", 2) for sample in samples if sample.count(" ") > 1):
            places[place, path][digest.removeprefix(_WHOLE)].append(ranks)
            if digest.startswith(_WHOLE):
                whole.add(place)
    drifted = []
    for (place, path), by_digest in places.items():
        if len(by_digest) > 1:
            sides = ([rank for some in groups for rank in some] for groups in by_digest.values())
            *few, most = sorted(sides, key=lambda ranks: (len(ranks), -min(ranks)))
            others = text.ranks(rank for some in few for rank in some)
            sentence = f"{path} has drifted: it differs between {text.ranks(most)} and {others}"
            drifted.append(_Drift(place, sentence, place in whole))
    return drifted


def of_checkpoint(by_rank: Sequence[Checked | None]) -> Verdict:
    shards = {rank: checked for rank, checked in enumerate(by_rank) if checked}
    drifted = sorted(_drifted(shards), key=lambda drift: drift.is_whole)
    sentences = list(dict.fromkeys(drift.sentence for drift in drifted if not drift.is_whole))
    findings = _non_finite(shards) + sentences[:_NAMED]
    if len(sentences) > _NAMED:
        findings.append(f"{len(sentences) - _NAMED} or more other tensors have drifted")
    notes = _sentences({rank: checked.noted for rank, checked in shards.items()})[:_NAMED]
    notes += [f"{drift.sentence}, and the first rank's was saved" for drift in drifted if drift.is_whole][:_NAMED]
    known, baseline = [checked.baseline for checked in shards.values() if checked.baseline], None
    if len(known) == len(by_rank):
        distinct = {id(one): one for one in known}.values()
        baseline = _baseline(
            (number for one in distinct for number in one.tolerated),
            (number for one in distinct for number in one.flagged),
            (outline for one in distinct for outline in one.outlines),
        )
    if drifted:
        baseline = (baseline or Baseline()).model_copy(update={"drifted": True})
    health: Health = "suspect" if findings else "ok" if len(shards) == len(by_rank) else "unchecked"
    differing = tuple(drift.place for drift in drifted[:_NAMED])
    return Verdict(health, tuple(findings), baseline, differing, tuple(dict.fromkeys(notes)), mixed=bool(sentences))


def is_mixed(commit: CommitRecord) -> bool:
    if commit.mixed is not None:
        return commit.mixed
    # The release before this field had it only in these words. They are stored, and so will never change.
    return any(" has drifted: it differs between rank" in finding for finding in commit.findings)


def marked(checkpoint: Checkpoint, mark: Mark) -> Checkpoint:
    """A run that goes on from a checkpoint marked as ok takes what that one has to be there by design."""
    findings, baseline = tuple[str, ...](), checkpoint.baseline
    if mark.health == "suspect":
        findings = (f"it was marked as suspect{mark.reason and ': '}{mark.reason}", *checkpoint.findings)
    elif baseline:
        baseline = baseline.model_copy(update={"tolerated": baseline.tolerated + baseline.flagged, "flagged": ()})
    changes = {"health": mark.health, "findings": findings, "mark": mark, "baseline": baseline}
    return checkpoint.model_copy(update=changes)
