// The dialog that starts a run.

import { errorMessage, get, isUnanswered, post } from "./api.js";
import { notice } from "./components.js";
import { h, render } from "./dom.js";
import { count, integer, joinWithDots } from "./format.js";

export class StartDialog {
  node = document.createElement("dialog");
  #tasks = [];
  #limits;
  #chosen;
  #error = null;
  #unanswered = false;
  #sending = false;

  /** `started` is given the new run. */
  constructor(started) {
    this.started = started;
    this.node.setAttribute("aria-label", "New run");
  }

  async open() {
    [this.#tasks, this.#limits] = await Promise.all([get("tasks"), get("limits")]);
    const ready = this.#tasks.filter((task) => !task.parameters);
    this.#chosen ??= new Set(
      (ready.length ? ready : this.#tasks.slice(0, 1)).map(({ name }) => name),
    );
    this.#error = null;
    this.#draw();
    this.node.showModal();
  }

  /** Drops an error that said only that the service was away. */
  reconnected() {
    if (!this.#unanswered) return;
    [this.#error, this.#unanswered] = [null, false];
    this.#draw();
  }

  get #picked() {
    return this.#tasks.filter(({ name }) => this.#chosen.has(name));
  }

  #draw() {
    const all = this.#picked.length === this.#tasks.length;
    const chooseAll = () => {
      this.#chosen = new Set(all ? [] : this.#tasks.map(({ name }) => name));
      this.#draw();
    };
    const chooser = h("button.small", { type: "button", onclick: chooseAll }, all ? "None" : "All");
    render(
      this.node,
      h(
        "form",
        { onsubmit: (event) => this.#submit(event) },
        h("div.heading", h("h2", "New run"), h("span.end", this.#tasks.length > 2 && chooser)),
        h(
          "ul.task-choices",
          this.#tasks.map((task) => this.#taskChoice(task)),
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

  #taskChoice({ name, kind, workload, workloads, parameters }) {
    const onchange = ({ target }) => {
      this.#chosen[target.checked ? "add" : "delete"](name);
      this.#draw();
    };
    const shape = Object.entries(workload ?? {}).map(
      ([key, value]) => `${key}=${JSON.stringify(value)}`,
    );
    const size = workloads ? count(workloads.length, "workload") : shape.join(", ");
    return h(
      "li",
      { key: name },
      h(
        "label.choice",
        h("input", { type: "checkbox", value: name, onchange }),
        h("b.clip", { title: name }, name),
        h("span.muted.clip", joinWithDots(!parameters && kind, size)),
      ),
      parameters && this.#chosen.has(name) && h("div.fields", parameterFields(parameters)),
    );
  }

  #budget() {
    const { trials, seconds, strategies } = this.#limits;
    const upTo = (limit) => ({ maximum: limit, hint: `up to ${integer(limit)}` });
    return [
      field("trials", { title: "Trials", type: "integer", minimum: 0, ...upTo(trials) }),
      field("seconds", { title: "Seconds", type: "number", minimum: 0, ...upTo(seconds) }),
      field("strategy", { title: "Strategy", enum: strategies }),
      field("early_stopping", { title: "Early stopping", type: "integer", minimum: 1 }),
      field("seed", { title: "Seed", type: "integer", minimum: 0 }),
    ];
  }

  async #submit(event) {
    event.preventDefault();
    const rows = this.node.querySelectorAll(".task-choices > li");
    const tasks = this.#picked.map((task) => {
      const name = JSON.stringify(task.name);
      const row = rows[this.#tasks.indexOf(task)];
      return task.parameters ? `{"name":${name},"parameters":${objectJson(row)}}` : name;
    });
    const body = objectJson(this.node.querySelector(".budget"), `"tasks":[${tasks}]`);
    [this.#sending, this.#error] = [true, null];
    this.#draw();
    try {
      this.started(await post("runs", body));
      this.node.close();
    } catch (error) {
      [this.#error, this.#unanswered] = [errorMessage(error), isUnanswered(error)];
    }
    this.#sending = false;
    this.#draw();
  }
}

// Form fields are made from a JSON Schema, and JSON from the fields. The service checks the values.

function parameterFields(schema) {
  return Object.entries(schema.properties ?? {}).map(([name, property]) =>
    field(
      name,
      { ...resolveSchema(property, schema), title: name },
      schema.required?.includes(name),
    ),
  );
}

function field(name, schema, required = false) {
  const { type, title, description, hint, minimum: min, maximum: max } = schema;
  const choices = type === "boolean" ? [true, false] : schema.enum;
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const option = (value) =>
    h("option", { value: JSON.stringify(value), selected: value === schema.default }, shown(value));
  const numeric = type === "integer" || type === "number";
  const props = { name, required, "data-kind": choices ? "json" : type };
  const typed = {
    value: schema.default == null ? null : shown(schema.default),
    placeholder: hint ?? (numeric || type === "string" ? null : "JSON"),
    ...(numeric && { type: "number", min, max, step: type === "number" ? "any" : 1 }),
  };
  const unset = !required && schema.default == null && h("option", { value: "" }, "default");
  return h(
    "label.field",
    { key: name, title: description },
    h("span.muted.clip", title),
    choices ? h("select", props, unset, choices.map(option)) : h("input", { ...props, ...typed }),
  );
}

/** Returns the filled fields within a node as the text of a JSON object, after `more` members. */
function objectJson(node, ...more) {
  const filled = [...node.querySelectorAll("[name]")].filter(({ value }) => value !== "");
  const members = filled.map((input) => `${JSON.stringify(input.name)}:${valueJson(input)}`);
  return `{${[...more, ...members]}}`;
}

/** Typed digits are sent as they are, since JavaScript would round a large integer. */
function valueJson({ value, type, dataset }) {
  if (type === "number" && !/^-?[1-9]\d*$/.test(value)) return String(Number(value));
  try {
    if (dataset.kind === "string") return JSON.stringify(value);
    JSON.parse(value);
    return value;
  } catch {
    return JSON.stringify(value);
  }
}

/** Resolves a `$ref`, and treats "T or null" as T. */
function resolveSchema(schema, root) {
  const variants = schema.anyOf?.filter(({ type }) => type !== "null");
  const property = { ...(variants?.length === 1 && variants[0]), ...schema };
  return { ...root.$defs?.[property.$ref?.split("/").at(-1)], ...property };
}
