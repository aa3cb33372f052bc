//! Follows the binlog from one transaction to the next.

use anyhow::{Context, Result, anyhow, ensure};
use lakefeed_sources::SourceError;

use super::changes::Changes;
use super::charset::{Charsets, Unlearned};
use super::connection::{Connection, UTF8MB4};
use super::event::{Binlog, Event, Opening, Origin, QueryEvent, Verb, kind};
use super::gtid::GtidSet;
use super::nested::{Held, Nested};
use super::position::{BinlogPosition, server_identity};
use super::reader::Reader;
use super::statement::{self, Effect, Statement, Target};
use super::tokens::tokenize;
use crate::address::Address;
use crate::capture::Capture;

const STRICT_MODES: u64 = 1 << 21 | 1 << 22;

struct Transaction {
    opening: Opening,
    offset: u32,
    fingerprint: u32,
    /// The lake has it already, and it is read only for the XA transactions that it prepares or ends.
    known: bool,
    /// Events that may yet be undone: those of an XA transaction, or after a savepoint.
    held: Option<Held>,
}

struct Prepared {
    xid: String,
    events: Held,
    /// What to ask the server for, to be sent it again.
    read_from: GtidSet,
}

struct Stream {
    server: String,
    file: String,
    changes: Changes,
    open: Option<Transaction>,
    /// Oldest first.
    prepared: Vec<Prepared>,
    /// How far reading has come, while that is still behind the lake's position.
    rereading: Option<GtidSet>,
    /// Read to their end before the server's next event, innermost last.
    nested: Vec<Nested>,
}

pub async fn follow(
    address: &Address,
    server_id: u32,
    capture: &mut Capture<BinlogPosition>,
) -> Result<(), SourceError> {
    let mut connection = Connection::open(address).await?;
    let [name_case] = connection.row("SELECT @@lower_case_table_names").await?;
    let charsets = Charsets::with_collations(&mut connection).await?;
    let mut stream = Stream {
        server: server_identity(&mut connection).await?,
        file: String::new(),
        changes: Changes::new(charsets, connection.mariadb, name_case != "0"),
        open: None,
        prepared: Vec::new(),
        rereading: capture.position().undecided_from.clone(),
        nested: Vec::new(),
    };
    let origin = Origin::After(capture.position().read_from());
    let mut binlog = Binlog::open(connection, origin, Some(server_id)).await?;
    let mut buffer = Vec::new();
    loop {
        let event = if let Some(nested) = stream.nested.last_mut() {
            if nested.is_finished()? {
                stream.nested.pop();
                continue;
            }
            capture.next(async { nested.next(&mut buffer) }).await?
        } else {
            capture
                .next(async { binlog.next().await?.context("the server ended the binlog stream") })
                .await?
        };
        let Some(event) = event.transpose()? else { return Ok(()) };
        loop {
            match stream.take(&event, capture) {
                Ok(true) => break,
                Ok(false) => return Err(unreadable(&event, &stream.file)),
                // The event has had no effect yet, so it can be taken again.
                Err(error) => {
                    let Unlearned(name) = error.downcast()?;
                    let mut connection = Connection::open(address).await?;
                    stream.changes.charsets.learn(&mut connection, &name).await?;
                }
            }
        }
    }
}

fn unreadable(event: &Event, file: &str) -> SourceError {
    let what = match event.kind {
        kind::ANONYMOUS_GTID => "a transaction without a GTID".to_owned(),
        other => format!("an event of the unknown type {other}"),
    };
    SourceError::NeedsPerson {
        message: format!("{file} has {what} at offset {}", event.offset.unwrap_or_default()),
        hint: "`lakefeed check` tests the server's settings; `lakefeed resync` starts from the present".to_owned(),
    }
}

impl Stream {
    /// Returns false for an event that can be neither read nor skipped.
    #[inline]
    fn take(&mut self, event: &Event, capture: &mut Capture<BinlogPosition>) -> Result<bool> {
        if let Some(verb) = Verb::of(event.kind) {
            if self.counts_now(event)? {
                self.changes.add_rows(event, verb, capture)?;
            }
            return Ok(true);
        }
        match event.kind {
            kind::TABLE_MAP => {
                if self.counts_now(event)? {
                    self.changes.map_table(event.body)?;
                }
            }
            kind::GTID | kind::TAGGED_GTID | kind::MARIADB_GTID => self.begin(event, capture)?,
            kind::QUERY | kind::COMPRESSED_QUERY | kind::LOAD_QUERY => {
                self.statement(event, capture)?
            }
            kind::COMMIT => self.commit(capture)?,
            kind::XA_PREPARE => self.prepare(event, capture)?,
            kind::PAYLOAD => self.nested.push(Nested::from_payload(event.body)?),
            kind::ROTATE => {
                self.file = String::from_utf8_lossy(Reader(event.body).at(8)?.0).into_owned()
            }
            kind::HEARTBEAT | kind::HEARTBEAT_V2 if self.open.is_none() => capture.advance(|_| {}),
            kind::INCIDENT => {
                self.copy_all("the server says that its binlog misses changes", capture)?;
                if self.open.is_some() {
                    self.commit(capture)?;
                }
            }
            kind::FORMAT | kind::HEARTBEAT | kind::HEARTBEAT_V2 => {}
            other => return Ok(event.ignorable || kind::WITHOUT_EFFECT.contains(&other)),
        }
        Ok(true)
    }

    fn transaction(&mut self) -> Result<&mut Transaction> {
        self.open
            .as_mut()
            .ok_or_else(|| anyhow!("{} has a change outside any transaction", self.file))
    }

