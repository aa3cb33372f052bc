//! A change of `share`, in which each partition that moves is cut at one offset: the old writer
//! keeps the messages before it, and the new one reads those from it on.

use lakefeed_project::TopicShare;
use lakefeed_sources::SourceError;
use serde::{Deserialize, Serialize};

use crate::cluster::{Offsets, Topic};
use crate::position::Position;

/// Which messages handovers have left to this writer, so that a resync reads the same ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Handed {
    /// Where each partition that was taken over begins.
    pub taken: Offsets,
    /// For each change, where the partitions that were given away begin and end.
    pub given: Vec<(Offsets, Offsets)>,
}

impl Handed {
    pub fn is_empty(&self) -> bool {
        self.taken.is_empty() && self.given.is_empty()
    }
}

fn entry(topic: &str, partition: i32, offset: i64, taker: TopicShare) -> String {
    format!("{topic}[{partition}]@{offset} to {taker}")
}

/// The latest offset at which the partition was handed to this share.
fn handed_at(topic: &Topic, partition: i32, handovers: &[String]) -> Option<i64> {
    let offsets = handovers.iter().filter_map(|written| {
        let offset = written.split_once('@')?.1.split_once(' ')?.0.parse().ok()?;
        (*written == entry(&topic.name, partition, offset, topic.share)).then_some(offset)
    });
    offsets.max()
}

impl Position {
    /// For a first run or a resync: a partition that was handed over begins there.
    pub fn take_over(mut self, topic: &Topic, handovers: &[String]) -> Self {
        let unmet = self.unmet(topic, handovers);
        self.offsets.extend(&unmet);
        self.handed.taken.extend(unmet);
        self
    }

    /// The handovers to this share that lie after where it began their partitions.
    fn unmet(&self, topic: &Topic, handovers: &[String]) -> Offsets {
        let handed =
            topic.own().filter_map(|each| Some((each, handed_at(topic, each, handovers)?)));
        handed.filter(|(each, at)| Some(at) > self.handed.taken.get(each)).collect()
    }

    /// Fails if the writer began before it had its handovers.
    pub fn test_handovers(&self, topic: &Topic, handovers: &[String]) -> Result<(), SourceError> {
        let unmet = self.unmet(topic, handovers).into_iter().find(|(_, at)| *at > 0);
        let Some((partition, at)) = unmet else { return Ok(()) };
        Err(SourceError::NeedsPerson {
            message: format!(
                "{}[{partition}] is handed to this writer at {at}, but it began reading without \
                 that entry, so it may have lost or doubled messages",
                topic.name
            ),
            hint: "run `lakefeed resync` on its tables, which reads from there".into(),
        })
    }

    /// Moves to the topic's share. Each partition that leaves or joins must be among `handovers`.
    pub fn take_share(mut self, topic: &Topic, handovers: &[String]) -> Result<Self, SourceError> {
        let (old, new) = (self.share, topic.share);
        if old == new || !self.is_in(topic) {
            return Ok(self);
        }
        let (mut to_give, mut to_take) = (Vec::new(), Vec::new());
        let (mut beginnings, mut ends) = (Offsets::new(), Offsets::new());
        for partition in (0..topic.partitions).filter(|each| old.has(*each) != new.has(*each)) {
            if old.has(partition) {
                let end = self.offsets.remove(&partition).unwrap_or(0);
                beginnings.insert(partition, self.handed.taken.remove(&partition).unwrap_or(0));
                ends.insert(partition, end);
                to_give.push(entry(&topic.name, partition, end, new.holder(partition)));
                continue;
            }
            // An entry from before this writer last gave the partition away is out of date.
            let given = self.handed.given.iter().filter_map(|(_, ends)| ends.get(&partition)).max();
            match handed_at(topic, partition, handovers).filter(|at| Some(at) >= given) {
                Some(offset) => {
                    self.handed.taken.insert(partition, offset);
                    self.offsets.insert(partition, offset);
                }
                None => to_take.push(partition),
            }
        }
        to_give.retain(|entry| !handovers.contains(entry));
        if to_give.is_empty() && to_take.is_empty() {
            self.handed.given.extend((!ends.is_empty()).then_some((beginnings, ends)));
            return Ok(Self { share: new, ..self });
        }
        let mut steps = Vec::new();
        if !to_give.is_empty() {
            steps.push(format!("add `handovers: {to_give:?}` to this source in every writer"));
        }
        if !to_take.is_empty() {
            steps.push(format!(
                "add the `handovers` that the writers of partitions {to_take:?} print"
            ));
        }
        Err(SourceError::NeedsPerson {
            message: format!(
                "`share` has changed from {old} to {new}, which would lose or double messages of {}",
                topic.name
            ),
            hint: format!(
                "to keep the stored rows, {}; to read the topic anew instead, remove `handovers` \
                 and run `lakefeed resync` in every writer",
                steps.join(", and ")
            ),
        })
    }
}
