// Asks a running job to save, and says when that checkpoint is durable.

import { get, refusal, url } from "./api.js";
import { button, byId, html, onAction, show } from "./dom.js";
import { sentence, whole } from "./words.js";

// Less than the page waits for any answer.
const WAIT_SECONDS = 50;

const dialog = byId("request"), field = byId("request-tag"), yes = byId("request-yes");
// What the dialog is open for. An answer about anything else is ignored.
let asked = null;

export const saveButton = (outlook, access) => outlook?.job?.listens && !access?.read_only && button("request", outlook.run, "", "Save now…");

onAction("request", (run) => {
  asked = { run };
  show("request-title", `Have ${run} save now?`);
  show("request-outcome");
  field.value = "";
  yes.hidden = yes.disabled = field.disabled = false;
  dialog.showModal();
});

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const mine = asked, json = { tag: field.value.trim() || null };
  yes.disabled = field.disabled = true;
  show("request-outcome", html("span", { class: "muted" }, "Waiting for the checkpoint. It is saved even if you close this."));
  const answer = await get(url`v1/runs/${mine.run}/save?wait=true&timeout=${WAIT_SECONDS}`, { json }).catch(refusal);
  if (mine !== asked) return;
  const [tone, said] = answer.kind ? [answer.kind === "timeout" ? "warn" : "bad", sentence(answer.message)] : ["good", `Step ${whole(answer.checkpoint.step)} is durable.`];
  show("request-outcome", html("span", { class: tone }, said));
  // After a refusal the person may try again.
  yes.hidden = yes.disabled = field.disabled = !answer.kind || answer.kind === "timeout";
});

onAction("close-request", () => dialog.close());
