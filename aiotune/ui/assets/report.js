// The report. Its data is in the page, where report.py put it.

import { h, render } from "./dom.js";
import { clock, moment, whole } from "./format.js";
import { empty, masthead, navItem, notice } from "./parts.js";
import { SheetView } from "./sheet.js";
import { Trials } from "./trials.js";

const block = (id) => JSON.parse(document.getElementById(id).textContent);

const { title, warnings, sheets } = block("report");
const sheetView = new SheetView(draw);
const parsed = new Map();
let shown = 0;

function details(at) {
  const id = `task-${shown}-${at}`;
  if (!parsed.has(id)) {
    const { trials, resumedAt, importance } = block(id);
    const { maximize } = sheets[shown].tasks[at];
    parsed.set(id, { trials: new Trials(maximize, resumedAt).append(trials), importance });
  }
  return parsed.get(id);
}

function groups() {
  const item = (sheet, at) => {
    const onclick = () => {
      shown = at;
      draw();
    };
    return navItem(
      { key: at, current: at === shown, onclick },
      h("b.clip", { title: sheet.title }, sheet.title),
      h("span.muted.clip", { title: sheet.device }, sheet.device),
    );
  };
  return h("nav", { "aria-label": "Groups of tasks" }, h("h2", "Tasks"), h("ul", sheets.map(item)));
}

function runs(list) {
  const headings = ["Tasks", "First record", "Lasted", "Trials", "Failed"];
  const row = (run) =>
    h(
      "tr",
      h("th", { scope: "row", title: run.title }, h("span.clip", run.title)),
      [moment(run.started), clock(run.seconds), whole(run.trials), whole(run.failures)].map(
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
  const sheet = sheets[shown];
  const content = sheet
    ? [sheetView.view(shown, sheet, details), runs(sheet.runs)]
    : empty("No trials", h("p.muted", "These records are empty."));
  render(
    document.getElementById("page"),
    masthead(title),
    h(
      "div.columns",
      sheets.length > 1 && groups(),
      h(
        "main",
        warnings.map((warning) => notice(warning)),
        content,
      ),
    ),
  );
}

draw();
