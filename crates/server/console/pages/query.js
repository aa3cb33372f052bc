// The SQL editor.

import { loadTables, mayRead, query, quoteTable } from "../api.js";
import { chart } from "../chart.js";
import { card, counted, grid, html, isNumber, messageOf, note, update } from "../dom.js";

const SHOWN_ROWS = 1000;
const MOST_BARS = 60;

export async function queryPage(container, project, given) {
  const tables = (await loadTables()).filter(({ name }) => mayRead(project, name));
  const example = mayRead(project, "system.tables") ? "select name, state, rows from system.tables" : "";
  const editor = html("textarea", { rows: 7, spellcheck: "false", "aria-label": "SQL" });
  editor.value = given ?? sessionStorage.getItem("query") ?? example;
  const [status, result] = [html("span", { class: "muted", role: "status" }), html("div", { class: "page result" })];
  const button = html("button", { class: "primary", click: run }, "Run");

  async function run() {
    if (button.disabled) return;
    sessionStorage.setItem("query", editor.value);
    [button.disabled, status.textContent] = [true, "Running…"];
    const start = performance.now();
    try {
      const { snapshot, columns, rows } = await query(editor.value);
      const cut = rows.length > SHOWN_ROWS ? `; the first ${SHOWN_ROWS} are shown` : "";
      status.textContent = `${counted(rows.length, "row")} of snapshot ${snapshot} in ${Math.round(performance.now() - start)} ms${cut}`;
      const shown = rows.slice(0, SHOWN_ROWS);
      update(result, chartOf(columns, shown), card("Rows", grid(columns.map(({ name }) => name), shown)));
    } catch (error) {
      status.textContent = "";
      update(result, html("p", { class: "callout bad reason", role: "alert" }, messageOf(error)));
    }
    button.disabled = false;
  }

  editor.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run();
  });
  const open = (name) => {
    editor.value = `select * from ${quoteTable(name)} limit 100`;
    run();
  };
  const list = tables.map(({ name }) => html("button", { class: "link", click: () => open(name) }, name));
  const controls = html("div", { class: "row" }, button, note("Ctrl+Enter"), status);
  const work = html("div", { class: "page" }, card("Query", editor, controls), result);
  container.replaceChildren(html("div", { class: "workbench" }, work, card("Tables", list)));
  editor.focus();
}

/** The first column against those other ones that are numbers. */
function chartOf(columns, allRows) {
  const rows = allRows.filter(([x]) => x !== null);
  const series = columns
    .map(({ name }, index) => ({ name, values: rows.map((row) => row[index]) }))
    .filter(({ values }, index) => index > 0 && values.some(isNumber))
    .map(({ name, values }) => ({ name, values: values.map((value) => Number(value ?? NaN)) }));
  if (rows.length < 2 || !series.length) return null;
  const isTime = /^(date|timestamp|timestamptz)$/.test(columns[0].type);
  const instant = (text) => new Date(text.includes("T") ? text : `${text}T00:00`);
  const xs = rows.map(([x]) => (isTime ? instant(x) : isNumber(x) ? Number(x) : String(x)));
  if (typeof xs[0] === "string" && xs.length > MOST_BARS) return null;
  return card(`By ${columns[0].name}`, chart(xs, series, 940));
}
