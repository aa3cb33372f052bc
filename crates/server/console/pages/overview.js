// What is wrong first, then the graph, the sources and sinks, and where the time goes.

import { ingest, loadTables, mayRead, metrics, system } from "../api.js";
import { ago, badge, bytes, card, cause, compact, count, counted, duration, grid, html, note, route, tableLink, tiles, tone, update } from "../dom.js";
import { graph } from "../graph.js";
import { inputsOf } from "../lineage.js";

const RATE_WINDOW_MS = 15_000;

export function overviewPage(container, project) {
  const samples = [];
  const buttons = project.buttons.map(({ label, source, records }) => [label, () => ingest(source, records)]);
  const hasFigures = mayRead(project, "system.metrics");
  return async () => {
    const [tables, sources, copies, warnings, health, lineage, figures] = await Promise.all([
      loadTables(),
      system(project, "sources"),
      system(project, "sinks"),
      system(project, "checks", "where not passed and on_fail <> 'block'"),
      system(project, "health"),
      system(project, "lineage"),
      hasFigures ? metrics() : () => [],
    ]);
    samples.push({ time: performance.now(), figures });
    while (samples.length > 2 && samples.at(-1).time - samples[0].time > RATE_WINDOW_MS) samples.shift();
    const stages = rates(samples, "stage_seconds_total").sort((a, b) => b.value - a.value);
    const slowest = figures("model_refresh_seconds").sort((a, b) => b.value - a.value)[0]?.label;
    update(
      container,
      verdict(tables, sources, copies, lineage, buttons),
      warningsCallout(warnings, health),
      hasFigures && tiles({
        Snapshot: count(total(figures("snapshot"))),
        "Records a second": samples.length > 1 ? compact(total(rates(samples, "records_total"))) : "…",
        "Greatest lag": duration(Math.max(0, ...[...sources, ...copies].map(({ lag_seconds }) => Number(lag_seconds)))),
        "Rejected since start": count(total(figures("dead_letters_total"))),
        "Waiting for a flush": bytes(total(figures("tail_bytes"))),
      }),
      mayRead(project, "system.lineage")
        ? card("Pipeline", graph([...nodes(tables, sources, lineage, slowest), ...sinkNodes(copies)]))
        : tablesCard(tables),
      html("div", { class: "halves" }, sources.length > 0 && sourcesCard(sources), hasFigures && stagesCard(stages)),
      copies.length > 0 && sinksCard(copies),
      health.length > 0 && healthCard(health),
      !mayRead(project, "system.*") && note(`This token reads only ${project.readable.join(", ")}. With system.* too, it would show sources, sinks, checks, lineage and health.`),
    );
  };
}

const total = (figures) => figures.reduce((sum, { value }) => sum + value, 0);

/** How fast each value of a counter rose over the samples. */
function rates(samples, name) {
  const [first, last] = [samples[0], samples.at(-1)];
  const before = new Map(first.figures(name).map(({ label, value }) => [label, value]));
  const seconds = (last.time - first.time) / 1000 || 1;
  return last.figures(name).map(({ label, value }) => ({ label, value: Math.max(0, value - (before.get(label) ?? 0)) / seconds }));
}

/** A table that is held only because of one above it is an effect, not a cause. */
function isCause(table, tables, lineage) {
  const inputs = inputsOf(lineage, table.name);
  return tone(table.state) === "bad" && !tables.some(({ name, state }) => inputs.includes(name) && tone(state) === "bad");
}

function verdict(tables, sources, copies, lineage, buttons) {
  const causes = tables.filter((table) => isCause(table, tables, lineage));
  const broken = [
    ...sources.filter(({ state }) => tone(state) !== "good"),
    ...sinksOf(copies).filter(({ state }) => tone(state) === "bad"),
  ];
  const late = tables.filter(({ state }) => state !== "current");
  const problems = [
    ...broken.map(({ name, state, detail }) => [html("strong", {}, name), ` is ${state}: `, detail]),
    ...causes.map(({ name, state, detail }) => [tableLink(name), ` is ${state}`, detail && `: ${cause(detail)}`]),
  ];
  const headline = late.length
    ? `${late.length} of ${counted(tables.length, "table")} ${late.length === 1 ? "is" : "are"} not current`
    : broken.length
      ? `${broken.map(({ name }) => name).join(", ")} ${broken.length === 1 ? "is" : "are"} in trouble`
      : "Every table is current";
  return html(
    "section",
    { class: `callout spread ${problems.length ? "bad" : late.length ? "warn" : "good"}` },
    html("div", {}, html("h1", {}, headline), problems.map((problem) => html("p", {}, problem))),
    html("div", { class: "row" }, buttons.map(([label, click]) => html("button", { click }, label))),
  );
}

