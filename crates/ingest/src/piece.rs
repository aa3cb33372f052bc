//! Records on their way into a table. Small ones are joined, so that each costs little.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, BooleanBufferBuilder, TimestampMicrosecondArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat_batches;
use lakefeed_formats::Records;

use crate::Stamp;

/// Values that each hold up to a row, which they exclude.
pub(crate) type Runs<T> = Vec<(usize, T)>;

pub(crate) struct Piece {
    pub records: Records,
    pub stamps: Runs<Stamp>,
    pub origins: Runs<Option<String>>,
    /// Where its delivery starts and ends, to place a row that is rejected here.
    pub span: Arc<str>,
    /// It comes from dead letters, so it may be older than the stored rows.
    pub replayed: bool,
}

impl Piece {
    pub fn rows(&self) -> usize {
        self.records.rows.num_rows()
    }

    pub fn can_join(&self, next: &Self) -> bool {
        self.replayed == next.replayed
            && self.records.rows.schema_ref() == next.records.rows.schema_ref()
    }

    pub fn join(mut pieces: Vec<Self>) -> Result<Option<Self>> {
        let [first, _, ..] = &pieces[..] else { return Ok(pieces.pop()) };
        let (schema, span, replayed) =
            (first.records.rows.schema(), first.span.clone(), first.replayed);
        let rows = concat_batches(&schema, pieces.iter().map(|piece| &piece.records.rows))?;
        let any_deleted = pieces.iter().any(|piece| piece.records.deleted.is_some());
        let deleted = any_deleted.then(|| join_masks(&pieces, |records| records.deleted.as_ref()));
        let masks = pieces.iter().flat_map(|piece| &piece.records.unchanged);
        let columns: BTreeSet<_> = masks.map(|(column, _)| column).collect();
        let unchanged = columns.into_iter().map(|column| {
            let mask = join_masks(&pieces, |records| {
                records.unchanged.iter().find(|(name, _)| name == column).map(|(_, mask)| mask)
            });
            (column.clone(), mask)
        });
        let records = Records { rows, deleted, unchanged: unchanged.collect() };

        let (mut stamps, mut origins, mut start) = (Vec::new(), Vec::new(), 0);
        for piece in pieces {
            let rows = piece.rows();
            piece
                .stamps
                .into_iter()
                .for_each(|(end, stamp)| extend(&mut stamps, start + end, stamp));
            piece
                .origins
                .into_iter()
                .for_each(|(end, name)| extend(&mut origins, start + end, name));
            start += rows;
        }
        Ok(Some(Self { records, stamps, origins, span, replayed }))
    }

    pub fn stamp_array(&self) -> ArrayRef {
        let mut stamps = Vec::with_capacity(self.rows());
        self.stamps.iter().for_each(|(end, stamp)| stamps.resize(*end, *stamp));
        stamp_array(stamps)
    }
}

pub(crate) fn stamp_array(stamps: Vec<Stamp>) -> ArrayRef {
    Arc::new(TimestampMicrosecondArray::from(stamps).with_timezone_utc())
}

pub(crate) fn extend<T: PartialEq>(runs: &mut Runs<T>, end: usize, value: T) {
    match runs.last_mut() {
        Some(last) if last.1 == value => last.0 = end,
        _ => runs.push((end, value)),
    }
}

pub(crate) fn value_at<T>(runs: &Runs<T>, row: usize) -> &T {
    &runs[runs.partition_point(|(end, _)| *end <= row)].1
}

fn join_masks(
    pieces: &[Piece],
    mask: impl Fn(&Records) -> Option<&BooleanBuffer>,
) -> BooleanBuffer {
    let mut joined = BooleanBufferBuilder::new(pieces.iter().map(Piece::rows).sum());
    for piece in pieces {
        match mask(&piece.records) {
            Some(mask) => joined.append_buffer(mask),
            None => joined.append_n(piece.rows(), false),
        }
    }
    joined.finish()
}
