// Axes. Each has `share`, which places a thing between 0 and 1, and `ticks`: [share, label] pairs.

import { score, whole } from "./format.js";

const MARGIN = 0.06;
const GOLDEN = 0.6180339887;

export function costAxis(low, high, { log, timed }) {
  // Halved, so that the span of two huge costs stays finite.
  const warp = log ? Math.log : (cost) => cost / 2;
  const [start, span] = [warp(low), warp(high) - warp(low)];
  const share = (cost) => (span ? MARGIN + ((1 - 2 * MARGIN) * (warp(cost) - start)) / span : 0.5);
  const values = !span ? [low] : log && high > 4 * low ? logSteps(low, high) : steps(low, high, 6);
  const ticks = values
    .map((value) => [share(value), score(value, timed, span ? 12 : 6)])
    .filter(([place]) => place >= 0 && place <= 1);
  return { share, ticks };
}

export function orderAxis(length, room) {
  const place = (index) => (index + 0.5) / length;
  const numbers = steps(0, length, room / 90).filter((n) => Number.isInteger(n) && n > 1);
  return {
    place,
    share: (trial) => place(trial.index),
    ticks: [1, ...numbers.filter((n) => n <= length)].map((n) => [place(n - 1), whole(n)]),
  };
}

/** A column for each value. Its trials are spread out, the same way each time. */
export function knobAxis(knob, trials, room) {
  const valueOf = (trial) => trial.config.find(([name]) => name === knob)?.[1] ?? "unset";
  const values = [...new Set(trials.map(valueOf))];
  const numeric = values.every((value) => value === "unset" || !Number.isNaN(Number(value)));
  const rank = (value) => (value === "unset" ? Number.MAX_VALUE : Number(value));
  values.sort(
    numeric ? (a, b) => rank(a) - rank(b) : new Intl.Collator("en", { numeric: true }).compare,
  );
  const columns = new Map(values.map((value, at) => [value, at + 0.5]));
  const labels = values.map((value) => (value.length > 18 ? `${value.slice(0, 17)}…` : value));
  const widest = labels.reduce((most, label) => Math.max(most, label.length), 0) * 7 + 14;
  const every = Math.ceil((values.length * widest) / room);
  const spread = (trial) => (((trial.index * GOLDEN) % 1) - 0.5) * 0.4;
  return {
    share: (trial) => (columns.get(valueOf(trial)) + spread(trial)) / values.length,
    ticks: labels
      .map((label, at) => [(at + 0.5) / values.length, label])
      .filter((_, at) => at % every === Math.floor((Math.min(every, values.length) - 1) / 2)),
  };
}

/** Round numbers from just under `low` to just over `high`, about `wanted` of them. */
function steps(low, high, wanted) {
  const rough = high / Math.max(wanted, 2) - low / Math.max(wanted, 2);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.floor(low / step);
  const length = Math.min(Math.ceil(high / step) - first + 1, 100) || 0;
  return Array.from({ length }, (_, at) => (first + at) * step);
}

function logSteps(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Math.log10(high) - Math.log10(low);
  const factors = decades < 1.2 ? [1, 2, 3, 5, 7] : decades < 2.5 ? [1, 2, 5] : [1];
  const values = [];
  for (let power = first; power <= last; power += Math.ceil(decades / 7)) {
    values.push(...factors.map((factor) => factor * 10 ** power));
  }
  return values;
}
