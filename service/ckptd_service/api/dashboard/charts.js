// The timeline and the metrics, as SVG. Checkpoints come oldest first.

import { html, note, svg } from "./dom.js";
import { attemptOf, metric, moment, stepOf, whole } from "./words.js";

const STAGES = ["durable", "buffered", "incomplete", "failed"];
const LANE = 26;
const MOST_LANES = 6;
const MOST_CHARTS = 12;

function scale(values, from, to) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  // Halved, so that the difference of the largest numbers is still finite.
  const at = (value) => from + (to - from) * (low === high ? 0.5 : (value / 2 - low / 2) / (high / 2 - low / 2));
  return Object.assign(at, { low, high });
}

function roundSteps({ low, high }, most) {
  const least = Math.max(1, (high - low) / Math.max(1, most)), power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least), first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => (first + at) * gap);
}

function stepAxis(x, most, top, bottom) {
  return roundSteps(x, most).map((step) => [
    svg("line", { class: "grid", x1: x(step), x2: x(step), y1: top, y2: bottom }),
    svg("text", { x: x(step), y: bottom + 14, "text-anchor": "middle" }, whole(step)),
  ]);
}

// The current line, then the abandoned stretch of each attempt.
function branches(checkpoints) {
  const found = new Map([["", []]]);
  for (const checkpoint of checkpoints) {
    const key = checkpoint.abandoned ? attemptOf(checkpoint.id) : "";
    if (!found.has(key)) found.set(key, []);
    found.get(key).push(checkpoint);
  }
  return [...found.values()];
}

// The nearest of the checkpoints that this one descends from.
function ancestor(checkpoint, checkpoints, parents) {
  let attempt = attemptOf(checkpoint.id), position = checkpoint.id;
  for (;;) {
    const found = checkpoints.findLast((c) => c !== checkpoint && attemptOf(c.id) === attempt && c.id <= position);
    position = parents.get(attempt);
    if (found || !position || attemptOf(position) >= attempt) return found;
    attempt = attemptOf(position);
  }
}

// The shapes differ too, so that no stage is told by its colour alone.
function mark(status, x, y, r, abandoned, ...children) {
  const kind = `mark ${status}${abandoned ? " abandoned" : ""}`;
  if (status !== "failed") return svg("circle", { class: kind, cx: x, cy: y, r }, children);
  return svg("path", { class: kind, d: `M${x - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}` }, children);
}

function describe({ step, status, abandoned, tags, saved_at, problem, id }) {
  const head = `Step ${whole(step)}: ${status}${abandoned ? ", abandoned" : ""}`;
  return svg("title", {}, [head, tags.join(", "), moment(saved_at), problem?.message, id].filter(Boolean).join("\n"));
}

// Of labels that would overlap on one row, the first stays.
function labels(wanted, width) {
  const placed = [];
  for (const { text, x, y, kind } of wanted) {
    const letters = [...text], short = letters.length > 24 ? `${letters.slice(0, 23).join("")}…` : text;
    const half = 3.6 * short.length, middle = Math.min(Math.max(x, half), width - half);
    if (placed.every((other) => other.y !== y || Math.abs(other.middle - middle) > other.half + half + 6)) {
      placed.push({ short, half, middle, y, kind });
    }
  }
  return placed.map(({ short, middle, y, kind }) => svg("text", { class: kind, x: middle, y, "text-anchor": "middle" }, short));
}

