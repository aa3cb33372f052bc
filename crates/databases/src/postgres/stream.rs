//! The replication connection: the log comes in, and confirmations go out.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::{BufMut, BytesMut};
use lakefeed_sources::Feed;
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::frontend;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::JoinSet;

use super::pgoutput::Decoder;
use super::slot::{self, WalPosition};
use super::types::EPOCH_MICROS;
use super::wire::{Connection, Outgoing, ServerError};
use super::{Postgres, publication};
use crate::capture::Capture;
use crate::driver::Reader;

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const SLOT_REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// The server speaks up after half of its own timeout, even while it skips a long transaction.
const SENDER_TIMEOUT: &str = "SET wal_sender_timeout = '30s'";
const PATIENCE: Duration = Duration::from_secs(40);
/// A slot stays taken for a moment after its last reader went away.
const SLOT_IN_USE: &str = "55006";
const SLOT_ATTEMPTS: u32 = 25;
const SLOT_PAUSE: Duration = Duration::from_millis(200);

pub async fn follow(
    server: &Postgres,
    reader: &Reader,
    capture: &mut Capture<WalPosition>,
) -> Result<(), lakefeed_sources::SourceError> {
    let (Connection { mut incoming, outgoing }, timeline) =
        start_when_free(server, reader, capture.position()).await?;
    incoming.patience = Some(PATIENCE);
    let asked = Arc::new(Notify::new());
    let (stop, stopped) = oneshot::channel();
    let mut tasks = JoinSet::new();
    tasks.spawn(confirm(outgoing, capture.durable(), asked.clone(), stopped));
    tasks.spawn(report_slot(server.clone(), reader.clone(), capture.feed().clone()));

    let mut decoder = Decoder::new(server, timeline);
    while let Some(message) = capture.next(incoming.message()).await? {
        let mut fields = match message? {
            (b'd', fields) => fields,
            (b'c' | b'C', _) => return Err(anyhow::anyhow!("the server is shutting down").into()),
            _ => continue,
        };
        if fields.u8()? == b'w' {
            // Two positions and a time, none of which marks a boundary.
            fields.take(24)?;
            decoder.decode(fields, capture).await?;
            continue;
        }
        let (sent, _time, wants_reply) = (fields.u64()?, fields.i64()?, fields.u8()? == 1);
        decoder.keepalive(sent, capture);
        if wants_reply {
            // A server that is shutting down waits until we confirm all that it sent.
            capture.checkpoint_soon();
            asked.notify_one();
        }
    }
    // The server has taken the last confirmation and freed the slot once it hangs up.
    drop(stop);
    let hung_up = async { while incoming.message().await.is_ok() {} };
    tokio::time::timeout(STATUS_INTERVAL, hung_up).await.ok();
    Ok(())
}

async fn start_when_free(
    server: &Postgres,
    reader: &Reader,
    from: &WalPosition,
) -> Result<(Connection, u32)> {
    for _ in 1..SLOT_ATTEMPTS {
        match start(server, reader, from).await {
            Err(error)
                if error.downcast_ref().is_some_and(|e: &ServerError| e.code == SLOT_IN_USE) =>
            {
                tokio::time::sleep(SLOT_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
    start(server, reader, from).await
}

async fn start(
    server: &Postgres,
    reader: &Reader,
    from: &WalPosition,
) -> Result<(Connection, u32)> {
    let mut connection = Connection::open(&server.address, true).await?;
    // The server would silently start at the slot's position if that were further on.
    if let Some(gap) = slot::find_gap(&mut connection, reader, from).await? {
        bail!(gap);
    }
    let timeline = slot::identify(&mut connection).await?.timeline;
    connection.query(SENDER_TIMEOUT).await?;
    let command = format!(
        "START_REPLICATION SLOT {} LOGICAL {from} (proto_version '1', publication_names {})",
        slot::name(reader),
        escape_literal(&publication::name(reader))
    );
    connection.send_query(&command).await?;
    while connection.incoming.message().await?.0 != b'W' {}
    Ok((connection, timeline))
}

/// Runs on its own, so that the server hears from us however long the lake takes.
async fn confirm(
    mut outgoing: Outgoing,
    durable: watch::Receiver<WalPosition>,
    asked: Arc<Notify>,
    mut stopped: oneshot::Receiver<()>,
) -> Result<()> {
    let mut timer = tokio::time::interval(STATUS_INTERVAL);
    timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let (wants_reply, last) = tokio::select! {
            _ = timer.tick() => (true, false),
            () = asked.notified() => (false, false),
            _ = &mut stopped => (false, true),
        };
        let lsn = durable.borrow().lsn;
        let mut status = BytesMut::from(&b"r"[..]);
        // As written, flushed and applied.
        (0..3).for_each(|_| status.put_u64(lsn));
        status.put_i64(chrono::Utc::now().timestamp_micros() - EPOCH_MICROS);
        status.put_u8(wants_reply.into());
        let write = |out: &mut BytesMut| {
            frontend::CopyData::new(status)?.write(out);
            if last {
                frontend::terminate(out);
            }
            Ok(())
        };
        outgoing.send(write).await?;
        if last {
            return Ok(());
        }
    }
}

async fn report_slot(server: Postgres, reader: Reader, feed: Arc<Feed>) -> Result<()> {
    loop {
        let slot = async { slot::find(&mut *server.lease().await?, &reader).await };
        // If the server is gone, the log's own connection says so.
        let slot = slot.await.ok().flatten();
        feed.report(|progress| {
            progress.retained_bytes = slot.as_ref().and_then(|slot| slot.retained_bytes);
            progress.lag_bytes = slot.as_ref().and_then(|slot| slot.lag_bytes);
        });
        tokio::time::sleep(SLOT_REPORT_INTERVAL).await;
    }
}
