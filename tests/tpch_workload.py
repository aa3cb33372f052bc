"""TPC-H as a project. The data and the 22 queries come from DuckDB's `tpch` extension."""

import re

import duckdb

from harness import Project

KEYS = {
    "region": ["r_regionkey"],
    "nation": ["n_nationkey"],
    "supplier": ["s_suppkey"],
    "part": ["p_partkey"],
    "partsupp": ["ps_partkey", "ps_suppkey"],
    "customer": ["c_custkey"],
    "orders": ["o_orderkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
}


def queries(db: duckdb.DuckDBPyConnection) -> dict[str, str]:
    """Each query by the name of its model."""
    found = db.sql("select query_nr, query from tpch_queries()").fetchall()
    return {f"tpch.q{number:02}": query.strip().rstrip(";") for number, query in found}


def over_source_tables(query: str) -> str:
    """The query as it is, behind CTEs that give the source tables their short names."""
    tables = [
        f"{table} as (select * from ods.{table})" for table in KEYS if re.search(rf"\b{table}\b", query)
    ]
    return f"with {', '.join(tables)}\nselect * from ({query})"


def write_models(project: Project, db: duckdb.DuckDBPyConnection) -> None:
    for name, query in queries(db).items():
        project.model(name, over_source_tables(query))


def changed_rows(db: duckdb.DuckDBPyConnection, table: str, where: str) -> str:
    """A query for the rows that `where` picks, each with its own key and the next one's other values."""
    key = ", ".join(KEYS[table])
    columns = [name for name, *_ in db.sql(f"describe {table}").fetchall()]
    values = [f"{'own' if name in KEYS[table] else 'other'}.{name}" for name in columns]
    return f"""
        with picked as (select *, row_number() over (order by {key}) - 1 as n from {table} where {where})
        select {", ".join(values)}
        from picked own join picked other on other.n = (own.n + 1) % (select count(*) from picked)"""


def upsert(db: duckdb.DuckDBPyConnection, table: str, rows: str) -> None:
    """Applies the rows of the table `rows` to DuckDB's copy."""
    key = ", ".join(KEYS[table])
    db.execute(f"delete from {table} where ({key}) in (select ({key}) from {rows})")
    db.execute(f"insert into {table} from {rows}")
