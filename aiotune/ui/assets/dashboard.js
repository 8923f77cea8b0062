// The live dashboard. It polls: a stream for each run would use up a browser's few connections.

import { Refusal, explain, get, hasToken, post, recallToken, useToken } from "./api.js";
import { h, render } from "./dom.js";
import { Feed } from "./feed.js";
import { badge, empty, masthead, notice } from "./parts.js";
import { isActive, runHeading, runList } from "./runs.js";
import { SheetView } from "./sheet.js";
import { StartDialog } from "./start.js";

const BUSY_MS = 700;
const IDLE_MS = 2000;
const RUNS_AT_FIRST = 30;

const sheetView = new SheetView(() => {
  draw();
  pollSoon();
});
const dialog = new StartDialog((run) => choose(run.id));
const state = {
  /** "connecting", "live", "lost" or "locked". */
  link: "connecting",
  /** Why the latest poll, and the latest button, failed. */
  trouble: null,
  refusal: null,
  runs: null,
  runLimit: RUNS_AT_FIRST,
  more: false,
  chosenId: null,
  /** The run on show, with its sheet. */
  run: null,
  feeds: new Map(),
};
let wake = () => {};
let hurried = false;

function pollSoon() {
  hurried = true;
  wake();
}

function choose(id) {
  location.hash = `run=${encodeURIComponent(id)}`;
}

function readAddress() {
  const [, name, value] = location.hash.match(/^#(token|run)=(.+)/) ?? [];
  const text = new URLSearchParams(`text=${value?.replaceAll("+", "%2B")}`).get("text");
  if (name === "token") {
    useToken(text);
    history.replaceState(null, "", location.href.split("#")[0]);
  } else {
    [state.chosenId, state.refusal] = [name ? text : null, null];
  }
  draw();
  pollSoon();
}

function feedAt(place) {
  if (!state.feeds.has(place)) state.feeds.set(place, new Feed(state.run.id, place, draw));
  return state.feeds.get(place);
}

async function poll() {
  const { runs, more } = await get("dashboard/runs", { limit: state.runLimit });
  Object.assign(state, { runs, more, link: "live", trouble: null });
  const id = (state.chosenId ??= runs[0]?.id);
  if (!id) return;
  if (state.run?.id !== id || isActive(state.run) || differs(state.run, runs)) await load(id);
  if (!state.run?.sheet.tasks.length) return;
  draw();
  const { run } = state;
  const chosen = () => sheetView.chosen(run.id, run.sheet);
  const place = chosen();
  const feed = feedAt(place);
  const wanted = () => state.chosenId === id && chosen() === place;
  await feed.update(run.sheet.tasks[place], isActive(run), wanted);
  feed.judge(isActive(run));
}

const differs = (run, runs) =>
  runs.some((one) => one.id === run.id && one.resumable !== run.resumable);

async function load(id) {
  try {
    const run = await get(`dashboard/runs/${encodeURIComponent(id)}`);
    const shape = (one) => `${one?.id} ${one?.sheet.tasks.length}`;
    if (shape(run) !== shape(state.run)) state.feeds = new Map();
    state.run = run;
  } catch (error) {
    if (error.status !== 404) throw error;
    Object.assign(state, { run: null, chosenId: null, refusal: error.message });
    history.replaceState(null, "", location.href.split("#")[0]);
    hurried = true;
  }
}

async function keepPolling() {
  for (;;) {
    hurried = false;
    try {
      await poll();
    } catch (error) {
      state.link = error.status === 401 ? "locked" : "lost";
      state.trouble =
        error instanceof Refusal && (hasToken() || error.status !== 401) && error.message;
    }
    draw();
    if (hurried) continue;
    await new Promise((resolve) => {
      wake = resolve;
      const pause = state.runs?.some(isActive) ? BUSY_MS : IDLE_MS;
      if (!document.hidden && state.link !== "locked") setTimeout(resolve, pause);
    });
  }
}

async function attempt(action) {
  state.refusal = null;
  try {
    await action();
  } catch (error) {
    state.refusal = explain(error);
  }
  pollSoon();
}

const act = (action, run) =>
  attempt(async () => {
    const answer = await post(`runs/${encodeURIComponent(run.id)}/${action}`);
    if (answer.id !== run.id) choose(answer.id);
  });

function showOlder() {
  state.runLimit *= 3;
  pollSoon();
}

function signIn() {
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(event.target.querySelector("input").value.trim());
    pollSoon();
  };
  const input = { type: "password", "aria-label": "Token", required: true, autofocus: true };
  return empty(
    "This service needs its token",
    h("form", { onsubmit }, h("input", input), h("button.primary", "Open the dashboard")),
    h("p.muted", { role: "alert" }, state.trouble && "That is not the token."),
  );
}

function content(start) {
  const { run, runs, refusal, trouble } = state;
  return [
    h("div", { role: "alert", hidden: !(refusal || trouble) }, notice(refusal || trouble, "bad")),
    runs?.length === 0 &&
      empty("No runs yet", h("button.plain", { onclick: start }, "Start the first")),
    run && [runHeading(run, act), sheetView.view(run.id, run.sheet, feedAt)],
  ];
}

function draw() {
  const { link, runs, chosenId, more } = state;
  const locked = link === "locked";
  const start = () => attempt(() => dialog.open());
  const status = { live: badge("live", "good"), lost: badge("reconnecting…", "warn") }[link];
  render(
    document.getElementById("page"),
    masthead(
      location.host,
      h("span", { role: "status" }, status),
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

window.onhashchange = readAddress;
document.onvisibilitychange = pollSoon;
recallToken();
readAddress();
keepPolling();
