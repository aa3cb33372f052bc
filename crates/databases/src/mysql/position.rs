//! A place in the binlog, and the proof that a server's log still goes on from it.

use std::fmt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::check::binlog_status;
use super::connection::Connection;
use super::event::{Binlog, FIRST_OFFSET, Origin};
use super::gtid::GtidSet;
use super::wire::ServerError;
use crate::address::Address;
use crate::driver::Position;

const CANNOT_READ_BINLOG: u16 = 1236;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BinlogPosition {
    pub gtids: GtidSet,
    /// Where the oldest XA transaction that still awaits its outcome was prepared. Reading starts
    /// there, so that its rows need not be stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undecided_from: Option<GtidSet>,
    pub witness: Witness,
}

/// The last transaction taken. A server that is reset, or restored from a backup, gives the same
/// GTIDs to other transactions, and only this shows it. It is never a place to resume from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Witness {
    pub server: String,
    pub file: String,
    pub offset: u32,
    pub fingerprint: u32,
}

impl Position for BinlogPosition {
    fn reached(&self, other: &Self) -> bool {
        self.gtids.contains(&other.gtids)
    }
}

impl fmt::Display for BinlogPosition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.gtids.fmt(out)
    }
}

impl BinlogPosition {
    /// A position to compare with, which has no witness.
    pub async fn present(connection: &mut Connection) -> Result<Self> {
        Ok(Self { gtids: executed(connection).await?, ..Self::default() })
    }

    /// A position to follow the log from, witnessed by the start of the present file.
    pub async fn open(mut connection: Connection) -> Result<Self> {
        let server = server_identity(&mut connection).await?;
        let [file, ..] = binlog_status(&mut connection).await?.context("the binlog is off")?;
        let position = Self::present(&mut connection).await?;
        let fingerprint = fingerprint_at(connection, &file, FIRST_OFFSET).await?;
        let fingerprint = fingerprint.with_context(|| format!("cannot read {file}"))?;
        Ok(Self {
            witness: Witness { server, file, offset: FIRST_OFFSET, fingerprint },
            ..position
        })
    }

    pub fn read_from(&self) -> &GtidSet {
        self.undecided_from.as_ref().unwrap_or(&self.gtids)
    }

    pub async fn find_gap(&self, address: &Address) -> Result<Option<String>> {
        let mut connection = Connection::open(address).await?;
        let present = executed(&mut connection).await?;
        let same_server = server_identity(&mut connection).await? == self.witness.server;
        if !present.contains(&self.gtids) || (self.gtids.is_empty() && !same_server) {
            return Ok(Some(format!(
                "the server is another one, or was reset or restored: the lake has the transactions \
                 [{}] and the server has [{present}]",
                self.gtids
            )));
        }
        if same_server && !self.witness.holds(connection).await? {
            return Ok(Some(format!(
                "the server was reset or restored: {} no longer holds the last transaction that the lake took",
                self.witness.file
            )));
        }
        let origin = Origin::After(self.read_from());
        let mut binlog = Binlog::open(Connection::open(address).await?, origin, None).await?;
        match binlog.next().await {
            Err(error) if ServerError::code_of(&error) == Some(CANNOT_READ_BINLOG) => Ok(Some(
                format!("the binlog after [{}] is purged or differs: {error}", self.read_from()),
            )),
            other => other.map(|_| None),
        }
    }
}

impl Witness {
    async fn holds(&self, mut connection: Connection) -> Result<bool> {
        let files = connection.rows::<1>("SHOW BINARY LOGS").await?;
        if files.iter().any(|[file]| *file == self.file) {
            return Ok(fingerprint_at(connection, &self.file, self.offset).await?
                == Some(self.fingerprint));
        }
        // A file that has expired proves nothing, but one that is yet to come shows a reset.
        let numbered = |file: &str| {
            let (stem, number) = file.rsplit_once('.')?;
            Some((stem.to_owned(), number.parse::<u64>().ok()?))
        };
        let (ours, newest) = (numbered(&self.file), files.last().and_then(|[file]| numbered(file)));
        Ok(ours.zip(newest).is_none_or(|(ours, newest)| ours.0 != newest.0 || ours.1 < newest.1))
    }
}

async fn fingerprint_at(connection: Connection, file: &str, offset: u32) -> Result<Option<u32>> {
    let mut binlog = Binlog::open(connection, Origin::At { file, offset }, None).await?;
    // The server first makes up a rotate event and sends the file's format event.
    for _ in 0..3 {
        match binlog.next().await {
            Ok(Some(event)) if event.offset == Some(offset) => {
                return Ok(Some(event.fingerprint()));
            }
            Ok(Some(_)) => {}
            Err(error) if ServerError::code_of(&error) != Some(CANNOT_READ_BINLOG) => {
                return Err(error);
            }
            _ => break,
        }
    }
    Ok(None)
}

pub async fn executed(connection: &mut Connection) -> Result<GtidSet> {
    let variable = if connection.mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
    let [text] = connection.row(&format!("SELECT @@GLOBAL.{variable}")).await?;
    text.parse()
}

pub async fn server_identity(connection: &mut Connection) -> Result<String> {
    let variable = if connection.mariadb { "server_id" } else { "server_uuid" };
    let [identity] = connection.row(&format!("SELECT @@GLOBAL.{variable}")).await?;
    Ok(identity)
}
