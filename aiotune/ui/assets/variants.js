// Shows how few configs can serve a task's workloads, from `variant_map` in variant_map.py:
// the loss against the number of variants, and a map of the workloads by variant.

import { configList, facts } from "./components.js";
import { h } from "./dom.js";
import { count, integer, joinWithDots } from "./format.js";
import { roundAxis } from "./round_axis.js";

const [WIDTH, HEIGHT] = [360, 220];
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 352, 10, 176];
const MOST_BANDS = 8;
const MOST_LARGE_TILES = 150;
const NOTABLE_GAP = 0.02;
const SPARSE =
  "Tuned workloads lose more, since each gets only a variant that has run there. " +
  "Tuning for longer runs the others.";

const loss = (share) => (share == null ? "–" : `${(share * 100).toFixed(share < 1 ? 1 : 0)}%`);
const swatch = (variant) => h("span.tile", { class: `v${variant}` }, variant);

export class VariantsCard {
  #key;
  #count;
  #axes;

  constructor(onChange) {
    this.onChange = onChange;
  }

  /** `map` is undefined until it arrives. `choose` is called with a workload's text. */
  view(key, task, map, choose) {
    if (key !== this.#key) [this.#key, this.#count, this.#axes] = [key, null, [0, 1]];
    const heading = h("h3.clip", `Variants of ${task.name}`);
    const card = (...rest) =>
      h("section.card.variants", { key, "aria-label": "Variants" }, heading, rest);
    if (!map?.steps) return card(h("p.muted", map?.problem ?? "Working them out…"));
    const chosen = map.steps.find(({ count }) => count === this.#count) ?? map.steps[map.usual];
    return card(
      facts(chosen.facts),
      h(
        "div.charts",
        h("div", this.#counts(map.steps, chosen), this.#curve(map.steps, chosen)),
        h("div", this.#map(map, chosen, task.workload, choose)),
      ),
      variantTable(chosen),
      map.leftOut > 0 &&
        h("p.muted.ship", `Left out: ${count(map.leftOut, "workload")} with other keys or knobs.`),
      chosen.tuned > (chosen.unseen ?? Infinity) + NOTABLE_GAP && h("p.muted.ship", SPARSE),
      h("p.muted.ship", "To write them, with their rule: ", h("code", chosen.command)),
    );
  }

  #pick(step) {
    this.#count = step.count;
    this.onChange();
  }

  #counts(steps, chosen) {
    const button = (step) => {
      const props = {
        "aria-pressed": String(step === chosen),
        "aria-label": count(step.count, "variant"),
        onclick: () => this.#pick(step),
      };
      return h("button.small", props, step.count);
    };
    return h("div.controls", h("span.muted", "Variants"), steps.map(button));
  }

  #curve(steps, chosen) {
    if (steps.every(({ tuned }) => tuned == null))
      return h("p.muted", "A loss is a ratio of costs, and some of these are not above zero.");
    const losses = steps.flatMap(({ tuned, unseen }) => [tuned ?? 0, unseen ?? 0]);
    const y = roundAxis(Math.max(0.01, ...losses) * 100, BOTTOM, TOP);
    const width = (RIGHT - LEFT) / steps.length;
    const x = (index) => LEFT + (index + 0.5) * width;
    const label = (left, top, anchor, text) =>
      h("text", { x: left, y: top, "text-anchor": anchor }, text);
    const series = (name) => {
      const points = steps
        .map((step, index) => step[name] != null && [x(index), y.at(step[name] * 100)])
        .filter(Boolean);
      return [
        points.length > 1 && h(`path.${name}`, { d: `M${points.join("L")}` }),
        points.map(([cx, cy]) => h(`circle.${name}`, { cx, cy, r: 3.5 })),
      ];
    };
    const column = (step, index) =>
      h(
        "path.column",
        {
          class: step === chosen && "chosen",
          d: `M${x(index) - width / 2} ${TOP}h${width}V${BOTTOM}h${-width}z`,
          onclick: () => this.#pick(step),
        },
        h("title", `${loss(step.tuned)} on tuned workloads, ${loss(step.unseen)} on unseen`),
      );
    const name = "The loss against the best known, by the number of variants";
    return [
      h(
        "svg",
        { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name },
        y.ticks.map((tick) => [
          h("path.grid", { d: `M${LEFT} ${y.at(tick)}H${RIGHT}` }),
          label(LEFT - 8, y.at(tick) + 4, "end", `${Number(tick.toPrecision(3))}%`),
        ]),
        steps.map((step, index) => label(x(index), BOTTOM + 17, "middle", step.count)),
        label((LEFT + RIGHT) / 2, HEIGHT - 6, "middle", "Loss by the number of variants"),
        series("unseen"),
        series("tuned"),
        steps.map(column),
      ),
      h(
        "ul.legend",
        h("li", h("i.best"), "tuned workloads"),
        steps.some(({ unseen }) => unseen != null) &&
          h("li", h("i.unseen"), "unseen ones, expected"),
      ),
    ];
  }

  /** A tile for each workload, in the cell of its two entries, so that none hides another. */
  #map({ keys, workloads }, chosen, shown, choose) {
    const [across, down] = this.#axes.map((index) => keys[index] && bands(keys[index]));
    const cells = (down?.labels ?? [""]).map(() => across.labels.map(() => []));
    const describe = (index) => {
      const variant = chosen.variants[index];
      return joinWithDots(
        workloads[index],
        variant === null ? "no variant works" : `variant ${variant}`,
        chosen.losses[index] != null && `${loss(chosen.losses[index])} behind its best`,
        variant !== null && !chosen.checked[index] && "estimated, as it never ran there",
      );
    };
    const order = [...workloads.keys()].sort((a, b) => chosen.variants[a] - chosen.variants[b]);
    for (const index of order) {
      const [workload, variant] = [workloads[index], chosen.variants[index]];
      const props = {
        class: `v${variant ?? "none"} ${chosen.checked[index] ? "" : "estimated"}`,
        title: describe(index),
        "aria-current": workload === shown && "true",
        onclick: () => choose(workload),
      };
      cells[down?.of[index] ?? 0][across.of[index]].push(h("span.tile", props, variant ?? "×"));
    }
    const rows = cells.map((row, index) => [
      down && h("span.tick.clip", { title: down.labels[index] }, down.labels[index]),
      row.map((tiles) => h("div.cell", tiles)),
    ]);
    const grid = {
      class: workloads.length > MOST_LARGE_TILES && "dense",
      style: `grid-template-columns: ${down ? "fit-content(90px)" : ""}
        repeat(${across.labels.length}, minmax(0, 1fr))`,
      role: "img",
      "aria-label": "The workloads, by their variant",
    };
    const index = workloads.indexOf(shown);
    return [
      h("div.controls", this.#axis("Across", 0, keys), down && this.#axis("Up", 1, keys)),
      h(
        "div.map",
        grid,
        rows.reverse(),
        down && h("span"),
        across.labels.map((text) => h("span.tick.below", { title: text }, text)),
      ),
      h("p.muted.pointed", index >= 0 && describe(index)),
    ];
  }

  #axis(label, which, keys) {
    const onchange = ({ target }) => {
      const other = 1 - which;
      if (this.#axes[other] === target.selectedIndex) this.#axes[other] = this.#axes[which];
      this.#axes[which] = target.selectedIndex;
      this.onChange();
    };
    const option = ({ name }, index) =>
      // Once a list has been used, only a new option's attribute sets it.
      h("option", { key: `${index} ${this.#axes}`, selected: index === this.#axes[which] }, name);
    return h("label.muted", `${label} `, h("select.small", { onchange }, keys.map(option)));
  }
}

/** Divides an entry's values, which are in order, into a few bands with about as many workloads. */
function bands({ values, ranks }) {
  const counts = values.map(() => 0);
  for (const rank of ranks) counts[rank] += 1;
  const members = [];
  let [before, last] = [0, -1];
  const bandOf = values.map((value, rank) => {
    const quantile = Math.floor((before * MOST_BANDS) / ranks.length);
    if (quantile > last || values.length <= MOST_BANDS) members.push([]);
    [before, last] = [before + counts[rank], quantile];
    members.at(-1).push(value);
    return members.length - 1;
  });
  const labels = members.map((own) => (own.length > 1 ? `${own[0]}–${own.at(-1)}` : own[0]));
  return { labels, of: ranks.map((rank) => bandOf[rank]) };
}

function variantTable({ configs, variants, losses }) {
  const row = (config, variant) => {
    const own = losses.filter((_, index) => variants[index] === variant);
    const known = own.filter((share) => share != null);
    return h(
      "tr",
      h("th", { scope: "row" }, h("div.variant", swatch(variant), configList(config))),
      h("td", integer(own.length)),
      h("td", loss(known.length ? Math.max(...known) : null)),
    );
  };
  const headings = ["Variant", "Workloads", "Worst loss"];
  const head = h(
    "tr",
    headings.map((text) => h("th", { scope: "col" }, text)),
  );
  return h("table", h("thead", head), h("tbody", configs.map(row)));
}
