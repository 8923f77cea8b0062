// The scale of a small SVG chart.

/** An axis from 0 to at least `most`, with round ticks. */
export function roundAxis(most, start, end) {
  const rough = (most > 0 ? most : 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const steps = Math.min(Math.ceil((rough * 5) / step), 10);
  const ticks = Array.from({ length: steps + 1 }, (_, index) => index * step);
  return { ticks, at: (value) => start + ((end - start) * value) / ticks.at(-1) };
}
