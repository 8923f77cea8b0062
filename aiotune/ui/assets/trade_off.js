// Shows what int8 gained and cost a compiled model: latency against error, and each layer's part.

import { badge, facts } from "./components.js";
import { h } from "./dom.js";
import { count, integer, score } from "./format.js";
import { roundAxis } from "./round_axis.js";
import { BOX, scatter } from "./scatter.js";

const FAR_LIMIT = 3; // A limit of so many times the largest error is left off the plot.

const relative = (error) => score(error, false, 3);

export function tradeOffCard(trade) {
  const quantised = trade.layers.filter((layer) => layer.precision === "int8").length;
  return h(
    "section.card.trade-off",
    { "aria-label": `Precision of ${trade.name}` },
    h("h3.clip", `Precision of ${trade.name}`),
    facts([
      [
        trade.is_timed ? "Latency" : "Estimated latency",
        score(trade.latency, true),
        `${score(trade.float32_latency, true)} in float32`,
      ],
      [
        "Error",
        relative(trade.error),
        `on ${count(trade.judged_on, "held-out sample")}; the limit is ${relative(trade.max_error)}`,
      ],
      ["Layers in int8", integer(quantised), `of ${integer(trade.layers.length)}`],
    ]),
    legend(),
    plot(trade, quantised),
    layerTable(trade.layers),
  );
}

function legend() {
  const entries = [
    ["best", "predicted from each layer's error"],
    ["point", "error measured"],
    ["written", "written"],
    ["limit", "max_error"],
  ];
  return h(
    "ul.legend",
    entries.map(([mark, label]) => h("li", h(`i.${mark}`), label)),
  );
}

function plot(trade, quantised) {
  const { mixes } = trade;
  const largest = Math.max(trade.error, ...mixes.map((mix) => mix.error));
  const showsLimit = !largest || trade.max_error <= FAR_LIMIT * largest;
  const x = roundAxis(Math.max(largest, showsLimit ? trade.max_error : 0), BOX.left, BOX.right);
  const y = roundAxis(Math.max(trade.float32_latency, trade.latency), BOX.bottom, BOX.top);
  const dot = (mark, r, { layers, latency, error }) =>
    h(
      `circle.${mark}`,
      { cx: x.at(error), cy: y.at(latency), r },
      h("title", `${count(layers, "int8 layer")}: ${score(latency, true)}, error ${relative(error)}`),
    );
  const predicted = mixes.filter((mix) => !mix.is_measured);
  const line = predicted.map((mix) => `${x.at(mix.error)} ${y.at(mix.latency)}`).join("L");
  const across = {
    title: "Relative L2 error against float32",
    ticks: x.ticks.map((tick) => [x.at(tick), relative(tick)]),
  };
  const up = { title: "Latency", ticks: y.ticks.map((tick) => [y.at(tick), score(tick, true, 3)]) };
  return scatter("Latency against error", across, up, [
    showsLimit && h("path.limit", { d: `M${x.at(trade.max_error)} ${BOX.top}V${BOX.bottom}` }),
    line && h("path.predicted", { d: `M${line}` }),
    predicted.map((mix) => dot("step", 2.5, mix)),
    mixes.filter((mix) => mix.is_measured).map((mix) => dot("measured", 4, mix)),
    dot("written", 6, { ...trade, layers: quantised }),
  ]);
}

function layerTable(layers) {
  const headings = ["Layer", "Precision", "Input's scale", "int8 saves", "and adds error"];
  const row = (layer) =>
    h(
      "tr",
      h("th", { scope: "row", title: layer.name }, h("span.clip", layer.name)),
      h("td", badge(layer.precision, layer.precision === "int8" ? "good" : null)),
      h("td", layer.activations),
      h("td", layer.seconds_saved > 0 ? score(layer.seconds_saved, true) : "nothing"),
      h("td", layer.error_added === null ? "–" : relative(layer.error_added)),
    );
  const head = h(
    "tr",
    headings.map((text) => h("th", { scope: "col" }, text)),
  );
  return h("div.scroller", { tabindex: 0 }, h("table", h("thead", head), h("tbody", layers.map(row))));
}