    /// Whether to apply a change. One that may yet be undone is put aside instead.
    #[inline]
    fn counts_now(&mut self, event: &Event) -> Result<bool> {
        let transaction = self.transaction()?;
        match &mut transaction.held {
            Some(held) => held.push(event).map(|()| false),
            None => Ok(!transaction.known),
        }
    }

    fn begin(&mut self, event: &Event, capture: &Capture<BinlogPosition>) -> Result<()> {
        ensure!(self.open.is_none(), "{} has a transaction that never ends", self.file);
        let opening = Opening::parse(event)?;
        self.open = Some(Transaction {
            offset: event.offset.unwrap_or_default(),
            fingerprint: event.fingerprint(),
            known: self.rereading.is_some() && capture.position().gtids.has(&opening.gtid),
            held: opening.starts_xa.then(Held::default),
            opening,
        });
        Ok(())
    }

    fn commit(&mut self, capture: &mut Capture<BinlogPosition>) -> Result<()> {
        if let Some(held) = self.transaction()?.held.take() {
            return self.release(held);
        }
        let transaction = self.open.take().context("no transaction is open")?;
        self.changes.end_transaction();
        if let Some(read) = self.rereading.as_mut().filter(|_| transaction.known) {
            read.add(transaction.opening.gtid);
            return Ok(());
        }
        self.rereading = None;
        capture.committed_at(transaction.opening.committed_micros);
        capture.advance(|position| {
            position.gtids.add(transaction.opening.gtid);
            position.undecided_from = self.prepared.first().map(|oldest| oldest.read_from.clone());
            let witness = &mut position.witness;
            witness.server.clone_from(&self.server);
            witness.file.clone_from(&self.file);
            (witness.offset, witness.fingerprint) = (transaction.offset, transaction.fingerprint);
        });
        Ok(())
    }

    fn statement(&mut self, event: &Event, capture: &mut Capture<BinlogPosition>) -> Result<()> {
        // The terminator of the database's name, and then the whole statement.
        if event.body.ends_with(b"\0BEGIN") {
            self.transaction()?.opening.begins = true;
            return Ok(());
        }
        let query = QueryEvent::parse(event)?;
        let charset =
            self.changes.charsets.of_collation(query.collation.unwrap_or(UTF8MB4.into()))?;
        let tokens = tokenize(charset.decode(&query.text, &mut String::new()), query.sql_mode);
        match statement::parse(&tokens, &String::from_utf8_lossy(query.database)) {
            Statement::Begin => self.transaction()?.opening.begins = true,
            Statement::Commit => self.commit(capture)?,
            Statement::XaStart => {
                let transaction = self.transaction()?;
                transaction.opening.begins = true;
                transaction.held = Some(Held::default());
            }
            Statement::XaEnd { xid, commit } => self.decide(&xid, commit, capture)?,
            Statement::Savepoint(name) => {
                self.transaction()?.held.get_or_insert_default().mark(name)
            }
            Statement::RollbackTo(name) => {
                if !self.transaction()?.held.get_or_insert_default().roll_back_to(&name)? {
                    self.changes.roll_back(capture)?;
                }
            }
            Statement::Rollback => {
                self.transaction()?.held = None;
                self.changes.roll_back(capture)?;
                self.commit(capture)?;
            }
            Statement::Effects(effects) => {
                if !self.transaction()?.opening.tentative && self.counts_now(event)? {
                    for (target, effect) in &effects {
                        self.changes.affect(
                            target,
                            effect,
                            query.sql_mode & STRICT_MODES != 0,
                            capture,
                        )?;
                    }
                }
                if !self.transaction()?.opening.begins {
                    self.commit(capture)?;
                }
            }
        }
        Ok(())
    }

    fn prepare(&mut self, event: &Event, capture: &mut Capture<BinlogPosition>) -> Result<()> {
        let mut body = Reader(event.body);
        let (also_commits, format) = (body.byte()? != 0, body.uint(4)?);
        let (global_bytes, branch_bytes) = (body.uint(4)?, body.uint(4)?);
        let mut hex = |length: u64| -> Result<String> {
            Ok(body.take(length as usize)?.iter().map(|byte| format!("{byte:02x}")).collect())
        };
        let xid = format!("{},{},{format}", hex(global_bytes)?, hex(branch_bytes)?);
        let events = self
            .transaction()?
            .held
            .take()
            .context("the binlog prepares a transaction that is not XA")?;
        if also_commits {
            return self.release(events);
        }
        let read_from = self.rereading.as_ref().unwrap_or(&capture.position().gtids).clone();
        self.prepared.push(Prepared { xid, events, read_from });
        self.commit(capture)
    }

    fn decide(
        &mut self,
        xid: &str,
        commit: bool,
        capture: &mut Capture<BinlogPosition>,
    ) -> Result<()> {
        let index = self.prepared.iter().position(|prepared| prepared.xid == xid);
        match index.map(|index| self.prepared.remove(index)) {
            _ if !commit || self.transaction()?.known => {}
            Some(prepared) => return self.release(prepared.events),
            None => self.copy_all(
                "an XA transaction committed that was prepared before reading began",
                capture,
            )?,
        }
        self.commit(capture)
    }

    /// Has the held events read as those of the open transaction, which they then end.
    fn release(&mut self, mut events: Held) -> Result<()> {
        self.transaction()?.opening.begins = true;
        events.push(&Event::of_kind(kind::COMMIT))?;
        self.nested.push(events.into_nested()?);
        Ok(())
    }

    fn copy_all(&self, reason: &'static str, capture: &mut Capture<BinlogPosition>) -> Result<()> {
        self.changes.affect(&Target::default(), &Effect::Unlogged(reason), true, capture)
    }
}
