//! Binlog events: asking for them, their framing, and the bodies that are not row images.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use mysql_common::binlog::BinlogCtx;
use mysql_common::binlog::consts::BinlogVersion;
use mysql_common::binlog::events::{FormatDescriptionEvent, GtidEvent};
use mysql_common::io::ParseBuf;
use mysql_common::packets::{BinlogDumpFlags, ComBinlogDump, ComBinlogDumpGtid};
use mysql_common::uuid::Uuid;

use super::connection::{Connection, PATIENCE, packet, quote_text};
use super::gtid::{Gtid, GtidSet};
use super::images::inflate;
use super::reader::Reader;
use super::wire::is_end;

const CHECKSUM_BYTES: usize = 4;
/// Where the first event of a file starts.
pub const FIRST_OFFSET: u32 = 4;

/// The types of events.
pub mod kind {
    pub const QUERY: u8 = 2;
    pub const ROTATE: u8 = 4;
    pub const FORMAT: u8 = 15;
    pub const COMMIT: u8 = 16;
    pub const LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEAT: u8 = 27;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const XA_PREPARE: u8 = 38;
    pub const PAYLOAD: u8 = 40;
    pub const HEARTBEAT_V2: u8 = 41;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_GTID: u8 = 162;
    pub const COMPRESSED_QUERY: u8 = 165;
    /// Variables and files for a statement that follows, comments, and the log's own bookkeeping.
    pub const WITHOUT_EFFECT: [u8; 16] =
        [3, 5, 9, 11, 13, 14, 17, 28, 29, 35, 36, 37, 160, 161, 163, 164];
}

#[derive(Clone, Copy, Default)]
pub struct Event<'a> {
    pub kind: u8,
    pub seconds: u32,
    server_id: u32,
    /// Where it starts in its file, unless the server made it up for this connection.
    pub offset: Option<u32>,
    /// A reader that does not know its type may skip it.
    pub ignorable: bool,
    pub body: &'a [u8],
}

impl<'a> Event<'a> {
    pub fn of_kind(kind: u8) -> Self {
        Self { kind, ..Self::default() }
    }

    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut header = Reader(bytes);
        let (seconds, kind, server_id) =
            (header.uint(4)? as u32, header.byte()?, header.uint(4)? as u32);
        let (size, end, flags) = (header.uint(4)? as u32, header.uint(4)? as u32, header.uint(2)?);
        let offset = (end != 0).then(|| end.wrapping_sub(size));
        Ok(Self { kind, seconds, server_id, offset, ignorable: flags & 0x80 != 0, body: header.0 })
    }

    /// Tells this event from one at the same place in another log.
    pub fn fingerprint(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.seconds);
        // The server edits a format event as it sends it.
        hasher.update(if self.kind == kind::FORMAT { &[] } else { self.body });
        hasher.finalize()
    }
}

/// A connection that has been given over to sending the binlog.
pub struct Binlog {
    connection: Connection,
    checksums: bool,
}

pub enum Origin<'a> {
    After(&'a GtidSet),
    At { file: &'a str, offset: u32 },
}

impl Binlog {
    /// The server ends another reader's connection with the same `server_id`. Without one it
    /// disturbs nobody, and stops at the end of the log.
    pub async fn open(
        mut connection: Connection,
        origin: Origin<'_>,
        server_id: Option<u32>,
    ) -> Result<Self> {
        // Naming any checksum says that we can read them. Heartbeats are each second.
        let mut settings =
            "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', \
            @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, \
            @mariadb_slave_capability = 4"
                .to_owned();
        let mut flags = BinlogDumpFlags::empty();
        flags.set(BinlogDumpFlags::BINLOG_DUMP_NON_BLOCK, server_id.is_none());
        let server_id = server_id.unwrap_or(0);
        let by_file = ComBinlogDump::new(server_id).with_flags(flags).with_pos(FIRST_OFFSET);
        let request = match origin {
            Origin::At { file, offset } => {
                packet(&by_file.with_filename(file.as_bytes()).with_pos(offset))
            }
            Origin::After(gtids) if connection.mariadb => {
                settings += &format!(", @slave_connect_state = {}", quote_text(&gtids.to_string()));
                packet(&by_file)
            }
            Origin::After(gtids) => packet(
                &ComBinlogDumpGtid::new(server_id)
                    .with_pos(FIRST_OFFSET.into())
                    .with_sids(gtids.sids()?)
                    .with_flags(flags),
            ),
        };
        connection.execute(&settings).await?;
        connection.wire.command(&request).await?;
        connection.wire.patience = PATIENCE;
        Ok(Self { connection, checksums: false })
    }

    /// The next event, or nothing once the server has ended the stream.
    pub async fn next(&mut self) -> Result<Option<Event<'_>>> {
        let packet = self.connection.wire.read().await?;
        if is_end(packet) {
            return Ok(None);
        }
        let bytes = Reader(packet).at(1)?.0;
        let mut event = Event::parse(bytes)?;
        if event.kind == kind::FORMAT {
            self.checksums = event.body.iter().nth_back(CHECKSUM_BYTES) == Some(&1);
        } else if self.checksums {
            let Some((body, checksum)) = event.body.split_last_chunk() else {
                bail!("a binlog event has no checksum")
            };
            let computed = crc32fast::hash(&bytes[..bytes.len() - CHECKSUM_BYTES]);
            ensure!(computed == u32::from_le_bytes(*checksum), "a binlog event fails its checksum");
            event.body = body;
        }
        Ok(Some(event))
    }
}

