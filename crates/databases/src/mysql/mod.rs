//! MySQL and MariaDB.
//!
//! `connection` and `wire` speak the protocol on the packet types of `mysql_common`, and lend each
//! row or event from the read buffer. A copy (`snapshot`) and the binlog (`stream`, `changes`,
//! `images`) both end in `types`, which is the only place that decides what a value becomes.

mod alter;
mod catalog;
mod changes;
mod charset;
mod check;
mod connection;
mod decimal;
mod event;
#[cfg(test)]
mod fuzz;
mod gtid;
mod images;
mod json;
mod nested;
mod position;
mod reader;
mod snapshot;
mod statement;
mod stream;
mod table_map;
mod temporal;
mod tokens;
mod types;
mod wire;

use anyhow::{Result, bail};
use async_trait::async_trait;
use lakefeed_sources::{Problem, SourceError};

use self::check::Settings;
use self::connection::Connection;
use self::position::BinlogPosition;
use self::snapshot::View;
use crate::address::Address;
use crate::capture::Capture;
use crate::driver::{Driver, Reader, Snapshot};
use crate::table::{Table, TableName};

pub struct MySql {
    address: Address,
}

impl MySql {
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { address: Address::parse(url, &["mysql", "mariadb"], 3306)? })
    }

    async fn connect(&self) -> Result<Connection> {
        Connection::open(&self.address).await
    }
}

/// Two readers with one id push each other off, so each lake and source has its own. It lies above
/// the ids that people pick for servers.
fn server_id(reader: &Reader) -> u32 {
    crc32fast::hash(format!("{}/{}", reader.lake_id, reader.source).as_bytes()) | 1 << 30
}

#[async_trait]
impl Driver for MySql {
    type Position = BinlogPosition;

    async fn list(&self) -> Result<(Vec<TableName>, String)> {
        Ok((catalog::list(&mut self.connect().await?).await?, self.address.database.clone()))
    }

    async fn describe(&self, names: &[TableName]) -> Result<Vec<Table>> {
        let mut connection = self.connect().await?;
        let described = catalog::describe(&mut connection, names).await?;
        let mut tables: Vec<_> = described.into_iter().map(|described| described.table).collect();
        check::warn_of_cascades(&mut connection, &mut tables).await?;
        Ok(tables)
    }

    async fn check(&self, _reader: &Reader, tables: &[Table], log: bool) -> Result<Vec<Problem>> {
        check::check(self.connect().await?, tables, log).await
    }

    async fn find_gap(
        &self,
        _reader: &Reader,
        position: &BinlogPosition,
    ) -> Result<Option<String>> {
        position.find_gap(&self.address).await
    }

    async fn open_log(&self, _reader: &Reader) -> Result<BinlogPosition, SourceError> {
        Ok(BinlogPosition::open(self.connect().await?).await?)
    }

    async fn log_end(&self) -> Result<BinlogPosition> {
        BinlogPosition::present(&mut self.connect().await?).await
    }

    async fn follow(
        &self,
        reader: &Reader,
        capture: &mut Capture<BinlogPosition>,
    ) -> Result<(), SourceError> {
        stream::follow(&self.address, server_id(reader), capture).await
    }

    async fn snapshot(&self, tables: &[TableName], _readers: usize) -> Result<Box<dyn Snapshot>> {
        Ok(Box::new(View::without_lock(&self.address, tables).await?))
    }

    async fn snapshot_at_position(
        &self,
        tables: &[TableName],
        readers: usize,
    ) -> Result<(Box<dyn Snapshot>, BinlogPosition)> {
        // A change that could not be read has its table copied again, which under a wrong
        // setting would never end.
        if let Some(problem) = Settings::read(&mut self.connect().await?).await?.problems().pop() {
            bail!(problem.message);
        }
        let (view, position) = View::at_position(&self.address, tables, readers).await?;
        Ok((Box::new(view), position))
    }
}
