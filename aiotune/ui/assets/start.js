// The dialog that starts a run.

import { explain, get, post } from "./api.js";
import { h, render } from "./dom.js";
import { dotted, whole } from "./format.js";
import { notice } from "./parts.js";
import { field, objectJson, parameterFields } from "./schema.js";

export class StartDialog {
  node = document.createElement("dialog");
  #offers = [];
  #limits;
  #chosen;
  #error = null;
  #sending = false;

  /** `started` is given the new run. */
  constructor(started) {
    this.started = started;
    this.node.setAttribute("aria-label", "New run");
  }

  async open() {
    [this.#offers, this.#limits] = await Promise.all([get("tasks"), get("limits")]);
    const ready = this.#offers.filter((offer) => !offer.parameters);
    this.#chosen ??= new Set(
      (ready.length ? ready : this.#offers.slice(0, 1)).map(({ name }) => name),
    );
    this.#error = null;
    this.#draw();
    this.node.showModal();
  }

  get #picked() {
    return this.#offers.filter(({ name }) => this.#chosen.has(name));
  }

  #draw() {
    const all = this.#picked.length === this.#offers.length;
    const chooseAll = () => {
      this.#chosen = new Set(all ? [] : this.#offers.map(({ name }) => name));
      this.#draw();
    };
    const chooser = h("button.small", { type: "button", onclick: chooseAll }, all ? "None" : "All");
    render(
      this.node,
      h(
        "form",
        { onsubmit: (event) => this.#submit(event) },
        h("div.heading", h("h2", "New run"), h("span.end", this.#offers.length > 2 && chooser)),
        h(
          "ul.offers",
          this.#offers.map((offer) => this.#offer(offer)),
        ),
        h("div.fields.budget", this.#budget()),
        h("p.muted", "An empty field takes the service's default."),
        h(
          "div",
          { role: "alert", hidden: !this.#error },
          this.#error && notice(this.#error, "bad"),
        ),
        h(
          "div.end",
          h("button.plain", { type: "button", onclick: () => this.node.close() }, "Close"),
          h("button.primary", { disabled: this.#sending || !this.#picked.length }, "Start"),
        ),
      ),
    );
    // Once a box has been clicked, its attribute no longer sets it.
    for (const box of this.node.querySelectorAll(".choice input")) {
      box.checked = this.#chosen.has(box.value);
    }
  }

  #offer({ name, kind, workload, parameters }) {
    const onchange = ({ target }) => {
      this.#chosen[target.checked ? "add" : "delete"](name);
      this.#draw();
    };
    const shape = Object.entries(workload ?? {}).map(
      ([key, one]) => `${key}=${JSON.stringify(one)}`,
    );
    return h(
      "li",
      { key: name },
      h(
        "label.choice",
        h("input", { type: "checkbox", value: name, onchange }),
        h("b.clip", { title: name }, name),
        h("span.muted.clip", dotted(!parameters && kind, shape.join(", "))),
      ),
      parameters && this.#chosen.has(name) && h("div.fields", parameterFields(parameters)),
    );
  }

  #budget() {
    const { trials, seconds, strategies } = this.#limits;
    const most = (limit) => ({ maximum: limit, hint: `up to ${whole(limit)}` });
    return [
      field("trials", { title: "Trials", type: "integer", minimum: 0, ...most(trials) }),
      field("seconds", { title: "Seconds", type: "number", minimum: 0, ...most(seconds) }),
      field("strategy", { title: "Strategy", enum: strategies }),
      field("early_stopping", { title: "Early stopping", type: "integer", minimum: 1 }),
      field("seed", { title: "Seed", type: "integer", minimum: 0 }),
    ];
  }

  async #submit(event) {
    event.preventDefault();
    const rows = this.node.querySelectorAll(".offers > li");
    const tasks = this.#picked.map((offer) => {
      const name = JSON.stringify(offer.name);
      const row = rows[this.#offers.indexOf(offer)];
      return offer.parameters ? `{"name":${name},"parameters":${objectJson(row)}}` : name;
    });
    const body = objectJson(this.node.querySelector(".budget"), `"tasks":[${tasks}]`);
    [this.#sending, this.#error] = [true, null];
    this.#draw();
    try {
      this.started(await post("runs", body));
      this.node.close();
    } catch (error) {
      this.#error = explain(error);
    }
    this.#sending = false;
    this.#draw();
  }
}
