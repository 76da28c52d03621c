// A run's whole history along its steps, with its branches and its landmarks.

import { acting, button, byId, html, note, show, svg } from "./dom.js";
import { branches, scale, stepAxis, watcher } from "./plot.js";
import { attemptOf, count, listing, moment, stepOf, whole } from "./words.js";

const KINDS = ["durable", "buffered", "incomplete", "suspect", "failed", "damaged"];
const CARD_EDGES = 34;
const LANE = 26;
const MOST_LANES = 6;
const LABEL_ROW = 15;
const LABEL_ROWS = 3;
const LANDMARKS_LISTED = 24;

const kindOf = ({ status, health }) => (health === "suspect" && ["durable", "buffered"].includes(status) ? "suspect" : status);
const namesOf = ({ titles, tags }) => [...titles, ...tags];

// The nearest of the checkpoints that this one descends from.
function ancestor(checkpoint, checkpoints, parents) {
  let attempt = attemptOf(checkpoint.id), position = checkpoint.id;
  for (;;) {
    const found = checkpoints.findLast((c) => c.id <= position && c !== checkpoint && c.id.startsWith(attempt));
    position = parents.get(attempt);
    if (found || !position || attemptOf(position) >= attempt) return found;
    attempt = attemptOf(position);
  }
}

// The shapes differ too, so that nothing is told by its colour alone.
function mark(kind, x, y, r, attributes, ...children) {
  const shapes = {
    suspect: `M${x} ${y - r - 1}l${r + 1} ${2 * r + 1}h${-2 * r - 2}z`,
    failed: `M${x - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`,
  };
  const d = shapes[kind === "damaged" ? "failed" : kind];
  return svg(d ? "path" : "circle", { class: `mark ${kind}`, ...attributes, ...(d ? { d } : { cx: x, cy: y, r }) }, children);
}

function describe(checkpoint) {
  const { step, status, abandoned, saved_at, findings, problem } = checkpoint;
  const head = `Step ${whole(step)}: ${status}${abandoned ? ", abandoned" : ""}`;
  return svg("title", {}, [head, namesOf(checkpoint).join(", "), moment(saved_at), ...findings, problem].filter(Boolean).join("\n"));
}

// Where checkpoints of one kind would cover each other, one stands for them. Those with names are always drawn.
function marks(checkpoints, x, rows, width) {
  const usual = Math.max(2, Math.min(5.5, width / checkpoints.length / 2.4));
  const isPlain = (c) => kindOf(c) === "durable" && !namesOf(c).length;
  const spot = (c) => (namesOf(c).length ? c.id : `${kindOf(c)} ${rows.get(c)} ${Math.round(x(c.step) / 4)}`);
  const drawn = [...new Map(checkpoints.map((c) => [spot(c), c])).values()].sort((a, b) => isPlain(b) - isPlain(a));
  return drawn.map((c) => {
    const kind = `mark ${kindOf(c)}${c.abandoned ? " abandoned" : ""}${namesOf(c).length ? " named" : ""}`;
    return mark(kindOf(c), x(c.step), rows.get(c), isPlain(c) ? usual : kindOf(c) === "durable" ? 6.5 : 5, { class: kind, ...acting("choose", c.id) }, describe(c));
  });
}

// Each label gets the first of `rows` rows on which it overlaps no other. One that finds none is left out.
function arrange(labels, rows, width) {
  const placed = [];
  for (const label of labels) {
    const letters = [...label.text], text = letters.length > 28 ? `${letters.slice(0, 27).join("")}…` : label.text;
    const half = 3.7 * text.length, middle = Math.min(Math.max(label.x, half), width - half);
    const near = placed.filter((other) => Math.abs(other.middle - middle) < other.half + half + 6);
    const row = [...Array(rows).keys()].find((row) => near.every((other) => other.row !== row));
    if (row !== undefined) placed.push({ ...label, text, half, middle, row });
  }
  return placed;
}

