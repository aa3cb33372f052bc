//! The stored position, and whether the topic still continues from it.

use lakefeed_project::{KafkaSource, TopicShare};
use lakefeed_sources::SourceError;
use serde::{Deserialize, Serialize};

use crate::cluster::{Offsets, Topic};
use crate::share::Handed;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub cluster_id: String,
    pub topic: String,
    pub topic_id: String,
    pub offsets: Offsets,
    #[serde(default)]
    pub share: TopicShare,
    #[serde(default, skip_serializing_if = "Handed::is_empty")]
    pub handed: Handed,
}

/// What the brokers hold of each partition.
pub(crate) struct Extent {
    pub beginnings: Offsets,
    pub ends: Offsets,
}

impl Position {
    pub fn new(topic: &Topic, offsets: Offsets) -> Self {
        let Topic { cluster_id, name, id, share, .. } = topic.clone();
        Self { cluster_id, topic: name, topic_id: id, offsets, share, handed: Handed::default() }
    }

    /// An id that a broker did not give proves nothing: topics have had one since Kafka 2.8.
    pub fn is_in(&self, topic: &Topic) -> bool {
        let is_missing = |id: &str| id.bytes().all(|digit| digit == b'A');
        let agree = |old: &str, new: &str| old == new || is_missing(old) || is_missing(new);
        self.topic == topic.name
            && agree(&self.cluster_id, &topic.cluster_id)
            && agree(&self.topic_id, &topic.id)
    }

    /// [`Self::resume`] under the settings' share and handovers.
    pub fn continue_with(
        self,
        topic: &Topic,
        extent: &Extent,
        settings: &KafkaSource,
    ) -> Result<Self, SourceError> {
        let position = self.take_share(topic, &settings.handovers)?;
        let position = position.resume(topic, extent, &settings.accept_gaps)?;
        position.test_handovers(topic, &settings.handovers)?;
        Ok(position)
    }

    /// Where to go on reading. Every gap is an error unless it is among the `accepted`.
    pub fn resume(
        mut self,
        topic: &Topic,
        extent: &Extent,
        accepted: &[String],
    ) -> Result<Self, SourceError> {
        let name = &topic.name;
        if !self.is_in(topic) {
            let token = format!("{name}:{}", topic.id);
            if accepted.contains(&token) {
                return Ok(Self::new(topic, extent.beginnings.clone()));
            }
            let message = format!(
                "the stored offsets belong to {} with id {} on cluster {}, but {name} now has id \
                 {} on cluster {}, so it was recreated or is another topic",
                self.topic, self.topic_id, self.cluster_id, topic.id, topic.cluster_id
            );
            return Err(gap(message, &[token]));
        }

        let (mut losses, mut tokens) = (Vec::new(), Vec::new());
        for ((partition, beginning), end) in extent.beginnings.iter().zip(extent.ends.values()) {
            // A partition that was added later is read from its very first message.
            let next = self.offsets.entry(*partition).or_insert(0);
            if (*beginning..=*end).contains(next) {
                continue;
            }
            let from = format!("{name}[{partition}]@{next}..");
            let accepted_to =
                accepted.iter().filter_map(|token| token.strip_prefix(&from)?.parse().ok());
            match accepted_to.max() {
                Some(to) if *next < *beginning && to >= *beginning => *next = *beginning,
                Some(to) if *next > *end && (*beginning..=*end).contains(&to) => *next = to,
                _ if *next < *beginning => {
                    let last = beginning - 1;
                    losses.push(format!(
                        "offsets {next} to {last} of {name}[{partition}] were deleted before they \
                         were read"
                    ));
                    tokens.push(format!("{from}{beginning}"));
                }
                _ => {
                    losses.push(format!(
                        "{name}[{partition}] was read up to {next} but now ends at {end}, so the \
                         broker has lost messages"
                    ));
                    tokens.push(format!("{from}{end}"));
                }
            }
        }
        if losses.is_empty() {
            Ok(Self { handed: self.handed, ..Self::new(topic, self.offsets) })
        } else {
            Err(gap(losses.join("; "), &tokens))
        }
    }
}

fn gap(message: String, tokens: &[String]) -> SourceError {
    let hint = format!(
        "to keep the stored rows and go on, add `accept_gaps: {tokens:?}` to the source; to \
         replace them with what the topic holds now, run `lakefeed resync` on its tables"
    );
    SourceError::NeedsPerson { message, hint }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic(id: &str) -> Topic {
        let share = TopicShare::default();
        Topic { cluster_id: "c".into(), name: "t".into(), id: id.into(), partitions: 2, share }
    }

    fn resume(stored: &[i64], id: &str, accepted: &[&str]) -> Result<Vec<i64>, String> {
        let extent =
            Extent { beginnings: [(0, 10), (1, 0)].into(), ends: [(0, 20), (1, 5)].into() };
        let accepted: Vec<_> = accepted.iter().map(|token| token.to_string()).collect();
        let position = Position::new(&topic("a"), (0..).zip(stored.iter().copied()).collect());
        let resumed = position.resume(&topic(id), &extent, &accepted);
        resumed.map(|position| position.offsets.into_values().collect()).map_err(|e| e.to_string())
    }

    #[test]
    fn a_new_partition_starts_at_zero() {
        assert_eq!(resume(&[20], "a", &[]), Ok(vec![20, 0]));
    }

    #[test]
    fn a_topic_that_gains_an_id_in_an_upgrade_is_the_same_topic() {
        let position = Position::new(&topic("AAAAAAAAAAAAAAAAAAAAAA"), [(0, 15)].into());
        let extent = Extent { beginnings: [(0, 10)].into(), ends: [(0, 20)].into() };
        let resumed = position.resume(&topic("b"), &extent, &[]).unwrap();
        assert_eq!((resumed.offsets[&0], resumed.is_in(&topic("c"))), (15, false));
    }

    #[test]
    fn only_the_named_gap_is_passed_over() {
        assert!(resume(&[4, 5], "a", &[]).unwrap_err().contains(r#"["t[0]@4..10"]"#));
        assert_eq!(resume(&[4, 5], "a", &["t[0]@4..15"]), Ok(vec![10, 5]));
        assert!(resume(&[4, 5], "a", &["t[0]@4..9"]).is_err());
        assert!(resume(&[5, 5], "a", &["t[0]@4..10"]).is_err());
    }

    #[test]
    fn a_log_that_shrank_is_a_gap() {
        assert!(resume(&[10, 9], "a", &[]).unwrap_err().contains("now ends at 5"));
        assert_eq!(resume(&[10, 9], "a", &["t[1]@9..3"]), Ok(vec![10, 3]));
    }

    #[test]
    fn another_topic_is_read_from_its_beginning_once_accepted() {
        assert!(resume(&[15, 2], "b", &["t:a"]).unwrap_err().contains("recreated"));
        assert_eq!(resume(&[15, 2], "b", &["t:b"]), Ok(vec![10, 0]));
    }
}
