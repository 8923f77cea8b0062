// Draws the HTML report from the JSON blocks that report.py embeds in the page.

import { empty, navItem, notice, pageHeader } from "./components.js";
import { h, render } from "./dom.js";
import { clock, dateTime, integer } from "./format.js";
import { TaskGroupView } from "./task_group.js";
import { tradeOffCard } from "./trade_off.js";
import { Trials } from "./trials.js";

const readJson = (id) => JSON.parse(document.getElementById(id).textContent);

const { title, warnings, groups } = readJson("report");
const tradeOffs = readJson("trade-offs");
const groupView = new TaskGroupView(draw);
const parsed = new Map();
let shown = 0;

function details(index) {
  const id = `task-${shown}-${index}`;
  if (!parsed.has(id)) {
    const { trials, resumedAt, importance, variants } = readJson(id);
    const { maximize } = groups[shown].tasks[index];
    const all = new Trials(maximize, resumedAt).append(trials);
    parsed.set(id, { trials: all, importance, variants });
  }
  return parsed.get(id);
}

function groupList() {
  const item = (group, index) => {
    const onclick = () => {
      shown = index;
      draw();
    };
    return navItem(
      { key: index, current: index === shown, onclick },
      h("b.clip", { title: group.title }, group.title),
      h("span.muted.clip", { title: group.device }, group.device),
    );
  };
  return h("nav", { "aria-label": "Groups of tasks" }, h("h2", "Tasks"), h("ul", groups.map(item)));
}

function runTable(list) {
  const headings = ["Tasks", "First record", "Lasted", "Trials", "Failed"];
  const row = (run) =>
    h(
      "tr",
      h("th", { scope: "row", title: run.title }, h("span.clip", run.title)),
      [dateTime(run.started), clock(run.seconds), integer(run.trials), integer(run.failures)].map(
        (text) => h("td", text),
      ),
    );
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((text) => h("th", { scope: "col" }, text)),
    ),
  );
  return h(
    "section.card.runs",
    h("h3", "Runs"),
    h("div.scroller", { tabindex: 0 }, h("table", head, h("tbody", list.map(row)))),
  );
}

function draw() {
  const group = groups[shown];
  const content = group
    ? [groupView.view(shown, group, details), runTable(group.runs)]
    : empty("No trials", h("p.muted", "These records are empty."));
  render(
    document.getElementById("page"),
    pageHeader(title),
    h(
      "div.columns",
      groups.length > 1 && groupList(),
      h(
        "main",
        warnings.map((warning) => notice(warning)),
        tradeOffs.map(tradeOffCard),
        content,
      ),
    ),
  );
}

draw();
