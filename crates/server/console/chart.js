// Lines over time or numbers, and bars over labels.

import { clock, compact, html, svg } from "./dom.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [200, 48, 12, 10, 26];
const MOST_SERIES = 4;

/** Round values that span zero and the data. */
function ticks(values) {
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const high = values.reduce((a, b) => Math.max(a, b), 0);
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step);
  const steps = Math.max(Math.ceil(high / step) - first, 1);
  return Array.from({ length: steps + 1 }, (_, index) => (first + index) * step);
}

export function timeLabel(time, span) {
  const [date, hour] = clock(time).split(" ");
  return span > 3 * 86_400_000 ? date : span > 600_000 ? hour.slice(0, 5) : hour;
}

function lines(xs, series, y, width) {
  const order = xs.map((_, index) => index).sort((a, b) => xs[a] - xs[b]);
  const [first, span] = [Number(xs[order[0]]), xs[order.at(-1)] - xs[order[0]]];
  const x = (value) => LEFT + ((value - first) / (span || 1)) * (width - LEFT - RIGHT);
  const paths = series.map(({ values }, number) => {
    const points = order.filter((index) => Number.isFinite(values[index])).map((index) => `${x(xs[index])} ${y(values[index])}`);
    return svg("path", { class: `line series${number}`, d: `M${points.join("L")}h0` });
  });
  const labels = Object.entries({ start: 0, middle: 0.5, end: 1 }).map(([anchor, share]) => {
    const value = first + share * span;
    const text = xs[0] instanceof Date ? timeLabel(value, span) : compact(value);
    return svg("text", { x: x(value), y: HEIGHT - 6, "text-anchor": anchor }, text);
  });
  return [paths, labels];
}

function bars(xs, series, y, width) {
  const slot = (width - LEFT - RIGHT) / xs.length;
  const thickness = Math.min((slot * 0.8) / series.length, 48);
  const every = Math.ceil(70 / slot);
  return xs.map((label, index) => {
    const middle = LEFT + slot * (index + 0.5);
    const shapes = series.map(({ name, values }, number) => {
      const [top, bottom] = [y(values[index] || 0), y(0)].sort((a, b) => a - b);
      const x = middle + (number - series.length / 2) * thickness;
      const title = svg("title", {}, `${label}, ${name}: ${values[index]}`);
      return svg("rect", { class: `series${number}`, x, y: top, width: thickness, height: bottom - top }, title);
    });
    const text = label.slice(0, (slot * every) / 7);
    return [shapes, index % every === 0 && svg("text", { x: middle, y: HEIGHT - 6, "text-anchor": "middle" }, text)];
  });
}

/** `xs` are dates, numbers or texts. Each of `series` has a `name` and `values`. */
export function chart(xs, allSeries, width = 560) {
  const series = allSeries.slice(0, MOST_SERIES);
  const marks = ticks(series.flatMap(({ values }) => values).filter(Number.isFinite));
  const [low, high] = [Math.min(...marks), Math.max(...marks)];
  const y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const rules = marks.map((mark) => [
    svg("path", { class: "rule", d: `M${LEFT} ${y(mark)}H${width - RIGHT}` }),
    svg("text", { x: LEFT - 8, y: y(mark) + 4, "text-anchor": "end" }, compact(mark)),
  ]);
  const shapes = (typeof xs[0] === "string" ? bars : lines)(xs, series, y, width);
  const label = series.map(({ name }) => name).join(", ");
  return html(
    "figure",
    { class: "chart" },
    svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": label }, rules, shapes),
    html("figcaption", {}, series.map(({ name }, number) => html("span", { class: `series${number}` }, name))),
  );
}
