// The list of runs.

import { html, note, pill, show } from "./dom.js";
import { since, whole } from "./words.js";

export const jobHere = (status, name) =>
  status.attempts.filter((attempt) => attempt.run === name).sort((a, b) => (a.id < b.id ? 1 : -1))[0];

function entry(status, run, selected) {
  const durable = run.latest_durable;
  const age = durable?.saved_at ? `, ${since(status, durable.saved_at)} ago` : "";
  const line = run.problem ? "can't be read" : durable ? `step ${whole(durable.step)}${age}` : "nothing durable yet";
  return html(
    "li", {},
    html(
      "a", { href: `#${new URLSearchParams({ run: run.name })}`, "aria-current": selected && "page" },
      html("b", {}, run.name),
      jobHere(status, run.name)?.connected_ranks.length > 0 && pill("good", "training"),
      html("small", { class: run.problem ? "bad" : "muted" }, line),
    ),
  );
}

export function showRuns({ status, runs, runsError, run: open }, filter) {
  // The open run's own facts are the fresher ones.
  const entries = runs?.items.map((run) =>
    run.name === open?.name ? entry(status, (!open.error && open.summary) || run, true) : entry(status, run, false),
  );
  show(
    "runs",
    html("ul", {}, entries),
    runsError && html("p", { class: "bad" }, runs ? "This list may be out of date." : "The runs can't be listed."),
    !runsError && !entries?.length && note(!runs ? "Loading…" : filter ? "No run has that in its name." : "None yet."),
    runs?.more && html("button", { id: "more-runs" }, "Show more"),
  );
}
