// The live dashboard. It polls: a stream for each run would use up a browser's few connections.

import { HttpError, errorMessage, get, hasToken, isUnanswered, post } from "./api.js";
import { restoreToken, setToken } from "./api.js";
import { badge, empty, notice, pageHeader } from "./components.js";
import { h, render } from "./dom.js";
import { isActive, runHeading, runList } from "./runs.js";
import { StartDialog } from "./start_dialog.js";
import { TaskGroupView, workloadsOf } from "./task_group.js";
import { TaskLoader } from "./task_loader.js";

const ACTIVE_POLL_MS = 700;
const IDLE_POLL_MS = 2000;
const INITIAL_RUN_LIMIT = 30;

const groupView = new TaskGroupView(refresh, writeLocationHash);
const dialog = new StartDialog((run) => choose(run.id));
const state = {
  /** "connecting", "live", "lost" or "locked". */
  connection: "connecting",
  /** Why the latest poll failed, and why the latest action did. */
  pollError: null,
  actionError: null,
  /** Whether that action got no answer, which no longer matters once a poll has got one. */
  actionUnanswered: false,
  runs: null,
  runLimit: INITIAL_RUN_LIMIT,
  more: false,
  chosenId: null,
  /** The `task`, `workload` and `device` that the address names, until they are shown. */
  wantedTask: null,
  /** The run on show. Its `sheet` is its group of tasks, from `view_model` in view_model.py. */
  run: null,
  loaders: new Map(),
};
let wake = () => {};
let pollAgain = false;

function pollSoon() {
  pollAgain = true;
  wake();
}

function refresh() {
  draw();
  pollSoon();
}

/** Makes the part of an address after the "#", from the fields that have a value. */
const hashOf = (fields) =>
  Object.entries(fields)
    .filter(([, value]) => value)
    .map(([name, value]) => `${name}=${encodeURIComponent(value.toWellFormed?.() ?? value)}`)
    .join("&");

function replaceHash(fields) {
  const hash = hashOf(fields);
  history.replaceState(null, "", location.href.split("#")[0] + (hash && `#${hash}`));
}

function choose(id) {
  if (id !== state.chosenId) location.hash = hashOf({ run: id });
}

/** The address names a workload only if there are several, and a device only after the first. */
function writeLocationHash(index) {
  const { id, sheet } = state.run;
  if (id !== state.chosenId) return;
  const { name, workload, device } = sheet.tasks[index];
  const named = sheet.tasks.filter((task) => task.name === name);
  const alike = named.filter((task) => task.workload === workload);
  state.wantedTask = null;
  replaceHash({
    run: id,
    task: name,
    workload: alike.length < named.length && workload,
    device: alike[0] !== sheet.tasks[index] && device,
  });
}

function readLocationHash() {
  // A token may hold a bare "+" or "&", so only an "&" before a field's name separates fields.
  const text = location.hash.slice(1).replaceAll("+", "%2B");
  const notSeparator = /&(?!(token|run|task|workload|device)=)/g;
  const fields = new URLSearchParams(text.replace(notSeparator, "%26"));
  const { token, run, task, workload, device } = Object.fromEntries(fields);
  const wantedTask = { task, workload, device };
  if (token) {
    setToken(token);
    replaceHash({ run, ...wantedTask });
  }
  Object.assign(state, { chosenId: run || null, actionError: null, wantedTask });
  refresh();
}

function showWantedTask() {
  const { run, wantedTask: wanted } = state;
  if (!wanted || run.id !== state.chosenId) return;
  const index = run.sheet.tasks.findIndex(
    (task) =>
      task.name === wanted.task &&
      ["workload", "device"].every((field) => !wanted[field] || task[field] === wanted[field]),
  );
  if (index < 0 && wanted.device && isActive(run)) return; // That device may yet join.
  const where = wanted.workload ? ` at ${wanted.workload}` : "";
  if (index < 0 && wanted.task) state.actionError = `The run has no task "${wanted.task}"${where}.`;
  groupView.show(run.id, run.sheet, index);
  writeLocationHash(groupView.chosen(run.id, run.sheet));
}

function loaderFor(index) {
  if (!state.loaders.has(index))
    state.loaders.set(index, new TaskLoader(state.run.id, index, draw));
  return state.loaders.get(index);
}

