// The pipeline as a graph that flows from left to right.

import { html, svg } from "./dom.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, MARGIN] = [186, 56, 56, 26, 12];
const LONGEST_LABEL = 21;
/** In a wide font a longer label would leave its box, so it is fitted to it. */
const ROOMY_LABEL = 18;

/** Gives each node a place to the right of all its inputs, and as level with them as there is room. */
function layOut(nodes) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const depth = (node) => {
    if (node.depth === undefined) {
      node.depth = 0;
      node.parents = node.inputs.map((id) => byId.get(id)).filter(Boolean);
      node.depth = Math.max(-1, ...node.parents.map(depth)) + 1;
    }
    return node.depth;
  };
  const layers = Map.groupBy(nodes, depth);
  for (const [level, layer] of [...layers].sort(([a], [b]) => a - b)) {
    const wanted = (node) => node.parents.reduce((sum, parent) => sum + (parent.y ?? 0) / node.parents.length, 0);
    let free = MARGIN;
    for (const node of layer.sort((a, b) => wanted(a) - wanted(b))) {
      node.x = MARGIN + level * (WIDTH + GAP_X);
      node.y = Math.max(free, wanted(node));
      free = node.y + HEIGHT + GAP_Y;
    }
  }
}

function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const bend = x2 - GAP_X / 2;
  const path = `M${x1} ${y1}H${x2 - GAP_X}C${bend} ${y1} ${bend} ${y2} ${x2} ${y2}`;
  return svg("path", { class: `edge ${from.tone}`, d: path });
}

function box({ x, y, label, detail, tone, href, mark, isOutside }) {
  const shown = label.length > LONGEST_LABEL ? `${label.slice(0, LONGEST_LABEL - 1)}…` : label;
  const fit = label.length > ROOMY_LABEL && { textLength: WIDTH - 38, lengthAdjust: "spacingAndGlyphs" };
  return svg(
    href ? "a" : "g",
    { class: `node ${tone}`, href, transform: `translate(${x} ${y})`, "aria-label": `${label}: ${detail}` },
    svg("title", {}, label),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: isOutside ? HEIGHT / 2 : 9 }),
    svg("circle", { cx: 19, cy: 21, r: 4.5 }),
    svg("text", { x: 30, y: 25, class: "name", ...fit }, shown),
    svg("text", { x: 30, y: 43 }, detail),
    mark && svg("text", { x: WIDTH - 4, y: HEIGHT + 14, class: "mark" }, mark),
  );
}

/** Each node has an `id`, the ids of its `inputs`, a `label`, a `detail` and a `tone`. */
export function graph(nodes) {
  layOut(nodes);
  const width = Math.max(0, ...nodes.map((node) => node.x)) + WIDTH + MARGIN;
  const height = Math.max(0, ...nodes.map((node) => node.y)) + HEIGHT + 2 * MARGIN;
  const edges = nodes.flatMap((node) => node.parents.map((parent) => edge(parent, node)));
  return html("div", { class: "scroll" }, svg("svg", { class: "graph", width, height }, edges, nodes.map(box)));
}
