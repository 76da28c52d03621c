// Tags, marks and rollbacks. The sidecar says what each would do, and makes it only if that is still so.

import { get, refusal, url } from "./api.js";
import { button, byId, html, note, onAction, show } from "./dom.js";
import { sentence, whole } from "./words.js";

const TYPING_MS = 250;
const QUESTIONS = {
  tag: (step) => ({ title: `Tag step ${step}?`, verb: "Tag", label: "Name" }),
  untag: (step, tag) => ({ title: `Remove the tag ${tag} from step ${step}?`, verb: "Remove" }),
  ok: (step) => ({ title: `Mark step ${step} as ok?`, verb: "Mark", label: "Reason (optional)" }),
  suspect: (step) => ({ title: `Mark step ${step} as suspect?`, verb: "Mark", label: "Reason (optional)" }),
  rollback: (step, _, run) => ({ title: `Roll ${run} back to step ${step}?`, verb: "Roll back" }),
};

const dialog = byId("confirm"), field = byId("confirm-value"), [yes, no] = [byId("confirm-yes"), byId("confirm-no")];
// The chosen checkpoint, and the change that is being asked about. An answer about any other is ignored.
let subject = null, change = null;

export function changeButtons(c) {
  const health = c.health === "suspect" ? "ok" : "suspect";
  return html(
    "p", { class: "actions" },
    button("tag", "", "", "Tag…"),
    button(health, "", "", `Mark as ${health}…`),
    !c.titles.includes("latest") && button("rollback", "", "bad", "Roll back to this…"),
    c.tags.map((tag) => button("untag", tag, "", `Remove tag ${tag}…`)),
  );
}

export function prepareChanges(run, checkpoint, onChange) {
  if (!checkpoint || checkpoint.id !== subject?.checkpoint?.id) dialog.close();
  subject = { run, checkpoint, onChange };
}

const isAsked = (mine) => dialog.open && mine === change;

// Nothing can be agreed to until its effects show.
async function foresee(changes, complaint, pause = 0) {
  const mine = (change = { ...change, ...changes });
  yes.disabled = true;
  show("confirm-error", complaint);
  if (mine.kind === "tag" && !mine.words) return show("confirm-effects");
  await new Promise((resolve) => setTimeout(resolve, pause));
  if (!isAsked(mine)) return;
  const answer = await get(url`dashboard/runs/${subject.run}/effects`, { json: { change: mine } }).catch(refusal);
  if (!isAsked(mine)) return;
  show("confirm-effects", !answer.kind && answer.map((effect) => html("p", {}, effect)));
  if (answer.kind) show("confirm-error", sentence(answer.message));
  yes.disabled = Boolean(answer.kind);
}

function ask(kind, words) {
  const { title, verb, label } = QUESTIONS[kind](whole(subject.checkpoint.step), words, subject.run);
  show("confirm-title", title);
  show("confirm-label", label);
  show("confirm-effects", note("Working out what that would do…"));
  Object.assign(yes, { textContent: verb, className: kind === "rollback" ? "grave" : "primary" });
  field.value = "";
  byId("confirm-field").hidden = !label;
  dialog.showModal();
  (label ? field : no).focus();
  foresee({ kind, id: subject.checkpoint.id, words, open_ended: false });
}

// The first call does all the waiting and changes nothing, so Cancel works until the second.
async function carryOut(event) {
  event.preventDefault();
  const mine = change, run = subject.run, agreed = [...byId("confirm-effects").children].map((effect) => effect.textContent);
  yes.disabled = true;
  show("confirm-error", html("span", { class: "muted" }, "Working…"));
  try {
    await get(url`dashboard/runs/${run}/effects?prepare=true`, { json: { change: mine } });
    if (!isAsked(mine)) return;
    no.disabled = field.disabled = true;
    await get(url`dashboard/runs/${run}/changes`, { json: { change: { ...mine, words: field.value.trim() || mine.words }, agreed } });
    dialog.close();
  } catch (error) {
    const doubt = ["offline", "unavailable"].includes(refusal(error).kind) && no.disabled && " It may have taken effect all the same.";
    if (isAsked(mine)) foresee({ open_ended: error.kind === "changed" }, [sentence(error.message), doubt]);
  } finally {
    no.disabled = field.disabled = false;
    subject.onChange();
  }
}

for (const kind of Object.keys(QUESTIONS)) onAction(kind, (value) => ask(kind, value));
onAction("cancel", () => dialog.close());
addEventListener("keydown", (event) => event.key === "Escape" && no.disabled && event.preventDefault());
field.addEventListener("input", () => change.kind === "tag" && foresee({ words: field.value.trim() }, null, TYPING_MS));
dialog.addEventListener("submit", carryOut);
byId("checkpoint").addEventListener("close", () => dialog.close());
