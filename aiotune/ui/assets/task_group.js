// Shows a group of tasks, from `view_model` in view_model.py: a table of all, and the chosen one.

import { badge, facts, shareBar } from "./components.js";
import { h } from "./dom.js";
import { figure, integer, joinWithDots } from "./format.js";
import { TaskPanel } from "./task.js";
import { VariantsCard } from "./variants.js";

const MIN_TASKS_TO_FILTER = 12;

// A column is left out if no row has a value in it, other than its `neutral` value.
const COLUMNS = [
  { title: "Weight", value: (task) => task.weight, show: String, neutral: 1 },
  { title: "Share of latency", value: (task) => task.share, show: shareBar },
  { title: "Best", value: (task) => task.winner?.cost, show: (_, task) => task.winner.shown },
  { title: "Speed-up", value: (task) => task.winner?.speedup, show: (x) => `${x.toFixed(2)}x` },
  { title: "GFLOP/s", value: (task) => task.winner?.gflops, show: figure },
  { title: "Trials", value: (task) => task.trials, show: integer },
  { title: "Failed", value: (task) => task.failures, show: integer, neutral: 0 },
  { title: "Race", value: (task) => task.winner?.standing || null, show: (text) => badge(text) },
];
const NAME = { title: "Task", value: (task) => joinWithDots(task.name, task.workload) };
const SHARE = COLUMNS[1];
const collator = new Intl.Collator("en", { numeric: true });

/** The indices of the rows with one row's name and device, if it has several workloads there. */
export function workloadsOf(tasks, index) {
  const { name, device } = tasks[index];
  const isAlike = (task) => task.name === name && task.device === device;
  const own = [...tasks.keys()].filter((at) => isAlike(tasks[at]));
  return own.some((at) => tasks[at].workload !== tasks[index].workload) ? own : [];
}

const haveOneName = (tasks) => tasks.every(({ name }) => name === tasks[0].name);

export class TaskGroupView {
  #key;
  #chosen;

  /** `onChoose` is called with the index of each task that the user chooses. */
  constructor(onChange, onChoose = () => {}) {
    this.onChange = onChange;
    this.onChoose = onChoose;
    this.table = new TaskTable(onChange);
    this.task = new TaskPanel(onChange);
    this.variants = new VariantsCard(onChange);
  }

  /** Returns the index of the task on show: at first, that with the largest latency share. */
  chosen(key, { tasks }) {
    if (key !== this.#key || this.#chosen >= tasks.length) {
      this.table.reset();
      [this.#key, this.#chosen] = [key, this.table.order(tasks)[0] ?? 0];
    }
    return this.#chosen;
  }

  /** Shows the task with this index, or the first choice if it is negative. */
  show(key, group, index) {
    this.chosen(key, group);
    this.#chosen = index >= 0 ? index : (this.table.order(group.tasks)[0] ?? 0);
  }

  /**
   * `details` gives the `trials` and `importance` of the task with a given index. For the first of
   * a name's workloads it also gives their `variants`.
   */
  view(key, group, details) {
    const { tasks } = group;
    const chosen = this.chosen(key, group);
    const choose = (index) => {
      this.#chosen = index;
      this.onChoose(index);
      this.onChange();
    };
    if (!tasks.length) return [];
    const own = workloadsOf(tasks, chosen);
    const chooseWorkload = (text) => {
      const index = own.find((at) => tasks[at].workload === text && !tasks[at].superseded);
      if (index !== undefined) choose(index);
    };
    const map = own.length > 0 && details(own[0]).variants;
    const variants =
      own.length > 0 && this.variants.view(`${key} ${own[0]}`, tasks[chosen], map, chooseWorkload);
    // Among several names the card comes and goes with the choice, and must not move the table.
    const leads = haveOneName(tasks);
    return [
      leads && variants,
      tasks.length > 1 &&
        h(
          "section.card.overview",
          { key, "aria-label": "Tasks" },
          facts(group.facts),
          this.table.view(tasks, chosen, choose),
        ),
      this.task.view(`${key} ${chosen}`, tasks[chosen], details(chosen)),
      !leads && variants,
    ];
  }
}

/** A row for each task, which can be sorted and filtered. */
class TaskTable {
  #column = SHARE;
  #descending = true;
  #filter = "";

