// Small components that several views share.

import { h } from "./dom.js";
import { integer, percent, score, spaced, stripAnsi } from "./format.js";

const TONES = new Map(
  Object.entries({
    confirmed: "good",
    finished: "good",
    running: "live",
    tie: "live",
    interrupted: "warn",
    replaced: "warn",
    failed: "bad",
    "found wrong": "bad",
    "failed later": "bad",
  }),
);

export const badge = (text, tone = TONES.get(text)) =>
  text && h("span.badge", { class: tone }, spaced(text));

export const bar = (share) =>
  h("span.bar", { "aria-hidden": "true" }, h("span", { style: `width: ${share * 100}%` }));

export const shareBar = (share) => h("span.share", bar(share), h("span", percent(share)));

export const facts = (list) =>
  h(
    "dl.facts",
    list.map(([label, value, note]) =>
      h("div", h("dt", label), h("dd.value", value), note && h("dd.note", note)),
    ),
  );

export const configList = (pairs) =>
  h(
    "ul.settings",
    pairs.map(([name, value]) => h("li", h("span.muted", `${name}=`), h("b", value))),
  );

export const message = (text) => h("pre.message", { tabindex: 0 }, stripAnsi(text));

export const notice = (text, tone = "warn") => h("p.notice", { class: tone }, text);

export const empty = (title, ...rest) => h("section.card.empty", h("h2", title), rest);

export const toggle = (label, pressed, onclick, disabled = false) =>
  h("button.small", { "aria-pressed": String(pressed), onclick, disabled }, label);

export const pageHeader = (title, ...rest) =>
  h(
    "header.page-header",
    h("span.logo", "aiotune"),
    h("span.muted.clip", title),
    h("span.end", rest),
  );

export const trialHeading = (trial, timed) =>
  h(
    "p.trial-heading",
    h("span.muted", `Trial ${integer(trial.index + 1)}`),
    trial.failure
      ? badge(trial.failure.cause.status, trial.stopped ? null : "bad")
      : h("b", score(trial.cost, timed)),
  );

/** Describes an entry of the sidebar. */
export const navItem = ({ key, current, onclick }, ...children) =>
  h("li", { key }, h("button", { "aria-current": String(current), onclick }, children));
