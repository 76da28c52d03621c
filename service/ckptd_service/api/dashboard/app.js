// Keeps the page's facts fresh, and decides what to show.

import { get, hasToken, pages, Refusal, setToken } from "./api.js";
import { showRun } from "./run.js";
import { showRuns } from "./runs.js";
import { showSidecar } from "./sidecar.js";

const STATUS_EVERY = 1000;
// The others cost requests to the store.
const RUN_EVERY = 3000;
const RUNS_EVERY = 10_000;
const CHECKPOINTS_EVERY = 30_000;
const RATES_KEPT = 120;

const byId = (id) => document.getElementById(id);

const state = { status: null, offline: null, locked: false, rates: [], runs: null, runsError: null, runPages: 1, run: null };

function render() {
  byId("login").hidden = !state.locked;
  byId("refused").hidden = !hasToken();
  byId("main").hidden = state.locked || !state.status;
  byId("main").classList.toggle("outdated", Boolean(state.offline));
  showSidecar(state);
  if (state.status) {
    showRuns(state, byId("filter").value.trim());
    showRun(state);
  }
}

// Returns a function that has the work done again at once. A hidden tab asks for nothing.
function poll(work, pause) {
  let wake = () => {}, again = false;
  (async () => {
    for (;;) {
      again = false;
      if (!document.hidden && !state.locked) await work().then(render).catch(reportError);
      if (!again) await new Promise((resolve) => setTimeout((wake = resolve), pause));
    }
  })();
  return () => {
    again = true;
    wake();
  };
}

function refusal(error) {
  if (error instanceof Refusal) return error;
  throw error;
}

const jobs = (status) => JSON.stringify(status?.attempts.map((attempt) => attempt.id));

async function fetchStatus() {
  try {
    const before = state.status, status = await get("v1/status", 5000);
    if (before?.pid === status.pid) {
      const seconds = (Date.parse(status.time) - Date.parse(before.time)) / 1000;
      const rate = Math.max(0, status.store.uploaded_bytes - before.store.uploaded_bytes) / Math.max(seconds, 0.1);
      state.rates = [...state.rates.slice(1 - RATES_KEPT), rate];
    }
    const changed = state.offline || jobs(before) !== jobs(status);
    Object.assign(state, { status, offline: null });
    if (changed) refreshRuns();
  } catch (error) {
    state.locked = refusal(error).kind === "unauthorized";
    state.offline = state.locked ? null : error;
  }
}

async function fetchRuns() {
  if (!state.status) return;
  try {
    state.runs = await pages("v1/runs", { q: byId("filter").value.trim(), limit: 50 }, state.runPages);
    state.runsError = null;
  } catch (error) {
    state.runsError = refusal(error);
  }
  select();
}

async function fetchRun() {
  const run = state.run;
  if (!run) return;
  const path = `v1/runs/${encodeURIComponent(run.name)}`;
  const here = state.status.attempts.filter((attempt) => attempt.run === run.name);
  try {
    // First, as it needs no store.
    run.job = here.length ? await get(`${path}/ranks`).catch((error) => void refusal(error)) : null;
    const summary = await get(path);
    const version = JSON.stringify([summary, run.pages, here.map((attempt) => attempt.unfinished)]);
    if (version !== run.version || Date.now() - run.listedAt > CHECKPOINTS_EVERY) {
      const checkpoints = await pages(`${path}/checkpoints`, { order: "desc", limit: 500 }, run.pages);
      const attempts = await pages(`${path}/attempts`, { order: "desc" }, 1).catch((error) => void refusal(error));
      Object.assign(run, { checkpoints, attempts: attempts?.items ?? run.attempts, version, listedAt: Date.now() });
    }
    Object.assign(run, { summary, error: null });
  } catch (error) {
    run.error = refusal(error);
  }
}

// The address names the run. Otherwise it is one that trains here, or the one that saved last.
function select() {
  if (!state.status) return;
  const savedAt = (run) => Date.parse(run.latest?.saved_at) || 0;
  const name =
    new URLSearchParams(location.hash.slice(1)).get("run") ??
    state.run?.name ??
    state.status.attempts.find((attempt) => attempt.connected_ranks.length)?.run ??
    [...(state.runs?.items ?? [])].sort((a, b) => savedAt(b) - savedAt(a))[0]?.name;
  if (name && name !== state.run?.name) {
    state.run = { name, pages: 1, attempts: [] };
    refreshRun();
  }
}

const refreshRun = poll(fetchRun, RUN_EVERY);
const refreshRuns = poll(fetchRuns, RUNS_EVERY);
const refreshStatus = poll(fetchStatus, STATUS_EVERY);
const refreshAll = () => [refreshStatus, refreshRuns, refreshRun].forEach((refresh) => refresh());

let typing;
byId("filter").addEventListener("input", () => {
  clearTimeout(typing);
  state.runPages = 1;
  typing = setTimeout(refreshRuns, 250);
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  byId("token").value = "";
  state.locked = false;
  refreshAll();
});
document.addEventListener("click", ({ target }) => {
  if (target.id === "more-runs") state.runPages++;
  else if (target.id === "older") state.run.pages++;
  else return;
  refreshAll();
});
document.addEventListener("visibilitychange", refreshAll);
addEventListener("resize", render);
addEventListener("hashchange", () => {
  select();
  render();
});