/// The event that opens a transaction.
pub struct Opening {
    pub gtid: Gtid,
    pub committed_micros: i64,
    /// MariaDB says here what MySQL says with a `BEGIN` or `XA START` statement.
    pub begins: bool,
    pub starts_xa: bool,
    /// An `ALTER TABLE` that MariaDB logs as it starts or fails, and not as it commits.
    pub tentative: bool,
}

impl Opening {
    pub fn parse(event: &Event) -> Result<Self> {
        let mut body = Reader(event.body);
        let (gtid, committed_micros) = match event.kind {
            kind::MARIADB_GTID => return Self::parse_mariadb(event),
            kind::TAGGED_GTID => {
                let format = FormatDescriptionEvent::new(BinlogVersion::Version4);
                let context = BinlogCtx::new(event.body.len(), &format, event.kind);
                let tagged: GtidEvent = ParseBuf(event.body).parse(context)?;
                let tag = tagged.tag().map(ToString::to_string).unwrap_or_default();
                let gtid = Gtid::MySql {
                    server: Uuid::from_bytes(tagged.sid()),
                    tag,
                    number: tagged.gno(),
                };
                (gtid, tagged.immediate_commit_timestamp() as i64)
            }
            _ => {
                let (_flags, server, number) =
                    (body.byte()?, Uuid::from_bytes(body.array()?), body.uint(8)?);
                let micros = body.at(17)?.uint(7)? % (1 << 55);
                (Gtid::MySql { server, tag: String::new(), number }, micros as i64)
            }
        };
        Ok(Self { gtid, committed_micros, begins: false, starts_xa: false, tentative: false })
    }

    fn parse_mariadb(event: &Event) -> Result<Self> {
        const STANDALONE: u8 = 1;
        const GROUP_COMMIT: u8 = 2;
        const PREPARES_XA: u8 = 64;
        const ENDS_XA: u8 = 128;
        const STARTS_OR_ABANDONS_ALTER: u8 = 2 | 8;
        let mut body = Reader(event.body);
        let (number, domain, flags) = (body.uint(8)?, body.uint(4)? as u32, body.byte()?);
        let more_flags = body.0.get(if flags & GROUP_COMMIT == 0 { 0 } else { 8 }).unwrap_or(&0);
        Ok(Self {
            gtid: Gtid::MariaDb { domain, server: event.server_id, number },
            committed_micros: i64::from(event.seconds) * 1_000_000,
            begins: flags & STANDALONE == 0,
            starts_xa: flags & PREPARES_XA != 0,
            tentative: flags & (PREPARES_XA | ENDS_XA) == 0
                && more_flags & STARTS_OR_ABANDONS_ALTER != 0,
        })
    }
}

/// A statement, with the settings of its session that decide how it reads.
pub struct QueryEvent<'a> {
    pub database: &'a [u8],
    pub text: Cow<'a, [u8]>,
    pub sql_mode: u64,
    pub collation: Option<usize>,
}

impl<'a> QueryEvent<'a> {
    pub fn parse(event: &Event<'a>) -> Result<Self> {
        let mut body = Reader(event.body).at(8)?;
        let (database_bytes, _error, settings_bytes) = (body.byte()?, body.uint(2)?, body.uint(2)?);
        body.take(if event.kind == kind::LOAD_QUERY { 13 } else { 0 })?;
        let mut settings = Reader(body.take(settings_bytes as usize)?);
        let (database, _terminator) = (body.take(database_bytes.into())?, body.byte()?);
        let text =
            if event.kind == kind::COMPRESSED_QUERY { inflate(body.0)? } else { body.0.into() };
        let mut query = Self { database, text, sql_mode: 0, collation: None };
        // The two that matter come before any whose length is not fixed here.
        while !settings.is_empty() && query.collation.is_none() {
            match settings.byte()? {
                0 | 3 => drop(settings.take(4)?),
                1 => query.sql_mode = settings.uint(8)?,
                4 => query.collation = Some(settings.uint(2)? as usize),
                6 => drop(settings.prefixed(1)?),
                _ => break,
            }
        }
        Ok(query)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Insert,
    Update,
    PartialUpdate,
    Delete,
}

impl Verb {
    /// The verb of a type of event that holds rows.
    #[inline]
    pub fn of(kind: u8) -> Option<Self> {
        match kind {
            23 | 30 | 166 | 169 => Some(Self::Insert),
            24 | 31 | 167 | 170 => Some(Self::Update),
            25 | 32 | 168 | 171 => Some(Self::Delete),
            39 => Some(Self::PartialUpdate),
            _ => None,
        }
    }
}

pub struct RowsEvent<'a> {
    pub verb: Verb,
    pub column_count: usize,
    /// The columns that each row's image has, or for an update its image before.
    pub first_columns: &'a [u8],
    pub second_columns: &'a [u8],
    pub images: Cow<'a, [u8]>,
}

impl<'a> RowsEvent<'a> {
    #[inline]
    pub fn parse(event: &Event<'a>, verb: Verb) -> Result<Self> {
        let mut body = Reader(event.body).at(8)?;
        if matches!(event.kind, 30..=39 | 169..) {
            let extra_bytes = body.uint(2)? as usize;
            body.take(extra_bytes.saturating_sub(2))?;
        }
        let column_count = body.packed()?;
        let first_columns = body.take(column_count.div_ceil(8))?;
        let is_update = matches!(verb, Verb::Update | Verb::PartialUpdate);
        let second_columns = body.take(if is_update { first_columns.len() } else { 0 })?;
        let images = if event.kind >= 166 { inflate(body.0)? } else { body.0.into() };
        Ok(Self { verb, column_count, first_columns, second_columns, images })
    }
}