function draw({ checkpoints, outline: { attempts } }, landmarks, width) {
  const x = scale(checkpoints.map((c) => c.step), 24, width - 24);
  const labels = arrange(landmarks.map((c) => ({ text: namesOf(c).join(", "), x: x(c.step), checkpoint: c })), LABEL_ROWS, width);
  const top = 30 + LABEL_ROW * Math.max(0, ...labels.map((label) => label.row));
  const all = branches(checkpoints), lanes = Math.min(all.length, MOST_LANES), rows = new Map();
  const rowOf = (lane) => top + (lane && 18 + lane * LANE), bottom = rowOf(lanes - 1) + (lanes > 1 ? 14 : 26);
  all.forEach((branch, at) => branch.forEach((c) => rows.set(c, rowOf(at && 1 + ((at - 1) % (MOST_LANES - 1))))));

  const parents = new Map(attempts.map((attempt) => [attempt.id, attempt.parent]));
  const strokes = all.filter((branch) => branch.length).map((branch) => {
    const [first, last] = [branch[0], branch.at(-1)], y = rows.get(first);
    const from = (first.abandoned && ancestor(first, checkpoints, parents)) || first;
    const [start, end] = [x(from.step), x(first.step)], bend = Math.min(end, start + 40);
    const d = `M${start} ${rows.get(from)}Q${start} ${y} ${bend} ${y}H${x(last.step)}`;
    return svg("path", { class: `stroke${first.abandoned ? " abandoned" : ""}`, d });
  });
  const names = labels.map(({ text, x, middle, row, checkpoint }) => [
    svg("line", { class: "leader", x1: x, x2: x, y1: top - 11 - row * LABEL_ROW, y2: rows.get(checkpoint) }),
    svg("text", { class: checkpoint.abandoned ? "label abandoned" : "label", x: middle, y: top - 14 - row * LABEL_ROW, "text-anchor": "middle", ...acting("choose", checkpoint.id) }, text),
  ]);
  const turns = attempts.filter(({ parent }) => parent && stepOf(parent) >= x.low && stepOf(parent) <= x.high)
    .sort((a, b) => b.rollback - a.rollback)
    .map(({ parent, rollback }) => ({ text: rollback ? "rolled back" : "resumed", x: x(stepOf(parent)) + 36 }));
  return svg(
    "svg", { class: "plot", viewBox: `0 0 ${width} ${bottom + 22}`, role: "img", "aria-label": "Checkpoints by step" },
    stepAxis(x, width / 110, top - 6, bottom), names.map(([line]) => line), strokes, marks(checkpoints, x, rows, width), names.map(([, text]) => text),
    arrange(turns, 1, width).map(({ text, middle }) => svg("text", { x: middle, y: top + 20, "text-anchor": "middle" }, text)),
  );
}

const hasChanged = watcher();

export function showTimeline(history) {
  const { checkpoints, outline } = history, width = Math.max(200, byId("run").clientWidth - CARD_EDGES);
  if (!hasChanged(checkpoints, width)) return;
  const landmarks = checkpoints.filter((c) => namesOf(c).length).reverse().sort((a, b) => b.titles.length - a.titles.length);
  const present = new Set(checkpoints.map(kindOf)), rule = outline.best && outline.best_by;
  const key = (kind) => html("span", {}, svg("svg", { width: 14, height: 14 }, mark(kind, 7, 7, 4.5, {})), kind);
  show(
    "timeline",
    html("h2", {}, "Timeline, by step"),
    draw(history, landmarks, width),
    html(
      "p", { class: "legend" },
      KINDS.filter((kind) => present.has(kind)).map(key),
      checkpoints.some((c) => c.abandoned) && html("span", {}, "Dashed branches are abandoned."),
      rule && html("span", {}, `The best has the ${rule.mode === "min" ? "lowest" : "highest"} ${rule.metric}.`),
    ),
    html(
      "p", { class: "landmarks" },
      landmarks.slice(0, LANDMARKS_LISTED).map((c) => button("choose", c.id, c.abandoned ? "chip abandoned" : "chip", `${listing(namesOf(c), 4, "unit")}: ${whole(c.step)}`, c.abandoned && ", abandoned", c.health === "suspect" && html("span", { class: "bad" }, ", suspect"))),
      landmarks.length > LANDMARKS_LISTED && html("span", { class: "muted" }, `The table has ${whole(landmarks.length - LANDMARKS_LISTED)} more.`),
    ),
    history.unread > 0 && note(`The health and metrics of ${count(history.unread, "checkpoint")} have not been read yet.`),
  );
}
