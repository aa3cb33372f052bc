//! Knows a file again under another name, so that a rename or a rotation neither doubles its rows
//! nor has them replaced by those of the file that takes its place.
//!
//! Content alone proves nothing, since two files may well be equal. The file must also be the same
//! to the file system, or be named as a rotated or compressed form of the other.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use lakefeed_project::Format;

use super::ledger::{Ending, Entry};
use super::listing::{Found, family, sort};
use super::open;
use super::outbox::Outbox;
use super::reader::{QUIET, Reader};
use crate::folders::named_folders;

impl Reader {
    /// Moves ledger entries to their files' new names, and leaves in `due` what to read, in order.
    pub fn follow_renames(&mut self, due: &mut Vec<Found>, outbox: &mut Outbox) -> Result<()> {
        if !due.is_empty() && !self.ledger.is_empty() {
            let rotated = self.rotated_beside(due)?;
            let (moves, undecided) = self.find_moves(due.iter().chain(&rotated));
            due.retain(|file| !undecided.contains(&file.name));
            // A file that is moved over another takes its place, as a rewrite would.
            let targets: HashSet<_> = moves.values().collect();
            for file in
                due.iter().filter(|it| targets.contains(&it.name) && family(&it.name) == it.name)
            {
                if self.ledger.contains_key(&file.name) && !moves.contains_key(&file.name) {
                    self.replace(file, outbox);
                    outbox.end_replace();
                }
            }
            self.apply(&moves, outbox);
            // What was rotated out after a known file is of the same log, though never seen.
            let known: Vec<_> =
                rotated.iter().filter(|it| self.ledger.contains_key(&it.name)).collect();
            let follows = |file: &&Found| {
                known.iter().any(|it| family(&it.name) == family(&file.name) && it.age >= file.age)
            };
            due.extend(
                rotated.iter().filter(follows).filter(|it| !undecided.contains(&it.name)).cloned(),
            );
        }
        sort(due);
        Ok(())
    }

    /// The changed files that are named as rotations of known logs, whether or not `path` names
    /// them. Beside a CSV file such a name is more likely a backup of an earlier export.
    fn rotated_beside(&self, due: &[Found]) -> Result<Vec<Found>> {
        let mut folders: BTreeMap<&Path, HashMap<&str, &Found>> = BTreeMap::new();
        let is_log =
            |file: &&Found| matches!(file.format, Format::Json | Format::Debezium | Format::Canal);
        for file in due.iter().filter(is_log).filter(|file| self.ledger.contains_key(&file.name)) {
            let (Some(folder), Some(name)) = (file.path.parent(), file.path.file_name()) else {
                continue;
            };
            folders.entry(folder).or_default().extend(name.to_str().map(|name| (name, file)));
        }
        let mut rotated = Vec::new();
        for (folder, logs) in folders {
            let entries =
                folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
            for entry in entries.flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                let (base, suffix) = name.split_at(family(&name).len());
                let Some(log) = logs.get(base).filter(|_| suffix.contains(char::is_numeric)) else {
                    continue;
                };
                let Some(metadata) = entry.metadata().ok().filter(|it| it.is_file()) else {
                    continue;
                };
                let file = Found::new(
                    entry.path(),
                    format!("{}{suffix}", log.name),
                    log.format,
                    &metadata,
                );
                rotated.extend(self.is_due(&file).then_some(file));
            }
        }
        Ok(rotated)
    }

    /// Gives each new name by the old one, and the files that may be a copy which is still under way.
    fn find_moves<'a>(
        &self,
        files: impl Iterator<Item = &'a Found>,
    ) -> (BTreeMap<String, String>, HashSet<String>) {
        let (mut by_identity, mut by_family) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (name, entry) in &self.ledger {
            if let Some(stamp) = entry.stamp.filter(|_| entry.offset > 0) {
                by_identity.insert(stamp.identity(), name);
                by_family.entry(family(name)).or_default().push((name, stamp));
            }
        }
        let (mut moves, mut undecided) = (BTreeMap::new(), HashSet::new());
        for file in files {
            let same = by_identity.get(&file.stamp.identity()).copied();
            let own = self.ledger.get(&file.name).and_then(|entry| entry.stamp);
            if own.is_some_and(|own| own.identity() == file.stamp.identity()) {
                continue;
            }
            let kin = by_family.get(family(&file.name)).filter(|_| family(&file.name) != file.name);
            let earlier = kin.into_iter().flatten().filter(|(name, stamp)| {
                **name != file.name && stamp.changed_nanos <= file.stamp.changed_nanos
            });
            let mut candidates = same.into_iter().chain(earlier.map(|(name, _)| *name)).peekable();
            let has_candidates = candidates.peek().is_some();
            let has_moved = |name: &&String| {
                let holds = |path: &Path| self.holds(path, file.format, &self.ledger[*name]);
                !moves.contains_key(*name)
                    && holds(&file.path)
                    && !holds(&self.intake.options.root.join(name))
            };
            if let Some(name) = candidates.find(has_moved) {
                moves.insert(name.clone(), file.name.clone());
            } else if has_candidates && !self.start.once && is_fresh(file) {
                undecided.insert(file.name.clone());
            }
        }
        (moves, undecided)
    }

    /// Whether the file starts with what `entry` has read.
    fn holds(&self, path: &Path, format: Format, entry: &Entry) -> bool {
        let start = || -> Result<Entry> {
            let file = File::open(path)?;
            let content: Box<dyn Read> = match format {
                Format::Parquet | Format::Avro | Format::Protobuf => Box::new(file),
                _ => open::text(file, &self.intake.options)?.bytes,
            };
            Ok(Entry::of_whole(content.take(entry.offset))?)
        };
        start().is_ok_and(|start| (start.offset, start.checksum) == (entry.offset, entry.checksum))
    }

    fn apply(&mut self, moves: &BTreeMap<String, String>, outbox: &mut Outbox) {
        // A name that is left gets an origin of its own for the next file to bear it.
        let now = chrono::Utc::now().timestamp_micros();
        let left = moves
            .keys()
            .map(|old| (old, Entry { origin: Some(format!("{old}@{now}")), ..Entry::default() }));
        let arrived = moves.iter().map(|(old, new)| {
            let entry = &self.ledger[old];
            let origin = Some(entry.origin(old).to_owned());
            match named_folders(old).eq(named_folders(new)) && entry.ending != Ending::Broken {
                true => (new, Entry { origin, is_complete: false, ..entry.clone() }),
                false => (new, Entry { origin, ..Entry::to_read_again() }),
            }
        });
        for (name, entry) in left.chain(arrived).collect::<Vec<_>>() {
            self.cursors.remove(name);
            outbox.checkpoint.state.extend([entry.stored_as(name)]);
            self.ledger.insert(name.clone(), entry);
        }
    }
}

/// By the time of its last change, which unlike that of its last write no compressor sets back.
fn is_fresh(file: &Found) -> bool {
    let changed = chrono::DateTime::from_timestamp_nanos(file.stamp.changed_nanos);
    (chrono::Utc::now() - changed).to_std().is_ok_and(|since| since < QUIET)
}
