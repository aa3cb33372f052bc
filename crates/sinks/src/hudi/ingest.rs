//! A step as one commit: a base file for each new group, and log files for the others.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StringBuilder};
use arrow::compute::{interleave, interleave_record_batch};
use itertools::izip;

use super::files::{File, FileId, Router};
use super::log::{self, Block};
use super::parquet::{Encoder, repeated};
use super::shape::Shape;
use super::table::HudiTable;
use super::timeline::{Action, Instant, Position, Written};
use crate::{Change, Step};

/// The most that is held in memory before it is written out.
const BUFFER_BYTES: usize = 64 << 20;
/// What encoding a deleted key takes, beside the key.
const BYTES_PER_DELETE: usize = 400;
/// What Hudi's own columns add to a row in a file.
const META_BYTES_PER_ROW: u64 = 12;
const BATCH_ROWS: usize = 8192;
/// These threads wait for the sink's storage, so they are not taken from a pool that the loop uses.
const WRITERS: usize = 4;

/// A batch in the buffer, and a row of it.
type Place = (usize, usize);

struct Ingest<'a> {
    table: &'a HudiTable,
    shape: &'a Shape,
    instant: Instant,
    is_copy: bool,
    partitions: HashMap<String, Partition>,
    batches: Vec<Rows>,
    buffered_bytes: usize,
    written: Vec<Written>,
}

struct Rows {
    keys: StringArray,
    /// With the columns of [`Shape::data`].
    data: RecordBatch,
}

struct Partition {
    router: Router,
    groups: HashMap<u32, Pending>,
}

/// What a group has yet to be written.
#[derive(Default)]
struct Pending {
    base: Option<File>,
    logs: u32,
    rows_written: usize,
    upserts: Vec<Place>,
    deletes: Vec<Place>,
}

pub(super) fn ingest(
    table: &mut HudiTable,
    step: &Step,
    shape: &Shape,
    position: Position,
    file_bytes: u64,
) -> Result<()> {
    let groups = table.groups().filter(|_| step.is_copy);
    let replaced: Vec<_> = groups.map(|it| (it.base.partition.clone(), it.base.id)).collect();
    let mut commit = match replaced.is_empty() {
        true => table.begin(Action::Delta, "UPSERT")?,
        false => table.begin(Action::Replace, "INSERT_OVERWRITE_TABLE")?,
    };
    let mut ingest = Ingest {
        table,
        shape,
        instant: commit.request.instant,
        is_copy: step.is_copy,
        partitions: HashMap::new(),
        batches: Vec::new(),
        buffered_bytes: 0,
        written: Vec::new(),
    };
    ingest.size_new_partitions(step, file_bytes)?;
    step.for_each_change(|change| ingest.buffer(change))?;
    ingest.write_out()?;
    (commit.written, commit.replaced) = (ingest.written, replaced);
    table.complete(commit, shape, position)
}

