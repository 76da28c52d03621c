// What the timeline and the metrics' charts share. Checkpoints come oldest first.

import { svg } from "./dom.js";
import { attemptOf, whole } from "./words.js";

// `bend` is applied to each value first, as for a log scale.
export function scale(values, from, to, bend = (value) => value) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  // Halved, so that the difference of the largest numbers is still finite.
  const start = bend(low) / 2, span = bend(high) / 2 - start;
  const at = (value) => from + (to - from) * (span ? (bend(value) / 2 - start) / span : 0.5);
  return Object.assign(at, { low, high });
}

function roundSteps({ low, high }, most) {
  const least = Math.max(1, (high - low) / Math.max(1, most)), power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least), first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => (first + at) * gap);
}

export function stepAxis(x, most, top, bottom) {
  return roundSteps(x, most).map((step) => [
    svg("line", { class: "grid", x1: x(step), x2: x(step), y1: top, y2: bottom }),
    svg("text", { x: x(step), y: bottom + 14, "text-anchor": "middle" }, whole(step)),
  ]);
}

// The current line, which may be empty, and then the abandoned stretch of each attempt.
export function branches(checkpoints) {
  const found = Map.groupBy(checkpoints, (checkpoint) => (checkpoint.abandoned ? attemptOf(checkpoint.id) : ""));
  const line = found.get("") ?? [];
  found.delete("");
  return [line, ...found.values()];
}

// Returns a test of whether any of its arguments differs from the last call's. A long run is slow to draw.
export function watcher() {
  let last = [];
  return (...now) => {
    const hasChanged = now.some((value, at) => value !== last[at]);
    last = now;
    return hasChanged;
  };
}
