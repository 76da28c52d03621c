// A chart for each metric, over the whole run or the steps that are zoomed to.

import { acting, button, byId, html, note, onAction, show, svg } from "./dom.js";
import { branches, scale, stepAxis, watcher } from "./plot.js";
import { metric, rough, stepRange, whole } from "./words.js";

const SHOWN_AT_FIRST = 12;
const MOST_DOTS = 60;
const WIDTH = 340, LEFT = 68, RIGHT = 320;

// The lowest and the highest of each column of pixels, so that no spike is lost.
function thinned(checkpoints, x, value) {
  return [...Map.groupBy(checkpoints, (c) => Math.round(x(c.step))).values()].flatMap((column) => {
    const [low, high] = [-1, 1].map((sign) => column.reduce((a, b) => (sign * value(b) > sign * value(a) ? b : a)));
    return column.filter((c) => c === low || c === high);
  });
}

// With zero or negative values, the scale is linear up to their typical size and logarithmic beyond it.
function logarithm(values) {
  const typical = values.map(Math.abs).sort((a, b) => a - b)[values.length >> 1] || 1;
  return values.every((value) => value > 0) ? Math.log : (value) => Math.asinh(value / typical);
}

function chart(name, checkpoints, x, isRanked, isLog) {
  const value = (c) => c.metrics[name], having = checkpoints.filter((c) => Object.hasOwn(c.metrics, name));
  const finite = having.filter((c) => typeof value(c) === "number"), gaps = having.filter((c) => typeof value(c) !== "number");
  if (!having.length) return html("figure", {}, html("b", {}, name), note("It has no value in these steps."));
  const last = value(having.findLast((c) => !c.abandoned) ?? having.at(-1));
  const caption = html("figcaption", {}, html("b", {}, name), ` ${metric(last)} `, gaps.length > 0 && html("span", { class: "bad" }, `(${gaps.length} not finite)`));
  if (!finite.length) return html("figure", {}, caption);
  const values = finite.map(value), y = scale(values, 108, 10, isLog ? logarithm(values) : undefined);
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
  const frame = { class: "plot", viewBox: `0 0 ${WIDTH} 134`, role: "img", "aria-label": `${name} by step` };
  return html("figure", {}, caption, svg("svg", frame, stepAxis(x, 4, 6, 114), bounds, curves, ticks && svg("path", { class: "gaps", d: ticks }), best && dot(best, "best", 4.5)));
}

const hasChanged = watcher();
let showsAll = false, shown = [], x = null, drag = null;
onAction("all-metrics", () => (showsAll = !showsAll));
onAction("zoom-out", () => (byId("zoom").value = ""));
byId("run").addEventListener("reset", () => (showsAll = false));

// Dragging across a chart fills in the zoom's field, which applies once the button is let go.
byId("charts").addEventListener("pointerdown", ({ target, clientX, button }) => {
  const plot = button === 0 && target.closest(".plot");
  drag = plot && { box: plot.getBoundingClientRect(), from: clientX, band: plot.appendChild(svg("rect", { class: "band", height: 114 })) };
});
byId("charts").addEventListener("pointermove", ({ clientX }) => {
  if (!drag || Math.abs(clientX - drag.from) < 5) return;
  const ends = [drag.from, clientX].map((at) => Math.min(RIGHT, Math.max(LEFT, ((at - drag.box.left) * WIDTH) / drag.box.width))).sort((a, b) => a - b);
  [drag.band.x.baseVal.value, drag.band.width.baseVal.value] = [ends[0], ends[1] - ends[0]];
  byId("zoom").value = ends.map((at) => Math.round(x.low + ((x.high - x.low) * (at - LEFT)) / (RIGHT - LEFT))).join("-");
});
for (const kind of ["pointerup", "pointercancel"]) addEventListener(kind, () => (drag = void drag?.band?.remove()));

// Returns the metrics that it shows, which the table then has columns for.
export function showMetrics({ checkpoints, outline }) {
  const filter = byId("metric-filter").value.trim().toLowerCase(), zoom = byId("zoom").value, isLog = byId("log").checked;
  if (drag || !hasChanged(checkpoints, filter, showsAll, zoom, isLog)) return shown;
  const range = stepRange(zoom), inView = range ? checkpoints.filter((c) => c.step >= range[0] && c.step <= range[1]) : checkpoints;
  const all = new Set(), ranked = outline.best_by?.metric;
  for (const checkpoint of checkpoints) for (const name of Object.keys(checkpoint.metrics)) all.add(name);
  const matching = [...all].filter((name) => name.toLowerCase().includes(filter)).sort().sort((a, b) => (b === ranked) - (a === ranked));
  x = inView.length && scale(inView.map((c) => c.step), LEFT, RIGHT);
  shown = showsAll ? matching : matching.slice(0, SHOWN_AT_FIRST);
  byId("zoom-out").hidden = !zoom;
  byId("metric-filter").hidden = all.size < 4 && !filter;
  show(
    "charts",
    html("div", { class: "charts" }, shown.map((name) => chart(name, inView, x, name === ranked, isLog))),
    !matching.length && note(all.size ? "No metric has that in its name." : 'None yet. Give them with save(step, state, metrics={"loss": loss}).'),
    matching.length > SHOWN_AT_FIRST && button("all-metrics", "", "", showsAll ? "Show fewer" : `Show all ${whole(matching.length)}`),
  );
  return shown;
}