impl Ingest<'_> {
    /// Starts a large new partition with enough groups, which spares compaction from splitting it.
    fn size_new_partitions(&mut self, step: &Step, file_bytes: u64) -> Result<()> {
        let source = step.after.table();
        let (bytes, rows) = source
            .files()
            .iter()
            .fold((0, 0), |(bytes, rows), file| (bytes + file.bytes, rows + file.rows));
        let bytes = bytes + source.tail_bytes() as u64;
        let row_bytes = bytes / source.rows().max(rows).max(1) + META_BYTES_PER_ROW;
        if step.counts().0 * row_bytes <= file_bytes {
            return Ok(());
        }
        let mut counts: HashMap<String, u64> = HashMap::new();
        for rows in step.added() {
            let paths = self.shape.partition_paths(&self.shape.data_rows(&rows?)?)?;
            for path in paths.iter().flatten() {
                match counts.get_mut(path) {
                    Some(count) => *count += 1,
                    None => drop(counts.insert(path.into(), 1)),
                }
            }
        }
        for (path, count) in counts {
            if self.is_copy || !self.table.partitions.contains_key(&path) {
                self.partition(&path).router.split(0, (count * row_bytes).div_ceil(file_bytes));
            }
        }
        Ok(())
    }

    fn partition(&mut self, path: &str) -> &mut Partition {
        if !self.partitions.contains_key(path) {
            let stored = self.table.partitions.get(path).filter(|_| !self.is_copy);
            let groups = stored.into_iter().flatten().map(|(number, group)| {
                (*number, Pending { base: Some(group.base.clone()), ..Pending::default() })
            });
            let partition = Partition { router: Router::new(stored), groups: groups.collect() };
            self.partitions.insert(path.into(), partition);
        }
        self.partitions.get_mut(path).expect("it was just added")
    }

    fn pending(&mut self, path: &str, key: &str) -> &mut Pending {
        let partition = self.partition(path);
        partition.groups.entry(partition.router.group_of(key)).or_default()
    }

    fn buffer(&mut self, change: Change) -> Result<()> {
        let locate = |rows: RecordBatch| -> Result<_> {
            let data = self.shape.data_rows(&rows)?;
            let paths = self.shape.partition_paths(&data)?;
            Ok((Rows { keys: self.shape.record_keys(&data)?, data }, paths))
        };
        let before = change.before.map(locate).transpose()?;
        let after = change.after.map(locate).transpose()?;
        if let Some((rows, paths)) = before {
            let (batch, mut deletes) = (self.batches.len(), 0);
            for (row, key, path) in izip!(0.., rows.keys.iter().flatten(), paths.iter().flatten()) {
                // An update overwrites the old row, unless it moves to another partition.
                let is_overwritten = after.as_ref().is_some_and(|(rows, paths)| {
                    paths.value(row) == path && rows.keys.value(row) == key
                });
                if !is_overwritten {
                    self.pending(path, key).deletes.push((batch, row));
                    deletes += 1;
                }
            }
            self.buffered_bytes += deletes * BYTES_PER_DELETE + rows.keys.get_array_memory_size();
            self.batches
                .push(Rows { data: RecordBatch::new_empty(self.shape.data.clone()), ..rows });
        }
        if let Some((rows, paths)) = after {
            let batch = self.batches.len();
            for (row, key, path) in izip!(0.., rows.keys.iter().flatten(), paths.iter().flatten()) {
                self.pending(path, key).upserts.push((batch, row));
            }
            self.buffered_bytes += rows.keys.len() * size_of::<Place>();
            self.buffered_bytes += rows.keys.get_array_memory_size();
            for column in rows.data.columns() {
                self.buffered_bytes += column.to_data().get_slice_memory_size()?;
            }
            self.batches.push(rows);
        }
        if self.buffered_bytes > BUFFER_BYTES { self.write_out() } else { Ok(()) }
    }

    /// Writes one file for each group that has something in the buffer.
    fn write_out(&mut self) -> Result<()> {
        let mut partitions = std::mem::take(&mut self.partitions);
        let groups = partitions.iter_mut().flat_map(|(path, partition)| {
            partition.groups.iter_mut().map(move |(number, pending)| (path, *number, pending))
        });
        let mut groups: Vec<_> =
            groups.filter(|(.., it)| !it.upserts.is_empty() || !it.deletes.is_empty()).collect();
        let (share, this) = (groups.len().div_ceil(WRITERS).max(1), &*self);
        let written = std::thread::scope(|scope| {
            let writers = groups.chunks_mut(share).map(|groups| {
                scope.spawn(move || {
                    let files = groups.iter_mut();
                    let files = files.map(|(path, number, it)| this.write_group(path, *number, it));
                    files.collect::<Result<Vec<_>>>()
                })
            });
            let writers: Vec<_> = writers.collect();
            let outcomes = writers.into_iter().map(|writer| writer.join());
            outcomes
                .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Result<Vec<_>>>()
        })?;
        self.written.extend(written.into_iter().flatten());
        self.batches.clear();
        (self.partitions, self.buffered_bytes) = (partitions, 0);
        Ok(())
    }

    fn write_group(&self, partition: &str, number: u32, pending: &mut Pending) -> Result<Written> {
        let (upserts, deletes) =
            (std::mem::take(&mut pending.upserts), std::mem::take(&mut pending.deletes));
        let (instant, base) = (self.instant, pending.base.as_ref());
        let mut file = File {
            partition: partition.into(),
            id: base.map_or(FileId { number, born: instant }, |base| base.id),
            instant,
            log_version: base.map(|_| pending.logs + 1),
            bytes: 0,
        };
        let previous = base.map(|base| base.instant);
        let mut encoder = Encoder::new(self.shape, file.name())?;
        for places in upserts.chunks(BATCH_ROWS) {
            encoder.write(self.stored_rows(&file, places, pending.rows_written)?)?;
            pending.rows_written += places.len();
        }
        let mut content = encoder.finish()?;
        if file.log_version.is_some() {
            let mut blocks = Vec::new();
            if !deletes.is_empty() {
                blocks.push(Block::Deletes(self.keys(&deletes)?.as_string().clone()));
            }
            blocks.extend((!upserts.is_empty()).then_some(Block::Parquet(content)));
            let mut log = Vec::new();
            for block in &blocks {
                log::append(&mut log, block, instant, partition, &self.shape.stored_avro)?;
            }
            content = log.into();
            pending.logs += 1;
        }
        file.bytes = content.len() as u64;
        self.table.put_file(&file, content)?;
        pending.base.get_or_insert_with(|| file.clone());
        Ok(Written { file, previous, rows: upserts.len(), deletes: deletes.len() })
    }

    fn keys(&self, places: &[Place]) -> Result<ArrayRef> {
        let keys: Vec<_> = self.batches.iter().map(|rows| &rows.keys as &dyn Array).collect();
        Ok(interleave(&keys, places)?)
    }

    /// The rows with Hudi's own columns, numbered within their group from `first`.
    fn stored_rows(&self, file: &File, places: &[Place], first: usize) -> Result<RecordBatch> {
        let (count, instant) = (places.len(), self.instant.to_string());
        let mut sequence = StringBuilder::with_capacity(count, 32 * count);
        for row in first..first + count {
            write!(sequence, "{instant}_{}_{row}", file.id.number)?;
            sequence.append_value("");
        }
        let mut columns = vec![
            repeated(&instant, count),
            Arc::new(sequence.finish()),
            self.keys(places)?,
            repeated(&file.partition, count),
            repeated("", count),
        ];
        let batches: Vec<_> = self.batches.iter().map(|rows| &rows.data).collect();
        columns.extend_from_slice(interleave_record_batch(&batches, places)?.columns());
        Ok(RecordBatch::try_new(self.shape.stored.clone(), columns)?)
    }
}
