// The Pareto front of a task with several objectives: a plot of two of them, and its points' table.

import { toggle } from "./components.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { costAxis, wantsLog } from "./plot.js";
import { BOX, scatter } from "./scatter.js";

const DOT_GRID = 3; // Other trials are drawn once in each square of so many pixels.

export class FrontCard {
  #axes;
  #near;
  #picked;
  #copied;

  constructor(onChange) {
    this.onChange = onChange;
  }

  reset() {
    [this.#axes, this.#near, this.#picked, this.#copied] = [[0, 1], false, null, null];
  }

  /** `trials` is undefined until they arrive. */
  view(key, { name, front }, trials) {
    const others = this.#otherTrials(front, trials?.all ?? []);
    const legend = [
      ["on-front", "on the front"],
      others.some((other) => !other.outside) && ["point", "other trial"],
      others.some((other) => other.outside) && ["outside", "outside a limit"],
    ].filter(Boolean);
    return h(
      "section.card.front",
      { key, "aria-label": "Front" },
      h("h3.clip", `${name}: a front of ${count(front.points.length, "config")}`),
      h(
        "div.toolbar",
        h(
          "ul.legend",
          legend.map(([mark, label]) => h("li", h(`i.${mark}`), label)),
        ),
        this.#controls(front.objectives),
      ),
      this.#plot(front, others),
      this.#table(front),
    );
  }

  #change(action) {
    return (event) => {
      action(event);
      this.onChange();
    };
  }

  #controls(objectives) {
    const select = (label, axis) =>
      h(
        "select.small",
        {
          "aria-label": label,
          onchange: this.#change(({ target }) => (this.#axes[axis] = target.selectedIndex)),
        },
        objectives.map(({ name }, index) => {
          const selected = index === this.#axes[axis];
          return h("option", { key: selected, selected }, name);
        }),
      );
    const flip = this.#change(() => (this.#near = !this.#near));
    return h(
      "div.controls",
      objectives.length > 2 && [select("Across", 0), select("Up", 1)],
      toggle("Near the front", this.#near, flip),
    );
  }

  /** The trials that have both plotted objectives, but for the first samples of the front's own. */
  #otherTrials({ objectives, points }, trials) {
    const own = new Set(points.map((point) => String(point.config)));
    return trials
      .filter((trial) => trial.metrics && !own.has(String(trial.config)))
      .filter(({ failure }) => !failure || failure.cause.status === "invalid")
      .map((trial) => {
        const known = new Map([...trial.config, ...trial.metrics]);
        const place = this.#axes.map((index) => Number(known.get(objectives[index].name)));
        return { place, outside: Boolean(trial.failure) };
      })
      .filter(({ place }) => place.every(Number.isFinite));
  }

  #plot({ objectives, points }, others) {
    const places = points.map((point) => this.#axes.map((index) => point.values[index]));
    const inView = this.#near ? places : [...places, ...others.map((other) => other.place)];
    const [across, up] = this.#axes.map((index) => objectives[index]);
    const x = axis(across, inView, 0, BOX.left, BOX.right);
    const y = axis(up, inView, 1, BOX.bottom, BOX.top);
    const dots = (mark, outside) => {
      const squares = new Map();
      for (const other of others) {
        const [left, top] = [x.at(other.place[0]), y.at(other.place[1])];
        const fits = left >= BOX.left && left <= BOX.right && top >= BOX.top && top <= BOX.bottom;
        const square = `${Math.round(left / DOT_GRID)} ${Math.round(top / DOT_GRID)}`;
        if (fits && other.outside === outside) squares.set(square, `M${left} ${top}h0`);
      }
      return squares.size > 0 && h(`path.dots.${mark}`, { d: [...squares.values()].join("") });
    };
    const circle = (point, index) =>
      h(
        "circle.on-front",
        {
          class: point.json === this.#picked && "chosen",
          cx: x.at(places[index][0]),
          cy: y.at(places[index][1]),
          r: 5,
          onclick: (event) => this.#pickInPlot(event, point),
        },
        h("title", describe(objectives, point)),
      );
    // The steps bound all that the front dominates. A projection of more objectives has none.
    const steps = places.map(([a, b], index) =>
      index ? `H${x.at(a)}V${y.at(b)}` : `M${x.at(a)} ${y.at(b)}`,
    );
    return scatter(`${up.name} against ${across.name}`, x, y, [
      dots("outside", true),
      dots("other", false),
      objectives.length === 2 && h("path.steps", { d: steps.join("") }),
      points.map(circle),
    ]);
  }

  #pickInPlot({ target }, point) {
    const card = target.closest("section");
    this.#picked = point.json;
    this.onChange();
    const reveal = () => card.querySelector("tr.chosen")?.scrollIntoView({ block: "nearest" });
    requestAnimationFrame(reveal);
  }

  #table({ objectives, points }) {
    const row = (point) => {
      const copy = async () => {
        await navigator.clipboard.writeText(point.json);
        this.#copied = point.json;
        this.onChange();
      };
      const config = configText(point);
      const pick = this.#change(() => (this.#picked = point.json));
      const label = this.#copied === point.json ? "Copied" : "Copy";
      return h(
        "tr",
        { class: point.json === this.#picked && "chosen", onclick: pick },
        h("th", { scope: "row", title: config }, h("code.clip", config)),
        point.shown.map((value) => h("td", value)),
        h("td", navigator.clipboard && h("button.small", { onclick: copy }, label)),
      );
    };
    const headings = ["Config", ...objectives.map(({ name }) => name)];
    const head = h("tr", headings.map((text) => h("th", { scope: "col" }, text)), h("td"));
    const table = h("table", h("thead", head), h("tbody", points.map(row)));
    return h("div.scroller", { tabindex: 0 }, table);
  }
}

/** The axis of one coordinate of `places`, between two pixels. */
function axis({ name, maximize, timed }, places, coordinate, start, end) {
  const values = Float64Array.from(places, (place) => place[coordinate]).sort();
  const [low, high] = [values[0], values.at(-1)];
  // A lone value near zero must not squeeze all the others into a corner.
  const log = wantsLog(low, high) && values[values.length >> 1] < high / 4;
  const { fraction, ticks } = costAxis(low, high, { log, timed });
  const pixel = (share) => Math.round(10 * (start + share * (end - start))) / 10;
  return {
    title: `${name} (${maximize ? "higher" : "lower"} is better)`,
    ticks: ticks.map(([share, label]) => [pixel(share), label]),
    at: (value) => pixel(fraction(value)),
  };
}

const configText = (point) => point.config.map((pair) => pair.join("=")).join(", ");

function describe(objectives, point) {
  const values = objectives.map(({ name }, index) => `${name} ${point.shown[index]}`);
  return `${values.join(", ")}\n${configText(point)}`;
}
