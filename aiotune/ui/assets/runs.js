// The service's runs: the list in the sidebar, and the heading of the one on show.

import { badge, bar, navItem, notice } from "./components.js";
import { h } from "./dom.js";
import { clock, count, dateTime, integer, joinWithDots } from "./format.js";

const REASONS = new Map(
  Object.entries({
    trials: "the budget of trials is spent",
    seconds: "the time is up",
    exhausted: "nothing is left to try",
    early_stopping: "the best stopped improving",
    disk_full: "the disk is full",
    teardown_failed: "a teardown failed",
    no_workers: "no worker is left",
    interrupted: "the service stopped",
  }),
);

export const isActive = (run) => run.state === "running" || run.state === "queued";

export function runList(runs, chosenId, choose, showOlder) {
  const item = (run) =>
    navItem(
      { key: run.id, current: run.id === chosenId, onclick: () => choose(run.id) },
      h(
        "span.heading",
        h("b.clip", { title: run.title }, run.title),
        h("span.end", badge(run.state)),
      ),
      h("span.muted.clip", joinWithDots(count(run.trials, "trial"), dateTime(run.created, true))),
      progress(run),
    );
  return h(
    "nav",
    { "aria-label": "Runs" },
    h("h2", "Runs"),
    h("ul", runs.map(item)),
    showOlder && h("button.small", { onclick: showOlder }, "Show older"),
  );
}

/** `act` is called with "cancel" or "resume". */
export function runHeading(run, act) {
  const { trials, seconds, strategy } = run.options;
  const action = isActive(run) ? "cancel" : run.resumable && "resume";
  const label = action === "cancel" ? "Cancel" : "Resume";
  const overBudget = trials != null && run.trials > trials;
  // The second half of a double click on Cancel would land on Resume.
  const onclick = (event) => event.detail < 2 && act(action, run);
  return h(
    "section.run",
    { key: run.id, "aria-label": "Run" },
    h(
      "div.heading",
      h("h1.clip", { title: run.title }, run.title),
      badge(run.state),
      h("span.end", action && h("button.plain", { onclick }, label)),
    ),
    h(
      "p.muted",
      joinWithDots(
        trials == null || overBudget
          ? count(run.trials, "trial")
          : `${integer(run.trials)} of ${count(trials, "trial")}`,
        clock(run.elapsed) + (seconds == null ? "" : ` of ${clock(seconds)}`),
        strategy && `${strategy} search`,
        REASONS.get(run.state) ?? REASONS.get(run.reason),
        `run ${run.id}`,
      ),
    ),
    overBudget &&
      h(
        "p.muted.budget",
        `The budget of ${count(trials, "trial")} counts those of earlier runs too. ` +
          "The records already held more than that, so the search added none.",
      ),
    run.state === "queued" && run.notices.length > 0 && h("p.muted", run.notices.at(-1)),
    progress(run),
    run.error && h("pre.notice.bad", run.error),
    run.notices.length > 0 &&
      h(
        "details",
        h("summary.muted", count(run.notices.length, "notice")),
        run.notices.map((text) => notice(text)),
      ),
  );
}

function progress({ state, options, trials, elapsed }) {
  const fractions = [trials / options.trials, elapsed / options.seconds].filter(Number.isFinite);
  return state === "running" && fractions.length > 0 && bar(Math.min(Math.max(...fractions), 1));
}
