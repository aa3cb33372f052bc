//! The thread that polls messages into batches.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use lakefeed_formats::Message;
use rdkafka::Message as _;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;

use crate::client::{Connector, Consumer};
use crate::cluster::{Offsets, offset_list, offsets_in, refresh_partitions};

/// A batch ends when nothing has come for so long.
const LULL: Duration = Duration::from_millis(2);
const LONGEST_BATCH: Duration = Duration::from_millis(50);
const IDLE_POLL: Duration = Duration::from_millis(100);
/// The clock is read once in so many messages.
const CLOCK_INTERVAL: usize = 16;

/// Messages copied end to end. Its buffers are used again.
#[derive(Default)]
pub(crate) struct Batch {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// How far it brings the partitions that it touches.
    pub offsets: Offsets,
    /// The partitions that had nothing more to give.
    pub drained: BTreeSet<i32>,
    /// The time of one of its last messages.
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

    fn push(&mut self, message: &BorrowedMessage) {
        let mut keep = |part: &[u8]| {
            let start = self.bytes.len() as u32;
            self.bytes.extend_from_slice(part);
            start..self.bytes.len() as u32
        };
        let (key, value) = (message.key().map(&mut keep), message.payload().map(keep));
        if self.entries.len().is_multiple_of(CLOCK_INTERVAL) {
            self.timestamp_millis = message.timestamp().to_millis();
        }
        self.entries.push(Entry {
            partition: message.partition(),
            offset: message.offset(),
            key,
            value,
        });
    }

    fn size(&self) -> usize {
        self.bytes.len() + self.entries.len() * size_of::<Entry>()
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.entries.clear();
        self.offsets.clear();
        self.drained.clear();
    }
}

/// Dropping it ends the thread.
pub(crate) struct Reader {
    consumer: Option<Arc<Consumer>>,
    topic: String,
    batches: Receiver<Result<Batch>>,
    spent: Sender<Batch>,
    stop: Arc<AtomicBool>,
}

struct Poller {
    consumer: Arc<Consumer>,
    limits: Option<Offsets>,
    batch_bytes: usize,
    stop: Arc<AtomicBool>,
}

impl Reader {
    /// With `limits`, messages at or past them are left out.
    pub fn start(
        connector: &Connector,
        topic: &str,
        limits: Option<Offsets>,
        batch_bytes: usize,
    ) -> Result<Self> {
        let (consumer, stop) = (Arc::new(connector.consumer()?), Arc::<AtomicBool>::default());
        let (sender, batches) = mpsc::sync_channel(1);
        let (spent, spares) = mpsc::channel();
        let poller = Poller { consumer: consumer.clone(), limits, batch_bytes, stop: stop.clone() };
        std::thread::Builder::new()
            .name("kafka-poll".into())
            .spawn(move || poller.run(&sender, &spares))?;
        Ok(Self { consumer: Some(consumer), topic: topic.into(), batches, spent, stop })
    }

    pub fn assign(&self, offsets: &Offsets) -> Result<()> {
        if let Some(consumer) = self.consumer.as_ref().filter(|_| !offsets.is_empty()) {
            refresh_partitions(consumer, &self.topic)?;
            consumer.incremental_assign(&offset_list(&self.topic, offsets)?)?;
        }
        Ok(())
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

impl Drop for Reader {
    fn drop(&mut self) {
        // In this order, so that the wait for the consumer to close falls to the other thread.
        self.consumer = None;
        self.stop.store(true, Ordering::Release);
    }
}

impl Poller {
    fn run(self, batches: &SyncSender<Result<Batch>>, spares: &Receiver<Batch>) {
        while !self.stop.load(Ordering::Acquire) {
            let mut batch = spares.try_recv().unwrap_or_default();
            batch.clear();
            let filled = self.fill(&mut batch).map(|()| batch);
            let has_failed = filled.is_err();
            if batches.send(filled).is_err() || has_failed {
                return;
            }
        }
    }

    fn limit(&self, partition: i32) -> i64 {
        self.limits.as_ref().map_or(i64::MAX, |limits| limits.get(&partition).copied().unwrap_or(0))
    }

    fn fill(&self, batch: &mut Batch) -> Result<()> {
        let mut started = None;
        for polls in 1usize.. {
            match self.consumer.poll(if started.is_some() { LULL } else { IDLE_POLL }) {
                Some(Ok(message)) if message.offset() < self.limit(message.partition()) => {
                    batch.push(&message);
                }
                Some(Ok(beyond)) => _ = batch.drained.insert(beyond.partition()),
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    batch.drained.insert(partition);
                }
                Some(Err(error)) if is_passing(&error) => tracing::debug!("{error}"),
                Some(Err(error)) => return Err(anyhow!(error).context("cannot read the topic")),
                None if started.is_some() || self.stop.load(Ordering::Acquire) => break,
                None => continue,
            }
            let started = started.get_or_insert_with(Instant::now);
            let is_old = polls.is_multiple_of(CLOCK_INTERVAL) && started.elapsed() > LONGEST_BATCH;
            if is_old || batch.size() >= self.batch_bytes {
                break;
            }
        }
        // The consumer's position also passes transaction markers and aborted messages.
        if !batch.drained.is_empty() {
            let positions = offsets_in(&self.consumer.position()?).into_iter();
            batch.offsets =
                positions.map(|(each, next)| (each, next.min(self.limit(each)))).collect();
        }
        for run in batch.entries.chunk_by(|a, b| a.partition == b.partition) {
            let Entry { partition, offset, .. } = run[run.len() - 1];
            let next = batch.offsets.entry(partition).or_default();
            *next = (offset + 1).max(*next);
        }
        Ok(())
    }
}

/// After these the library reconnects and goes on where it was. After others, such as a batch
/// that does not decompress, it may go on past the messages, so reading starts afresh.
fn is_passing(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        error,
        KafkaError::MessageConsumption(
            BrokerTransportFailure
                | AllBrokersDown
                | Resolve
                | OperationTimedOut
                | GroupAuthorizationFailed
        )
    )
}
