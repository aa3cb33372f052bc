//! Removing rows from the past, and their bytes from storage.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;

use crate::compact::Effort;
use crate::data_file::DataFile;
use crate::flush::whole_entry;
use crate::log::{BodyWriter, Checkpoint, Content, Header, log_path};
use crate::parcel::live_in;
use crate::snapshot::Snapshot;
use crate::table::{Files, Table};
use crate::write::write_files;
use crate::writer::{Commit, Writer};

impl Writer {
    /// Carries a removal that was committed in the present through the whole history.
    ///
    /// History is first thinned to its flushes and the pinned snapshots. `edit` then gives, for
    /// each of those, the changes that make it what it should have been. Afterwards no object holds a
    /// row of `tables` or of a drafted table that is dead in every snapshot, but for the files of
    /// table values that are still held, which a later expiry deletes. After a failure, call it again.
    pub fn purge(
        &self,
        tables: &BTreeSet<String>,
        pinned: &[u64],
        mut edit: impl FnMut(&Snapshot) -> Result<Commit>,
    ) -> Result<()> {
        let mut past = Vec::new();
        self.keep_only(|outlines| {
            let kept = outlines.iter().filter(|(number, outline)| {
                outline.flushed_snapshot.is_some() || pinned.contains(number)
            });
            past.extend(kept.map(|(number, _)| *number));
            past.clone()
        })?;

        let mut identities = HashMap::new();
        identities.extend(self.head().tables().map(|table| (table.uuid(), table.identity.clone())));
        let (mut edited, mut tables) = (Vec::new(), tables.clone());
        for number in past.iter().rev() {
            let mut snapshot = self.lake.at(*number)?;
            // One counter for all of history, so that a new row's id is never used again.
            for table in snapshot.tables.values_mut() {
                table.identity =
                    identities.entry(table.uuid()).or_insert(table.identity.clone()).clone();
            }
            let Commit { drafts, dropped, state, .. } = edit(&snapshot)?;
            snapshot.change(&dropped, &state);
            for draft in drafts {
                tables.insert(draft.name().into());
                snapshot.tables.insert(draft.name().into(), draft.table().clone());
            }
            snapshot.tables.values_mut().try_for_each(file_tail)?;
            edited.push(snapshot);
        }
        drop_unused_rows(&mut edited, &tables)?;

        // A key can be worked out from its hash.
        for identity in identities.values().filter(|identity| tables.contains(&identity.name)) {
            identity.indexes.lock().clear();
        }
        self.flush()?;
        for table in &tables {
            self.compact(table, Effort::Full)?;
        }
        // Forced, since it also records the counters.
        let present = self.flush_as(true, None)?.number;
        let newer = |outlines: &BTreeMap<u64, _>| -> Vec<u64> {
            outlines
                .range(present..)
                .map(|(number, _)| *number)
                .chain(past.iter().copied())
                .collect()
        };
        self.keep_only(newer)?;
        // Newest first, so that no snapshot is replayed across one that was already rewritten.
        for snapshot in edited {
            self.overwrite(&snapshot)?;
            self.keep_only(newer)?;
        }
        self.keep_only(newer).map(drop)
    }

    /// Makes the snapshot's log object a checkpoint of itself, which needs no other.
    fn overwrite(&self, snapshot: &Snapshot) -> Result<()> {
        let mut body = BodyWriter::default();
        let checkpoint = Checkpoint {
            snapshot: snapshot.number,
            created_at: snapshot.created_at,
            owner: (*snapshot.owner).clone(),
            tables: snapshot.tables().map(|table| whole_entry(table, &mut body)).collect(),
            state: snapshot.state.clone(),
            published: BTreeMap::new(),
            withdrawn: Vec::new(),
        };
        let record = self.lake.record(snapshot.number)?;
        let header = Header {
            record,
            flush: snapshot.number,
            content: Content::Flush(Box::new(checkpoint)),
        };
        let mut outlines = self.upkeep.lock();
        self.confirm()?;
        outlines.remove(&snapshot.number);
        self.lake.location().put(&log_path(snapshot.number), body.seal(&header)?)
    }
}

fn file_tail(table: &mut Table) -> Result<()> {
    let files = write_files(&Table { files: Arc::default(), ..table.clone() }, &table.shape)?;
    table.add_files(&files);
    table.tail = Arc::default();
    Ok(())
}

/// Rewrites the files of the named tables that hold a row which no snapshot has: each once for
/// every shape under which it is read.
fn drop_unused_rows(snapshots: &mut [Snapshot], names: &BTreeSet<String>) -> Result<()> {
    let key = |table: &Table, file: &DataFile| (file.meta.path.clone(), table.shape.revision);
    let mut used: HashMap<_, Table> = HashMap::new();
    for table in snapshots.iter().flat_map(Snapshot::tables).filter(|t| names.contains(t.name())) {
        for file in &table.files.list {
            let rows = Table { live: live_in(table, std::slice::from_ref(file)), ..table.clone() };
            let rows = used
                .entry(key(table, file))
                .and_modify(|all| all.live = all.live.union(&rows.live))
                .or_insert(rows);
            rows.files = Files::new([file.clone()]);
        }
    }
    let mut replacements = HashMap::new();
    for (key, rows) in used {
        let is_whole =
            rows.files.list[0].ids(rows.lake())?.iter().all(|id| rows.live.contains(*id));
        let files =
            if is_whole { rows.files.list.clone() } else { write_files(&rows, &rows.shape)? };
        replacements.insert(key, files);
    }
    let tables = snapshots.iter_mut().flat_map(|snapshot| snapshot.tables.values_mut());
    for table in tables.filter(|table| names.contains(table.name())) {
        table.files = Files::new(
            table.files.list.iter().flat_map(|file| replacements[&key(table, file)].clone()),
        );
    }
    Ok(())
}
