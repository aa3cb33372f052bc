//! Reading scattered rows by id.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{Array, ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::interleave;
use rayon::prelude::*;

use crate::conform::batch_of;
use crate::table::{ROW_ID, Table};

/// Fewer rows than this are not worth handing to other threads.
const PARALLEL_ROWS: usize = 4096;

#[derive(Clone, Copy)]
enum Origin {
    Group { file: usize, group: usize },
    Tail(usize),
}

impl Table {
    /// One row for each id, in the order given. Ids must be live, and may repeat.
    pub fn take(&self, ids: &[u64], columns: &[usize]) -> Result<RecordBatch> {
        let schema = self.projected(columns);
        if ids.is_empty() {
            return Ok(RecordBatch::new_empty(schema));
        }
        self.mark_hot(columns);
        let (origins, rows) = self.locate(ids)?;
        let gather = |column: &usize| -> Result<ArrayRef> {
            if *column == ROW_ID {
                return Ok(Arc::new(UInt64Array::from(ids.to_vec())));
            }
            let wanted = self.wanted(*column);
            let whole = |origin: &Origin| match *origin {
                Origin::Group { file, group } => {
                    self.files.list[file].column(self.lake(), group, &wanted)
                }
                Origin::Tail(index) => self.tail[index].column(&self.shape, *column),
            };
            let arrays = origins.iter().map(whole).collect::<Result<Vec<_>>>()?;
            Ok(interleave(&arrays.iter().map(|a| a as &dyn Array).collect::<Vec<_>>(), &rows)?)
        };
        let arrays: Result<_> = match ids.len() {
            ..PARALLEL_ROWS => columns.iter().map(gather).collect(),
            _ => columns.par_iter().map(gather).collect(),
        };
        batch_of(schema, arrays?, ids.len())
    }

    pub(crate) fn mark_hot(&self, columns: &[usize]) {
        let fields = columns.iter().filter_map(|column| self.shape.columns.get(*column));
        self.identity.hot_fields.lock().extend(fields.map(|column| column.id));
    }

    /// The file that holds the id, and its position there.
    #[inline]
    pub(crate) fn locate_in_files(&self, id: u64) -> Result<Option<(usize, usize)>> {
        let files = &self.files;
        let started = files.starts.partition_point(|start| *start <= id);
        for index in (0..started).rev().take_while(|index| files.reach[*index] > id) {
            let file = &files.list[index];
            if id < file.meta.ids.end
                && let Some(position) = file.positions(self.lake())?.of(id)
            {
                return Ok(Some((index, position)));
            }
        }
        Ok(None)
    }

    /// The places that hold the ids, and for each id its place and row.
    fn locate(&self, ids: &[u64]) -> Result<(Vec<Origin>, Vec<Spot>)> {
        let tail_ends: Vec<u64> = self.tail.iter().map(|batch| batch.ids().end).collect();
        let mut places = self.tail.len();
        let first_places = self.files.list.iter().map(|file| {
            places += file.groups();
            places - file.groups()
        });
        let first_places: Vec<usize> = first_places.collect();
        let (mut origins, mut origin_of_place) = (Vec::new(), vec![usize::MAX; places]);
        let mut rows = Vec::with_capacity(ids.len());
        for id in ids {
            let index = tail_ends.partition_point(|end| end <= id);
            let (place, origin, row) = match self.tail.get(index) {
                Some(batch) if batch.first_id <= *id => {
                    (index, Origin::Tail(index), (id - batch.first_id) as usize)
                }
                _ => {
                    let (file, position) = self
                        .locate_in_files(*id)?
                        .with_context(|| format!("{} has no row with id {id}", self.name()))?;
                    let group_rows = self.files.list[file].meta.group_rows as usize;
                    let group = position / group_rows;
                    (
                        first_places[file] + group,
                        Origin::Group { file, group },
                        position % group_rows,
                    )
                }
            };
            if origin_of_place[place] == usize::MAX {
                origin_of_place[place] = origins.len();
                origins.push(origin);
            }
            rows.push((origin_of_place[place], row));
        }
        Ok((origins, rows))
    }
}

/// A position in a list of arrays, and a row in that array.
type Spot = (usize, usize);
