//! Questions to the brokers. They have a connection of their own, so none waits behind a fetch.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use chrono::{DateTime, Utc};
use lakefeed_project::TopicShare;
use rdkafka::consumer::{CommitMode, Consumer as _};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList};

use crate::client::{Connector, Consumer};
use crate::describe::describe;

const TIMEOUT: Duration = Duration::from_secs(10);

/// By partition, the offset of the next message.
pub(crate) type Offsets = BTreeMap<i32, i64>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Topic {
    pub cluster_id: String,
    pub name: String,
    pub id: String,
    pub partitions: i32,
    pub share: TopicShare,
}

impl Topic {
    /// The partitions that this source reads.
    pub fn own(&self) -> impl Iterator<Item = i32> {
        (0..self.partitions).filter(|partition| self.share.has(*partition))
    }
}

/// Dropping it blocks for a moment, so it belongs on a thread of its own.
pub(crate) struct Cluster {
    consumer: Consumer,
    topic: String,
    share: TopicShare,
}

fn partition_list(
    topic: &str,
    offsets: impl IntoIterator<Item = (i32, Offset)>,
) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition_offset(topic, partition, offset)?;
    }
    Ok(list)
}

pub(crate) fn offset_list(topic: &str, offsets: &Offsets) -> Result<TopicPartitionList> {
    partition_list(topic, offsets.iter().map(|(partition, at)| (*partition, Offset::Offset(*at))))
}

/// The partitions that have a definite offset.
fn offsets_in(list: &TopicPartitionList) -> Offsets {
    let definite = list.elements().into_iter().filter_map(|entry| match entry.offset() {
        Offset::Offset(offset) => Some((entry.partition(), offset)),
        _ => None,
    });
    definite.collect()
}

/// The library itself would notice new partitions only after minutes.
pub(crate) fn refresh_partitions(consumer: &Consumer, topic: &str) -> Result<()> {
    let metadata = consumer.fetch_metadata(Some(topic), TIMEOUT);
    metadata.map(drop).with_context(|| format!("cannot read the partitions of {topic}"))
}

impl Cluster {
    pub fn new(connector: &Connector, topic: &str, share: TopicShare) -> Result<Self> {
        Ok(Self { consumer: connector.consumer()?, topic: topic.into(), share })
    }

    pub fn topic(&self) -> Result<Topic> {
        let name = self.topic.clone();
        let described = describe(&self.consumer, &name, TIMEOUT);
        self.serve_events();
        let described = match described {
            Ok(Ok(described)) => described,
            Ok(Err(RDKafkaErrorCode::UnknownTopicOrPartition)) => bail!("there is no topic {name}"),
            Ok(Err(code)) => bail!("cannot read the topic {name}: {code}"),
            Err(error) => {
                let cause = self.consumer.context().last_failure.lock().take();
                return Err(cause
                    .map_or(error, |cause| anyhow!(cause))
                    .context("no broker answers"));
            }
        };
        let cluster_id = self.consumer.client().fetch_cluster_id(TIMEOUT).unwrap_or_default();
        Ok(Topic {
            cluster_id,
            name,
            id: described.id,
            partitions: described.partitions,
            share: self.share,
        })
    }

    /// Lets the library's reports reach their callbacks.
    fn serve_events(&self) {
        let started = Instant::now();
        // A poll that serves a report gives `None` too, so only the queue's length can tell.
        while self.pending_events() > 0 && started.elapsed() < TIMEOUT {
            self.consumer.poll(Duration::ZERO);
        }
    }

    fn pending_events(&self) -> usize {
        use rdkafka::bindings as c;
        // SAFETY: the client is alive, and the queue's handle is given back at once.
        unsafe {
            let queue = c::rd_kafka_queue_get_main(self.consumer.client().native_ptr());
            let length = c::rd_kafka_queue_length(queue);
            c::rd_kafka_queue_destroy(queue);
            length
        }
    }

    pub fn refresh_partitions(&self) -> Result<()> {
        refresh_partitions(&self.consumer, &self.topic)
    }

    pub fn beginnings(&self, topic: &Topic) -> Result<Offsets> {
        self.every_offset(topic, Offset::Beginning)
    }

    /// Where the committed messages end, which is before any open transaction.
    pub fn ends(&self, topic: &Topic) -> Result<Offsets> {
        self.every_offset(topic, Offset::End)
    }

    /// Leaves out the partitions that have no message at or after the time.
    pub fn offsets_at(&self, topic: &Topic, time: DateTime<Utc>) -> Result<Offsets> {
        self.look_up(topic, Offset::Offset(time.timestamp_millis().max(0)))
    }

    fn every_offset(&self, topic: &Topic, which: Offset) -> Result<Offsets> {
        let offsets = self.look_up(topic, which)?;
        if offsets.len() != topic.own().count() {
            bail!("some partitions of {} gave no offset", topic.name);
        }
        Ok(offsets)
    }

    fn look_up(&self, topic: &Topic, time: Offset) -> Result<Offsets> {
        let asked = partition_list(&topic.name, topic.own().map(|each| (each, time)))?;
        if asked.count() == 0 {
            return Ok(Offsets::new());
        }
        let found = self.consumer.offsets_for_times(asked, TIMEOUT).and_then(|found| {
            found.elements().iter().try_for_each(|entry| entry.error())?;
            Ok(offsets_in(&found))
        });
        found.with_context(|| format!("cannot read the offsets of {}", topic.name))
    }

    /// Tells the consumer group how far the lake has come. Nothing reads it back.
    pub fn mirror(&self, offsets: &Offsets, mode: CommitMode) -> Result<()> {
        if offsets.is_empty() {
            return Ok(());
        }
        Ok(self.consumer.commit(&offset_list(&self.topic, offsets)?, mode)?)
    }

    pub fn mirror_failure(&self) -> Option<String> {
        self.consumer.context().mirror_failure.lock().clone()
    }
}
