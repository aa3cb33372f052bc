//! One consistent view of some tables, shared by several connections.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::future::{select_all, try_join_all};
use mysql_common::constants::Command;
use tokio::sync::{Mutex, MutexGuard};

use super::catalog::{self, Described};
use super::charset::{Charset, Charsets};
use super::connection::{Connection, quote_name, quote_table, quote_text};
use super::position::BinlogPosition;
use super::reader::{Reader, bit};
use super::types::{Kind, ValueWriter};
use super::wire::{ServerError, is_end};
use crate::address::Address;
use crate::copy::Copier;
use crate::driver::{Since, Snapshot};
use crate::table::{Table, TableName};

/// A smaller table is not worth splitting.
const ROWS_PER_RANGE: u64 = 25_000;
/// More ranges than readers even out gaps in the keys.
const RANGES_PER_READER: u64 = 8;
/// A query may scan for long before its first row.
const SCAN_PATIENCE: Duration = Duration::from_secs(3600);
const LOCK_ATTEMPTS: u64 = 30;

pub struct View {
    tables: Vec<Table>,
    described: HashMap<TableName, Described>,
    charsets: Charsets,
    /// A reader is taken out while it works, so one that fails in mid-result is never used again.
    readers: Vec<Mutex<Option<Connection>>>,
}

impl View {
    /// MySQL cannot share a view without a lock, so this one has a single reader.
    pub async fn without_lock(address: &Address, names: &[TableName]) -> Result<Self> {
        let mut reader = Connection::open(address).await?;
        begin(&mut reader).await?;
        Self::new(vec![reader], names).await
    }

    /// Tries until no write transaction is in the way, with ever longer pauses for the writers.
    pub async fn at_position(
        address: &Address,
        names: &[TableName],
        readers: usize,
    ) -> Result<(Self, BinlogPosition)> {
        const LOCK_TIMED_OUT: u16 = 1205;
        for pause_seconds in 1..=LOCK_ATTEMPTS {
            match Self::under_lock(address, names, readers).await {
                Err(error) if ServerError::code_of(&error) == Some(LOCK_TIMED_OUT) => {
                    tracing::info!("a copy waits for an open write transaction at {address}");
                    tokio::time::sleep(Duration::from_secs(pause_seconds)).await;
                }
                outcome => return outcome,
            }
        }
        bail!("a copy cannot start, as write transactions on its tables never end within a second")
    }

    /// Writers to these tables wait only while the readers start their transactions.
    async fn under_lock(
        address: &Address,
        names: &[TableName],
        readers: usize,
    ) -> Result<(Self, BinlogPosition)> {
        let mut locker = Connection::open(address).await?;
        let mut readers =
            try_join_all((0..readers.max(1)).map(|_| Connection::open(address))).await?;
        let existing = catalog::describe(&mut locker, names).await?;
        let names: Vec<_> = existing.into_iter().map(|described| described.table.name).collect();
        // Writers also queue behind a lock that is being waited for, so the wait is short.
        locker.execute("SET lock_wait_timeout = 1").await?;
        if !names.is_empty() {
            let locks: Vec<_> =
                names.iter().map(|name| format!("{} READ", quote_table(name))).collect();
            let locking = locker.execute(&format!("LOCK TABLES {}", locks.join(", "))).await;
            locking
                .context("cannot lock the tables for the moment that it takes to start a copy")?;
        }
        try_join_all(readers.iter_mut().map(begin)).await?;
        let position = BinlogPosition::present(&mut locker).await?;
        // Having opened a table, a transaction keeps it from being altered or swapped. That would
        // wait behind a statement that itself waits for the lock, hence the time limit.
        readers[0].execute("SET lock_wait_timeout = 1").await?;
        for name in &names {
            readers[0].execute(&format!("SELECT 1 FROM {} LIMIT 0", quote_table(name))).await?;
        }
        locker.execute("UNLOCK TABLES").await?;
        Ok((Self::new(readers, &names).await?, position))
    }

    async fn new(mut readers: Vec<Connection>, names: &[TableName]) -> Result<Self> {
        let described = catalog::describe(&mut readers[0], names).await?;
        let mut charsets = Charsets::default();
        for table in &described {
            for (_, name) in table.columns.values() {
                charsets.learn(&mut readers[0], name).await?;
            }
        }
        Ok(Self {
            charsets,
            tables: described.iter().map(|described| described.table.clone()).collect(),
            described: described
                .into_iter()
                .map(|described| (described.table.name.clone(), described))
                .collect(),
            readers: readers.into_iter().map(|reader| Mutex::new(Some(reader))).collect(),
        })
    }

