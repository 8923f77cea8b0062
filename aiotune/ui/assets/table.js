// A row for each task, which can be sorted and filtered.

import { h } from "./dom.js";
import { dotted, figure, whole } from "./format.js";
import { badge, shareBar } from "./parts.js";

const FILTER_FROM = 12;

// A column with no value in any row is left out.
const COLUMNS = [
  { title: "Weight", value: (task) => task.weight, show: String, idle: 1 },
  { title: "Share of latency", value: (task) => task.share, show: shareBar },
  { title: "Best", value: (task) => task.winner?.cost, show: (_, task) => task.winner.shown },
  { title: "Speed-up", value: (task) => task.winner?.speedup, show: (x) => `${x.toFixed(2)}x` },
  { title: "GFLOP/s", value: (task) => task.winner?.gflops, show: figure },
  { title: "Trials", value: (task) => task.trials, show: whole },
  { title: "Failed", value: (task) => task.failures, show: whole, idle: 0 },
  { title: "Race", value: (task) => task.winner?.standing || null, show: (text) => badge(text) },
];
const NAME = { title: "Task", value: (task) => task.name };
const SHARE = COLUMNS[1];
const collator = new Intl.Collator("en", { numeric: true });

export class TaskTable {
  #column = SHARE;
  #descending = true;
  #filter = "";

  constructor(changed) {
    this.changed = changed;
  }

  reset() {
    [this.#column, this.#descending, this.#filter] = [SHARE, true, ""];
  }

  /** The places of the tasks that are listed, in order. */
  order(tasks) {
    const text = (task) => dotted(task.name, task.workload, task.device).toLowerCase();
    const places = [...tasks.keys()].filter((at) => text(tasks[at]).includes(this.#filter));
    return places.sort((a, b) => this.#compare(tasks[a], tasks[b]));
  }

  view(tasks, chosen, choose) {
    const filled = ({ value, idle }) => tasks.some((task) => (value(task) ?? idle) !== idle);
    const columns = COLUMNS.filter(filled);
    const mixed = tasks.some((task) => task.device !== tasks[0].device);
    const places = this.order(tasks);
    const stop = places.includes(chosen) ? chosen : places[0];
    const row = (at) => {
      const task = tasks[at];
      const about = dotted(task.version, mixed && task.device, task.workload);
      const props = { "aria-current": String(at === chosen), tabindex: at === stop ? 0 : -1 };
      return h(
        "tr",
        { key: at, class: task.superseded && "superseded", onclick: () => choose(at) },
        h(
          "th",
          { scope: "row", title: dotted(task.name, about) },
          h("button.clip", props, h("b", task.name), h("span.muted", about)),
        ),
        columns.map(({ value, show }) =>
          h("td", value(task) == null ? "–" : show(value(task), task)),
        ),
      );
    };
    const oninput = ({ target }) => {
      this.#filter = target.value.toLowerCase();
      this.changed();
    };
    const filter = {
      type: "search",
      placeholder: "Filter",
      "aria-label": "Filter the tasks",
      oninput,
    };
    return [
      tasks.length >= FILTER_FROM && h("input.filter", filter),
      h(
        "div.scroller",
        h(
          "table.tasks",
          h(
            "thead",
            h(
              "tr",
              [NAME, ...columns].map((column) => this.#heading(column)),
            ),
          ),
          h("tbody", { onkeydown: step }, places.map(row)),
        ),
        !places.length && h("p.muted.none", "No task matches."),
      ),
    ];
  }

  #heading(column) {
    const sorted = column === this.#column;
    const onclick = () => {
      [this.#column, this.#descending] = [column, sorted ? !this.#descending : column !== NAME];
      this.changed();
    };
    const order = sorted && (this.#descending ? "descending" : "ascending");
    return h("th", { scope: "col", "aria-sort": order }, h("button", { onclick }, column.title));
  }

  #compare(one, other) {
    const [a, b] = [this.#column.value(one), this.#column.value(other)];
    // Costs of different devices are not ranked together.
    const apart = collator.compare(one.device, other.device) || one.superseded - other.superseded;
    if (apart || a == null || b == null) return apart || (a == null) - (b == null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (this.#descending ? -1 : 1);
  }
}

function step(event) {
  const row = event.target.closest("tr");
  const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[
    event.key
  ];
  if (!next) return;
  event.preventDefault();
  next.querySelector("button").focus();
  next.click();
}
