// The panel of the chosen checkpoint.

import { changeButtons, prepareChanges } from "./changes.js";
import { call, get, refusal, url } from "./api.js";
import { banner, button, byId, cell, focusIn, html, keepFocus, longCell, note, onAction, show, table } from "./dom.js";
import { labels, stage } from "./table.js";
import { count, moment, sentence, size, whole } from "./words.js";

const KEYS_AT_FIRST = 200;
const MOST_KEYS = 100_000;

const panel = byId("checkpoint");
// The `ref` in the address, and what is fetched only for it. Its `details` and its `keys` may each be a refusal.
let chosen = null, opener = null, redraw = () => {};

async function fetchDetails(mine) {
  mine.details = await get(url`dashboard/runs/${mine.run}/details?ref=${mine.ref}`).catch(refusal);
  redraw();
}

async function fetchKeys(mine) {
  const typed = byId("key-filter").value.trim();
  const keys = await call(url`v1/runs/${mine.run}/checkpoints/${mine.details.id}/keys?limit=${mine.limit}&q=${typed}`).catch(refusal);
  if (typed === byId("key-filter").value.trim()) mine.keys = keys;
  redraw();
}

const isComplete = (c) => ["durable", "buffered"].includes(c?.status);
const pairs = (entries) => html("dl", {}, entries.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
const section = (title, entries) => entries.length > 0 && [html("h2", {}, title), pairs(entries)];

function describe(c, { export_command: command, metadata }, access) {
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
    isComplete(c) && [
      access?.read_only ? note(`Nothing can be changed from here. ${sentence(access.read_only)}`) : changeButtons(c),
      html("h2", {}, "Export"),
      html("pre", { id: "export" }, command),
      navigator.clipboard && button("copy", command, "", "Copy"),
      note(c.status === "buffered" && "It works once this is durable. ", "That makes a folder with each model's weights as safetensors, or with the whole state if there are none that fit."),
    ],
    section("Metrics", Object.entries(c.metrics).map(([name, value]) => [name, String(value)])),
    section("Metadata", Object.entries(metadata)),
  ];
}

function keyTable({ body: keys, total, message } = {}, limit) {
  if (!keys) return message ? banner("bad", sentence(message)) : note("Loading…");
  const rows = keys.map(({ path, type, dtype, shape, nbytes, tied_to }) =>
    html("tr", {}, longCell(path), cell(dtype ?? type), cell(shape && `[${shape.join(", ")}]`), cell(tied_to ? `tied to ${tied_to}` : nbytes > 0 && size(nbytes))),
  );
  return [
    table("Keys", ["Key", "Type", "Shape", "Size"], rows),
    note(keys.length < total ? `The first ${whole(keys.length)} of ${count(total, "key")}.` : `${count(total, "key")}.`),
    keys.length < total && limit < MOST_KEYS && button("more-keys", "", "", "Show more"),
  ];
}

export function showCheckpoint(state, ref, onChange) {
  const { run, access } = state;
  if (!ref || !run?.history.outline) {
    chosen = null;
    return panel.close();
  }
  redraw = () => chosen && showCheckpoint(state, chosen.ref, onChange);
  if (chosen?.ref !== ref || chosen.run !== run.name) {
    chosen = { ref, run: run.name };
    byId("key-filter").value = "";
    fetchDetails(chosen);
  }
  const { details } = chosen, checkpoint = run.history.checkpoints.find((c) => c.id === details?.id);
  if (isComplete(checkpoint) && !chosen.limit) {
    chosen.limit = KEYS_AT_FIRST;
    fetchKeys(chosen);
  }
  prepareChanges(run.name, checkpoint, onChange);
  const lack = details?.message ? sentence(details.message) : details && `The run has no checkpoint ${details.id}. It may have been deleted.`;
  show("checkpoint-title", checkpoint ? `Step ${whole(checkpoint.step)} of ${run.name}` : run.name);
  show("details", checkpoint ? describe(checkpoint, details, access) : lack ? banner("warn", lack) : note("Loading…"));
  byId("key-part").hidden = !isComplete(checkpoint);
  show("keys", isComplete(checkpoint) && keyTable(chosen.keys, chosen.limit));
  if (!panel.open) {
    const part = document.activeElement.closest("section");
    opener = part && [part, focusIn(part)];
    panel.showModal();
  }
}

let typing;
byId("key-filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => chosen?.limit && fetchKeys(chosen), 300);
});
onAction("more-keys", () => {
  chosen.limit = Math.min(MOST_KEYS, 5 * chosen.limit);
  fetchKeys(chosen);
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
