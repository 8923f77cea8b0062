// Paints a task's trials on a canvas, with its axes.

import { integer, score } from "./format.js";

const FAILURE_LANE = 30; // The height in pixels of the strip that holds the trials with no cost.
const NEAR_FRACTION = 0.25; // The part of the trials that "Near the best" zooms in on.
const LOG_RATIO = 10; // Costs that differ by this factor get a logarithmic axis.
const MAX_CIRCLES = 4000; // More points than this are drawn as small squares.
const AXIS_MARGIN = 0.06;
const GOLDEN_RATIO = 0.6180339887; // Its multiples, modulo 1, spread evenly.

export const wantsLog = (low, high) => low > 0 && high >= LOG_RATIO * low;

/** Returns the range of costs to show, and whether a logarithmic axis can or should show it. */
export function costRange(task, trials, near) {
  const costs = Float64Array.from(
    trials.all.filter((trial) => !trial.failure),
    (trial) => trial.cost,
  ).sort();
  if (!costs.length) return null;
  const nearCount = Math.max(Math.ceil(costs.length * NEAR_FRACTION), 5);
  const nearBest = task.maximize ? costs.subarray(-nearCount) : costs.subarray(0, nearCount);
  const shown = near ? nearBest : costs;
  const { cost, interval, defaultCost } = task.winner ?? {};
  const marks = [shown[0], shown.at(-1), cost, ...(interval ?? []), near ? null : defaultCost];
  const known = marks.filter((mark) => mark != null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  return { low, high, canLog: low > 0, wantsLog: wantsLog(low, high) };
}

/** Paints the chart, and returns the `xs` and `ys` of the trials, in CSS pixels. */
export function plot(canvas, { task, trials, range, log, knob }) {
  const ctx = createContext(canvas);
  const y = range && costAxis(range.low, range.high, { log, timed: task.timed });
  const failed = trials.all.some((trial) => trial.failure && !trial.stopped);
  const stopped = trials.all.some((trial) => trial.stopped);
  const laneLabel = failed && stopped ? "no cost" : stopped ? "stopped" : "failed";
  const labels = [laneLabel, ...(y?.ticks ?? []).map(([, label]) => label)];
  const left = Math.max(...labels.map((label) => ctx.measureText(label).width)) + 12;
  const lane = canvas.clientHeight - 26 - FAILURE_LANE / 2;
  const bottom = canvas.clientHeight - 26 - (failed || stopped ? FAILURE_LANE : 0);
  const box = { left, right: canvas.clientWidth - 8, top: 8, bottom };
  const width = box.right - left;
  const x = knob === null ? orderAxis(trials.all.length, width) : knobAxis(knob, trials.all, width);
  const toX = (fraction) => left + fraction * width;
  // What is out of range is clamped to the edge, so that it stays visible.
  const toY = (fraction) => bottom - Math.min(Math.max(fraction, 0), 1) * (bottom - box.top);
  const height = (cost) => toY(y.fraction(cost));
  const xs = Float32Array.from(trials.all, (trial) => toX(x.fraction(trial)));
  const ys = Float32Array.from(trials.all, (trial) => (trial.failure ? lane : height(trial.cost)));

  for (const [fraction, label] of y?.ticks ?? []) {
    drawLine(ctx, "--grid", [left, toY(fraction)], [box.right, toY(fraction)]);
    drawText(ctx, label, left - 8, toY(fraction), "right");
  }
  for (const [fraction, label] of x.ticks) {
    const last = canvas.clientWidth - ctx.measureText(label).width / 2;
    drawText(ctx, label, Math.min(toX(fraction), last), canvas.clientHeight - 10, "center");
  }
  if (failed || stopped) {
    setColour(ctx, stopped ? "--inset" : "--bad-tint").fillRect(left, lane - 10, width, 20);
    drawText(ctx, laneLabel, left - 8, lane, "right");
  }
  if (knob === null)
    markResumes(
      ctx,
      box,
      trials.resumedAt.map((index) => toX(x.position(index - 0.5))),
    );
  const isBad = (index) => trials.all[index].failure && !trials.all[index].stopped;
  drawPoints(ctx, "--point", xs, ys, (index) => !isBad(index));
  drawPoints(ctx, "--bad", xs, ys, isBad);
  if (y && task.winner) markWinner(ctx, box, task.winner, height, range);
  if (knob === null)
    drawBestSoFar(
      ctx,
      box,
      trials.improvements.map((index) => [xs[index], ys[index]]),
    );
  return { xs, ys };
}

function createContext(canvas) {
  const ratio = window.devicePixelRatio;
  canvas.width = canvas.clientWidth * ratio;
  canvas.height = canvas.clientHeight * ratio;
  const ctx = canvas.getContext("2d");
  ctx.scale(ratio, ratio);
  ctx.font = `12px ${getComputedStyle(canvas).fontFamily}`;
  ctx.textBaseline = "middle";
  ctx.lineJoin = "round";
  return ctx;
}

function setColour(ctx, colour) {
  ctx.fillStyle = ctx.strokeStyle = getComputedStyle(ctx.canvas).getPropertyValue(colour);
  return ctx;
}

function drawText(ctx, text, x, y, align) {
  ctx.textAlign = align;
  setColour(ctx, "--muted").fillText(text, x, y);
}

function drawLine(ctx, colour, from, to, dashes = []) {
  const crisp = (point) => point.map((pixel) => Math.round(pixel) + 0.5);
  setColour(ctx, colour).setLineDash(dashes);
  ctx.beginPath();
  ctx.moveTo(...crisp(from));
  ctx.lineTo(...crisp(to));
  ctx.stroke();
  ctx.setLineDash([]);
}

function drawPoints(ctx, colour, xs, ys, include) {
  const crowded = xs.length > MAX_CIRCLES;
  const radius = crowded ? 1 : xs.length > 600 ? 2.2 : 3.2;
  setColour(ctx, colour).globalAlpha = crowded ? 0.35 : 0.7;
  for (let index = 0; index < xs.length; index++) {
    if (!include(index)) continue;
    if (crowded) {
      ctx.fillRect(Math.round(xs[index]) - 1, Math.round(ys[index]) - 1, 2, 2);
    } else {
      ctx.beginPath();
      ctx.arc(xs[index], ys[index], radius, 0, 2 * Math.PI);
      ctx.fill();
    }
  }
  ctx.globalAlpha = 1;
}

function markResumes(ctx, box, xs) {
  for (const x of new Set(xs.map(Math.round))) {
    drawLine(ctx, "--edge", [x, box.top], [x, box.bottom], [2, 3]);
  }
}

function markWinner(ctx, box, { cost, interval, defaultCost }, height, range) {
  const drawLevel = (colour, level, dashes) =>
    drawLine(ctx, colour, [box.left, height(level)], [box.right, height(level)], dashes);
  if (defaultCost !== null && range.low <= defaultCost && defaultCost <= range.high) {
    drawLevel("--muted", defaultCost, [5, 4]);
  }
  if (interval) {
    const [from, to] = interval.map(height);
    setColour(ctx, "--good-tint").fillRect(box.left, to, box.right - box.left, from - to);
    drawLevel("--good", cost);
  }
}

function drawBestSoFar(ctx, box, corners) {
  if (!corners.length) return;
  setColour(ctx, "--accent").lineWidth = 2;
  ctx.beginPath();
  corners.forEach(([x, y], index) => {
    ctx.lineTo(x, y);
    ctx.lineTo(corners[index + 1]?.[0] ?? box.right, y);
  });
  ctx.stroke();
}

// Each axis has `fraction`, which maps a value to between 0 and 1, and `ticks`: [fraction, label].

export function costAxis(low, high, { log, timed }) {
  // Halved, so that the span of two huge costs stays finite.
  const scale = log ? Math.log : (cost) => cost / 2;
  const [start, span] = [scale(low), scale(high) - scale(low)];
  const fraction = (cost) =>
    span ? AXIS_MARGIN + ((1 - 2 * AXIS_MARGIN) * (scale(cost) - start)) / span : 0.5;
  const values = !span
    ? [low]
    : log && high > 4 * low
      ? logTicks(low, high)
      : linearTicks(low, high, 6);
  const ticks = values
    .map((value) => [fraction(value), score(value, timed, span ? 12 : 6)])
    .filter(([position]) => position >= 0 && position <= 1);
  return { fraction, ticks };
}

function orderAxis(length, width) {
  const position = (index) => (index + 0.5) / length;
  const numbers = linearTicks(0, length, width / 90).filter((n) => Number.isInteger(n) && n > 1);
  return {
    position,
    fraction: (trial) => position(trial.index),
    ticks: [1, ...numbers.filter((n) => n <= length)].map((n) => [position(n - 1), integer(n)]),
  };
}

/** Gives each value of a knob a column, in which its trials are jittered repeatably. */
function knobAxis(knob, trials, width) {
  const valueOf = (trial) => trial.config.find(([name]) => name === knob)?.[1] ?? "unset";
  const values = [...new Set(trials.map(valueOf))];
  const numeric = values.every((value) => value === "unset" || !Number.isNaN(Number(value)));
  const rank = (value) => (value === "unset" ? Number.MAX_VALUE : Number(value));
  values.sort(
    numeric ? (a, b) => rank(a) - rank(b) : new Intl.Collator("en", { numeric: true }).compare,
  );
  const columns = new Map(values.map((value, index) => [value, index + 0.5]));
  const labels = values.map((value) => (value.length > 18 ? `${value.slice(0, 17)}…` : value));
  const widest = labels.reduce((most, label) => Math.max(most, label.length), 0) * 7 + 14;
  const stride = Math.ceil((values.length * widest) / width);
  const jitter = (trial) => (((trial.index * GOLDEN_RATIO) % 1) - 0.5) * 0.4;
  return {
    fraction: (trial) => (columns.get(valueOf(trial)) + jitter(trial)) / values.length,
    ticks: labels
      .map((label, index) => [(index + 0.5) / values.length, label])
      .filter(
        (_, index) => index % stride === Math.floor((Math.min(stride, values.length) - 1) / 2),
      ),
  };
}

/** Returns round numbers from just under `low` to just over `high`, about `wanted` of them. */
function linearTicks(low, high, wanted) {
  const rough = high / Math.max(wanted, 2) - low / Math.max(wanted, 2);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.floor(low / step);
  const length = Math.min(Math.ceil(high / step) - first + 1, 100) || 0;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function logTicks(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Math.log10(high) - Math.log10(low);
  const factors = decades < 1.2 ? [1, 2, 3, 5, 7] : decades < 2.5 ? [1, 2, 5] : [1];
  const values = [];
  for (let power = first; power <= last; power += Math.ceil(decades / 7)) {
    values.push(...factors.map((factor) => factor * 10 ** power));
  }
  return values;
}