  constructor(onChange) {
    this.onChange = onChange;
  }

  reset() {
    [this.#column, this.#descending, this.#filter] = [SHARE, true, ""];
  }

  /** Returns the indices of the tasks that are listed, in order. */
  order(tasks) {
    const text = (task) => joinWithDots(task.name, task.workload, task.device).toLowerCase();
    const indices = [...tasks.keys()].filter((index) => text(tasks[index]).includes(this.#filter));
    return indices.sort((a, b) => this.#compare(tasks[a], tasks[b]));
  }

  view(tasks, chosen, choose) {
    const filled = ({ value, neutral }) =>
      tasks.some((task) => (value(task) ?? neutral) !== neutral);
    const columns = COLUMNS.filter(filled);
    const mixedDevices = tasks.some((task) => task.device !== tasks[0].device);
    const indices = this.order(tasks);
    const tabStop = indices.includes(chosen) ? chosen : indices[0];
    const byWorkload = haveOneName(tasks) && workloadsOf(tasks, 0).length > 0;
    const row = (index) => {
      const task = tasks[index];
      const label = (byWorkload && task.workload) || task.name;
      const workload = !byWorkload && task.workload;
      const about = joinWithDots(task.version, mixedDevices && task.device, workload);
      const props = {
        "aria-current": String(index === chosen),
        tabindex: index === tabStop ? 0 : -1,
      };
      return h(
        "tr",
        { key: index, class: task.superseded && "superseded", onclick: () => choose(index) },
        h(
          "th",
          { scope: "row", title: joinWithDots(label, about) },
          h("button.clip", props, h("b", label), h("span.muted", about)),
        ),
        columns.map(({ value, show }) =>
          h("td", value(task) == null ? "–" : show(value(task), task)),
        ),
      );
    };
    const oninput = ({ target }) => {
      this.#filter = target.value.toLowerCase();
      this.onChange();
    };
    const filter = {
      type: "search",
      placeholder: "Filter",
      "aria-label": "Filter the tasks",
      oninput,
    };
    return [
      tasks.length >= MIN_TASKS_TO_FILTER && h("input.filter", filter),
      h(
        "div.scroller",
        h(
          "table.tasks",
          h(
            "thead",
            h(
              "tr",
              [NAME, ...columns].map((column) => this.#heading(column, byWorkload)),
            ),
          ),
          h("tbody", { onkeydown: moveWithArrows }, indices.map(row)),
        ),
        !indices.length && h("p.muted.none", "No task matches."),
      ),
    ];
  }

  #heading(column, byWorkload) {
    const sorted = column === this.#column;
    const onclick = () => {
      [this.#column, this.#descending] = [column, sorted ? !this.#descending : column !== NAME];
      this.onChange();
    };
    const order = sorted && (this.#descending ? "descending" : "ascending");
    const title = byWorkload && column === NAME ? "Workload" : column.title;
    return h("th", { scope: "col", "aria-sort": order }, h("button", { onclick }, title));
  }

  #compare(task, other) {
    const [a, b] = [this.#column.value(task), this.#column.value(other)];
    // Costs of different devices are not ranked together.
    const byGroup =
      collator.compare(task.device, other.device) || task.superseded - other.superseded;
    if (byGroup || a == null || b == null) return byGroup || (a == null) - (b == null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (this.#descending ? -1 : 1);
  }
}

function moveWithArrows(event) {
  const row = event.target.closest("tr");
  const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[
    event.key
  ];
  if (!next) return;
  event.preventDefault();
  next.querySelector("button").focus();
  next.click();
}
