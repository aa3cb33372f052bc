//! Transactions that also store how far a topic has been written.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use lakefeed_kafka::{Observer, without_value};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::TIMEOUT;

const POLL_PERIOD: Duration = Duration::from_millis(2);

/// The last part of a step that a topic has. It is kept as a consumer group's offset, which is the
/// one thing beside records that a transaction can commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bookmark {
    pub snapshot: u64,
    pub pass: u64,
    pub part: u64,
}

#[derive(Default)]
struct Reports {
    observer: Observer,
    undelivered: Mutex<Option<KafkaError>>,
}

impl ClientContext for Reports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.observer.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.observer.error(error, reason);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.undelivered.lock().get_or_insert_with(|| error.clone());
        }
    }
}

pub(super) struct Transactions {
    producer: BaseProducer<Reports>,
    /// Reads bookmarks, and never joins its group.
    consumer: BaseConsumer<Observer>,
    is_open: bool,
}

impl Transactions {
    /// Fences the last producer of this name, and ends the transaction that it left open.
    pub fn start(config: &ClientConfig, name: &str) -> Result<Self> {
        let producer: BaseProducer<Reports> = (config.clone().set("transactional.id", name))
            .create_with_context(Reports::default())
            .map_err(without_value)?;
        producer.init_transactions(TIMEOUT).context("cannot start transactions")?;
        let consumer = (config.clone().set("group.id", name).set("enable.auto.commit", "false"))
            .set("isolation.level", "read_committed")
            .create_with_context(Observer::default())
            .map_err(without_value)?;
        Ok(Self { producer, consumer, is_open: false })
    }

    pub fn bookmark(&self, topic: &str) -> Result<Option<Bookmark>> {
        let mut asked = TopicPartitionList::new();
        asked.add_partition(topic, 0);
        let found =
            self.consumer.committed_offsets(asked, TIMEOUT).context("cannot read the bookmark")?;
        let found = found.find_partition(topic, 0).context("the brokers gave no bookmark")?;
        found.error()?;
        let Offset::Offset(_) = found.offset() else { return Ok(None) };
        let numbers: Result<Vec<u64>, _> = found.metadata().split(' ').map(str::parse).collect();
        let Ok(&[snapshot, pass, part]) = numbers.as_deref() else {
            bail!("someone else has set the offsets of the sink's group for {topic}");
        };
        Ok(Some(Bookmark { snapshot, pass, part }))
    }

    pub fn send(&mut self, topic: &str, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.begin()?;
        let mut record =
            BaseRecord::<[u8], [u8]> { payload: value, ..BaseRecord::to(topic).key(key) };
        loop {
            match self.producer.send(record) {
                Ok(()) => return Ok(()),
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), unsent)) => {
                    record = unsent;
                    self.producer.poll(POLL_PERIOD);
                }
                Err((error, _)) => {
                    // After a record has failed, the library only says that the state is wrong.
                    self.producer.poll(POLL_PERIOD);
                    return Err(self
                        .producer
                        .context()
                        .undelivered
                        .lock()
                        .take()
                        .unwrap_or(error)
                        .into());
                }
            }
        }
    }

    /// Makes what was sent visible, together with the bookmark.
    pub fn commit(
        &mut self,
        topic: &str,
        Bookmark { snapshot, pass, part }: Bookmark,
    ) -> Result<()> {
        self.begin()?;
        // Each record has a time limit. The library's own wait goes in steps of 100 ms.
        while self.producer.in_flight_count() > 0 {
            self.producer.poll(POLL_PERIOD);
        }
        if let Some(error) = self.producer.context().undelivered.lock().take() {
            return Err(error.into());
        }
        let mut offsets = TopicPartitionList::new();
        let mut offset = offsets.add_partition(topic, 0);
        offset.set_offset(Offset::Offset(0))?;
        offset.set_metadata(format!("{snapshot} {pass} {part}"));
        let group =
            self.consumer.group_metadata().ok_or_else(|| anyhow!("the client has no group"))?;
        self.producer.send_offsets_to_transaction(&offsets, &group, TIMEOUT)?;
        self.producer.commit_transaction(TIMEOUT)?;
        self.is_open = false;
        Ok(())
    }

    fn begin(&mut self) -> Result<()> {
        if !self.is_open {
            self.producer.begin_transaction()?;
            self.is_open = true;
        }
        Ok(())
    }
}
