// Keeps the page's facts fresh, and decides what to show.

import { forgetToken, get, hasToken, refusal, setToken, url } from "./api.js";
import { showCheckpoint } from "./checkpoint.js";
import { byId, onAction } from "./dom.js";
import { History } from "./history.js";
import { showRun } from "./run.js";
import { jobHere, showRuns } from "./runs.js";
import { showSidecar } from "./sidecar.js";

const STATUS_EVERY = 1000;
// The others cost requests to the store.
const RUN_EVERY = 2000;
const RUNS_EVERY = 5000;
// What takes long is asked for more rarely, so that it keeps the sidecar busy for a third of the time at most.
const PAUSE_FACTOR = 2;
const RUNS_AT_FIRST = 50;

const narrow = matchMedia("(max-width: 820px)");
const state = {
  status: null, access: null, offline: null, locked: false,
  runs: null, runsError: null, runsShown: RUNS_AT_FIRST,
  // The open run: its `name`, `history`, `job` and `error`.
  run: null,
};

const place = () => new URLSearchParams(location.hash.slice(1));

function render() {
  if (state.status) select();
  byId("login").hidden = !state.locked;
  byId("refused").hidden = !hasToken();
  byId("main").hidden = state.locked || !state.status;
  byId("main").classList.toggle("outdated", Boolean(state.offline));
  showSidecar(state);
  if (state.locked) byId("token").focus();
  else if (state.status) {
    showRuns(state, byId("filter").value.trim());
    showRun(state);
  }
  showCheckpoint(state, !state.locked && place().get("checkpoint"), refreshAll);
}

// Returns a function that has the work done again at once. A hidden tab asks for nothing.
function poll(work, pause) {
  let wake = () => {}, again = false;
  (async () => {
    for (;;) {
      const began = Date.now();
      again = false;
      if (!document.hidden && !state.locked) await work().then(render).catch(reportError);
      const isReading = work === fetchRun && !state.run?.error && !state.run?.history.view?.stale && state.run?.history.unread;
      const wait = isReading ? STATUS_EVERY : Math.max(pause, Math.min(10 * pause, PAUSE_FACTOR * (Date.now() - began)));
      if (!again) await new Promise((resolve) => setTimeout((wake = resolve), wait));
    }
  })();
  return () => {
    again = true;
    wake();
  };
}

const jobs = (status) => JSON.stringify([status?.store.healthy, status?.attempts.map((attempt) => attempt.id), status?.runs.map((outlook) => outlook.state)]);

async function fetchStatus() {
  try {
    const status = await get("v1/status", { patience: 5000 });
    if (!state.access || state.offline) state.access = await get("dashboard/access");
    const changed = state.offline || jobs(state.status) !== jobs(status);
    Object.assign(state, { status, offline: null });
    if (changed) [refreshRuns, refreshRun].forEach((refresh) => refresh());
  } catch (error) {
    state.locked = refusal(error).kind === "unauthorized";
    Object.assign(state, state.locked ? { offline: null, access: null } : { offline: error });
  }
}

async function fetchRuns() {
  if (!state.status) return;
  try {
    state.runs = await get(url`dashboard/runs?q=${byId("filter").value.trim()}&limit=${state.runsShown}`);
    state.runsError = null;
  } catch (error) {
    state.runsError = refusal(error);
  }
}

async function fetchRun() {
  const run = state.run;
  if (!run) return;
  try {
    // First, as it needs no store.
    run.job = jobHere(state.status, run.name) && (await get(url`v1/runs/${run.name}/ranks`).catch((error) => void refusal(error)));
    await run.history.refresh(render);
    run.error = null;
  } catch (error) {
    run.error = refusal(error);
    if (error.kind === "not_found") run.history = new History(run.name);
  }
}

// The address names the run. Otherwise it is the first of the list.
function select() {
  const training = state.status.runs.find((outlook) => outlook.state === "training");
  const name = place().get("run") || training?.run || state.runs?.runs[0]?.run;
  if (!name) return;
  // So that Back returns to this run.
  if (!place().get("run")) history.replaceState(null, "", `#${new URLSearchParams({ ...Object.fromEntries(place()), run: name })}`);
  if (name !== state.run?.name) {
    state.run = { name, history: new History(name) };
    byId("run").reset();
    refreshRun();
  }
}

const refreshRun = poll(fetchRun, RUN_EVERY);
const refreshRuns = poll(fetchRuns, RUNS_EVERY);
const refreshStatus = poll(fetchStatus, STATUS_EVERY);
const refreshAll = () => [refreshStatus, refreshRuns, refreshRun].forEach((refresh) => refresh());

byId("filter").addEventListener("input", () => {
  state.runsShown = RUNS_AT_FIRST;
  refreshRuns();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  byId("token").value = "";
  state.locked = false;
  refreshAll();
});
onAction("sign-out", () => {
  forgetToken();
  location.reload();
});
onAction("more-runs", () => {
  state.runsShown *= 2;
  refreshRuns();
});
onAction("open-run", () => {
  if (narrow.matches) byId("chooser").open = false;
  byId("summary").focus({ preventScroll: !narrow.matches });
});
onAction("choose", (checkpoint) => (location.hash = new URLSearchParams({ run: state.run.name, checkpoint })));
byId("checkpoint").addEventListener("close", () => {
  if (place().has("checkpoint") && !state.locked && !byId("checkpoint").open) location.hash = new URLSearchParams({ run: state.run.name });
});

// On a phone the list is folded, so that the run comes first.
const fold = () => (byId("chooser").open = !narrow.matches);
fold();
narrow.addEventListener("change", fold);

// These come after the handlers that change what is chosen.
for (const kind of ["click", "input", "pointerup"]) byId("main").addEventListener(kind, () => setTimeout(render));
document.addEventListener("visibilitychange", refreshAll);
for (const kind of ["resize", "hashchange"]) addEventListener(kind, render);
