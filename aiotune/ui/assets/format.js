// Numbers and times as people read them. The units are those of the command line.

const UNITS = [
  ["s", 1],
  ["ms", 1e3],
  ["us", 1e6],
  ["ns", 1e9],
];

export const whole = (number) => Math.round(number).toLocaleString("en-US");

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export const figure = (value) => (value >= 99.95 ? whole(value) : value.toPrecision(3));

export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${whole(share * 100)}%`);

/** A cost. `digits` asks for up to that many, with no trailing zeros, as on an axis. */
export function score(cost, timed, digits) {
  if (!timed || cost <= 0) return trimmed(cost, digits ?? 6);
  const [unit, scale] = UNITS.find(([, scale]) => cost * scale >= 0.9995) ?? UNITS.at(-1);
  return `${digits ? trimmed(cost * scale, digits) : figure(cost * scale)} ${unit}`;
}

function trimmed(value, digits) {
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size >= 1e9 || (size > 0 && size < 1e-4) ? rounded.toExponential() : String(rounded);
}

export function clock(seconds) {
  const total = Math.round(Math.max(seconds, 0));
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(total % 60)}`;
}

/** If `brief`, today's date is left out. */
export function moment(unixSeconds, brief = false) {
  const date = new Date(unixSeconds * 1000);
  const today = brief && date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, {
    dateStyle: today ? undefined : "medium",
    timeStyle: "short",
  });
}

export const words = (name) => name.replaceAll("_", " ");

export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

export const firstLine = (text) => text.split("\n", 1)[0];

/** Compilers colour their output with escape codes. */
export const plain = (text) => text.replace(/\x1b\[[\d;]*[mK]/g, "");
