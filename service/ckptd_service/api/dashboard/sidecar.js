// The top of the page: this sidecar, and what its loss would cost.

import { hasToken } from "./api.js";
import { banner, button, fact, html, note, pill, show, svg } from "./dom.js";
import { count, duration, listing, moment, sentence, since, size } from "./words.js";

function risk({ at_risk, queue }) {
  if (!at_risk.checkpoints) return fact("risk", "Only in the buffer", "Nothing", "good", note("Every buffered checkpoint is durable."));
  const copied = queue.filter((owed) => owed.replicated).length;
  const details = `${size(at_risk.nbytes)} of ${listing([...new Set(queue.map((owed) => owed.run))], 2)}, for up to ${duration(at_risk.oldest_seconds)}. `;
  const copies = copied ? `${copied} with copies on other nodes.` : "No other node has a copy.";
  return fact("risk", "Only in the buffer", count(at_risk.checkpoints, "checkpoint"), "warn", note(details, copies));
}

function tier(id, title, { budget_bytes, used_bytes, busy_bytes, waiting_saves }, shards) {
  const part = (kind, bytes) => svg("rect", { class: kind, width: `${(100 * bytes) / budget_bytes}%`, height: "100%" });
  return fact(
    id, title, `${Math.round((100 * busy_bytes) / budget_bytes)}% busy`, waiting_saves ? "bad" : "",
    svg("svg", { class: "bar", "aria-hidden": true }, part("kept", used_bytes), part("busy", busy_bytes)),
    note(`${size(used_bytes)} of ${size(budget_bytes)} allocated. `, shards > 0 && `${count(shards, "shard")} so far.`),
    waiting_saves > 0 && html("p", { class: "bad" }, `${count(waiting_saves, "save")} waiting for room.`),
  );
}

function through({ writing_through: now, shards }) {
  const sum = (field) => now.reduce((total, shard) => total + shard[field], 0);
  const saves = listing([...new Set(now.map((shard) => `${shard.run} step ${shard.step}`))], 2);
  return fact(
    "through", "Written through", now.length ? `${Math.floor((100 * sum("done_bytes")) / sum("nbytes"))}% stored` : "Idle", "warn",
    note(now.length > 0 && `${size(sum("nbytes"))} of ${saves}. `, `${count(shards.through, "shard")} so far. Such saves wait for the store.`),
  );
}

function tiers(status) {
  const { buffer, spill, shards } = status;
  return [tier("buffer", "Buffer", buffer, shards.memory), spill && tier("spill", "Spill folder", spill, shards.spill), shards.through > 0 && through(status)].filter(Boolean);
}

function flushes({ healthy, uploaded_bytes, upload_bytes_per_second: rate }) {
  const speed = !healthy ? "Stalled" : uploaded_bytes ? `${size(rate)}/s` : "No flush yet";
  return fact("flush", "Speed of the last flushes", speed, "", note(`${size(uploaded_bytes)} uploaded.`));
}

function health(status) {
  const { healthy, has_answered, failing_since, last_error, last_error_at } = status.store;
  const last = last_error && `Last error, ${since(status, last_error_at)} ago`;
  const [verdict, tone] = !healthy ? [`Failing for ${since(status, failing_since)}`, "bad"] : has_answered ? ["Healthy", "good"] : ["Unknown", "muted"];
  return fact(
    "store", "Store", verdict, tone,
    last ? html("details", { class: "muted" }, html("summary", {}, last), last_error) : note(healthy && (has_answered ? "No errors." : "It has not answered yet.")),
  );
}

export function showSidecar({ status, access, offline, locked }) {
  const shown = locked ? null : status;
  document.title = shown ? `ckptd on ${shown.host}` : "ckptd";
  show(
    "identity",
    shown && [
      html("code", {}, shown.store.url),
      html("span", { class: "muted grows" }, `${shown.store_only ? "store only" : shown.host}, version ${shown.version}`),
      offline ? pill("bad", "offline") : pill(shown.state === "serving" ? "good" : "warn", shown.state),
      hasToken() && access?.read_only && pill("muted", "read-only"),
      hasToken() && button("sign-out", "", "link", "Sign out"),
    ],
  );
  show(
    "banners",
    offline && banner("bad", `The sidecar can't be reached. ${offline.message} `, shown && `This page is as of ${moment(shown.time)}. `, "Trying again."),
    shown?.store.error && banner("bad", `The store is failing: ${shown.store.error} `, html("b", {}, shown.store.consequence)),
    shown?.state === "draining" && banner("warn", "This sidecar was told to stop. It is flushing what it holds, newest first."),
    shown?.warnings.map((warning) => banner("warn", sentence(warning))),
  );
  if (!shown) return;
  const own = shown.store_only ? [] : [risk(shown), ...tiers(shown), flushes(shown.store)];
  show("tiles", [...own, health(shown)].map((tile) => html("div", { class: "card" }, tile)));
}
