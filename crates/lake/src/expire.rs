//! Thinning the history, and deleting what nothing names any more.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use rayon::prelude::*;

use crate::floor::Floor;
use crate::log::log_path;
use crate::table::table_folder;
use crate::writer::Writer;

const KEEP_ALL: Duration = Duration::from_secs(600);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, Default)]
pub struct Expired {
    pub snapshots: usize,
    pub files: usize,
    pub bytes: u64,
}

/// What expiry needs of a log object.
pub(crate) struct Outline {
    created_at: DateTime<Utc>,
    flush: u64,
    /// For a flush, the snapshot that it wrote out.
    pub flushed_snapshot: Option<u64>,
    objects: Vec<String>,
}

impl Writer {
    /// Keeps every snapshot of the last ten minutes, each flush of the last hour, one for each
    /// hour of the last day and one for each day, all within `history`, and the pinned ones.
    pub fn expire(&self, history: Duration, pinned: &[u64]) -> Result<Expired> {
        let now = self.lake.clock().now();
        self.keep_only(|outlines| [&thinned(outlines, history, now), pinned].concat())
    }

    /// Expires all but the newest snapshot and those that `choose` gives.
    pub(crate) fn keep_only(
        &self,
        choose: impl FnOnce(&BTreeMap<u64, Outline>) -> Vec<u64>,
    ) -> Result<Expired> {
        let (lake, mut outlines) = (&self.lake, self.upkeep.lock());
        // A flush writes objects before its record names them.
        let flushed = self.flushed.lock();
        let mut objects = lake.location().list("tables")?;
        objects.retain(|object| !lake.is_in_use(object.location.as_ref()));
        // Until a table's newest version is in place, other engines read an older one.
        let stuck: Vec<String> =
            flushed.unpublished.iter().map(|name| table_folder(name) + "/").collect();
        objects.retain(|object| {
            !stuck.iter().any(|folder| object.location.as_ref().starts_with(folder))
        });
        let versions: HashMap<String, u64> = flushed
            .tables
            .values()
            .map(|each| (each.table.folder(), each.published.version))
            .collect();
        // Read after the listing, so that it names every listed file that was committed.
        let head = self.head().number;
        drop(flushed);

        let (old_floor, stored) = (Floor::read(lake)?, lake.stored_numbers()?);
        let unread = stored
            .par_iter()
            .filter(|n| **n <= head && old_floor.keeps(**n) && !outlines.contains_key(n));
        let read = unread.map(|number| {
            let header = lake.entry(*number)?.header;
            let outline = Outline {
                created_at: header.record.created_at,
                flush: header.flush,
                flushed_snapshot: (header.flush == *number).then(|| header.flushed_snapshot()),
                objects: header.objects().into_iter().map(|(path, _)| path).collect(),
            };
            Ok((*number, outline))
        });
        let read = read.collect::<Result<Vec<_>>>()?;
        outlines.extend(read);

        let wanted = choose(&outlines).into_iter();
        let needed =
            wanted.chain([head]).filter_map(|number| needed_for(number, &outlines, &old_floor));
        let floor = Floor::keeping(needed.collect());
        // Only the present writer may delete, and only what it listed before it knew that.
        self.confirm()?;
        let expired: Vec<_> =
            stored.iter().filter(|n| !floor.keeps(**n)).map(|n| log_path(*n).into()).collect();
        if !expired.is_empty() {
            floor.write(lake)?;
        }
        outlines.retain(|number, _| floor.keeps(*number));

        let named: HashSet<&str> =
            outlines.values().flat_map(|each| &each.objects).map(String::as_str).collect();
        objects.retain(|object| {
            let path = object.location.as_ref();
            !named.contains(path) && is_ours(path, &versions) && !lake.is_in_use(path)
        });
        let bytes = objects.iter().map(|object| object.size).sum();
        let summary = Expired { snapshots: expired.len(), files: objects.len(), bytes };
        lake.location().delete(expired)?;
        lake.location().delete(objects.into_iter().map(|object| object.location).collect())?;
        Ok(summary)
    }
}

/// The snapshots that the history keeps. Each counts as young until the next one replaced it.
fn thinned(outlines: &BTreeMap<u64, Outline>, history: Duration, now: DateTime<Utc>) -> Vec<u64> {
    let age = |time: DateTime<Utc>| (now - time).to_std().unwrap_or_default();
    let (mut kept, mut periods) = (Vec::new(), HashSet::new());
    let (mut replaced_at, mut flush_replaced_at) = (now, now);
    for (number, outline) in outlines.iter().rev() {
        let mut keep = age(replaced_at) < KEEP_ALL.min(history);
        replaced_at = outline.created_at;
        if outline.flushed_snapshot.is_some() {
            let age = age(std::mem::replace(&mut flush_replaced_at, outline.created_at));
            let period = if age < DAY { HOUR } else { DAY }.as_secs() as i64;
            let is_last_of_period =
                periods.insert((period, outline.created_at.timestamp().div_euclid(period)));
            keep |= age < history && (age < HOUR || is_last_of_period);
        }
        kept.extend(keep.then_some(*number));
    }
    kept
}

/// The log objects from which a snapshot is read, if it still can be.
fn needed_for(
    number: u64,
    outlines: &BTreeMap<u64, Outline>,
    floor: &Floor,
) -> Option<RangeInclusive<u64>> {
    let from = |flush: u64| {
        let start = (outlines.get(&flush)?.flushed_snapshot? + 1).min(flush);
        Some(start..=number.max(flush)).filter(|range| floor.keeps_all(range.clone()))
    };
    from(outlines.get(&number)?.flush).or_else(|| {
        from(*outlines.range(number..).find(|(_, outline)| outline.flushed_snapshot.is_some())?.0)
    })
}

/// Whether the path is one that Lakefeed writes and may delete. Other files are left alone.
fn is_ours(path: &str, versions: &HashMap<String, u64>) -> bool {
    let (folder, name) = path.rsplit_once('/').unwrap_or_default();
    match name.strip_prefix('v').and_then(|name| name.strip_suffix(".metadata.json")) {
        Some(version) => version.parse::<u64>().is_ok_and(|version| {
            versions.get(folder.trim_end_matches("/metadata")).is_some_and(|now| version < *now)
        }),
        None => {
            name.get(..32).is_some_and(|stem| stem.bytes().all(|byte| byte.is_ascii_hexdigit()))
        }
    }
}
