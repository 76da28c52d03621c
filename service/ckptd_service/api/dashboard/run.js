// One run: where it would resume, what a failure would cost it, and who holds it up. The sidecar works all of that out.

import { showMetrics } from "./charts.js";
import { banner, button, byId, cell, fact, html, longCell, note, pill, show, table } from "./dom.js";
import { saveButton } from "./request.js";
import { badges, jobHere, outlookOf } from "./runs.js";
import { showTable } from "./table.js";
import { showTimeline } from "./timeline.js";
import { count, duration, listing, moment, quoted, sentence, since, size, whole } from "./words.js";

const RANKS_SHOWN = 64;

function firstSave({ addresses, embedded, store }, access) {
  const address = addresses[0].replace(/(^|\/\/)(0\.0\.0\.0|\[::\])/, `$1${location.hostname}`);
  const where = embedded ? `store=${JSON.stringify(store.url)}` : `address=${JSON.stringify(address)}`;
  const token = access.trainers_need_token ? `import os\nos.environ["CKPTD_TOKEN"] = "..."  # The sidecar's full token\n\n` : "";
  return [
    html("pre", {}, `${token}import ckptd\n\nwith ckptd.Checkpointer("my-run", ${where}) as ckpt:\n    ckpt.save(1, {"model": model})`),
    !embedded && note("Or leave the address out, and set ", html("code", {}, `CKPTD_ADDRESS=${quoted(address)}`), "."),
  ];
}

function welcome({ status, access, runs, runsError }) {
  if (runsError) return [html("h3", {}, "The runs can't be listed"), banner("bad", sentence(runsError.message))];
  if (!runs || runs.unread) return note("Loading…");
  const how = status.store_only ? "If it should have, check --store." : "Save one, and it shows here:";
  return [html("h3", {}, "No runs yet"), note(`${status.store.url} has none. ${how}`), !status.store_only && firstSave(status, access)];
}

function named(ranks, job) {
  const hosts = [...new Set(ranks.map((rank) => job?.ranks[rank]?.host).filter(Boolean))];
  return `rank${ranks.length > 1 ? "s" : ""} ${listing(ranks)}${hosts.length ? ` (${listing(hosts, 3)})` : ""}`;
}

// The ranks that the others wait for, and a sentence about them.
function holdUp(attempt, job) {
  const having = (stage) => job?.ranks.filter((rank) => rank.stage === stage).map((rank) => rank.rank) ?? [];
  const open = attempt?.unfinished.find((checkpoint) => !checkpoint.problem && checkpoint.missing_ranks.length);
  const [cutOff, sealed] = [having("unreachable"), having("sealed")];
  if (!attempt?.connected_ranks.length) return [[], null];
  if (cutOff.length) return [cutOff, `The sidecar of ${named(cutOff, job)} does not answer.`];
  if (open) return [open.missing_ranks, `Step ${whole(open.step)} waits for ${named(open.missing_ranks, job)}.`];
  if (sealed.length && having("uploaded").length) return [sealed, `The flush waits for ${named(sealed, job)}.`];
  return [[], null];
}

function cost({ resume, durable, replicated, unsaved_seconds, unsaved_steps, is_known }) {
  const back = unsaved_steps > 0 ? `, at least ${count(unsaved_steps, "step")} back` : "";
  return fact(
    "cost", "If its nodes were lost now", `${duration(unsaved_seconds)} of work`, durable && resume?.id === durable.id ? "" : "warn",
    note(
      durable ? `It would resume from step ${whole(durable.step)}${back}.` : is_known ? "The store has nothing to resume from." : "What the store has is unknown.",
      replicated && ` With one node lost, from step ${whole(replicated.step)}.`,
    ),
  );
}

function facts(status, outlook) {
  const { resume, durable, problem, is_known } = outlook, isSuspect = resume?.health === "suspect";
  const age = durable?.saved_at ? `${since(status, durable.saved_at)} ago` : durable ? "Age unknown" : is_known ? "None" : "Unknown";
  const step = resume ? `Step ${whole(resume.step)}` : is_known ? "Nothing" : "Unknown";
  const where = resume?.id === durable?.id ? "It is in the store." : is_known || durable ? "It is only in the buffer." : "It is in the buffer.";
  const restart = status.store.healthy || status.store.fault === "unwritable" ? "A restart" : "With the store back, a restart";
  return html(
    "div", { class: "facts" },
    outlook.unsaved_seconds !== null && cost(outlook),
    fact("resume", `${restart} would ${isSuspect ? "refuse" : "resume from"}`, step, problem || isSuspect ? "bad" : "", resume && note(where)),
    fact("durable", "Last durable checkpoint", age, "", durable && note(`Step ${whole(durable.step)}.`)),
  );
}