function warningsCallout(checks, health) {
  const lines = [
    ...checks.map(({ table_name, name }) => [tableLink(table_name), ` fails the check ${name}, which does not hold it`]),
    ...health.filter(({ healthy }) => !healthy).map(({ name, detail }) => [html("strong", {}, name), `: ${detail}`]),
  ];
  return lines.length > 0 && html("section", { class: "callout warn" }, lines.map((line) => html("p", {}, line)));
}

function nodes(tables, sources, lineage, slowest) {
  const sourceNodes = sources.map(({ name, type, state }) => ({
    id: `source ${name}`,
    inputs: [],
    label: name,
    detail: `${type} · ${state}`,
    tone: tone(state),
    isOutside: true,
  }));
  const tableNodes = tables.map((table) => ({
    id: table.name,
    inputs: table.source ? [`source ${table.source}`] : inputsOf(lineage, table.name),
    label: table.name,
    detail: `${table.rows === null ? table.kind : counted(table.rows, "row")} · ${table.state}`,
    tone: table.state === "current" ? "good" : isCause(table, tables, lineage) ? "bad" : "warn",
    href: route("table", table.name),
    mark: table.name === slowest && "slowest step",
  }));
  return [...sourceNodes, ...tableNodes];
}

const SINK_STATES = ["failing", "waiting", "copying", "behind", "current"];

/** Each sink as the one of its copies that is worst off, with all its tables. */
function sinksOf(copies) {
  const rank = ({ state }) => SINK_STATES.indexOf(state);
  return [...Map.groupBy(copies, ({ name }) => name).values()].map((own) => ({
    ...own.toSorted((a, b) => rank(a) - rank(b))[0],
    tables: own.map(({ table_name }) => table_name),
  }));
}

const sinkNodes = (copies) =>
  sinksOf(copies).map(({ name, type, state, tables }) => ({
    id: `sink ${name}`,
    inputs: tables,
    label: name,
    detail: `${type} · ${state}`,
    tone: tone(state),
    isOutside: true,
  }));

function tablesCard(tables) {
  const rows = tables.map(({ name, state, rows, updated_at }) => [tableLink(name), badge(state), ago(updated_at), rows ? Number(rows) : "–"]);
  return card("Tables", grid(["Table", "State", "Last change", "Rows"], rows));
}

function sinksCard(copies) {
  const rows = copies.map(({ name, table_name, target, state, lag_seconds, rows_written }) => [
    name,
    tableLink(table_name),
    target,
    badge(state),
    Number(lag_seconds) ? duration(lag_seconds) : "–",
    Number(rows_written),
  ]);
  return card("Sinks", grid(["Sink", "Table", "Goes to", "State", "Lag", "Rows written"], rows));
}

function sourcesCard(sources) {
  const lag = ({ lag_seconds, lag_records }) =>
    [lag_seconds && duration(lag_seconds), lag_records && counted(lag_records, "record")].filter(Boolean).join(", ") || "–";
  const rows = sources.map((source) => [
    source.name,
    source.type,
    badge(source.state),
    lag(source),
    source.detail ?? (source.last_contact ? `heard from ${ago(source.last_contact)}` : ""),
  ]);
  return card("Sources", grid(["Source", "Type", "State", "Lag", ""], rows));
}

function healthCard(health) {
  const limit = (value, unit) => ({ bytes, seconds: duration })[unit]?.(value) ?? `${count(value)} ${unit}`;
  const rows = health.map(({ name, healthy, threshold, unit, detail }) => [
    name,
    badge(healthy ? "ok" : "over its limit"),
    detail,
    limit(threshold, unit),
  ]);
  return card("Health", grid(["Figure", "State", "Now", "Limit"], rows));
}

function stagesCard(stages) {
  const rows = stages
    .slice(0, 5)
    .map(({ label, value }) => [label, html("progress", { value, max: 1 }), `${(value * 100).toFixed(1)}%`]);
  return card("Where the time goes", grid(["Stage", "", "Busy"], rows));
}
