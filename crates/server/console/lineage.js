// Walking the rows of system.lineage.

/** The tables that a model reads. */
export const inputsOf = (lineage, table) => [
  ...new Set(lineage.filter((row) => row.table_name === table).map((row) => row.upstream_table)),
];

/** The models that read a table. */
export const readersOf = (lineage, table) => [
  ...new Set(lineage.filter((row) => row.upstream_table === table).map((row) => row.table_name)),
];

/** Each path from a column back to one that is computed from no other, as `[table, column]` steps. */
export function pathsToSources(lineage, table, column) {
  const found = new Map();
  const seen = new Set();
  const walk = (path, table, column) => {
    const steps = lineage.filter((row) => row.table_name === table && row.column_name === column && row.upstream_column);
    if (!steps.length && path.length) found.set(`${table}.${column}`, path);
    for (const { upstream_table, upstream_column } of steps) {
      const key = `${upstream_table}.${upstream_column}`;
      if (seen.has(key)) continue;
      seen.add(key);
      walk([...path, [upstream_table, upstream_column]], upstream_table, upstream_column);
    }
  };
  walk([], table, column);
  return [...found.values()];
}
