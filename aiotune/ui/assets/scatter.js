// The frame of a plot of one quantity against another: its grid, ticks and titles.

import { h } from "./dom.js";

const [WIDTH, HEIGHT] = [760, 290];
export const BOX = { left: 72, right: 744, top: 30, bottom: 242 };

/** Each axis has a `title`, and `ticks` as [pixel, label]. `marks` are drawn within `BOX`. */
export function scatter(label, x, y, marks) {
  const { left, right, bottom } = BOX;
  const text = (x, y, anchor, words) => h("text", { x, y, "text-anchor": anchor }, words);
  const svg = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
    text(0, 14, "start", y.title),
    y.ticks.map(([at, words]) => [
      h("path.grid", { d: `M${left} ${at}H${right}` }),
      text(left - 10, at + 4, "end", words),
    ]),
    x.ticks.map(([at, words]) => text(at, bottom + 18, "middle", words)),
    text((left + right) / 2, HEIGHT - 8, "middle", x.title),
    marks,
  );
  return h("div.sideways.scatter", { tabindex: 0 }, svg);
}
