// The list of runs, in the sidecar's order: those that are training, then those in trouble.

import { acting, button, byId, html, note, pill, show } from "./dom.js";
import { count, since, whole } from "./words.js";

const TONES = { training: "good", crashed: "bad", vanished: "bad", silent: "warn", stopped: "muted", closed: "muted", unknown: "muted" };

export const jobHere = (status, name) => status.attempts.find((attempt) => attempt.run === name && attempt.outlook);

// The status is asked for most often, and then the open run.
export function outlookOf({ status, run, runs }, name) {
  const open = run?.name === name ? run.history.view?.outlook : null;
  const listed = run?.name === name && run.error?.kind === "not_found" ? null : runs?.runs.find((other) => other.run === name);
  return status.runs.find((other) => other.run === name) ?? open ?? listed;
}

export const badges = ({ state, resume, problem }) => [
  state in TONES && pill(TONES[state], state),
  resume?.health === "suspect" && pill("bad", "suspect"),
  problem && pill("bad", "damaged"),
];

function entry(status, outlook, isOpen, isTabStop) {
  const { run, resume, problem, job, state, is_known } = outlook;
  const age = resume?.saved_at ? `, ${since(status, resume.saved_at)} ago` : "";
  const link = { href: `#${new URLSearchParams({ run })}`, "aria-current": isOpen && "page", tabindex: isTabStop ? 0 : -1, ...acting("open-run", run) };
  return html(
    "li", {},
    html(
      "a", link, html("b", {}, run), badges(outlook),
      html("small", { class: "muted" }, resume ? `step ${whole(resume.step)}${age}` : problem ? "can't be restored" : is_known ? "nothing saved yet" : "step unknown"),
      state === "crashed" && html("small", { class: "bad clipped" }, job.error),
    ),
  );
}

export function showRuns(state, filter) {
  const { status, runs, runsError, run: open } = state;
  const listed = (runs?.runs ?? []).map(({ run }) => outlookOf(state, run)).filter(Boolean);
  const tabStop = listed.find((outlook) => outlook.run === open?.name) ?? listed[0];
  byId("run-count").textContent = runs ? `(${whole(runs.total)})` : "";
  show(
    "runs",
    (runsError || runs?.stale) && html("p", { class: "warn" }, runs ? "This is the last known list." : "The runs can't be listed."),
    html("ul", {}, listed.map((outlook) => entry(status, outlook, outlook.run === open?.name, outlook === tabStop))),
    runs?.unread > 0 && note(`Still reading ${count(runs.unread, "run")}.`),
    !runsError && !runs?.total && note(!runs ? "Loading…" : filter ? "No run has that in its name." : "None yet."),
    runs?.total > runs?.runs.length + runs?.unread && button("more-runs", "", "", "Show more"),
  );
}

// The list is one stop for Tab, however long it is.
byId("runs").addEventListener("keydown", (event) => {
  const item = event.target.closest("li"), next = { ArrowUp: item?.previousSibling, ArrowDown: item?.nextSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.firstChild.focus();
});
