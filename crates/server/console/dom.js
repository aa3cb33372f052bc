// Building the page. Data only ever becomes text nodes and attribute values, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Replacing an element between a press and its release would swallow the click.
const isPressed = (container) => container.matches(":active");

/** Swaps in new content unless it is the same, and keeps the keyboard's and the scrollbars' place. */
export function update(container, ...children) {
  const fresh = html("div", {}, children);
  if (fresh.innerHTML === container.innerHTML || isPressed(container)) return;
  const all = (selector) => [...container.querySelectorAll(selector)];
  const focused = all("a, button").indexOf(document.activeElement);
  const scrolled = all(".scroll").map((box) => box.scrollLeft);
  container.replaceChildren(...fresh.childNodes);
  all("a, button")[focused]?.focus({ preventScroll: true });
  all(".scroll").forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
}

export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

export const route = (...parts) => "#/" + parts.map(encodeURIComponent).join("/");
export const tableLink = (name) => html("a", { href: route("table", name) }, name);
export const note = (text) => html("p", { class: "muted" }, text);
export const code = (text) => html("code", {}, text);

export const card = (title, ...children) =>
  html("section", { class: "card" }, html("h2", {}, title), children);

export const tiles = (figures) =>
  html(
    "dl",
    { class: "tiles" },
    Object.entries(figures).map(([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value))),
  );

const TONES = {
  good: ["current", "running", "finished", "passed", "done", "ok"],
  bad: ["held", "failed", "failing", "stopped", "bad"],
};

export const tone = (state) => Object.keys(TONES).find((key) => TONES[key].includes(state)) ?? "warn";
export const badge = (state, shade = tone(state)) => html("span", { class: `badge ${shade}` }, state);

/** A number as the server wrote it, since a JavaScript number may lose digits. */
export class Exact {
  constructor(text) {
    this.text = text;
  }
  valueOf() {
    return Number(this.text);
  }
  toString() {
    return this.text;
  }
  toJSON() {
    return JSON.rawJSON?.(this.text) ?? this.valueOf();
  }
}

export const isNumber = (value) => value instanceof Exact || typeof value === "number";

function cell(value) {
  if (value === null) return html("span", { class: "muted" }, "NULL");
  if (value instanceof Node || value === undefined) return value;
  if (typeof value === "number") return count(value);
  return typeof value === "object" && !isNumber(value) ? JSON.stringify(value) : String(value);
}

/** @param {(index: number) => string | false | null} rowClass */
export function grid(headers, rows, rowClass = () => null) {
  const align = headers.map((_, column) => (rows.some((row) => isNumber(row[column])) ? "number" : null));
  const line = (tag, values, attributes = {}) =>
    html("tr", attributes, values.map((value, column) => html(tag, { class: align[column] }, cell(value))));
  const body = rows.map((row, index) => line("td", row, { class: rowClass(index) }));
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, line("th", headers)), html("tbody", {}, body)));
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const clock = (time) => new Date(time).toLocaleString("sv");

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log10(Math.max(number, 1)) / 3), 4);
  return `${Number((number / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** The first line of why a table is in its state, without the sample row that its page shows. */
export const cause = (detail) => detail?.split(/\n|, such as \{/)[0];

export function duration(seconds) {
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${seconds < 10 ? Number(Number(seconds).toPrecision(2)) : Math.round(seconds / size)} ${unit}`;
}

export function ago(time) {
  if (!time) return "never";
  const seconds = Math.round((Date.now() - Date.parse(time)) / 1000);
  return seconds < 3 ? "just now" : `${duration(seconds)} ago`;
}
