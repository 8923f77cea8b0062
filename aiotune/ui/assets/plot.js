// Paints a task's trials on a canvas, and says where each one went.

import { costAxis, knobAxis, orderAxis } from "./axes.js";

const FAILURE_LANE = 30;
const NEAR_SHARE = 0.25;
const LOG_FROM = 10;
const ROUND_UP_TO = 4000;

/** The span of costs to show, and whether a logarithmic axis can or should show it. */
export function costRange(task, trials, near) {
  const costs = Float64Array.from(
    trials.all.filter((one) => !one.failure),
    (one) => one.cost,
  ).sort();
  if (!costs.length) return null;
  const some = Math.max(Math.ceil(costs.length * NEAR_SHARE), 5);
  const shown = !near ? costs : task.maximize ? costs.subarray(-some) : costs.subarray(0, some);
  const { cost, interval, defaultCost } = task.winner ?? {};
  const marks = [shown[0], shown.at(-1), cost, ...(interval ?? []), near ? null : defaultCost];
  const known = marks.filter((mark) => mark != null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  return { low, high, canLog: low > 0, wantsLog: low > 0 && high >= LOG_FROM * low };
}

/** Returns the `xs` and `ys` of the trials, in CSS pixels. */
export function plot(canvas, { task, trials, range, log, knob }) {
  const pen = prepare(canvas);
  const y = range && costAxis(range.low, range.high, { log, timed: task.timed });
  const failed = trials.all.some((trial) => trial.failure);
  const labels = ["failed", ...(y?.ticks ?? []).map(([, label]) => label)];
  const left = Math.max(...labels.map((label) => pen.measureText(label).width)) + 12;
  const lane = canvas.clientHeight - 26 - FAILURE_LANE / 2;
  const bottom = canvas.clientHeight - 26 - (failed ? FAILURE_LANE : 0);
  const box = { left, right: canvas.clientWidth - 8, top: 8, bottom };
  const room = box.right - left;
  const x = knob === null ? orderAxis(trials.all.length, room) : knobAxis(knob, trials.all, room);
  const across = (share) => left + share * room;
  // What is out of range is held at the edge, so that it is seen to exist.
  const up = (share) => bottom - Math.min(Math.max(share, 0), 1) * (bottom - box.top);
  const height = (cost) => up(y.share(cost));
  const xs = Float32Array.from(trials.all, (trial) => across(x.share(trial)));
  const ys = Float32Array.from(trials.all, (trial) => (trial.failure ? lane : height(trial.cost)));

  for (const [share, label] of y?.ticks ?? []) {
    line(pen, "--grid", [left, up(share)], [box.right, up(share)]);
    write(pen, label, left - 8, up(share), "right");
  }
  for (const [share, label] of x.ticks) {
    const last = canvas.clientWidth - pen.measureText(label).width / 2;
    write(pen, label, Math.min(across(share), last), canvas.clientHeight - 10, "center");
  }
  if (failed) {
    use(pen, "--bad-wash").fillRect(left, lane - 10, room, 20);
    write(pen, "failed", left - 8, lane, "right");
  }
  if (knob === null)
    markResumes(
      pen,
      box,
      trials.resumedAt.map((at) => across(x.place(at - 0.5))),
    );
  dots(pen, "--point", xs, ys, (at) => !trials.all[at].failure);
  dots(pen, "--bad", xs, ys, (at) => trials.all[at].failure);
  if (y && task.winner) markWinner(pen, box, task.winner, height, range);
  if (knob === null)
    bestSoFar(
      pen,
      box,
      trials.improvements.map((at) => [xs[at], ys[at]]),
    );
  return { xs, ys };
}

function prepare(canvas) {
  const ratio = window.devicePixelRatio;
  canvas.width = canvas.clientWidth * ratio;
  canvas.height = canvas.clientHeight * ratio;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = `12px ${getComputedStyle(canvas).fontFamily}`;
  pen.textBaseline = "middle";
  pen.lineJoin = "round";
  return pen;
}

function use(pen, colour) {
  pen.fillStyle = pen.strokeStyle = getComputedStyle(pen.canvas).getPropertyValue(colour);
  return pen;
}

function write(pen, text, x, y, align) {
  pen.textAlign = align;
  use(pen, "--muted").fillText(text, x, y);
}

function line(pen, colour, from, to, dashes = []) {
  const crisp = (point) => point.map((at) => Math.round(at) + 0.5);
  use(pen, colour).setLineDash(dashes);
  pen.beginPath();
  pen.moveTo(...crisp(from));
  pen.lineTo(...crisp(to));
  pen.stroke();
  pen.setLineDash([]);
}

function dots(pen, colour, xs, ys, chosen) {
  const crowded = xs.length > ROUND_UP_TO;
  const radius = crowded ? 1 : xs.length > 600 ? 2.2 : 3.2;
  use(pen, colour).globalAlpha = crowded ? 0.35 : 0.7;
  for (let at = 0; at < xs.length; at++) {
    if (!chosen(at)) continue;
    if (crowded) {
      pen.fillRect(Math.round(xs[at]) - 1, Math.round(ys[at]) - 1, 2, 2);
    } else {
      pen.beginPath();
      pen.arc(xs[at], ys[at], radius, 0, 2 * Math.PI);
      pen.fill();
    }
  }
  pen.globalAlpha = 1;
}

function markResumes(pen, box, places) {
  for (const x of new Set(places.map(Math.round))) {
    line(pen, "--edge", [x, box.top], [x, box.bottom], [2, 3]);
  }
}

function markWinner(pen, box, { cost, interval, defaultCost }, height, range) {
  const rule = (colour, level, dashes) =>
    line(pen, colour, [box.left, height(level)], [box.right, height(level)], dashes);
  if (defaultCost !== null && range.low <= defaultCost && defaultCost <= range.high) {
    rule("--muted", defaultCost, [5, 4]);
  }
  if (interval) {
    const [from, to] = interval.map(height);
    use(pen, "--good-wash").fillRect(box.left, to, box.right - box.left, from - to);
    rule("--good", cost);
  }
}

function bestSoFar(pen, box, corners) {
  if (!corners.length) return;
  use(pen, "--accent").lineWidth = 2;
  pen.beginPath();
  corners.forEach(([x, y], at) => {
    pen.lineTo(x, y);
    pen.lineTo(corners[at + 1]?.[0] ?? box.right, y);
  });
  pen.stroke();
}
