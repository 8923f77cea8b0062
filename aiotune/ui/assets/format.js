// Formats numbers, times and text for display. The units are those of the command line.

const UNITS = [
  ["s", 1],
  ["ms", 1e3],
  ["us", 1e6],
  ["ns", 1e9],
];

export const integer = (number) => Math.round(number).toLocaleString("en-US");

export const count = (number, noun) => `${integer(number)} ${noun}${number === 1 ? "" : "s"}`;

export const figure = (value) => (value >= 99.95 ? integer(value) : value.toPrecision(3));

export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${integer(share * 100)}%`);

/** Formats a cost. With `digits`, it has up to that many and no trailing zeros, as on an axis. */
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
  const twoDigits = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${twoDigits(minutes)}` : minutes}:${twoDigits(total % 60)}`;
}

/** If `brief`, today's date is left out. */
export function dateTime(unixSeconds, brief = false) {
  const date = new Date(unixSeconds * 1000);
  const today = brief && date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, {
    dateStyle: today ? undefined : "medium",
    timeStyle: "short",
  });
}

export const spaced = (name) => name.replaceAll("_", " ");

export const joinWithDots = (...parts) => parts.filter(Boolean).join(" · ");

export const firstLine = (text) => text.split("\n", 1)[0];

/** Removes the escape codes with which compilers colour their output. */
export const stripAnsi = (text) => text.replace(/\x1b\[[\d;]*[mK]/g, "");
