// A chart for each metric, over the whole run.

import { acting, button, byId, html, note, onAction, show, svg } from "./dom.js";
import { branches, scale, stepAxis, watcher } from "./plot.js";
import { metric, rough, whole } from "./words.js";

const SHOWN_AT_FIRST = 12;
const MOST_DOTS = 60;

// The lowest and the highest of each column of pixels, so that no spike is lost.
function thinned(checkpoints, x, value) {
  return [...Map.groupBy(checkpoints, (c) => Math.round(x(c.step))).values()].flatMap((column) => {
    const [low, high] = [-1, 1].map((sign) => column.reduce((a, b) => (sign * value(b) > sign * value(a) ? b : a)));
    return column.filter((c) => c === low || c === high);
  });
}

function chart(name, checkpoints, x, isRanked) {
  const value = (c) => c.metrics[name], having = checkpoints.filter((c) => Object.hasOwn(c.metrics, name));
  const finite = having.filter((c) => typeof value(c) === "number"), gaps = having.filter((c) => typeof value(c) !== "number");
  const last = value(having.findLast((c) => !c.abandoned) ?? having.at(-1));
  const caption = html("figcaption", {}, html("b", {}, name), ` ${metric(last)} `, gaps.length > 0 && html("span", { class: "bad" }, `(${gaps.length} not finite)`));
  if (!finite.length) return html("figure", {}, caption);
  const y = scale(finite.map(value), 108, 10);
  const dot = (c, kind, r) => svg(
    "circle", { class: kind, cx: x(c.step), cy: y(value(c)), r, ...acting("choose", c.id) },
    svg("title", {}, `Step ${whole(c.step)}: ${value(c)}`),
  );
  const curves = branches(finite).filter((branch) => branch.length).reverse().map((branch) => {
    const kind = branch[0].abandoned ? " abandoned" : "";
    const points = thinned(branch, x, value).map((c) => `${x(c.step)},${y(value(c))}`).join(" ");
    const dotted = finite.length <= MOST_DOTS || branch.length === 1 ? branch : [];
    return [svg("polyline", { class: `stroke${kind}`, points }), dotted.map((c) => dot(c, `point${kind}`, 2.4))];
  });
  const best = isRanked && finite.find((c) => c.titles.includes("best"));
  const ticks = [...new Set(gaps.map((c) => Math.round(x(c.step))))].map((at) => `M${at} 2v8`).join("");
  const bounds = [...new Set([y.low, y.high])].map((bound) => svg("text", { x: 60, y: y(bound) + 4, "text-anchor": "end" }, rough(bound)));
  const frame = { class: "plot", viewBox: "0 0 340 134", role: "img", "aria-label": `${name} by step` };
  return html("figure", {}, caption, svg("svg", frame, stepAxis(x, 4, 6, 114), bounds, curves, ticks && svg("path", { class: "gaps", d: ticks }), best && dot(best, "best", 4.5)));
}

const hasChanged = watcher();
let showsAll = false, shown = [];
onAction("all-metrics", () => (showsAll = !showsAll));

// Returns the metrics that it shows, which the table then has columns for.
export function showMetrics({ checkpoints, outline }) {
  const filter = byId("metric-filter").value.trim().toLowerCase();
  if (!hasChanged(checkpoints, filter, showsAll)) return shown;
  const all = new Set(), ranked = outline.best_by?.metric;
  for (const checkpoint of checkpoints) for (const name of Object.keys(checkpoint.metrics)) all.add(name);
  const matching = [...all].filter((name) => name.toLowerCase().includes(filter)).sort().sort((a, b) => (b === ranked) - (a === ranked));
  const x = scale(checkpoints.map((c) => c.step), 68, 320);
  shown = showsAll ? matching : matching.slice(0, SHOWN_AT_FIRST);
  byId("metric-filter").hidden = all.size < 4 && !filter;
  show(
    "charts",
    html("div", { class: "charts" }, shown.map((name) => chart(name, checkpoints, x, name === ranked))),
    !matching.length && note(all.size ? "No metric has that in its name." : 'None yet. Give them with save(step, state, metrics={"loss": loss}).'),
    matching.length > SHOWN_AT_FIRST && button("all-metrics", "", "", showsAll ? "Show fewer" : `Show all ${whole(matching.length)}`),
  );
  return shown;
}
