//! Many records into batches, while the shape learns from those that do not fit.
//!
//! Chunks are read in parallel against a shape that does not change meanwhile. The records that
//! did not fit then teach the shape one after another, and if it grew, all are read again. So the
//! result depends neither on the number of cores nor on timing.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use rayon::prelude::*;

use crate::column::{Column, Summary};
use crate::infer::{Fit, Misfit};
use crate::scalar::Style;
use crate::shape::Node;

/// The largest record.
pub const RECORD_LIMIT_BYTES: usize = 16 << 20;
const CHUNK_BYTES: usize = 2 << 20;
/// After so many rows their size says how large the buffers must be.
const SIZING_ROWS: usize = 32;
/// A shape without values learns from so many rows at once, since none would fit.
const FIRST_LESSON_ROWS: usize = 128;

pub(crate) trait Reader: Fn(&mut Column, &[u8], &Style) -> Fit + Sync {}
impl<F: Fn(&mut Column, &[u8], &Style) -> Fit + Sync> Reader for F {}

pub(crate) struct BadRow {
    pub row: usize,
    pub reason: String,
    pub field: Option<String>,
}

/// The good rows in order, and the bad ones.
pub(crate) fn decode(
    root: &mut Node,
    rows: &[&[u8]],
    style: &Style,
    read: &impl Reader,
) -> (Vec<RecordBatch>, Vec<BadRow>) {
    let job = Job { rows, style, read };
    let before = root.clone();
    if root.settled != root.kind {
        job.learn(root, 0..rows.len().min(FIRST_LESSON_ROWS));
    }
    let (mut chunks, mut bad) = job.read_until_stable(root);
    // The first value decides a new field's type. If that shuts most rows out, they decide.
    if bad.len() * 2 > rows.len() && *root != before {
        let mut rival = before;
        job.learn(&mut rival, bad.iter().map(|bad| bad.row));
        let (rival_chunks, rival_bad) = job.read_until_stable(&mut rival);
        if rival_bad.len() < bad.len() {
            (*root, chunks, bad) = (rival, rival_chunks, rival_bad);
        }
    }
    chunks.iter().for_each(|chunk| root.settle(&chunk.summary));
    let batches = chunks.into_iter().map(|chunk| chunk.batch);
    (batches.filter(|batch| batch.num_rows() > 0).collect(), bad)
}

struct Job<'a, R> {
    rows: &'a [&'a [u8]],
    style: &'a Style,
    read: &'a R,
}

struct Chunk {
    batch: RecordBatch,
    summary: Summary,
    misfits: Vec<usize>,
}

impl<R: Reader> Job<'_, R> {
    fn read_until_stable(&self, root: &mut Node) -> (Vec<Chunk>, Vec<BadRow>) {
        let ranges = chunk_ranges(self.rows);
        loop {
            let read = |range: &Range<usize>| self.read_chunk(root, range.clone());
            let chunks: Vec<Chunk> = match &ranges[..] {
                [only] => vec![read(only)],
                _ => ranges.par_iter().map(read).collect(),
            };
            let misfits = chunks.iter().flat_map(|chunk| &chunk.misfits).copied();
            if let Some(bad) = self.learn(root, misfits) {
                return (chunks, bad);
            }
        }
    }

    #[inline(always)]
    fn read_row(&self, columns: &mut Column, row: usize) -> Fit {
        let (record, len) = (self.rows[row], columns.len);
        if record.len() > RECORD_LIMIT_BYTES {
            return Err(Misfit::malformed(too_large()));
        }
        (self.read)(columns, record, self.style).inspect_err(|_| columns.truncate(len))
    }

    fn read_chunk(&self, root: &Node, range: Range<usize>) -> Chunk {
        let mut columns = Column::new(root);
        let mut misfits = Vec::new();
        for row in range.clone() {
            if row == range.start + SIZING_ROWS {
                let bytes = |rows: &[&[u8]]| rows.iter().map(|row| row.len() + 1).sum::<usize>();
                let (all, seen) = (&self.rows[range.clone()], &self.rows[range.start..row]);
                columns.reserve_times(1.03 * bytes(all) as f64 / bytes(seen) as f64);
            }
            if self.read_row(&mut columns, row).is_err() {
                misfits.push(row);
            }
        }
        let summary = columns.summary();
        let schema = Arc::new(Schema::new(root.fields()));
        let options = RecordBatchOptions::new().with_row_count(Some(columns.len));
        let batch = RecordBatch::try_new_with_options(schema, columns.finish_children(), &options)
            .expect("the columns and the schema come from one shape");
        Chunk { batch, summary, misfits }
    }

    /// Grows the shape for each row that it can then hold whole. If it stayed as it was, the
    /// result is the rows that it cannot hold.
    fn learn(&self, root: &mut Node, rows: impl Iterator<Item = usize>) -> Option<Vec<BadRow>> {
        let (mut rows, mut bad, mut grew) = (rows.peekable(), Vec::new(), false);
        while rows.peek().is_some() {
            let mut scratch = Column::new(root);
            let wider = rows.find_map(|row| {
                scratch.truncate(0);
                let misfit = self.read_row(&mut scratch, row).err()?;
                self.grown_for(root, row, misfit).map_err(|row| bad.push(row)).ok()
            });
            if let Some(wider) = wider {
                (*root, grew) = (wider, true);
            }
        }
        (!grew).then_some(bad)
    }

    fn grown_for(&self, root: &Node, row: usize, mut misfit: Box<Misfit>) -> Result<Node, BadRow> {
        let refuse = |misfit: &Misfit, shape: &Node| {
            let (reason, field) = misfit.explain(shape, self.style);
            Err(BadRow { row, reason, field })
        };
        if !root.may_widen(&misfit, self.style) {
            return refuse(&misfit, root);
        }
        let mut wider = root.clone();
        while wider.widen(&misfit, self.style) {
            match self.read_row(&mut Column::new(&wider), row) {
                Ok(()) => return Ok(wider),
                Err(next) => misfit = next,
            }
        }
        refuse(&misfit, &wider)
    }
}

pub fn too_large() -> String {
    format!("the record is larger than the limit of {} MiB", RECORD_LIMIT_BYTES >> 20)
}

/// Cuts the rows into chunks of about equal size.
fn chunk_ranges(rows: &[&[u8]]) -> Vec<Range<usize>> {
    let total: usize = rows.iter().map(|row| row.len()).sum();
    let target = total / total.div_ceil(CHUNK_BYTES).max(1);
    let (mut ranges, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (index, row) in rows.iter().enumerate() {
        bytes += row.len();
        if bytes > target || index + 1 == rows.len() {
            ranges.push(start..index + 1);
            (start, bytes) = (index + 1, 0);
        }
    }
    ranges
}