export function timeline(checkpoints, attempts, width) {
  const x = scale(checkpoints.map((c) => c.step), 24, width - 24);
  const parents = new Map(attempts.map((attempt) => [attempt.id, attempt.parent]));
  const all = branches(checkpoints), lanes = Math.min(all.length, MOST_LANES), rows = new Map();
  const top = 30, rowOf = (lane) => top + (lane && 18 + lane * LANE), bottom = rowOf(lanes - 1) + (lanes > 1 ? 14 : 26);
  all.forEach((branch, at) => branch.forEach((c) => rows.set(c, rowOf(at && 1 + ((at - 1) % (MOST_LANES - 1))))));

  const strokes = all.filter((branch) => branch.length).map((branch) => {
    const [first, last] = [branch[0], branch.at(-1)], y = rows.get(first);
    const from = (first.abandoned && ancestor(first, checkpoints, parents)) || first;
    const [start, end] = [x(from.step), x(first.step)], bend = Math.min(end, start + 40);
    const d = `M${start} ${rows.get(from)}Q${start} ${y} ${bend} ${y}H${x(last.step)}`;
    return svg("path", { class: `stroke${first.abandoned ? " abandoned" : ""}`, d });
  });
  const r = Math.max(2, Math.min(5.5, width / checkpoints.length / 2.4));
  const marks = checkpoints.map((c) => mark(c.status, x(c.step), rows.get(c), c.status === "durable" ? r : 5, c.abandoned, describe(c)));
  const tags = checkpoints.filter((c) => c.tags.length).reverse()
    .map((c) => ({ text: c.tags.join(", "), x: x(c.step), y: rows.get(c) - 11, kind: "label" }));
  const turns = attempts.filter(({ parent }) => parent && stepOf(parent) >= x.low && stepOf(parent) <= x.high)
    .sort((a, b) => b.rollback - a.rollback)
    .map(({ parent, rollback }) => ({ text: rollback ? "rolled back" : "resumed", x: x(stepOf(parent)) + 36, y: top + 19 }));
  const key = (stage) => html("span", {}, svg("svg", { width: 14, height: 14 }, mark(stage, 7, 7, 4.5)), stage);
  return [
    html("h2", {}, "Timeline, by step"),
    svg(
      "svg", { class: "plot", viewBox: `0 0 ${width} ${bottom + 22}`, role: "img", "aria-label": "Checkpoints by step" },
      stepAxis(x, width / 110, top - 6, bottom), strokes, marks, labels([...tags, ...turns], width),
    ),
    html("p", { class: "legend" }, STAGES.map(key), all.length > 1 && html("span", {}, "Dashed branches are abandoned.")),
  ];
}

function chart(name, checkpoints) {
  const having = checkpoints.filter((c) => Object.hasOwn(c.metrics, name));
  const finite = having.filter((c) => typeof c.metrics[name] === "number");
  const last = (having.findLast((c) => !c.abandoned) ?? having.at(-1)).metrics[name];
  const gaps = having.length - finite.length;
  const caption = html("figcaption", {}, html("b", {}, name), ` ${metric(last)} `, gaps > 0 && html("span", { class: "bad" }, `(${gaps} not finite)`));
  if (!finite.length) return html("figure", {}, caption);
  const x = scale(checkpoints.map((c) => c.step), 62, 320), y = scale(finite.map((c) => c.metrics[name]), 108, 10);
  const curves = branches(finite).filter((branch) => branch.length).reverse().map((branch) => {
    const kind = branch[0].abandoned ? " abandoned" : "", r = finite.length > 60 ? 1 : 2.2;
    const point = (c) => svg(
      "circle", { class: `point${kind}`, cx: x(c.step), cy: y(c.metrics[name]), r },
      svg("title", {}, `Step ${whole(c.step)}: ${c.metrics[name]}`),
    );
    const points = branch.map((c) => `${x(c.step)},${y(c.metrics[name])}`).join(" ");
    return [svg("polyline", { class: `stroke${kind}`, points }), branch.map(point)];
  });
  const bounds = [...new Set([y.low, y.high])].map((value) => svg("text", { x: 54, y: y(value) + 4, "text-anchor": "end" }, metric(value)));
  const frame = { class: "plot", viewBox: "0 0 340 134", role: "img", "aria-label": `${name} by step` };
  return html("figure", {}, caption, svg("svg", frame, stepAxis(x, 4, 6, 114), bounds, curves));
}

export function metricCharts(checkpoints) {
  const names = [...new Set(checkpoints.flatMap((c) => Object.keys(c.metrics)))].sort();
  return [
    html("h2", {}, "Metrics, by step"),
    html("div", { class: "charts" }, names.slice(0, MOST_CHARTS).map((name) => chart(name, checkpoints))),
    !names.length && note('None yet. Give them with save(step, state, metrics={"loss": loss}).'),
    names.length > MOST_CHARTS && note(`The first ${MOST_CHARTS} of ${whole(names.length)}. REST has them all.`),
  ];
}
