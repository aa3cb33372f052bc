//! What the server says about its tables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;

use super::connection::{Connection, quote_table, quote_text};
use super::types::Kind;
use crate::table::{Obstacle, Shape, Table, TableName};

const BASE_TABLES: &str = "table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')";

/// A table, with what a copy needs beside its shape.
pub struct Described {
    pub table: Table,
    /// By column, its kind and the name of its character set.
    pub columns: HashMap<String, (Kind, String)>,
    pub estimated_rows: u64,
}

pub async fn list(connection: &mut Connection) -> Result<Vec<TableName>> {
    let query = format!(
        "SELECT table_schema, table_name FROM information_schema.tables WHERE {BASE_TABLES} \
         AND table_schema NOT IN ('mysql', 'sys', 'performance_schema', 'information_schema')"
    );
    let rows = connection.rows(&query).await?;
    Ok(rows.into_iter().map(|[schema, name]| TableName { schema, name }).collect())
}

/// Those of these tables that exist, in the same order.
pub async fn describe(connection: &mut Connection, names: &[TableName]) -> Result<Vec<Described>> {
    let mut by_schema = BTreeMap::<&str, Vec<String>>::new();
    for name in names {
        by_schema.entry(&name.schema).or_default().push(quote_text(&name.name));
    }
    let mut found = HashMap::new();
    for (schema, tables) in by_schema {
        let described = describe_schema(connection, schema, &tables.join(", ")).await?;
        found.extend(described.into_values().map(|one| (one.table.name.clone(), one)));
    }
    Ok(names.iter().filter_map(|name| found.remove(name)).collect())
}

async fn describe_schema(
    connection: &mut Connection,
    schema: &str,
    list: &str,
) -> Result<HashMap<String, Described>> {
    let filter = format!("table_schema = {} AND table_name IN ({list})", quote_text(schema));
    let mut tables = HashMap::new();
    let query = format!(
        "SELECT table_name, engine, table_type, table_rows FROM information_schema.tables \
         WHERE {filter} AND {BASE_TABLES}"
    );
    for [name, engine, table_type, rows] in connection.rows(&query).await? {
        let full_name = TableName { schema: schema.to_owned(), name: name.clone() };
        let obstacle = if engine != "InnoDB" {
            Some(mend(
                &full_name,
                format!("its engine {engine} cannot give a consistent copy"),
                "ENGINE = InnoDB",
            ))
        } else {
            (table_type != "BASE TABLE").then(|| {
                mend(
                    &full_name,
                    "the binlog mixes its history with its rows".into(),
                    "DROP SYSTEM VERSIONING",
                )
            })
        };
        // Each change of a table is in the binlog, so there is no identity to watch.
        let table = Table {
            name: full_name,
            shape: Arc::default(),
            identity: String::new(),
            storage: None,
            obstacle,
            warnings: Vec::new(),
        };
        tables.insert(
            name,
            Described { table, columns: HashMap::new(), estimated_rows: rows.parse().unwrap_or(0) },
        );
    }

    let query = format!(
        "SELECT table_name, column_name, data_type, column_type, character_set_name, column_key \
         FROM information_schema.columns WHERE {filter} ORDER BY ordinal_position"
    );
    for [table, name, type_name, full_type, charset, key] in connection.rows(&query).await? {
        let Some(Described { table, columns, .. }) = tables.get_mut(&table) else { continue };
        let brackets = full_type.split(['(', ')']).nth(1).unwrap_or_default();
        let numbers: Vec<u8> =
            brackets.split(',').map_while(|number| number.parse().ok()).collect();
        let kind = Kind::named(&type_name, &numbers, full_type.contains("unsigned"));
        if kind.is_none() || full_type.ends_with("/* mariadb-5.3 */") {
            let reason = format!("its column {name} has the unsupported type {full_type}");
            table.obstacle = Some(mend(&table.name, reason, "FORCE"));
        }
        let kind = kind.unwrap_or(Kind::Bytes);
        let shape: &mut Shape = Arc::make_mut(&mut table.shape);
        shape.columns.push(kind.column(&name));
        shape.key.extend((key == "PRI").then(|| name.clone()));
        columns.insert(name, (kind, charset));
    }
    Ok(tables)
}

/// The foreign keys of a table that change its rows without a trace in the binlog.
pub async fn unlogged_cascades(
    connection: &mut Connection,
    table: &TableName,
) -> Result<Vec<String>> {
    // The catalog's own list is hidden from an account that may only read.
    let [_, definition] =
        connection.row(&format!("SHOW CREATE TABLE {}", quote_table(table))).await?;
    let cascades = definition.lines().filter_map(|line| {
        let (name, rest) =
            line.trim_start().strip_prefix("CONSTRAINT ")?.split_once(" FOREIGN KEY ")?;
        let actions = rest.rsplit(')').next()?;
        (actions.contains("CASCADE") || actions.contains("SET NULL")).then(|| name.to_owned())
    });
    Ok(cascades.collect())
}

fn mend(table: &TableName, reason: String, change: &str) -> Obstacle {
    Obstacle { reason, remedy: format!("ALTER TABLE {} {change};", quote_table(table)) }
}
