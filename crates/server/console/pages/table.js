// One table: why it is held, its checks, its columns and their lineage, and its history.

import { get, loadTables, mayRead, parseExact, query, quoteTable, system } from "../api.js";
import { chart, timeLabel } from "../chart.js";
import { ago, badge, card, cause, clock, code, count, counted, grid, html, messageOf, note, route, tableLink, tiles, tone, update } from "../dom.js";
import { inputsOf, pathsToSources, readersOf } from "../lineage.js";

const HISTORY_ROWS = 10;
const VOLUME_BARS = 30;

export async function tablePage(container, project, name, column) {
  const [state, columns, past, sample] = [0, 1, 2, 3].map(() => html("div", { class: "page" }));
  container.replaceChildren(state, columns, past, sample);
  const select = `select * from ${quoteTable(name)} limit`;
  const [lineage, history, first] = await Promise.all([
    system(project, "lineage"),
    mayRead(project, name) ? get("v1", "console", "history", name) : [],
    // A model that has never been built has a state to show, but no rows.
    query(`${select} 10`).catch(() => null),
  ]);
  if (first) {
    update(columns, columnsCard(name, first.columns, lineage, column));
    const more = html("p", {}, html("a", { href: route("query", `${select} 100`) }, "Open in the SQL editor"));
    update(sample, card("First rows", grid(first.columns.map(({ name }) => name), first.rows), more));
  }
  if (history.length) update(past, plots(history), historyCard(name, history));

  const refresh = async () => {
    const [tables, checks] = await Promise.all([
      loadTables(),
      system(project, "checks", "where table_name = $1", name),
    ]);
    const table = tables.find((table) => table.name === name);
    if (!table) throw new Error(`There is no table ${name}.`);
    const heldInputs = tables.filter((input) => inputsOf(lineage, name).includes(input.name) && tone(input.state) === "bad");
    update(state, heading(table, lineage), advice(table, checks, heldInputs), checks.length > 0 && checksCard(name, checks));
  };
  await refresh();
  columns.querySelector(".chosen")?.scrollIntoView({ block: "center" });
  return refresh;
}

const separated = (items, separator) => items.flatMap((item, index) => (index ? [separator, item] : [item]));

function heading(table, lineage) {
  // Lineage names a source or a sink as `source:name` or `sink:name`, and neither has a page.
  const link = (name) => (/^(source|sink):/.test(name) ? name.replace(":", " ") : tableLink(name));
  const links = (names) => (names.length ? html("small", {}, separated(names.map(link), ", ")) : "–");
  return [
    html("div", {}, html("h1", { class: "row" }, table.name, badge(table.state)), table.description && note(table.description)),
    tiles({
      Rows: table.rows === null ? "–" : count(table.rows),
      "Last change": ago(table.updated_at),
      [table.source ? "Source" : "Refresh"]: table.source ?? table.refresh ?? table.kind,
      Reads: links(inputsOf(lineage, table.name)),
      "Read by": links(readersOf(lineage, table.name)),
    }),
  ];
}

function advice({ name, state, detail, source }, checks, heldInputs) {
  if (!detail) return null;
  const accept = ["To let it through this once: ", code(`lakefeed accept ${name}`)];
  let steps = [];
  if (heldInputs.length) {
    steps = ["Mend ", separated(heldInputs.map(({ name }) => tableLink(name)), " and "), ", and this model follows."];
  } else if (state === "stopped") {
    steps = ["To copy it again: ", code(`lakefeed resync ${name}`)];
  } else if (checks.some((check) => !check.passed && check.on_fail === "block")) {
    steps = ["Correct the failing rows at their source, and it resumes by itself. ", accept];
  } else if (state === "held") {
    steps = source
      ? ["Look at the ", html("a", { href: route("letters") }, "dead letters"), " and mend the producer. ", accept]
      : ["Mend the data, or mend the model's SQL and run ", code("lakefeed apply")];
  }
  const reason = html("p", { class: "reason" }, cause(detail));
  return html("section", { class: `callout ${tone(state)}` }, html("h2", {}, `Why it is ${state}`), reason, html("p", {}, steps));
}

