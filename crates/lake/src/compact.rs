//! Merging small files, and dropping dead rows.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use rayon::{ThreadPool, ThreadPoolBuilder};
use uuid::Uuid;

use crate::data_file::DataFile;
use crate::delegate::{Rewriter, rewrite_elsewhere};
use crate::flush::{Flushed, FlushedTable};
use crate::lake::Lake;
use crate::table::{Files, Table};
use crate::write::rewrite_files;
use crate::writer::Writer;

/// Files merge when this many are of a like size, so a row is rewritten once for each such factor.
const FAN_IN: u64 = 8;
/// Smaller files all count as being of a like size.
const TINY_BYTES: u64 = 256 << 10;
const MAX_DEAD_SHARE: f64 = 0.25;
/// A partition without a new file for this long has all its small files merged.
const SETTLED_AFTER: Duration = Duration::from_secs(3600);
/// The most that [`Effort::Light`] rewrites at once.
const LIGHT_BYTES: u64 = 32 << 20;

/// A quarter of the cores at a low priority, so that the loop comes first.
static THROTTLED: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .num_threads(rayon::current_num_threads().div_ceil(4))
        .thread_name(|_| "lake-compact".into())
        .start_handler(|_| lower_priority())
        .build()
        .expect("the system refused to start a thread")
});

/// Of the calling thread. Only Linux keeps the priority by thread.
pub(crate) fn lower_priority() {
    // SAFETY: it takes no pointer.
    #[cfg(target_os = "linux")]
    let _priority = unsafe { libc::nice(10) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// What is due and small, for hours that allow no heavy work.
    Light,
    Due,
    /// Every small file and dead row, on all cores.
    Full,
}

#[derive(Clone, Debug, Default)]
pub struct Compacted {
    pub table: String,
    pub files_before: usize,
    pub files_after: usize,
    pub bytes_before: u64,
    pub bytes_after: u64,
}

/// A table's storage as of its last flush.
#[derive(Clone, Debug, Default)]
pub struct TableHealth {
    pub data_files: usize,
    pub delete_files: usize,
    pub bytes: u64,
    /// The share of `bytes` that dead rows and delete files take.
    pub dead_bytes: u64,
}

/// New files that hold the rows which were live in some old ones.
pub(crate) struct Rewrite {
    table: Uuid,
    generation: u64,
    replaced: HashSet<String>,
    files: Vec<Arc<DataFile>>,
}

impl Rewrite {
    /// Rows that died meanwhile stay dead, since the flush finds deletes from the live ids.
    pub(crate) fn applied_to(&self, table: &Table) -> Option<Table> {
        ((table.uuid(), table.generation) == (self.table, self.generation)).then(|| {
            let kept =
                table.files.list.iter().filter(|file| !self.replaced.contains(&file.meta.path));
            Table { files: Files::new(kept.chain(&self.files).cloned()), ..table.clone() }
        })
    }
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    file: &'a Arc<DataFile>,
    dead_bytes: u64,
}

impl Candidate<'_> {
    fn live_bytes(&self) -> u64 {
        self.file.meta.bytes - self.dead_bytes
    }
}

