//! Reads tables by binary `COPY`, over connections that share one snapshot.

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::catalog::{self, Relation, Types, quote};
use super::pool::{Lease, Pool};
use super::types::Binary;
use super::wire::Connection;
use super::wire::Fields;
use crate::address::Address;
use crate::copy::Copier;
use crate::driver::{Since, Snapshot};
use crate::rows::Rows;
use crate::table::{Table, TableName};

pub const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
const COPY_HEADER_BYTES: usize = 19;
/// A table is cut into at most so many ranges of pages, of at least so many pages each.
const MAX_PARTS: u64 = 16;
const MIN_PART_PAGES: u64 = 1024;

pub struct SharedSnapshot {
    idle: Pool,
    tables: Vec<Table>,
    relations: Vec<Relation>,
}

impl SharedSnapshot {
    /// The session that exported the snapshot must stay open until this returns.
    pub async fn import(
        address: &Address,
        exported: &str,
        names: &[TableName],
        (readers, by_log): (usize, bool),
    ) -> Result<Self> {
        // Each reader locks every table at once. One that asked later could wait behind an
        // `ALTER TABLE` that waits for another reader.
        let locks = names.iter().map(|name| format!("SELECT FROM {} LIMIT 0;", quote(name)));
        let begin = format!(
            "{BEGIN}; SET TRANSACTION SNAPSHOT {}; SET lock_timeout = '60s'; {}",
            escape_literal(exported),
            locks.collect::<String>()
        );
        let connections = (0..readers).map(|_| async {
            let mut connection = Connection::open(address, false).await?;
            connection.query(&begin).await?;
            anyhow::Ok(connection)
        });
        let mut idle = futures::future::try_join_all(connections).await?;
        let connection = idle.first_mut().context("a copy needs a reader")?;
        let relations = catalog::relations(connection, names).await?;
        let types = Types::load(connection).await?;
        let tables: Vec<_> =
            relations.iter().map(|relation| relation.table(&types, by_log)).collect();

        // A table that was rewritten or swapped before the lock would look empty in the snapshot.
        for (relation, table) in relations.iter().zip(&tables) {
            let same_files = relation.leaves.iter().map(|leaf| {
                format!(
                    " AND coalesce(pg_relation_filenode({})::int8, 0) = {}",
                    leaf.oid, leaf.file
                )
            });
            let unchanged = format!(
                "SELECT {}::regclass::int8 = {}{}",
                escape_literal(&quote(&table.name)),
                catalog::oid_of(table),
                same_files.collect::<String>()
            );
            let unchanged = connection.query(&unchanged).await? == ["t"];
            ensure!(unchanged, "{} was rewritten as its copy began", table.name);
        }
        Ok(Self { idle: Pool::new(idle), tables, relations })
    }

    fn take(&self) -> Result<Lease<'_>> {
        self.idle.take().context("another reader of this copy failed")
    }
}

#[async_trait]
impl Snapshot for SharedSnapshot {
    fn tables(&self) -> &[Table] {
        &self.tables
    }

    async fn split(&self, table: &Table, since: Option<&Since>) -> Result<Vec<String>> {
        let relation = self.relations.iter().find(|relation| relation.name == table.name);
        let relation = relation.context("the table is not in the snapshot")?;
        let columns: Vec<_> = table.shape.columns.iter().map(Binary::expression).collect();
        let only = if relation.partitioned { "" } else { "ONLY " };
        let select = format!("SELECT {} FROM {only}{}", columns.join(", "), quote(&table.name));
        if let Some(Since { column, value }) = since {
            let column = escape_identifier(column);
            // A bare number compares with a column of any width.
            let value =
                value.parse::<i64>().map_or_else(|_| escape_literal(value), |n| n.to_string());
            return Ok(vec![format!("{select} WHERE {column} >= {value} OR {column} IS NULL")]);
        }

        let oids: Vec<_> = relation.leaves.iter().map(|leaf| leaf.oid.to_string()).collect();
        let pages = format!(
            "SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int
            FROM unnest('{{{}}}'::oid[]) oid",
            oids.join(",")
        );
        let pages: u64 = self.take()?.query(&pages).await?.concat().parse()?;

        let parts = (pages / MIN_PART_PAGES).clamp(1, MAX_PARTS);
        if parts == 1 {
            return Ok(vec![select]);
        }
        let start = |part: u64| format!("'({},0)'", pages * part / parts);
        let ranges = (0..parts).map(|part| match part + 1 < parts {
            true => {
                format!("{select} WHERE ctid >= {} AND ctid < {}", start(part), start(part + 1))
            }
            false => format!("{select} WHERE ctid >= {}", start(part)),
        });
        Ok(ranges.collect())
    }

    async fn read(&self, table: &Table, query: &str, copier: &mut Copier) -> Result<()> {
        let formats: Vec<_> = table.shape.columns.iter().map(Binary::of).collect();
        let mut connection = self.take()?;
        connection.send_query(&format!("COPY ({query}) TO STDOUT (FORMAT binary)")).await?;
        let incoming = &mut connection.incoming;
        let mut header_bytes = COPY_HEADER_BYTES;
        loop {
            // The server sends one row in each message.
            let mut row = match incoming.message().await? {
                (b'd', row) => row,
                (b'Z', _) => break,
                _ => continue,
            };
            row.take(std::mem::take(&mut header_bytes))?;
            if read_row(row, &formats, copier.rows())? {
                copier.end_row().await?;
            }
        }
        Ok(())
    }
}

/// Adds the values of one row of a binary `COPY`. Returns false for the mark that ends them.
#[inline]
pub fn read_row(mut row: Fields, formats: &[Binary], rows: &mut Rows) -> Result<bool> {
    let Ok(count) = usize::try_from(row.i16()?) else { return Ok(false) };
    ensure!(count == formats.len(), "the server sent a row with {count} columns");
    for (format, column) in formats.iter().zip(rows.columns()) {
        match row.value()? {
            Some(value) => format.read(value, column)?,
            None => column.null(),
        }
    }
    ensure!(row.0.is_empty(), "the server sent more than a row in one message");
    Ok(true)
}
