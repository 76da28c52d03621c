// One run: what a failure would cost it, who holds it up, and its checkpoints.

import { metricCharts, timeline } from "./charts.js";
import { banner, cell, fact, html, longCell, note, pill, show, table } from "./dom.js";
import { jobHere } from "./runs.js";
import { count, duration, listing, metric, moment, since, size, whole } from "./words.js";

const RANKS_SHOWN = 64;
const FIRST_SAVE = `import ckptd

with ckptd.Checkpointer("my-run") as ckpt:
    ckpt.save(1, {"model": model})`;

function welcome({ status, runs, runsError }) {
  if (runsError) return [html("h3", {}, "The runs can't be listed"), banner("bad", runsError.message)];
  if (!runs) return note("Loading…");
  const how = "Set CKPTD_ADDRESS to this sidecar's gRPC address, and save. The run then shows here.";
  return [
    html("h3", {}, "No runs yet"),
    note(`${status.store.url} has none. `, status.store_only ? "If it should have, check --store." : how),
    !status.store_only && html("pre", {}, FIRST_SAVE),
  ];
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
  if (attempt?.deserted) return [[], "Its trainers have died, and none has come back."];
  if (cutOff.length) return [cutOff, `The sidecar of ${named(cutOff, job)} does not answer.`];
  if (open) return [open.missing_ranks, `Step ${whole(open.step)} waits for ${named(open.missing_ranks, job)}.`];
  if (sealed.length && having("uploaded").length) return [sealed, `The flush waits for ${named(sealed, job)}.`];
  return [[], null];
}

function cost(status, { latest, latest_durable: durable }, attempt, job) {
  const reached = (job?.ranks ?? []).reduce((most, rank) => Math.max(most, rank.step ?? 0), latest?.step ?? 0);
  const time = durable?.saved_at ? since(status, durable.saved_at) : duration(attempt.unsaved_seconds);
  const back = durable && reached > durable.step ? `, at least ${count(reached - durable.step, "step")} back` : "";
  const copied = latest?.replicated && ` With one node lost, it resumes step ${whole(latest.step)} from the copies.`;
  return fact(
    "cost", "If the nodes were lost now", `${time} of work`, latest?.id === durable?.id && durable ? "" : "warn",
    note(durable ? `It would resume from step ${whole(durable.step)}${back}.` : "It would start from nothing.", copied),
  );
}

function facts(status, summary, attempt, job) {
  const { latest, latest_durable: durable } = summary;
  const age = durable?.saved_at ? `${since(status, durable.saved_at)} ago` : durable ? "Age unknown" : "None yet";
  return html(
    "div", { class: "facts" },
    attempt?.connected_ranks.length > 0 && cost(status, summary, attempt, job),
    fact("durable", "Last durable checkpoint", age, "", durable && note(`Step ${whole(durable.step)}, ${size(durable.nbytes)}.`)),
    fact(
      "latest", "Latest", latest ? `Step ${whole(latest.step)}` : "None yet", "",
      latest && note(html("span", { class: latest.status }, latest.status), `, from ${count(latest.world_size, "rank")}.`),
    ),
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
    table(["Rank", "Host", "Stage", "Step", "Size", "Active", "Last error"], rows),
    rows.length < job.ranks.length && note(`${rows.length} of ${whole(job.ranks.length)}, those in trouble first.`),
    job.error && note(`Only this node's ranks are known, as ${job.error}`),
  ];
}

function checkpointTable({ items, total, more }) {
  const rows = items.map((checkpoint) =>
    html(
      "tr", { class: checkpoint.abandoned && "abandoned" },
      html("td", { title: checkpoint.id }, whole(checkpoint.step)),
      cell(html("span", { class: checkpoint.status }, checkpoint.status), checkpoint.abandoned && ", abandoned", checkpoint.replicated && ", replicated",
        checkpoint.health === "suspect" && [" ", pill("bad", "suspect")]),
      cell(moment(checkpoint.saved_at)),
      cell(size(checkpoint.nbytes)),
      cell(checkpoint.status === "durable" && size(checkpoint.stored_bytes)),
      longCell(checkpoint.tags.map((tag) => html("span", { class: "tag" }, tag)), checkpoint.aliases.map((alias) => `[${alias}] `)),
      cell(
        listing(Object.entries(checkpoint.metrics).map(([name, value]) => `${name} ${metric(value)}`), 4, "unit"),
        checkpoint.problem && html("p", { class: "bad" }, checkpoint.problem.message),
      ),
    ),
  );
  return [
    html("h2", {}, more ? `The newest ${whole(items.length)} of ${count(total, "checkpoint")}` : count(items.length, "checkpoint")),
    table(["Step", "Stage", "Saved", "Size", "Added", "Tags", "Metrics"], rows),
    more && html("button", { id: "older" }, "Load older"),
  ];
}

let drawn;

function showHistory(run) {
  const width = document.getElementById("summary").clientWidth - 32;
  // These are large, and change far less often than the ages do.
  if (drawn?.checkpoints === run?.checkpoints && drawn?.width === width) return;
  drawn = { checkpoints: run?.checkpoints, width };
  const oldestFirst = [...(run?.checkpoints?.items ?? [])].reverse(), any = oldestFirst.length > 0;
  show("timeline", any && timeline(oldestFirst, run.attempts, width));
  show("metrics", any && metricCharts(oldestFirst));
  show("checkpoints", any && checkpointTable(run.checkpoints));
}

export function showRun(state) {
  const { status, run } = state;
  const attempt = run && jobHere(status, run.name);
  const [behind, sentence] = holdUp(attempt, run?.job);
  // A job that has not saved yet has left nothing in the store.
  const isNew = attempt && run.error?.kind === "not_found";
  const error = run?.error && !isNew && run.error.kind !== "offline" && run.error.message;
  const summary = isNew ? {} : run?.summary;
  show(
    "summary",
    !run ? welcome(state) : [
      html("div", { class: "title" }, html("h3", {}, run.name), attempt?.connected_ranks.length > 0 && pill("good", "training")),
      summary ? facts(status, summary, attempt, run.job) : !error && note("Loading…"),
      sentence && banner("warn", sentence),
      attempt?.error && attempt.error !== status.store.error && banner("bad", attempt.error),
      summary?.latest?.health === "suspect" && banner("bad", `Step ${whole(summary.latest.step)} is suspect: ${summary.latest.findings.join("; ")}.`),
      summary?.last_job?.error && banner("bad", `Its last job crashed with ${summary.last_job.error}`),
      error && banner("bad", error),
      summary?.stale && banner("warn", "The store does not answer, so this is from its last listing."),
    ],
  );
  show("ranks", run?.job && rankTable(status, run.job, behind));
  showHistory(run);
}
