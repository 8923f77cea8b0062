// The chart of one task, with its controls. A trial is picked with the pointer or the keyboard.

import { configList, message, toggle, trialHeading } from "./components.js";
import { h, render } from "./dom.js";
import { count, firstLine, score, stripAnsi } from "./format.js";
import { costRange, plot } from "./plot.js";

const PICK_RADIUS = 24; // How near, in pixels, the pointer must be to pick a trial.
const KEYBOARD_HELP =
  "Left and right arrows step through the trials, up and down through the improvements.";

const metricText = ([name, value]) => `${name} ${score(Number(value), false, 4)}`;

export class Chart {
  node = document.createElement("div");
  /** The knob on the x axis, or null to show the trials in order. */
  knob = null;
  #canvas = document.createElement("canvas");
  #near = false;
  #log = null;
  #hovered = null;
  #picked = null;
  #task;
  #trials;
  #range;
  #points;
  #paintedInputs;
  #width = 0;

  constructor(onChange) {
    this.onChange = onChange;
    const canvas = this.#canvas;
    canvas.tabIndex = 0;
    canvas.setAttribute("role", "application");
    canvas.onpointermove = (event) => this.#hover(this.#nearest(event));
    canvas.onpointerleave = () => this.#hover(null);
    canvas.onclick = (event) => this.#pick(this.#nearest(event));
    canvas.onkeydown = (event) => this.#onKeyDown(event);
    new ResizeObserver(() => canvas.clientWidth !== this.#width && this.#paint()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#paint();
  }

  reset() {
    this.knob =
      this.#log =
      this.#hovered =
      this.#picked =
      this.#paintedInputs =
      this.#points =
        null;
    this.#near = false;
  }

  show(task, trials) {
    const inputs = [trials.all.length, task.winner, this.knob, this.#near, this.#log];
    const same = trials === this.#trials && JSON.stringify(inputs) === this.#paintedInputs;
    [this.#task, this.#trials, this.#paintedInputs] = [task, trials, JSON.stringify(inputs)];
    if (!same) {
      this.#range = costRange(task, trials, this.#near);
      this.#canvas.setAttribute(
        "aria-label",
        `${count(trials.all.length, "trial")}. ${KEYBOARD_HELP}`,
      );
      queueMicrotask(() => this.#paint()); // By then the canvas is in the page, and has a size.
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
    this.#points = plot(this.#canvas, { task, trials, range, log: this.#isLog, knob: this.knob });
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
        this.#points && [picked, hovered].map((trial) => trial && this.#ring(trial)),
        this.#points && hovered && this.#tip(hovered),
      ),
      h("div.picked", { "aria-live": "polite" }, picked && this.#details(picked)),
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
      this.onChange();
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
        options.map((text, index) =>
          h("option", { key: index === chosen, selected: index === chosen }, text),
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
    const { xs, ys } = this.#points;
    return h("span.ring", { style: `left: ${xs[index]}px; top: ${ys[index]}px` });
  }

  #tip(trial) {
    const [x, y] = [this.#points.xs[trial.index], this.#points.ys[trial.index]];
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    const side = x < width / 2 ? `left: ${x + 12}px` : `right: ${width - x + 12}px`;
    const level = y < height / 2 ? `top: ${y + 8}px` : `bottom: ${height - y + 8}px`;
    return h(
      "div.tip",
      { role: "tooltip", style: `${side}; ${level}` },
      trialHeading(trial, this.#task.timed),
      trial.failure && h("p.cause", stripAnsi(firstLine(trial.failure.message))),
      configList(trial.config),
    );
  }

  #details(trial) {
    return [
      trialHeading(trial, this.#task.timed),
      configList(trial.config),
      trial.metrics && h("p.muted", trial.metrics.map(metricText).join(", ")),
      trial.failure && message(trial.failure.message),
    ];
  }

  #nearest({ offsetX, offsetY }) {
    const { xs = [], ys } = this.#points ?? {};
    let [nearest, least] = [null, PICK_RADIUS ** 2];
    for (let index = 0; index < xs.length; index++) {
      const distance = (xs[index] - offsetX) ** 2 + (ys[index] - offsetY) ** 2;
      if (distance < least) [nearest, least] = [index, distance];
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

  #onKeyDown(event) {
    const { all, improvements } = this.#trials;
    const [picked, last] = [this.#picked, all.length - 1];
    const later = () => improvements.find((index) => index > (picked ?? -1)) ?? picked;
    const earlier = () => improvements.findLast((index) => index < (picked ?? Infinity)) ?? picked;
    const move = {
      ArrowRight: () => Math.min((picked ?? -1) + 1, last),
      ArrowLeft: () => Math.max((picked ?? all.length) - 1, 0),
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
