// The panel of one task: its winner, chart and front, the knobs that mattered, and its failures.

import { Chart } from "./chart.js";
import { badge, configList, facts, message, shareBar } from "./components.js";
import { h } from "./dom.js";
import { count, integer, joinWithDots } from "./format.js";
import { FrontCard } from "./front.js";

const KNOBS_SHOWN = 12;
const CAUSES_SHOWN = 6;
const EXAMPLES_SHOWN = 3;

export class TaskPanel {
  #key;
  #causesShown;
  #copied;

  constructor(onChange) {
    this.onChange = onChange;
    this.chart = new Chart(onChange);
    this.front = new FrontCard(onChange);
  }

  /** `trials` and `importance` are undefined until they arrive. */
  view(key, task, { trials, importance }) {
    if (key !== this.#key) {
      [this.#key, this.#causesShown, this.#copied] = [key, CAUSES_SHOWN, null];
      this.chart.reset();
      this.front.reset();
    }
    const waiting = h("p.muted.waiting", task.trials ? "Loading the trials…" : "No trials yet.");
    return [
      task.front && this.front.view(key, task, trials),
      h(
        "section.card.task",
        { key, "aria-label": "Task" },
        h("div.heading", h("h2", task.name), badge(task.winner?.standing)),
        h("p.muted.about", joinWithDots(task.workload, task.device, task.version)),
        facts(task.facts),
        this.#winner(task),
        trials?.all.length ? this.chart.show(task, trials) : waiting,
      ),
      trials?.all.length > 0 &&
        h("div.pair", { key }, this.#importance(importance), this.#failures(trials)),
    ];
  }

  #winner({ winner, trials, failures }) {
    if (!winner) {
      const ruledOut = "Its best config was ruled out by a later check.";
      const reason = failures < trials ? ruledOut : "No candidate has worked.";
      return trials > 0 && h("p.notice.bad", reason);
    }
    const copy = async () => {
      await navigator.clipboard.writeText(winner.json);
      this.#copied = winner.json;
      this.onChange();
    };
    const label = this.#copied === winner.json ? "Copied" : "Copy as JSON";
    return [
      winner.remark && h("p.notice.warn.outdated", winner.remark),
      h(
        "div.winner",
        configList(winner.config),
        navigator.clipboard && h("button.small", { onclick: copy }, label),
      ),
      h("p.muted.remarks", winner.remarks.join(" ")),
    ];
  }

  #importance(importance) {
    const shares = Object.entries(importance ?? {}).sort((a, b) => b[1] - a[1]);
    const row = ([knob, share]) => {
      const pressed = this.chart.knob === knob;
      const onclick = () => {
        this.chart.knob = pressed ? null : knob;
        this.onChange();
        this.chart.node.scrollIntoView({ block: "nearest" });
      };
      const props = {
        "aria-pressed": String(pressed),
        onclick,
        title: `Chart the trials by ${knob}`,
      };
      return h("li", { key: knob }, h("button", props, h("code.clip", knob), shareBar(share)));
    };
    const reason = importance ? "The trials show no pattern yet." : "Working it out…";
    const rest = shares.length - KNOBS_SHOWN;
    return h(
      "section.card.importance",
      h("h3", "Knobs that mattered"),
      shares.length ? h("ul", shares.slice(0, KNOBS_SHOWN).map(row)) : h("p.muted", reason),
      rest > 0 && h("p.muted", `${count(rest, "other knob")} mattered less.`),
    );
  }

  #failures({ causes }) {
    const rest = causes.length - this.#causesShown;
    const onclick = () => {
      this.#causesShown *= 4;
      this.onChange();
    };
    return h(
      "section.card.failures",
      h("h3", "Failures by cause"),
      causes.length
        ? causes.slice(0, this.#causesShown).map(failureGroup)
        : h("p.muted", "None failed."),
      rest > 0 && h("button.small", { onclick }, `Show more (${count(rest, "other cause")})`),
    );
  }
}

function failureGroup({ key, status, summary, trials }) {
  const rest = trials.length - EXAMPLES_SHOWN;
  const example = ({ config, failure }, index) => [
    configList(config),
    failure !== trials[index + 1]?.failure || index + 1 === EXAMPLES_SHOWN
      ? message(failure.message)
      : null,
  ];
  return h(
    "details",
    { key },
    h(
      "summary",
      h("b", integer(trials.length)),
      badge(status, "bad"),
      h("code", summary),
    ),
    trials.slice(0, EXAMPLES_SHOWN).map(example),
    rest > 0 && h("p.muted", `And ${integer(rest)} more. Each is a point on the chart.`),
  );
}
