// Form fields from a JSON Schema, and JSON from the fields. The service checks the values.

import { h } from "./dom.js";

export function parameterFields(schema) {
  return Object.entries(schema.properties ?? {}).map(([name, own]) =>
    field(name, { ...simplified(own, schema), title: name }, schema.required?.includes(name)),
  );
}

export function field(name, schema, required = false) {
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

/** The filled fields within a node, as the text of a JSON object that may have `more` members. */
export function objectJson(node, ...more) {
  const filled = [...node.querySelectorAll("[name]")].filter(({ value }) => value !== "");
  return `{${[...more, ...filled.map((one) => `${JSON.stringify(one.name)}:${valueJson(one)}`)]}}`;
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

/** Follows a reference, and takes "this or null" for "this". */
function simplified(schema, root) {
  const kinds = schema.anyOf?.filter(({ type }) => type !== "null");
  const own = { ...(kinds?.length === 1 && kinds[0]), ...schema };
  return { ...root.$defs?.[own.$ref?.split("/").at(-1)], ...own };
}
