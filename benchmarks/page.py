"""Puts results into the performance page, and draws its chart."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from . import harness

DOCS = Path(__file__).parents[1] / "docs"
_LABELS, _BARS, _ROW = 270, 360, 30


def write(part: str, text: str) -> None:
    page = DOCS / "performance.md"
    pattern = rf"(<!-- {part} -->\n).*?(<!-- /{part} -->)"
    updated, found = re.subn(pattern, lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text(), flags=re.DOTALL)
    if not found:
        raise ValueError(f"{page} has no <!-- {part} --> and <!-- /{part} --> to write between.")
    page.write_text(updated)


def chart(title: str, seconds: Mapping[str, Sequence[float]]) -> None:
    medians = {name: statistics.median(some) for name, some in seconds.items()}
    width, height = _LABELS + _BARS + 90, _ROW * (len(medians) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(title)}, median</text>',
    ]
    for row, (name, median) in enumerate(sorted(medians.items(), key=lambda item: -item[1])):
        y, length = _ROW * (row + 1.5), _BARS * median / max(medians.values())
        colour = "#0b6bcb" if name.startswith("ckptd") else "#9aa4ae"
        lines += [
            f'<text x="{_LABELS - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length:.1f}" height="21" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6:.1f}" y="{y + 15}">{harness.milliseconds(median)} ms</text>',
        ]
    (DOCS / "stall.svg").write_text("\n".join([*lines, "</svg>", ""]))
