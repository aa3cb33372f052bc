"""Queries of the forms that Grafana and Metabase send to Postgres. Neither program is started."""

from datetime import date, datetime
from decimal import Decimal

import pytest

from postgres_port import server_with_items

ON_PATH = """
    quote_ident(table_schema) in (
      select case when trim(parts[n]) = '"$user"' then user else trim(parts[n]) end
      from generate_series(
             array_lower(string_to_array(current_setting('search_path'), ','), 1),
             array_upper(string_to_array(current_setting('search_path'), ','), 1)) as n,
           string_to_array(current_setting('search_path'), ',') parts)"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from server_with_items(tmp_path_factory.mktemp("dashboard-tools"))


@pytest.fixture
def ask(server):
    with server.connect() as connection:

        def ask(query, *parameters):
            cursor = connection.execute(query, parameters or None)
            return cursor.description and cursor.fetchall()

        yield ask


def test_grafanas_query_builder_lists_tables_and_columns(ask):
    assert ask("-- ping") is None
    assert ask("select current_setting('server_version_num')::int/100 as version") == [(1500,)]
    assert ask("select extversion from pg_extension where extname = 'timescaledb'") == []
    ask("set search_path = public, ods")
    tables = f"""
        select case when {ON_PATH} then quote_ident(table_name)
               else quote_ident(table_schema) || '.' || quote_ident(table_name) end as "table"
        from information_schema.tables where quote_ident(table_schema) not in ('pg_catalog', 'system')
        order by case when {ON_PATH} then 0 else 1 end, 1"""
    assert ask(tables) == [("items",), ("ticks",), ("dws.total",)]

    def columns(name):
        return ask(f"""
            select quote_ident(column_name) as "column", data_type as "type" from information_schema.columns
            where case when array_length(parse_ident('{name}'), 1) = 2
              then quote_ident(table_schema) = (parse_ident('{name}'))[1]
                and quote_ident(table_name) = (parse_ident('{name}'))[2]
              else quote_ident(table_name) = '{name}' and {ON_PATH} end""")

    assert columns("dws.total") == [("items", "bigint"), ("dearest", "numeric")]
    assert columns("ticks") == [("n", "bigint"), ("_ingested_at", "timestamp with time zone")]
    assert columns("total") == []


def test_grafanas_time_macros(ask):
    for time in ["day", "cast(day as timestamp)", "cast(day as timestamptz)"]:
        assert ask(f"""
            select floor(extract(epoch from {time})/300)*300 as "time", count(*) from ods.items
            where {time} between '2026-03-02T00:00:00Z' and '2026-03-02T23:59:59.999Z'
            group by 1 order by 1""") == [(1772409600, 1)], time


def test_metabase_syncs_tables_privileges_and_fields(ask):
    assert ask(
        """
        select n.nspname as "schema", c.relname as "name",
          case c.relkind when 'r' then 'TABLE' when 'v' then 'VIEW' else null end as "type",
          d.description, nullif(stat.n_live_tup, %s) as estimate
        from pg_catalog.pg_class as c join pg_catalog.pg_namespace as n on c.relnamespace = n.oid
        left join pg_catalog.pg_description as d
          on c.oid = d.objoid and d.objsubid = %s and d.classoid = 'pg_class'::regclass
        left join pg_stat_user_tables as stat on n.nspname = stat.schemaname and c.relname = stat.relname
        where n.nspname !~ %s and c.relkind in ('r', 'v') and n.nspname in (%s)
        order by "type", "schema", "name"
        """,
        *(0, 0, "^pg_", "dws"),
    ) == [("dws", "total", "TABLE", None, None)]
    assert ask("""
        with rights as (
          select null as role, t.schemaname as schema, t.objectname as table,
            pg_catalog.has_any_column_privilege(current_user, '"' || t.objectname || '"', 'update') as update,
            pg_catalog.has_table_privilege(current_user, '"' || t.objectname || '"', 'select') as select
          from (select schemaname, tablename as objectname from pg_catalog.pg_tables
                union select schemaname, viewname from pg_catalog.pg_views
                union select schemaname, matviewname from pg_catalog.pg_matviews) t
          where t.schemaname = 'dws' and pg_catalog.has_schema_privilege(current_user, t.schemaname, 'usage'))
        select r.* from rights r""") == [(None, "dws", "total", False, True)]
    enums = """select nspname, typname from pg_type t join pg_namespace n on n.oid = t.typnamespace
        where t.oid in (select distinct enumtypid from pg_enum e)"""
    assert ask(enums) == []
    assert ask("""
        select c.column_name as "name",
          case when c.udt_schema in ('public', 'pg_catalog') then format('%s', c.udt_name)
               else format('"%s"."%s"', c.udt_schema, c.udt_name) end as "database-type",
          c.ordinal_position - 1 as "database-position", pk.column_name is not null as "pk?",
          col_description(cast(cast(format('%I.%I', cast(c.table_schema as text), cast(c.table_name as text))
            as regclass) as oid), c.ordinal_position) as "field-comment",
          (column_default is not null and column_default like '%nextval(%') or is_identity <> 'NO' as "counts"
        from information_schema.columns as c
        left join (select tc.table_name, kc.column_name from information_schema.table_constraints as tc
                   join information_schema.key_column_usage as kc on tc.constraint_name = kc.constraint_name
                   where tc.constraint_type = 'PRIMARY KEY') as pk
          on c.table_name = pk.table_name and c.column_name = pk.column_name
        where c.table_schema !~ '^information_schema|pg_' and c.table_schema in ('dws')
        union all
        select a.attname, format('%s', t.typname), a.attnum - 1, false,
          col_description(r.oid, a.attnum), false
        from pg_catalog.pg_class as r join pg_catalog.pg_attribute as a on a.attrelid = r.oid
        join pg_catalog.pg_type as t on t.oid = a.atttypid where r.relkind = 'm'
        order by "database-position"
        """) == [("items", "int8", 0, False, None, False), ("dearest", "numeric", 1, False, None, False)]
    foreign_keys = """
        select t.relname as "fk-table-name", a.attname as "fk-column-name" from pg_constraint as c
        join pg_class as t on c.conrelid = t.oid join pg_attribute as a on c.conrelid = a.attrelid
        where c.contype = 'f'::char and a.attnum = any(c.conkey) order by "fk-table-name"
        """
    assert ask(foreign_keys) == []


def test_metabase_asks_questions(ask):
    ask("set session characteristics as transaction isolation level read uncommitted")
    ask("set session timezone to 'Europe/Berlin'")
    assert ask("show timezone;") == [("Europe/Berlin",)]
    assert ask('select true as "_" from "ods"."items" where 1 <> 1 limit 0') == []
    sample = 'select substring("ods"."items"."name", 1, 1234) as "s" from "ods"."items" order by 1 limit 1'
    assert ask(sample) == [("it's",)]
    month = """cast(date_trunc('month', "ods"."items"."day") as date)"""
    assert ask(f"""-- Metabase:: userID: 1
        select {month} as "day", count(*) as "count", sum("ods"."items"."price") as "sum" from "ods"."items"
        where "ods"."items"."_ingested_at" >= cast((now() + interval '-30 day') as date)
        group by {month} order by {month} asc""") == [(date(2026, 3, 1), 2, Decimal("12.45"))]
    assert ask("""
        select cast(extract(dow from cast("day" as timestamp)) as integer) + 1,
          date_trunc('week', cast("day" as timestamp) + interval '1 day') + interval '-1 day',
          cast("price" as double precision) / nullif(cast("id" as double precision), 0.0)
        from "ods"."items" where lower("name") like 'it%'""") == [(1, datetime(2026, 3, 1), 12.5)]
