//! Sets of transactions, as MySQL and MariaDB each name them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result};
use mysql_common::packets::{GnoInterval, Sid, Tag};
use mysql_common::uuid::Uuid;
use serde::{Deserialize, Serialize};

/// One transaction.
#[derive(Clone, Debug)]
pub enum Gtid {
    MySql { server: Uuid, tag: String, number: u64 },
    MariaDb { domain: u32, server: u32, number: u64 },
}

/// The transactions that a server has run, or that a lake has taken. Only one map is in use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GtidSet {
    /// MySQL: by server and tag, ordered ranges with a gap between each two.
    ranges: BTreeMap<(Uuid, String), Vec<RangeInclusive<u64>>>,
    /// MariaDB: by domain, the server and number of its last transaction.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl GtidSet {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.domains.is_empty()
    }

    pub fn add(&mut self, gtid: Gtid) {
        match gtid {
            Gtid::MySql { server, tag, number } => self.add_range((server, tag), number..=number),
            Gtid::MariaDb { domain, server, number } => {
                self.domains.insert(domain, (server, number));
            }
        }
    }

    fn add_range(&mut self, origin: (Uuid, String), new: RangeInclusive<u64>) {
        let ranges = self.ranges.entry(origin).or_default();
        let first = ranges.partition_point(|range| range.end().saturating_add(1) < *new.start());
        let after = ranges.partition_point(|range| *range.start() <= new.end().saturating_add(1));
        if first == after {
            return ranges.insert(first, new);
        }
        ranges[first] =
            *new.start().min(ranges[first].start())..=*new.end().max(ranges[after - 1].end());
        ranges.drain(first + 1..after);
    }

    pub fn contains(&self, other: &Self) -> bool {
        let covers = |origin, wanted: &RangeInclusive<u64>| {
            let mut ranges = self.ranges.get(origin).into_iter().flatten();
            ranges.any(|range| range.contains(wanted.start()) && range.contains(wanted.end()))
        };
        other.ranges.iter().all(|(origin, ranges)| ranges.iter().all(|range| covers(origin, range)))
            && other.domains.iter().all(|(domain, theirs)| {
                self.domains.get(domain).is_some_and(|ours| ours == theirs || ours.1 > theirs.1)
            })
    }

    pub fn has(&self, gtid: &Gtid) -> bool {
        let mut alone = Self::default();
        alone.add(gtid.clone());
        self.contains(&alone)
    }

    /// The set as MySQL's request for the binlog carries it.
    pub fn sids(&self) -> Result<Vec<Sid<'static>>> {
        let sids = self.ranges.iter().map(|((server, tag), ranges)| {
            let intervals = ranges
                .iter()
                .map(|range| GnoInterval::new(*range.start(), range.end().saturating_add(1)));
            let sid = Sid::new(*server.as_bytes()).with_intervals(intervals.collect());
            Ok(if tag.is_empty() { sid } else { sid.with_tag(Tag::new(tag.clone())?) })
        });
        sids.collect()
    }

    fn add_text(&mut self, text: &str) -> Option<()> {
        let Some((server, parts)) = text.split_once(':') else {
            let (domain, (server, number)) = text
                .split_once('-')
                .and_then(|(domain, rest)| Some((domain, rest.split_once('-')?)))?;
            self.domains.insert(domain.parse().ok()?, (server.parse().ok()?, number.parse().ok()?));
            return Some(());
        };
        let (server, mut tag) = (server.parse().ok()?, "");
        for part in parts.split(':') {
            if part.starts_with(|first: char| first.is_ascii_digit()) {
                let (start, end) = part.split_once('-').unwrap_or((part, part));
                let range = start.parse().ok()?..=end.parse().ok()?;
                (!range.is_empty()).then(|| self.add_range((server, tag.to_owned()), range))?;
            } else {
                tag = part;
            }
        }
        Some(())
    }
}

impl FromStr for GtidSet {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            set.add_text(part).with_context(|| format!("`{part}` is not a set of GTIDs"))?;
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for ((server, tag), ranges) in &self.ranges {
            write!(out, "{}{server}", std::mem::replace(&mut separator, ","))?;
            if !tag.is_empty() {
                write!(out, ":{tag}")?;
            }
            for range in ranges {
                write!(out, ":{}", range.start())?;
                if range.end() > range.start() {
                    write!(out, "-{}", range.end())?;
                }
            }
        }
        for (domain, (server, number)) in &self.domains {
            write!(out, "{}{domain}-{server}-{number}", std::mem::replace(&mut separator, ","))?;
        }
        Ok(())
    }
}

impl TryFrom<String> for GtidSet {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const A: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";
    const B: &str = "4e11fa47-71ca-11e1-9e33-c80aa9429562";

    fn set(text: &str) -> GtidSet {
        text.replace('A', A).replace('B', B).parse().unwrap()
    }

    #[test]
    fn text_survives_a_round_trip() {
        let parsed = set("B:7,\nA:4-5:1-3:9:blue:2-3");
        assert_eq!(parsed.to_string(), format!("{A}:1-5:9,{A}:blue:2-3,{B}:7"));
        assert_eq!(set(&parsed.to_string()), parsed);
        assert_eq!(set("1-2-30,0-1-5").to_string(), "0-1-5,1-2-30");
        for bad in ["nonsense", "0-1", "0-1-2'", &format!("{A}:5-1")] {
            assert!(bad.parse::<GtidSet>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_gap_is_never_covered() {
        assert!(set("A:1-9,B:1").contains(&set("A:1-3:5")));
        assert!(!set("A:1-3:5-9").contains(&set("A:3-5")));
        assert!(!set("A:1-9").contains(&set("A:blue:1")));
        assert!(set("0-2-9").contains(&set("0-1-5")));
        assert!(!set("0-2-5").contains(&set("0-1-5")));
        assert!(!set("0-1-9").contains(&set("0-1-5,1-1-1")));
    }

    #[test]
    fn adding_in_any_order_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ours, mut plain) = (GtidSet::default(), BTreeSet::new());
        for _ in 0..150 {
            let number = random.u64(1..60);
            ours.add(Gtid::MySql { server: A.parse().unwrap(), tag: String::new(), number });
            plain.insert(number);
            let ranges = ours.ranges.values().next().unwrap();
            assert!(ranges.iter().cloned().flatten().eq(plain.iter().copied()));
            assert!(ranges.windows(2).all(|pair| pair[0].end() + 1 < *pair[1].start()));
        }
    }
}