    async fn free_reader(&self) -> Result<(MutexGuard<'_, Option<Connection>>, Connection)> {
        let (mut slot, ..) =
            select_all(self.readers.iter().map(|slot| Box::pin(slot.lock()))).await;
        let reader = slot.take().context("another part of the copy failed")?;
        Ok((slot, reader))
    }

    /// Conditions that cut a table into ranges of the first column of its key, if that is an integer.
    async fn ranges(&self, described: &Described) -> Result<Vec<String>> {
        let count = (described.estimated_rows / ROWS_PER_RANGE)
            .min(self.readers.len() as u64 * RANGES_PER_READER);
        if count < 2 || self.readers.len() < 2 {
            return Ok(Vec::new());
        }
        let (mut slot, mut reader) = self.free_reader().await?;
        let table = quote_table(&described.table.name);
        let query =
            format!("SHOW INDEX FROM {table} WHERE key_name = 'PRIMARY' AND seq_in_index = 1");
        let mut ranges = Vec::new();
        if let Some([.., column]) = reader.rows::<5>(&query).await?.pop()
            && let Some((Kind::Integer { .. }, _)) = described.columns.get(&column)
            && let column = quote_name(&column)
            && let [least, most] =
                reader.row(&format!("SELECT MIN({column}), MAX({column}) FROM {table}")).await?
            && let (Ok(least), Ok(most)) = (least.parse::<i128>(), most.parse::<i128>())
        {
            let step = (most - least) / i128::from(count) + 1;
            let starts = (0..count)
                .map(|index| least + step * i128::from(index))
                .filter(|&start| start <= most);
            ranges.extend(starts.map(|start| {
                format!("{column} BETWEEN {start} AND {}", most.min(start + step - 1))
            }));
        }
        *slot = Some(reader);
        Ok(ranges)
    }

    fn columns(&self, table: &Table) -> Result<Vec<(Kind, Charset)>> {
        let columns = table.shape.columns.iter().map(|column| {
            let found = self
                .described
                .get(&table.name)
                .and_then(|described| described.columns.get(&column.name));
            let (kind, charset) =
                found.with_context(|| format!("{} has no column {}", table.name, column.name))?;
            Ok((*kind, self.charsets.named(charset)?))
        });
        columns.collect()
    }
}

async fn begin(reader: &mut Connection) -> Result<()> {
    reader.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
    reader.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await
}

#[async_trait]
impl Snapshot for View {
    fn tables(&self) -> &[Table] {
        &self.tables
    }

    async fn split(&self, table: &Table, since: Option<&Since>) -> Result<Vec<String>> {
        let values =
            table.shape.columns.iter().zip(self.columns(table)?).map(|(column, (kind, _))| {
                let name = quote_name(&column.name);
                if kind.disguised_name().is_some() {
                    format!("CAST({name} AS BINARY({}))", if kind == Kind::Inet4 { 4 } else { 16 })
                } else {
                    name
                }
            });
        let select = format!(
            "SELECT {} FROM {}",
            values.collect::<Vec<_>>().join(", "),
            quote_table(&table.name)
        );
        let conditions = match since {
            Some(Since { column, value }) => {
                let value =
                    if value.parse::<i128>().is_ok() { value.clone() } else { quote_text(value) };
                vec![format!("{0} >= {value} OR {0} IS NULL", quote_name(column))]
            }
            None => self.ranges(&self.described[&table.name]).await?,
        };
        if conditions.is_empty() {
            return Ok(vec![select]);
        }
        Ok(conditions.iter().map(|condition| format!("{select} WHERE {condition}")).collect())
    }

    async fn read(&self, table: &Table, query: &str, copier: &mut Copier) -> Result<()> {
        // Two bits of the bitmap of NULLs are reserved.
        const FIRST_BIT: usize = 2;
        let columns = self.columns(table)?;
        let (mut slot, mut reader) = self.free_reader().await?;
        reader.wire.patience = SCAN_PATIENCE;
        let statement = reader.start_binary(query).await?;
        let mut values = ValueWriter::default();
        loop {
            let packet = reader.wire.read().await?;
            if is_end(packet) {
                break;
            }
            let mut row = Reader(packet).at(1)?;
            let nulls = row.take((FIRST_BIT + columns.len()).div_ceil(8))?;
            for (index, ((kind, charset), out)) in
                columns.iter().zip(copier.rows().columns()).enumerate()
            {
                if bit(nulls, FIRST_BIT + index) {
                    out.null();
                } else {
                    values.queried(*kind, charset, &mut row, out)?;
                }
            }
            copier.end_row().await?;
        }
        reader.send(Command::COM_STMT_CLOSE, &statement).await?;
        *slot = Some(reader);
        Ok(())
    }
}
