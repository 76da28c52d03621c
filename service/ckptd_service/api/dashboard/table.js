// The table of a run's checkpoints. It sorts and filters all of them, and draws the first.

import { button, byId, cell, html, longCell, note, onAction, pill, show, table } from "./dom.js";
import { watcher } from "./plot.js";
import { count, metric, moment, size, stepRange, whole } from "./words.js";

const ROWS_AT_FIRST = 100;
const NEWEST_FIRST = { key: "saved", direction: -1 };

const KINDS = {
  all: () => true,
  line: (c) => !c.abandoned,
  abandoned: (c) => c.abandoned,
  suspect: (c) => c.health === "suspect",
  tagged: (c) => c.tags.length > 0,
  unsafe: (c) => c.status !== "durable",
};

export const stage = (c) => [
  html("span", { class: c.status }, c.status), c.abandoned && ", abandoned", c.replicated && c.status === "buffered" && ", replicated",
  c.health === "suspect" && [" ", pill("bad", "suspect")],
];
export const labels = (c) => [
  c.titles.map((title) => html("span", { class: "tag title-tag" }, title)), c.tags.map((tag) => html("span", { class: c.abandoned ? "tag abandoned" : "tag" }, tag)),
  c.aliases.map((alias) => `[${alias}] `),
];

const FIXED = [
  { key: "step", heading: "Step", value: (c) => c.step, draw: (c) => cell(button("choose", c.id, "link", whole(c.step))) },
  { key: "stage", heading: "Stage", value: (c) => `${c.health === "suspect"} ${c.status}`, draw: (c) => cell(stage(c)) },
  { key: "tags", heading: "Tags", value: (c) => [...c.titles, ...c.tags, ...c.aliases][0], draw: (c) => longCell(labels(c)) },
  // Ids are in the order of saving, whatever the clocks say.
  { key: "saved", heading: "Saved", value: (c) => c.id, draw: (c) => cell(moment(c.saved_at)) },
  { key: "size", heading: "Size", value: (c) => c.nbytes, draw: (c) => cell(c.nbytes > 0 && size(c.nbytes)) },
  { key: "added", heading: "Added", value: (c) => c.stored_bytes, draw: (c) => cell(c.isRead && c.status === "durable" && size(c.stored_bytes)) },
];

function metricColumn(name) {
  const own = (c) => (Object.hasOwn(c.metrics, name) ? c.metrics[name] : undefined);
  const value = (c) => (Number.isNaN(Number(own(c))) ? undefined : Number(own(c)));
  return { key: `metric ${name}`, heading: name, value, draw: (c) => html("td", { title: own(c) }, metric(own(c))) };
}

// A step, a range of steps, or a part of a tag, an alias or an id.
function matcher(typed) {
  const range = stepRange(typed), step = Number(typed.replace(/[,_\s]/g, ""));
  return (c) =>
    !typed || c.step === step || (range && c.step >= range[0] && c.step <= range[1]) ||
    [...c.titles, ...c.tags, ...c.aliases].some((name) => name.toLowerCase().includes(typed)) ||
    (typed.length > 7 && c.id.includes(typed));
}

// Those that lack a value come last either way.
function sorted(checkpoints, value, direction) {
  const { true: lacking = [], false: having = [] } = Object.groupBy(checkpoints, (c) => value(c) === undefined);
  return [...having.sort((a, b) => direction * ((value(a) > value(b)) - (value(a) < value(b)))), ...lacking];
}

const hasChanged = watcher();
let order = NEWEST_FIRST, limit = ROWS_AT_FIRST;
onAction("sort", (key) => (order = { key, direction: key === order.key ? -order.direction : 1 }));
onAction("more-rows", () => (limit *= 4));
byId("run").addEventListener("reset", () => {
  [order, limit] = [NEWEST_FIRST, ROWS_AT_FIRST];
  // A new table is not scrolled.
  show("rows");
});

export function showTable({ checkpoints }, metrics) {
  const typed = byId("row-filter").value.trim().toLowerCase(), kind = byId("row-kind").value;
  if (!hasChanged(checkpoints, metrics, typed, kind, order, limit)) return;
  const columns = [...FIXED.slice(0, 3), ...metrics.map(metricColumn), ...FIXED.slice(3)];
  if (!columns.some((column) => column.key === order.key)) order = NEWEST_FIRST;
  const matching = checkpoints.filter(KINDS[kind]).filter(matcher(typed)).reverse();
  const rows = sorted(matching, columns.find((column) => column.key === order.key).value, order.direction).slice(0, limit);
  const headings = columns.map(({ key, heading }) =>
    html("th", { "aria-sort": key === order.key && (order.direction > 0 ? "ascending" : "descending") }, button("sort", key, "link", heading)),
  );
  const total = count(checkpoints.length, "checkpoint");
  show("row-count", matching.length < checkpoints.length ? `${whole(matching.length)} of ${total}` : total);
  show(
    "rows",
    table("Checkpoints", headings, rows.map((c) => html("tr", { class: c.abandoned && "abandoned" }, columns.map((column) => column.draw(c))))),
    !rows.length && note("None match."),
    rows.length < matching.length && [button("more-rows", "", "", "Show more"), html("span", { class: "muted" }, ` These are the first ${whole(rows.length)}.`)],
  );
}
