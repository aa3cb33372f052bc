//! Removing what no reader needs any more. Each order of deletion here keeps the table correct if
//! it is cut short.

use std::collections::BTreeSet;
use std::path::Path as DiskPath;
use std::time::Duration;

use anyhow::Result;
use object_store::path::Path;

use super::files::{File, in_partition};
use super::table::{HudiTable, PARTITION_MARKER};
use super::timeline::{Entry, Instant};

impl HudiTable {
    /// Removes the traces of commits that never completed, which would count as committed once the
    /// timeline has moved past them. An earlier writer that is still at work can then not commit.
    pub(super) fn roll_back(&mut self) -> Result<()> {
        let completed: BTreeSet<_> = self.commits().map(|commit| commit.instant).collect();
        self.forget(|entry| !completed.contains(&entry.instant))?;
        let orphans = std::mem::take(&mut self.orphans);
        self.delete(orphans.iter().map(File::path))?;
        self.remove_empty_partitions()
    }

    /// Keeps what is needed to read the table as it was at any time within `history`.
    pub(super) fn clean(&mut self, history: Duration) -> Result<()> {
        let Some(newest) = self.commits().next_back() else { return Ok(()) };
        let horizon = Instant::after(newest.completed).minus(history);
        // The newest commit that had completed by then is the oldest that a reader may be using.
        let oldest_read = self.commits().rfind(|commit| commit.completed < Some(horizon));
        let Some(oldest_read) = oldest_read.map(|commit| commit.instant) else { return Ok(()) };

        let expired = self.outdated.extract_if(.., |(since, _)| *since <= oldest_read);
        let expired: Vec<_> = expired.map(|(_, file)| file.path()).collect();
        self.delete(expired)?;
        self.remove_empty_partitions()?;

        // A log file's commit tells readers which base file it goes with.
        let files = self.groups().flat_map(|group| &group.logs);
        let files = files.chain(self.outdated.iter().map(|(_, file)| file));
        let logs = files.filter(|file| file.log_version.is_some());
        let kept_from = logs.map(|file| file.instant).fold(oldest_read, Instant::min);
        self.forget(|entry| entry.instant < kept_from)
    }

    /// One by one and oldest first: a gap in the timeline would hide the files of that commit, and
    /// so would a request that outlives it.
    fn forget(&mut self, is_chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        for entry in self.timeline.iter().copied().filter(is_chosen).collect::<Vec<_>>() {
            self.delete([entry.path()])?;
            self.timeline.remove(&entry);
        }
        Ok(())
    }

    fn remove_empty_partitions(&mut self) -> Result<()> {
        let outdated = self.outdated.iter().map(|(_, file)| &file.partition);
        let used: BTreeSet<_> = self.partitions.keys().chain(outdated).cloned().collect();
        let empty: Vec<_> = self.marked.difference(&used).cloned().collect();
        self.delete(empty.iter().map(|partition| in_partition(partition, PARTITION_MARKER)))?;
        self.marked.retain(|partition| used.contains(partition));
        // On a disk, an empty folder makes some readers miss the files beside it.
        let Some(root) = &self.location.folder else { return Ok(()) };
        for folder in empty.iter().flat_map(|partition| DiskPath::new(partition).ancestors()) {
            // This fails, as it should, on a folder that still holds something.
            std::fs::remove_dir(root.join(&self.folder).join(folder)).ok();
        }
        Ok(())
    }

    fn delete(&self, paths: impl IntoIterator<Item = String>) -> Result<()> {
        let paths = paths.into_iter().map(|path| Path::parse(self.path(&path)));
        let paths = paths.collect::<Result<Vec<_>, _>>()?;
        if paths.is_empty() { Ok(()) } else { self.location.delete(paths) }
    }
}