impl FlushedTable {
    fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        self.table.files.list.iter().map(|file| {
            let dead_share =
                self.published.files[&file.meta.path].dead_rows as f64 / file.meta.rows as f64;
            Candidate { file, dead_bytes: (file.meta.bytes as f64 * dead_share).ceil() as u64 }
        })
    }

    pub(crate) fn health(&self) -> TableHealth {
        let deletes: u64 = self.published.deletes.iter().map(|file| file.bytes).sum();
        TableHealth {
            data_files: self.table.files.list.len(),
            delete_files: self.published.deletes.len(),
            bytes: self.candidates().map(|each| each.file.meta.bytes).sum::<u64>() + deletes,
            dead_bytes: self.candidates().map(|each| each.dead_bytes).sum::<u64>() + deletes,
        }
    }

    /// The files to rewrite, in lists that each lie in one partition.
    fn choose(&self, effort: Effort, now: DateTime<Utc>) -> Vec<Vec<Candidate<'_>>> {
        let mut partitions: BTreeMap<_, Vec<Candidate>> = BTreeMap::new();
        for candidate in self.candidates() {
            partitions.entry(&candidate.file.meta.partition).or_default().push(candidate);
        }
        let file_bytes = self.table.lake().file_bytes() as u64;
        let mut budget = if effort == Effort::Light { LIGHT_BYTES } else { u64::MAX };
        let choices = partitions.into_values().map(|mut files| {
            let settled = files.iter().all(|each| each.file.meta.created_at + SETTLED_AFTER < now);
            let tier = |each: &Candidate| match each.live_bytes() {
                large if large >= file_bytes / 2 => None,
                _ if settled || effort == Effort::Full => Some(0),
                small => Some((small / TINY_BYTES * FAN_IN).max(1).ilog(FAN_IN)),
            };
            let mut tiers: BTreeMap<u32, u64> = BTreeMap::new();
            files.iter().filter_map(tier).for_each(|tier| *tiers.entry(tier).or_default() += 1);
            let enough = if settled || effort == Effort::Full { 2 } else { FAN_IN };
            let dead_share = if effort == Effort::Full { 0.0 } else { MAX_DEAD_SHARE };
            let is_wasteful = |each: &Candidate| {
                each.dead_bytes as f64 > each.file.meta.bytes as f64 * dead_share
            };

            files.sort_by_key(Candidate::live_bytes);
            files.retain(|each| {
                let due =
                    is_wasteful(each) || tier(each).is_some_and(|tier| tiers[&tier] >= enough);
                due && budget
                    .checked_sub(each.live_bytes())
                    .inspect(|left| budget = *left)
                    .is_some()
            });
            if files.len() > 1 || files.iter().any(is_wasteful) { files } else { Vec::new() }
        });
        choices.filter(|files| !files.is_empty()).collect()
    }
}

impl Writer {
    /// Rewrites the flushed files of one table where it pays. The next flush installs the result.
    pub fn compact(&self, name: &str, effort: Effort) -> Result<Option<Compacted>> {
        self.compact_through(name, effort, None)
    }

    /// Like [`Self::compact`], and leaves the writing to `rewriter` if that takes so many rows.
    pub fn compact_through(
        &self,
        name: &str,
        effort: Effort,
        rewriter: Option<&dyn Rewriter>,
    ) -> Result<Option<Compacted>> {
        let _alone = self.upkeep.lock();
        // While a flush runs, it may hold an earlier rewrite of these same files.
        let flushed = self.flushed.lock();
        let waiting = self.rewrites.lock().contains_key(name);
        let Some(source) = flushed.tables.get(name).filter(|_| !waiting).cloned() else {
            return Ok(None);
        };
        drop(flushed);

        let table = &source.table;
        let lists = source.choose(effort, self.lake.clock().now()).into_iter();
        let lists: Vec<_> =
            lists.map(|chosen| Files::new(chosen.iter().map(|each| each.file.clone()))).collect();
        if lists.is_empty() {
            return Ok(None);
        }
        let old = || lists.iter().flat_map(|files| &files.list).map(|file| &file.meta);
        let files = match rewriter.filter(|it| it.takes(old().map(|meta| meta.rows).sum())) {
            Some(rewriter) => rewrite_elsewhere(table, &lists, rewriter)?,
            None if effort == Effort::Full => rewrite_each(table, &lists)?,
            None => THROTTLED.install(|| rewrite_each(table, &lists))?,
        };
        let rewrite = Rewrite {
            table: table.uuid(),
            generation: table.generation,
            replaced: old().map(|meta| meta.path.clone()).collect(),
            files,
        };
        let compacted = Compacted {
            table: name.into(),
            files_before: rewrite.replaced.len(),
            files_after: rewrite.files.len(),
            bytes_before: old().map(|meta| meta.bytes).sum(),
            bytes_after: rewrite.files.iter().map(|file| file.meta.bytes).sum(),
        };
        self.rewrites.lock().insert(name.into(), rewrite);
        Ok(Some(compacted))
    }
}

fn rewrite_each(table: &Table, lists: &[Arc<Files>]) -> Result<Vec<Arc<DataFile>>> {
    let rewrite =
        |files: &Arc<Files>| rewrite_files(&Table { files: files.clone(), ..table.clone() });
    Ok(lists.iter().map(rewrite).collect::<Result<Vec<_>>>()?.concat())
}

impl Lake {
    /// By table, as of the last flush before the snapshot.
    pub fn health(&self, snapshot: u64) -> Result<BTreeMap<String, TableHealth>> {
        let (flushed, _) = Flushed::load(self, self.entry(snapshot)?.header.flush)?;
        Ok(flushed.tables.iter().map(|(name, table)| (name.clone(), table.health())).collect())
    }
}
