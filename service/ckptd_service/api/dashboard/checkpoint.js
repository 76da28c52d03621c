// The panel of the chosen checkpoint.

import { changeButtons, prepareChanges } from "./changes.js";
import { call, get, refusal, url } from "./api.js";
import { banner, button, byId, cell, focusIn, html, keepFocus, longCell, note, onAction, show, table } from "./dom.js";
import { labels, stage } from "./table.js";
import { count, moment, quoted, sentence, size, whole } from "./words.js";

const KEYS_AT_FIRST = 200;
const MOST_KEYS = 100_000;

const panel = byId("checkpoint");
// What is fetched only for the chosen one: its `metadata`, and its `keys` with their `total`.
let chosen = null, opener = null, redraw = () => {};

async function fetchMetadata(mine) {
  const { checkpoints } = await get(url`dashboard/runs/${mine.run}/rows?first=${mine.id}&last=${mine.id}`);
  mine.metadata = checkpoints[0]?.metadata;
}

async function fetchKeys(mine) {
  const key = byId("key-filter").value.trim();
  try {
    const { body, total } = await call(url`v1/runs/${mine.run}/checkpoints/${mine.id}/keys?limit=${mine.limit}&key=${key}`);
    if (key === byId("key-filter").value.trim()) Object.assign(mine, { keys: body, total, keysError: null });
  } catch (error) {
    Object.assign(mine, { keys: null, keysError: refusal(error) });
  }
}

const fetchFor = (work) => work(chosen).catch(refusal).then(() => redraw());

const flat = (values, above = "") =>
  Object.entries(values).flatMap(([key, value]) =>
    value && Object.getPrototypeOf(value) === Object.prototype && Object.keys(value).length ? flat(value, `${above}${key}/`) : [[above + key, typeof value === "string" ? value : JSON.stringify(value)]],
  );

const pairs = (entries) => html("dl", {}, entries.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
const section = (title, entries) => entries.length > 0 && [html("h2", {}, title), pairs(entries)];

function exportCommand(store, run, { id, step }) {
  const words = ["ckptd", "export", "--store", store, ...(run.startsWith("-") ? ["--"] : []), run, id, `step-${step}`];
  return words.map(quoted).join(" ");
}

function describe(status, run, c, access) {
  const command = exportCommand(status.store.url, run, c);
  return [
    c.problem && banner("bad", sentence(c.problem)),
    c.findings.length > 0 && banner("bad", "It is suspect:", c.findings.map((finding) => html("span", { class: "finding" }, finding))),
    pairs([
      ["Id", html("code", {}, c.id)],
      ["Stage", stage(c)],
      ["Tags", c.titles.length + c.tags.length + c.aliases.length > 0 && labels(c)],
      ["Health", c.health && `${c.health}${c.mark ? `, as marked${c.mark.reason ? `: ${c.mark.reason}` : ""}` : ""}`],
      ["Saved", c.saved_at && `${moment(c.saved_at)}, by ${count(c.world_size, "rank")}`],
      ["Size", c.nbytes > 0 && `${size(c.nbytes)}${c.status === "durable" ? `, and it added ${size(c.stored_bytes)} to the store` : ""}`],
    ]),
    access?.read_only ? note(`Nothing can be changed from here. ${sentence(access.read_only)}`) : changeButtons(c),
    ["durable", "buffered"].includes(c.status) && [
      html("h2", {}, "Export"),
      html("pre", { id: "export" }, command),
      navigator.clipboard && button("copy", command, "", "Copy"),
      note(c.status === "buffered" && "It works once this is durable. ", "That writes the weights to a folder, as safetensors. ", `To get the whole state as a torch file, write step-${c.step}.pt in place of step-${c.step}.`),
    ],
    section("Metrics", Object.entries(c.metrics).map(([name, value]) => [name, String(value)])),
    section("Metadata", flat(chosen.metadata ?? {})),
  ];
}

function keyTable({ keys, total, keysError, limit }) {
  if (!keys) return keysError ? banner("bad", sentence(keysError.message)) : note("Loading…");
  const rows = keys.map(({ path, type, dtype, shape, nbytes, tied_to }) =>
    html("tr", {}, longCell(path), cell(dtype ?? type), cell(shape && `[${shape.join(", ")}]`), cell(tied_to ? `tied to ${tied_to}` : nbytes > 0 && size(nbytes))),
  );
  return [
    table("Keys", ["Key", "Type", "Shape", "Size"], rows),
    note(keys.length < total ? `The first ${whole(keys.length)} of ${count(total, "key")}.` : `${count(total, "key")}.`),
    keys.length < total && limit < MOST_KEYS && button("more-keys", "", "", "Show more"),
  ];
}

export function showCheckpoint(state, id, onChange) {
  const { status, run, access } = state;
  if (!id || !run?.history.outline) {
    chosen = null;
    return panel.close();
  }
  const checkpoint = run.history.checkpoints.find((c) => c.id === id);
  const isComplete = ["durable", "buffered"].includes(checkpoint?.status);
  redraw = () => chosen && showCheckpoint(state, chosen.id, onChange);
  if (chosen?.id !== id || chosen.run !== run.name || chosen.isComplete !== isComplete) {
    chosen = { id, run: run.name, isComplete, limit: KEYS_AT_FIRST };
    byId("key-filter").value = "";
    (isComplete ? [fetchMetadata, fetchKeys] : [fetchMetadata]).forEach(fetchFor);
  }
  prepareChanges(state, checkpoint, onChange);
  show("checkpoint-title", checkpoint ? `Step ${whole(checkpoint.step)} of ${run.name}` : run.name);
  show("details", checkpoint ? describe(status, run.name, checkpoint, access) : banner("warn", `The run has no checkpoint ${id}. It may have been deleted.`));
  byId("key-part").hidden = !isComplete;
  show("keys", isComplete && keyTable(chosen));
  if (!panel.open) {
    const part = document.activeElement.closest("section");
    opener = part && [part, focusIn(part)];
    panel.showModal();
  }
}

let typing;
byId("key-filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => chosen && fetchFor(fetchKeys), 300);
});
onAction("more-keys", () => {
  chosen.limit = Math.min(MOST_KEYS, 5 * chosen.limit);
  fetchFor(fetchKeys);
});
onAction("copy", (text) => navigator.clipboard.writeText(text));
onAction("close", () => panel.close());
panel.addEventListener("click", ({ target }) => target === panel && panel.close());
panel.addEventListener("close", () => {
  if (panel.open) return;
  chosen = null;
  // The row that opened it may have moved since.
  keepFocus(...(opener ?? [byId("summary")]));
});