function checksCard(table, checks) {
  const rows = checks.map(({ name, passed, on_fail, failing_since }) => [
    code(name),
    badge(passed ? "passed" : "failing", passed ? "good" : on_fail === "block" ? "bad" : "warn"),
    on_fail,
    failing_since ? clock(failing_since) : "",
  ]);
  const failures = checks.map(({ name, sample, failing_rows }) => {
    const failing = parseExact(sample ?? "[]");
    if (!failing.length) return null;
    const headers = Object.keys(failing[0]).map((column) => html("a", { href: route("table", table, column) }, column));
    const title = html("h3", {}, `${counted(failing_rows ?? failing.length, "row")} failing `, code(name));
    return html("div", { class: "failing" }, title, grid(headers, failing.map(Object.values)));
  });
  return card("Checks", grid(["Check", "Result", "On failure", "Failing since"], rows), failures);
}

function columnsCard(table, columns, lineage, chosen) {
  const step = ([table, column]) => html("a", { href: route("table", table, column) }, `${table}.${column}`);
  const rows = columns.map(({ name, type }) => {
    const paths = pathsToSources(lineage, table, name).map((path) => html("div", {}, separated(path.map(step), " ← ")));
    const uses = lineage.filter((row) => row.upstream_table === table && row.upstream_column === name);
    const feeds = uses.map((row) => html("div", {}, step([row.table_name, row.column_name])));
    return [name, code(type), html("div", {}, paths), html("div", {}, feeds)];
  });
  const highlight = (index) => columns[index].name === chosen && "chosen";
  return card("Columns", grid(["Column", "Type", "Comes from", "Feeds"], rows, highlight));
}

function plots(history) {
  const times = history.map(({ time }) => new Date(time));
  const step = (times.at(-1) - times[0] + 1) / VOLUME_BARS;
  const labels = Array.from({ length: VOLUME_BARS }, (_, bar) => timeLabel(Number(times[0]) + bar * step, step * VOLUME_BARS));
  const volume = ["added", "removed"].map((key) => {
    const values = labels.map(() => 0);
    history.forEach((change, index) => (values[Math.floor((times[index] - times[0]) / step)] += Number(change[key])));
    return { name: `rows ${key}`, values };
  });
  const gaps = times.map((time, index) => (time - times[index - 1]) / 1000);
  const freshness = times.length > 1 ? chart(times, [{ name: "seconds since the change before", values: gaps }]) : note("It has changed once.");
  return html("div", { class: "halves" }, card("Volume", chart(labels, volume)), card("Freshness", freshness));
}

function historyCard(table, history) {
  const difference = html("div", { class: "difference" });
  const show = async (snapshot) => {
    try {
      const { removed, added } = await get("v1", "console", "history", table, snapshot);
      const rows = [...removed, ...added];
      const names = [...new Set(rows.flatMap(Object.keys))];
      const kind = (index) => (index < removed.length ? "removed" : "added");
      const lines = rows.map((row, index) => [kind(index), ...names.map((name) => row[name])]);
      update(difference, html("h3", {}, `The first changes of snapshot ${snapshot}`), grid(["", ...names], lines, kind));
    } catch (error) {
      update(difference, html("p", { class: "error" }, messageOf(error)));
    }
  };
  const rows = history
    .slice(-HISTORY_ROWS)
    .reverse()
    .map(({ snapshot, time, added, removed, rows }) => [
      html("button", { class: "link", click: () => show(snapshot) }, `Snapshot ${snapshot}`),
      clock(time),
      ...[added, removed, rows].map(Number),
    ]);
  return card("History", grid(["Changes", "Time", "Added", "Removed", "Rows"], rows), difference);
}