function ending({ state, job }) {
  const when = job?.ended_at ? ` at ${moment(job.ended_at)}` : "";
  if (state === "crashed") return banner("bad", `Its job crashed${job.world_size > 1 ? ` on rank ${job.rank}` : ""}${when}: ${job.error ?? "its record can't be read."}`);
  if (state === "vanished") return banner("bad", `Its trainers went without closing${when}, as when they are killed.`);
  if (state === "stopped") return banner("muted", `Its job was stopped by a signal or Ctrl-C${when}.`);
  if (state === "unknown") return banner("muted", "It is unknown whether a job is training this run.");
  return state === "silent" && banner("warn", "Its job was not seen to end, but its sidecar has fallen silent. Its nodes may be gone.");
}

function suspicion({ resume, healthy }) {
  const wayBack = healthy ? `The newest healthy checkpoint is step ${whole(healthy.step)}. ` : "No healthy checkpoint is known. ";
  return resume?.health === "suspect" && banner(
    "bad", `Step ${whole(resume.step)} is suspect: ${resume.findings.join("; ")}. ${wayBack}`, healthy && button("choose", healthy.id, "link", "Show it"),
  );
}

function rankTable(status, job, behind) {
  const late = new Set(behind), urgency = (rank) => 2 * late.has(rank.rank) + Boolean(rank.last_error);
  const rows = [...job.ranks].sort((a, b) => urgency(b) - urgency(a)).slice(0, RANKS_SHOWN).map((rank) =>
    html(
      "tr", {},
      cell(rank.rank, " ", late.has(rank.rank) && pill("warn", "holding up")),
      cell(rank.host),
      cell(html("span", { class: rank.stage }, rank.stage), rank.host && !rank.connected && ", not connected"),
      cell(rank.step !== null && whole(rank.step)),
      cell(rank.nbytes > 0 && size(rank.nbytes)),
      cell(rank.last_activity && `${since(status, rank.last_activity)} ago`),
      longCell(rank.last_error && rank.last_error === status.store.error ? "The store is failing." : rank.last_error),
    ),
  );
  return [
    html("h2", {}, "Ranks"),
    table("Ranks", ["Rank", "Host", "Stage", "Step", "Size", "Active", "Last error"], rows),
    rows.length < job.ranks.length && note(`${rows.length} of ${whole(job.ranks.length)}, those in trouble first.`),
    job.error && note(`Only this node's ranks are known, as ${job.error}`),
  ];
}

function startedFrom({ run, id, step }) {
  return html("p", { class: "muted origin" }, "It started from ", html("a", { href: `#${new URLSearchParams({ run, checkpoint: id })}` }, `step ${whole(step)} of ${run}`), ".");
}

function summary(state, waiting) {
  const { status, run } = state, attempt = jobHere(status, run.name), outlook = outlookOf(state, run.name);
  const { view, outline } = run.history;
  const isStale = Boolean(outlook && (view?.stale || run.error?.kind === "unavailable"));
  const error = run.error && run.error.kind !== "offline" && run.error.message;
  const asOf = outlook?.checked_at ? `as it was at ${moment(outlook.checked_at)}` : "as far as this node knows it";
  return [
    html("div", { class: "title" }, html("h3", {}, run.name), outlook ? badges(outlook) : run.error?.kind === "unavailable" && pill("muted", "unknown"), isStale && pill("warn", "last known"), saveButton(outlook, state.access)),
    outline?.origin && startedFrom(outline.origin),
    outlook ? facts(status, outlook) : !error && note("Loading…"),
    isStale && banner("warn", `The store does not answer, so this shows the run ${asOf}${attempt ? ", with what has been saved here since" : ""}.`),
    outlook && [ending(outlook), suspicion(outlook)],
    outlook && outlook.rolled_back_to !== null && !attempt?.fenced && banner("muted", `It was rolled back to step ${whole(outlook.rolled_back_to)}, and has saved nothing since.`),
    outlook?.problem && banner("bad", sentence(outlook.problem)),
    outlook?.warnings.map((warning) => banner("bad", sentence(warning))),
    waiting && banner("warn", waiting),
    attempt?.error && attempt.error !== status.store.error && banner("bad", sentence(attempt.error)),
    error && !isStale && error !== outlook?.problem && banner("bad", sentence(error)),
    outline && !outline.knows_line && banner("warn", "The run's lineage can't be read, so abandoned checkpoints may not show as such."),
  ];
}

export function showRun(state) {
  const { status, run } = state;
  const [behind, waiting] = holdUp(run && jobHere(status, run.name), run?.job);
  show("summary", run ? summary(state, waiting) : welcome(state));
  show("ranks", run?.job && rankTable(status, run.job, behind));
  const hasAny = run?.history.checkpoints.length > 0;
  for (const id of ["timeline", "metrics", "checkpoints"]) byId(id).hidden = !hasAny;
  if (hasAny) {
    showTimeline(run.history);
    showTable(run.history, showMetrics(run.history));
  }
}
