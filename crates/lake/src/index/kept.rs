//! Keeps the writer's runs from one process to the next.
//!
//! A run is true only while its ids mean the same rows. Ids that were never committed are given out
//! again after a restart, and so are those of a lake that is put back from a backup. So each flush
//! lists the runs that existed before it recorded the id counters, and the list counts only if that
//! very flush is in the log.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::KeyIndex;
use super::run::{Label, Run};
use crate::lake::Lake;
use crate::snapshot::Snapshot;
use crate::table::IndexKey;

const LIST_NAME: &str = "list.json";
/// Hashes and runs may change with any release.
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// An index that nothing has searched for this long has lost its model or key.
const UNUSED_AFTER: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone)]
pub(super) enum Stored {
    Open(Vec<Arc<Run>>),
    /// Left by an earlier process.
    Closed {
        folder: PathBuf,
        used_at: DateTime<Utc>,
        runs: Vec<Label>,
    },
}

impl Default for Stored {
    fn default() -> Self {
        Self::Open(Vec::new())
    }
}

impl Stored {
    /// The rows of a run that cannot be used are indexed again.
    pub(super) fn open(self, table: &str) -> Vec<Arc<Run>> {
        let (folder, labels) = match self {
            Self::Open(runs) => return runs,
            Self::Closed { folder, runs, .. } => (folder, runs),
        };
        let open = |label| {
            Run::open(&folder, label)
                .inspect_err(|error| tracing::info!("indexing part of {table} again: {error:#}"))
                .ok()
        };
        labels.into_iter().filter_map(open).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct List {
    version: String,
    flush: u64,
    commit_id: Uuid,
    indexes: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    table: Uuid,
    key: IndexKey,
    used_at: DateTime<Utc>,
    runs: Vec<Label>,
}

/// The runs of a snapshot's tables at one moment.
#[derive(Default)]
pub(crate) struct KeptIndexes {
    indexes: Vec<Listed>,
    open_runs: Vec<Arc<Run>>,
}

impl KeptIndexes {
    /// For a new writer: hands the listed runs to the head's tables, and deletes all else.
    pub(crate) fn restore(lake: &Lake, head: &Snapshot) {
        let folder = lake.scratch().keep_runs(&lake.location().url);
        let read = || -> Result<Vec<Listed>> {
            let list: List = serde_json::from_slice(&std::fs::read(folder.join(LIST_NAME))?)?;
            ensure!(
                list.version == VERSION && lake.record(list.flush)?.commit_id == list.commit_id
            );
            Ok(list.indexes)
        };
        let indexes = read().unwrap_or_default();
        remove_unlisted(folder, &indexes, |_| true);
        for Listed { table, key, used_at, runs } in indexes {
            if let Some(table) = head.tables().find(|each| each.uuid() == table) {
                let stored = Stored::Closed { folder: folder.into(), used_at, runs }.into();
                let index = Arc::new(KeyIndex { stored, ..KeyIndex::default() });
                table.identity.indexes.lock().insert(key, index);
            }
        }
    }

    pub(crate) fn of(lake: &Lake, snapshot: &Snapshot) -> Self {
        let (mut kept, now) = (Self::default(), lake.clock().now());
        for table in snapshot.tables() {
            for (key, index) in table.identity.indexes.lock().iter() {
                let (used_at, runs) = match &*index.stored.lock() {
                    Stored::Closed { used_at, runs, .. } => (*used_at, runs.clone()),
                    Stored::Open(runs) => {
                        kept.open_runs.extend(runs.iter().cloned());
                        (now, runs.iter().map(|run| run.label).collect())
                    }
                };
                if !runs.is_empty() && used_at + UNUSED_AFTER > now {
                    let (table, key) = (table.uuid(), key.clone());
                    kept.indexes.push(Listed { table, key, used_at, runs });
                }
            }
        }
        kept
    }

    /// `flush` must have read the id counters after these runs were taken. A failure costs only
    /// time at the next start.
    pub(crate) fn save(self, lake: &Lake, flush: u64) {
        let folder = lake.scratch().keep_runs(&lake.location().url);
        // Drafts of runs remove themselves.
        remove_unlisted(folder, &self.indexes, |path| path.extension().is_some());
        let write = || -> Result<()> {
            for run in self.open_runs.iter().filter(|run| !run.label.path(folder).exists()) {
                if let Some(draft) = &run.draft_path {
                    std::fs::hard_link(draft, run.label.path(folder))?;
                }
            }
            let commit_id = lake.record(flush)?.commit_id;
            let list = List { version: VERSION.into(), flush, commit_id, indexes: self.indexes };
            Ok(std::fs::write(folder.join(LIST_NAME), serde_json::to_vec(&list)?)?)
        };
        if folder.exists()
            && let Err(error) = write()
        {
            tracing::warn!("cannot keep the key indexes in {}: {error:#}", folder.display());
        }
    }
}

fn remove_unlisted(folder: &Path, indexes: &[Listed], may_remove: impl Fn(&Path) -> bool) {
    let labels = indexes.iter().flat_map(|index| &index.runs);
    let mut listed: HashSet<PathBuf> = labels.map(|label| label.path(folder)).collect();
    listed.extend((!indexes.is_empty()).then(|| folder.join(LIST_NAME)));
    for path in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        if !listed.contains(&path) && may_remove(&path) {
            std::fs::remove_file(path).ok();
        }
    }
}
