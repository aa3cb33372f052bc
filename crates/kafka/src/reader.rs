//! The thread that polls messages into batches.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender, TryRecvError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use lakefeed_formats::Message;
use rdkafka::error::RDKafkaErrorCode;

use crate::client::Connector;
use crate::cluster::Offsets;
use crate::fetch::{Fetched, Fetcher};

/// A batch ends when nothing has come for so long, or at this age.
const LULL: Duration = Duration::from_millis(2);
const LONGEST_BATCH: Duration = Duration::from_millis(50);
/// So much at once is a backlog, whose batches are worth filling between fetches.
const BULK_BYTES: usize = 1 << 20;
const BULK_LULL: Duration = Duration::from_millis(40);
const LONGEST_BULK_BATCH: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_millis(100);

/// Messages copied end to end. Its buffers are used again.
#[derive(Default)]
pub(crate) struct Batch {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// How far it brings the partitions that it touches.
    pub offsets: Offsets,
    started: Option<Instant>,
    /// The time of its last message.
    pub timestamp_millis: Option<i64>,
}

struct Entry {
    partition: i32,
    offset: i64,
    key: Option<Range<u32>>,
    value: Option<Range<u32>>,
}

impl Batch {
    pub fn messages(&self) -> Vec<Message<'_>> {
        let part = |range: &Option<Range<u32>>| {
            range.as_ref().map(|range| &self.bytes[range.start as usize..range.end as usize])
        };
        self.entries.iter().map(|e| Message { key: part(&e.key), value: part(&e.value) }).collect()
    }

    /// A message's partition and offset.
    pub fn place(&self, message: usize) -> (i32, i64) {
        (self.entries[message].partition, self.entries[message].offset)
    }

    fn push(&mut self, message: &Fetched) {
        let mut keep = |part: &[u8]| {
            let start = self.bytes.len() as u32;
            self.bytes.extend_from_slice(part);
            start..self.bytes.len() as u32
        };
        let (key, value) = (message.key().map(&mut keep), message.value().map(keep));
        self.entries.push(Entry {
            partition: message.partition(),
            offset: message.offset(),
            key,
            value,
        });
        self.timestamp_millis = message.timestamp_millis();
    }

    fn size(&self) -> usize {
        self.bytes.len() + self.entries.len() * size_of::<Entry>()
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.entries.clear();
        self.offsets.clear();
        (self.started, self.timestamp_millis) = (None, None);
    }
}

/// Dropping it ends the thread.
pub(crate) struct Reader {
    /// Weak, so that the wait for the consumer to close falls to the other thread.
    fetcher: Weak<Fetcher>,
    batches: Receiver<Result<Batch>>,
    spent: Sender<Batch>,
}

struct Poller {
    limits: Option<Offsets>,
    batch_bytes: usize,
    batches: SyncSender<Result<Batch>>,
    spares: Receiver<Batch>,
    batch: Batch,
    /// The last batch was large, so the brokers probably have more.
    is_behind: bool,
    is_over: bool,
}

impl Reader {
    /// With `limits`, messages at or past them are left out.
    pub fn start(
        connector: &Connector,
        topic: &str,
        limits: Option<Offsets>,
        batch_bytes: usize,
    ) -> Result<Self> {
        let fetcher = Arc::new(Fetcher::new(connector.consumer()?, topic));
        let (sender, batches) = mpsc::sync_channel(1);
        let (spent, spares) = mpsc::channel();
        let reader = Self { fetcher: Arc::downgrade(&fetcher), batches, spent };
        let (batch, is_behind, is_over) = Default::default();
        let poller =
            Poller { limits, batch_bytes, batches: sender, spares, batch, is_behind, is_over };
        std::thread::Builder::new()
            .name("kafka-poll".into())
            .spawn(move || poller.run(&fetcher))?;
        Ok(reader)
    }

    pub fn assign(&self, offsets: &Offsets) -> Result<()> {
        // If the thread has ended, the next batch is its error.
        match self.fetcher.upgrade() {
            Some(fetcher) if !offsets.is_empty() => fetcher.assign(offsets),
            _ => Ok(()),
        }
    }

    pub fn next(&self, timeout: Duration) -> Result<Option<Batch>> {
        match self.batches.recv_timeout(timeout) {
            Ok(batch) => batch.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!("the Kafka reader has stopped"),
        }
    }

    pub fn give_back(&self, batch: Batch) {
        self.spent.send(batch).ok();
    }
}

impl Poller {
    fn run(mut self, fetcher: &Fetcher) {
        while !self.is_over {
            let is_bulk = self.is_behind || self.batch.size() >= BULK_BYTES;
            let patience = match self.batch.started {
                None => IDLE_POLL,
                Some(_) if is_bulk => BULK_LULL,
                Some(_) => LULL,
            };
            let has_fetched = fetcher.drain(patience, |fetched| self.take(&fetched));
            let longest = if is_bulk { LONGEST_BULK_BATCH } else { LONGEST_BATCH };
            match self.batch.started {
                Some(started) if !has_fetched || started.elapsed() > longest => self.send(),
                Some(_) => {}
                None => self.rest(),
            }
            // Logs and errors that belong to no partition arrive here.
            if let Some(Err(error)) = fetcher.consumer.poll(Duration::ZERO)
                && let Some(code) = error.rdkafka_error_code()
            {
                self.fail(code, &error.to_string());
            }
        }
    }

    fn limit(&self, partition: i32) -> i64 {
        self.limits.as_ref().map_or(i64::MAX, |limits| limits.get(&partition).copied().unwrap_or(0))
    }

    fn take(&mut self, fetched: &Fetched) {
        if self.is_over {
            return;
        }
        let (partition, offset) = (fetched.partition(), fetched.offset());
        self.batch.started.get_or_insert_with(Instant::now);
        match fetched.error() {
            None if offset < self.limit(partition) => self.batch.push(fetched),
            // This also passes transaction markers and aborted messages.
            None | Some(RDKafkaErrorCode::PartitionEOF) => {
                self.batch.offsets.insert(partition, offset.min(self.limit(partition)));
            }
            Some(code) => {
                self.fail(code, &String::from_utf8_lossy(fetched.value().unwrap_or_default()))
            }
        }
        if self.batch.size() >= self.batch_bytes {
            self.send();
        }
    }

    fn send(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        for run in batch.entries.chunk_by(|a, b| a.partition == b.partition) {
            let Entry { partition, offset, .. } = run[run.len() - 1];
            let next = batch.offsets.entry(partition).or_default();
            *next = (offset + 1).max(*next);
        }
        self.is_behind = batch.size() >= self.batch_bytes;
        self.is_over = self.is_over || self.batches.send(Ok(batch)).is_err();
        self.batch = self.spares.try_recv().unwrap_or_default();
        self.batch.clear();
    }

    /// Frees the spare buffers, and learns whether the reader is gone.
    fn rest(&mut self) {
        self.is_behind = false;
        self.is_over |= matches!(self.spares.try_recv(), Err(TryRecvError::Disconnected));
    }

    /// After some errors the library reconnects and goes on where it was. After others, such as a
    /// batch that does not decompress, it may go on past the messages, so reading starts afresh.
    fn fail(&mut self, code: RDKafkaErrorCode, detail: &str) {
        use RDKafkaErrorCode::*;
        if matches!(
            code,
            BrokerTransportFailure
                | AllBrokersDown
                | Resolve
                | OperationTimedOut
                | GroupAuthorizationFailed
        ) {
            return tracing::debug!("{detail}");
        }
        self.is_over = true;
        self.batches.send(Err(anyhow!("cannot read the topic: {detail}"))).ok();
    }
}
