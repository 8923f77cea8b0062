// The chart of one task, with its controls. A trial is picked with the pointer or the keyboard.

import { h, render } from "./dom.js";
import { count, firstLine, plain } from "./format.js";
import { message, settings, toggle, trialHeading } from "./parts.js";
import { costRange, plot } from "./plot.js";

const REACH = 24;
const KEYS = "Left and right arrows step through the trials, up and down through the improvements.";

export class Chart {
  node = document.createElement("div");
  /** The knob along the bottom, or null for the order of the trials. */
  knob = null;
  #canvas = document.createElement("canvas");
  #near = false;
  #log = null;
  #hovered = null;
  #picked = null;
  #task;
  #trials;
  #range;
  #places;
  #painted;
  #width = 0;

  constructor(changed) {
    this.changed = changed;
    const canvas = this.#canvas;
    canvas.tabIndex = 0;
    canvas.setAttribute("role", "application");
    canvas.onpointermove = (event) => this.#hover(this.#nearest(event));
    canvas.onpointerleave = () => this.#hover(null);
    canvas.onclick = (event) => this.#pick(this.#nearest(event));
    canvas.onkeydown = (event) => this.#press(event);
    new ResizeObserver(() => canvas.clientWidth !== this.#width && this.#paint()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#paint();
  }

  reset() {
    this.knob = this.#log = this.#hovered = this.#picked = this.#painted = this.#places = null;
    this.#near = false;
  }

  show(task, trials) {
    const look = [trials.all.length, task.winner, this.knob, this.#near, this.#log];
    const same = trials === this.#trials && JSON.stringify(look) === this.#painted;
    [this.#task, this.#trials, this.#painted] = [task, trials, JSON.stringify(look)];
    if (!same) {
      this.#range = costRange(task, trials, this.#near);
      this.#canvas.setAttribute("aria-label", `${count(trials.all.length, "trial")}. ${KEYS}`);
      queueMicrotask(() => this.#paint()); // By then it is in the page, and has a size.
    }
    return this.node;
  }

  get #isLog() {
    return Boolean(this.#range?.canLog && (this.#log ?? this.#range.wantsLog));
  }

  #paint() {
    if (!this.#trials) return;
    if (!this.#canvas.isConnected) this.#draw();
    this.#width = this.#canvas.clientWidth;
    if (!this.#width) return;
    const [task, trials, range] = [this.#task, this.#trials, this.#range];
    this.#places = plot(this.#canvas, { task, trials, range, log: this.#isLog, knob: this.knob });
    this.#draw();
  }

  #draw() {
    const picked = this.#trials.all[this.#picked];
    const hovered = this.#trials.all[this.#hovered];
    render(
      this.node,
      h("div.toolbar", this.#legend(), this.#controls()),
      h(
        "div.plot",
        this.#canvas,
        this.#places && [picked, hovered].map((trial) => trial && this.#ring(trial)),
        this.#places && hovered && this.#tip(hovered),
      ),
      h("div.picked", { "aria-live": "polite" }, picked && this.#inFull(picked)),
    );
  }

  #legend() {
    const { winner, maximize } = this.#task;
    const ordered = this.knob === null;
    const marks = [
      ["point", "trial"],
      ordered && this.#range && ["best", "best so far"],
      winner?.interval && ["winner", "winner, re-timed"],
      winner?.defaultCost != null && ["default", "default"],
      ordered && this.#trials.resumedAt.length && ["resumed", "resumed"],
    ];
    return h(
      "ul.legend",
      marks.map((mark) => mark && h("li", h("i", { class: mark[0] }), mark[1])).filter(Boolean),
      h("li", maximize ? "higher is better" : "lower is better"),
    );
  }

  #controls() {
    const knobs = [...this.#trials.knobs.keys()];
    const change = (action) => (event) => {
      action(event);
      this.changed();
    };
    const onchange = change(({ target }) => (this.knob = knobs[target.selectedIndex - 1] ?? null));
    const options = ["in order", ...knobs.map((knob) => `by ${knob}`)];
    const chosen = knobs.indexOf(this.knob) + 1;
    return h(
      "div.controls",
      h(
        "select.small",
        { "aria-label": "Arrange the trials", onchange },
        // A new key makes a new option, since one that was chosen by hand ignores `selected`.
        options.map((text, at) =>
          h("option", { key: at === chosen, selected: at === chosen }, text),
        ),
      ),
      toggle(
        "Near the best",
        this.#near,
        change(() => (this.#near = !this.#near)),
        !this.#range,
      ),
      toggle(
        "Log",
        this.#isLog,
        change(() => (this.#log = !this.#isLog)),
        !this.#range?.canLog,
      ),
    );
  }

  #ring({ index }) {
    const { xs, ys } = this.#places;
    return h("span.ring", { style: `left: ${xs[index]}px; top: ${ys[index]}px` });
  }

  #tip(trial) {
    const [x, y] = [this.#places.xs[trial.index], this.#places.ys[trial.index]];
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    const side = x < width / 2 ? `left: ${x + 12}px` : `right: ${width - x + 12}px`;
    const level = y < height / 2 ? `top: ${y + 8}px` : `bottom: ${height - y + 8}px`;
    return h(
      "div.tip",
      { role: "tooltip", style: `${side}; ${level}` },
      trialHeading(trial, this.#task.timed),
      trial.failure && h("p.cause", plain(firstLine(trial.failure.message))),
      settings(trial.config),
    );
  }

  #inFull(trial) {
    return [
      trialHeading(trial, this.#task.timed),
      settings(trial.config),
      trial.metrics && h("p.muted", trial.metrics.map((pair) => pair.join(" ")).join(", ")),
      trial.failure && message(trial.failure.message),
    ];
  }

  #nearest({ offsetX, offsetY }) {
    const { xs = [], ys } = this.#places ?? {};
    let [nearest, least] = [null, REACH ** 2];
    for (let at = 0; at < xs.length; at++) {
      const distance = (xs[at] - offsetX) ** 2 + (ys[at] - offsetY) ** 2;
      if (distance < least) [nearest, least] = [at, distance];
    }
    return nearest;
  }

  #hover(index) {
    if (index === this.#hovered) return;
    this.#hovered = index;
    this.#draw();
  }

  #pick(index) {
    this.#picked = index;
    this.#draw();
  }

  #press(event) {
    const { all, improvements } = this.#trials;
    const [at, last] = [this.#picked, all.length - 1];
    const later = () => improvements.find((index) => index > (at ?? -1)) ?? at;
    const earlier = () => improvements.findLast((index) => index < (at ?? Infinity)) ?? at;
    const move = {
      ArrowRight: () => Math.min((at ?? -1) + 1, last),
      ArrowLeft: () => Math.max((at ?? all.length) - 1, 0),
      ArrowDown: this.#task.maximize ? earlier : later,
      ArrowUp: this.#task.maximize ? later : earlier,
      Home: () => 0,
      End: () => last,
      Escape: () => null,
    }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.#pick(move());
  }
}