async function poll() {
  const { runs, more } = await get("dashboard/runs", { limit: state.runLimit });
  Object.assign(state, { runs, more, connection: "live", pollError: null });
  if (state.actionUnanswered) Object.assign(state, { actionError: null, actionUnanswered: false });
  dialog.reconnected();
  const id = (state.chosenId ??= runs[0]?.id);
  if (!id) return;
  await load(id); // Even a run that has ended changes, when a later one replaces its winner.
  if (!state.run?.sheet.tasks.length) return;
  showWantedTask();
  draw();
  const { run } = state;
  const chosen = () => groupView.chosen(run.id, run.sheet);
  const index = chosen();
  const loader = loaderFor(index);
  const isShown = () => state.chosenId === id && chosen() === index;
  await loader.updateTrials(run.sheet.tasks[index], isActive(run), isShown);
  loader.updateImportance(isActive(run));
  const own = workloadsOf(run.sheet.tasks, index);
  const trials = own.reduce((sum, at) => sum + run.sheet.tasks[at].trials, 0);
  if (own.length) loaderFor(own[0]).updateVariants(trials, isActive(run));
}

async function load(id) {
  try {
    const run = await get(`dashboard/runs/${encodeURIComponent(id)}`);
    const shape = (shown) => `${shown?.id} ${shown?.sheet.tasks.length}`;
    if (shape(run) !== shape(state.run)) state.loaders = new Map();
    state.run = run;
  } catch (error) {
    if (error.status !== 404) throw error;
    Object.assign(state, { run: null, chosenId: null, actionError: error.message });
    state.wantedTask = {};
    replaceHash({});
    pollAgain = true;
  }
}

async function keepPolling() {
  for (;;) {
    pollAgain = false;
    try {
      await poll();
    } catch (error) {
      state.connection = error.status === 401 ? "locked" : "lost";
      state.pollError =
        error instanceof HttpError && (hasToken() || error.status !== 401) && error.message;
    }
    draw();
    if (pollAgain) continue;
    await new Promise((resolve) => {
      wake = resolve;
      const pause = state.runs?.some(isActive) ? ACTIVE_POLL_MS : IDLE_POLL_MS;
      if (!document.hidden && state.connection !== "locked") setTimeout(resolve, pause);
    });
  }
}

async function attempt(action) {
  Object.assign(state, { actionError: null, actionUnanswered: false });
  try {
    await action();
  } catch (error) {
    state.actionError = errorMessage(error);
    state.actionUnanswered = isUnanswered(error);
  }
  pollSoon();
}

const act = (action, run) =>
  attempt(async () => {
    const response = await post(`runs/${encodeURIComponent(run.id)}/${action}`);
    if (response.id !== run.id) choose(response.id);
  });

function showOlder() {
  state.runLimit *= 3;
  pollSoon();
}

function signIn() {
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(event.target.querySelector("input").value.trim());
    pollSoon();
  };
  const input = { type: "password", "aria-label": "Token", required: true, autofocus: true };
  return empty(
    "This service needs its token",
    h("form", { onsubmit }, h("input", input), h("button.primary", "Open the dashboard")),
    h("p.muted", { role: "alert" }, state.pollError && "That is not the token."),
  );
}

function content(start) {
  const { run, runs, actionError, pollError } = state;
  return [
    h(
      "div",
      { role: "alert", hidden: !(actionError || pollError) },
      notice(actionError || pollError, "bad"),
    ),
    runs?.length === 0 &&
      empty("No runs yet", h("button.plain", { onclick: start }, "Start the first")),
    run && [runHeading(run, act), groupView.view(run.id, run.sheet, loaderFor)],
  ];
}

function draw() {
  const { connection, runs, chosenId, more } = state;
  const locked = connection === "locked";
  const start = () => attempt(() => dialog.open());
  const badges = { live: badge("live", "good"), lost: badge("reconnecting…", "warn") };
  render(
    document.getElementById("page"),
    pageHeader(
      location.host,
      h("span", { role: "status" }, badges[connection]),
      !locked && h("button.primary", { onclick: start }, "New run"),
    ),
    h(
      "div.columns",
      !locked && runs?.length > 0 && runList(runs, chosenId, choose, more && showOlder),
      h("main", locked ? signIn() : content(start)),
    ),
    dialog.node,
  );
}

window.onhashchange = readLocationHash;
document.onvisibilitychange = pollSoon;
restoreToken();
readLocationHash();
keepPolling();
