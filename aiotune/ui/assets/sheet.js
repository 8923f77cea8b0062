// A group of tasks, in the format of `sheet` in sheet.py: the table of all, and the chosen one.

import { h } from "./dom.js";
import { facts } from "./parts.js";
import { TaskTable } from "./table.js";
import { TaskView } from "./task.js";

export class SheetView {
  #key;
  #chosen;

  constructor(changed) {
    this.changed = changed;
    this.table = new TaskTable(changed);
    this.task = new TaskView(changed);
  }

  /** The place of the task on show: at first, the one that weighs most. */
  chosen(key, { tasks }) {
    if (key !== this.#key || this.#chosen >= tasks.length) {
      this.table.reset();
      [this.#key, this.#chosen] = [key, this.table.order(tasks)[0] ?? 0];
    }
    return this.#chosen;
  }

  /** `details` gives the `trials` and `importance` of the task at a place. */
  view(key, sheet, details) {
    const { tasks } = sheet;
    const chosen = this.chosen(key, sheet);
    const choose = (at) => {
      this.#chosen = at;
      this.changed();
    };
    return [
      tasks.length > 1 &&
        h(
          "section.card.overview",
          { key, "aria-label": "Tasks" },
          facts(sheet.facts),
          this.table.view(tasks, chosen, choose),
        ),
      tasks.length > 0 && this.task.view(`${key} ${chosen}`, tasks[chosen], details(chosen)),
    ];
  }
}
