//! File groups: the names of their files, and which group a key belongs to.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use super::timeline::Instant;

/// Hudi's name for the Spark task that wrote a file.
const WRITE_TOKEN: &str = "0-0-0";

/// A partition's groups by their numbers.
pub(super) type Groups = BTreeMap<u32, Group>;

/// A base file and the log files that are merged over it, oldest first.
#[derive(Clone, Debug)]
pub(super) struct Group {
    pub base: File,
    pub logs: Vec<File>,
}

/// Unique in a partition: a number that is used again has another birth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct FileId {
    pub number: u32,
    pub born: Instant,
}

/// Ordered as a group's files were written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct File {
    pub partition: String,
    pub id: FileId,
    pub instant: Instant,
    /// Counts a commit's log files in one group from 1. None for a base file.
    pub log_version: Option<u32>,
    pub bytes: u64,
}

impl Group {
    pub(super) fn files(&self) -> impl Iterator<Item = &File> {
        std::iter::once(&self.base).chain(&self.logs)
    }
}

impl std::fmt::Display for FileId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:08}-{}", self.number, self.born)
    }
}

impl FileId {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (number, born) = text.split_once('-')?;
        Some(Self { number: number.parse().ok()?, born: Instant::parse(born)? })
    }
}

impl File {
    /// None for a path that Lakefeed would not have written.
    pub(super) fn parse(path: &str, bytes: u64) -> Option<Self> {
        let (partition, name) = path.rsplit_once('/').unwrap_or(("", path));
        let (id, instant, log_version) = match name.split(['_', '.']).collect::<Vec<_>>()[..] {
            [id, WRITE_TOKEN, instant, "parquet"] => (id, instant, None),
            ["", id, instant, "log", version, WRITE_TOKEN] => {
                (id, instant, Some(version.parse().ok()?))
            }
            _ => return None,
        };
        let (id, instant) = (FileId::parse(id)?, Instant::parse(instant)?);
        Some(Self { partition: partition.into(), id, instant, log_version, bytes })
    }

    pub(super) fn name(&self) -> String {
        let Self { id, instant, .. } = self;
        match self.log_version {
            None => format!("{id}_{WRITE_TOKEN}_{instant}.parquet"),
            Some(version) => format!(".{id}_{instant}.log.{version}_{WRITE_TOKEN}"),
        }
    }

    /// From the table's folder.
    pub(super) fn path(&self) -> String {
        in_partition(&self.partition, &self.name())
    }
}

pub(super) fn in_partition(partition: &str, name: &str) -> String {
    if partition.is_empty() { name.into() } else { format!("{partition}/{name}") }
}

/// Extendible hashing over the numbers of a partition's groups. A key belongs to the highest number
/// that the low bits of its hash spell, or else to 0. So a group can be split, and an empty one
/// removed, without moving a key of any other.
#[derive(Clone, Debug, Default)]
pub(super) struct Router {
    /// Sorted.
    numbers: Vec<u32>,
}

impl Router {
    pub(super) fn new(groups: Option<&Groups>) -> Self {
        Self { numbers: groups.into_iter().flat_map(Groups::keys).copied().collect() }
    }

    pub(super) fn group_of(&self, key: &str) -> u32 {
        let Some(highest) = self.numbers.last().filter(|highest| **highest > 0) else { return 0 };
        let hash = xxh3_64(key.as_bytes()) as u32;
        let masks = (highest.leading_zeros()..u32::BITS).map(|unused| u32::MAX >> unused);
        masks.map(|mask| hash & mask).find(|number| self.has(*number)).unwrap_or(0)
    }

    /// Halves a group until there are at least `parts`, and returns their numbers, its own first.
    pub(super) fn split(&mut self, number: u32, parts: u64) -> Vec<u32> {
        let mut numbers = vec![number];
        while (numbers.len() as u64) < parts {
            for at in 0..numbers.len() {
                let parent = numbers[at];
                let bits = u32::BITS - parent.leading_zeros()..u32::BITS;
                let Some(child) = bits.map(|bit| parent | 1 << bit).find(|it| !self.has(*it))
                else {
                    return numbers;
                };
                self.numbers.insert(self.numbers.partition_point(|it| *it < child), child);
                numbers.push(child);
            }
        }
        numbers
    }

    fn has(&self, number: u32) -> bool {
        self.numbers.binary_search(&number).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_and_removals_move_only_the_keys_of_their_own_group() {
        let keys: Vec<String> = (0..500).map(|key| key.to_string()).collect();
        let mut router = Router::default();
        let mut homes = vec![0; keys.len()];
        for round in 0..60 {
            let chosen = homes[round * 7 % keys.len()];
            let mut allowed = Vec::new();
            if round % 4 == 3 {
                router.numbers.retain(|number| *number != chosen);
            } else {
                allowed = router.split(chosen, 2 + round as u64 % 3);
            }
            for (key, home) in keys.iter().zip(&mut homes) {
                let now = router.group_of(key);
                let may_move = *home == chosen && (allowed.is_empty() || allowed.contains(&now));
                assert!(now == *home || may_move, "{key} went from {home} to {now}");
                *home = now;
            }
        }
        assert!(homes.iter().collect::<std::collections::HashSet<_>>().len() > 20);
    }

    #[test]
    fn names_are_read_back() {
        let born = Instant::parse("20260301120000123").unwrap();
        for (partition, log_version) in [("", None), ("a=1/b_c=x.y", Some(12))] {
            let id = FileId { number: 5, born };
            let file =
                File { partition: partition.into(), id, instant: born, log_version, bytes: 9 };
            assert_eq!(File::parse(&file.path(), 9), Some(file));
        }
        assert_eq!(File::parse("a=1/part-0000.parquet", 9), None);
    }
}
