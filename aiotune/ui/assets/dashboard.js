// The live dashboard. It polls: a stream for each run would use up a browser's few connections.

import { HttpError, errorMessage, get, hasToken, post, restoreToken, setToken } from "./api.js";
import { badge, empty, notice, pageHeader } from "./components.js";
import { h, render } from "./dom.js";
import { isActive, runHeading, runList } from "./runs.js";
import { StartDialog } from "./start_dialog.js";
import { TaskGroupView } from "./task_group.js";
import { TaskLoader } from "./task_loader.js";

const ACTIVE_POLL_MS = 700;
const IDLE_POLL_MS = 2000;
const INITIAL_RUN_LIMIT = 30;

const groupView = new TaskGroupView(() => {
  draw();
  pollSoon();
});
const dialog = new StartDialog((run) => choose(run.id));
const state = {
  /** "connecting", "live", "lost" or "locked". */
  connection: "connecting",
  /** Why the latest poll failed, and why the latest action did. */
  pollError: null,
  actionError: null,
  runs: null,
  runLimit: INITIAL_RUN_LIMIT,
  more: false,
  chosenId: null,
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

function choose(id) {
  location.hash = `run=${encodeURIComponent(id)}`;
}

function readLocationHash() {
  const [, name, value] = location.hash.match(/^#(token|run)=(.+)/) ?? [];
  const text = new URLSearchParams(`text=${value?.replaceAll("+", "%2B")}`).get("text");
  if (name === "token") {
    setToken(text);
    history.replaceState(null, "", location.href.split("#")[0]);
  } else {
    [state.chosenId, state.actionError] = [name ? text : null, null];
  }
  draw();
  pollSoon();
}

function loaderFor(index) {
  if (!state.loaders.has(index))
    state.loaders.set(index, new TaskLoader(state.run.id, index, draw));
  return state.loaders.get(index);
}

async function poll() {
  const { runs, more } = await get("dashboard/runs", { limit: state.runLimit });
  Object.assign(state, { runs, more, connection: "live", pollError: null });
  const id = (state.chosenId ??= runs[0]?.id);
  if (!id) return;
  if (state.run?.id !== id || isActive(state.run) || resumableChanged(state.run, runs))
    await load(id);
  if (!state.run?.sheet.tasks.length) return;
  draw();
  const { run } = state;
  const chosen = () => groupView.chosen(run.id, run.sheet);
  const index = chosen();
  const loader = loaderFor(index);
  const isShown = () => state.chosenId === id && chosen() === index;
  await loader.updateTrials(run.sheet.tasks[index], isActive(run), isShown);
  loader.updateImportance(isActive(run));
}

const resumableChanged = (run, runs) =>
  runs.some((listed) => listed.id === run.id && listed.resumable !== run.resumable);

async function load(id) {
  try {
    const run = await get(`dashboard/runs/${encodeURIComponent(id)}`);
    const shape = (shown) => `${shown?.id} ${shown?.sheet.tasks.length}`;
    if (shape(run) !== shape(state.run)) state.loaders = new Map();
    state.run = run;
  } catch (error) {
    if (error.status !== 404) throw error;
    Object.assign(state, { run: null, chosenId: null, actionError: error.message });
    history.replaceState(null, "", location.href.split("#")[0]);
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
  state.actionError = null;
  try {
    await action();
  } catch (error) {
    state.actionError = errorMessage(error);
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
