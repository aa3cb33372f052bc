//! A share of a table as bytes, for another process that has opened the same lake.
//!
//! A parcel has all that the log would tell of its rows: the columns with their field ids, the
//! files, which ids are live, and the rows of the tail. Its paths start at the lake's root.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::{Buf, BufMut, Bytes};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::data_file::{DataFile, FileMeta};
use crate::ids::IdSet;
use crate::lake::Lake;
use crate::scan::{Batches, Part, Place};
use crate::shape::Shape;
use crate::table::{Files, Table};

#[derive(Serialize, Deserialize)]
struct Label<T> {
    table: String,
    shape: Arc<Shape>,
    files: Vec<FileMeta>,
    task: T,
}

pub(crate) struct Parcel<T> {
    /// Has only the parcel's files, and its set of ids as the live ones.
    pub table: Table,
    /// The files in the order in which they were packed.
    pub files: Vec<Arc<DataFile>>,
    pub task: T,
    rest: Bytes,
}

#[derive(Serialize, Deserialize)]
struct Reading {
    columns: Vec<usize>,
    /// Each is a file's place in the parcel, one of its row groups, and rows of that.
    stretches: Vec<(usize, usize, Range<usize>)>,
}

pub(crate) fn pack(
    table: &Table,
    files: &[Arc<DataFile>],
    ids: &IdSet,
    task: impl Serialize,
) -> Result<Vec<u8>> {
    let files = files.iter().map(|file| file.meta.clone()).collect();
    let label = Label { table: table.name().into(), shape: table.shape.clone(), files, task };
    let (mut parcel, mut encoded_ids) = (Vec::new(), Vec::new());
    ids.encode(&mut encoded_ids);
    for section in [serde_json::to_vec(&label)?, encoded_ids] {
        parcel.put_u64_le(section.len() as u64);
        parcel.extend(section);
    }
    Ok(parcel)
}

/// At least those live ids that lie in the files.
pub(crate) fn live_in(table: &Table, files: &[Arc<DataFile>]) -> IdSet {
    let spans = Files::new(files.iter().cloned());
    table.live.near(|ids| {
        let starting_before = spans.starts.partition_point(|start| *start < ids.end);
        spans.reach[..starting_before].last().is_some_and(|end| *end > ids.start)
    })
}

impl Table {
    /// Deals parts of this table into `count` parcels of a like size, for [`Lake::read_parcel`].
    pub fn pack_parts(
        &self,
        mut parts: Vec<Part>,
        columns: &[usize],
        count: usize,
    ) -> Result<Vec<Vec<u8>>> {
        // Neighbours stay together, so that few processes open each file.
        parts.sort_by_key(|part| match &part.place {
            Place::Group { file, group, .. } => (file.meta.ids.start, *group),
            Place::Tail(index) => (u64::MAX, *index),
        });
        let total = parts.iter().map(Part::stored_rows).sum::<usize>().max(1);
        let (mut shares, mut dealt) = (vec![Vec::new(); count], 0);
        for part in parts {
            let middle = dealt + part.stored_rows() / 2;
            dealt += part.stored_rows();
            shares[(middle * count / total).min(count - 1)].push(part);
        }
        shares.iter().map(|share| self.pack_share(share, columns)).collect()
    }

    fn pack_share(&self, parts: &[Part], columns: &[usize]) -> Result<Vec<u8>> {
        let (mut files, mut stretches) = (Vec::<Arc<DataFile>>::new(), Vec::new());
        for part in parts {
            if let Place::Group { file, group, rows } = &part.place {
                if files.last().is_none_or(|last| !Arc::ptr_eq(last, file)) {
                    files.push(file.clone());
                }
                stretches.push((files.len() - 1, *group, rows.clone()));
            }
        }
        // The parts that an index has found belong to a view with fewer rows.
        let view = parts.first().map_or(self, |part| &part.table);
        let reading = Reading { columns: columns.to_vec(), stretches };
        let parcel = pack(view, &files, &live_in(view, &files), reading)?;
        let mut tail = StreamWriter::try_new(parcel, &self.projected(columns))?;
        for part in parts.iter().filter(|part| matches!(part.place, Place::Tail(_))) {
            for batch in part.read(columns)? {
                tail.write(&batch?)?;
            }
        }
        Ok(tail.into_inner()?)
    }
}

impl Lake {
    /// False for a table of another lake, whose parcels would mean nothing in this one.
    pub fn holds(&self, table: &Table) -> bool {
        self.location().url == table.lake().location().url
    }

    pub(crate) fn unpack<T: DeserializeOwned>(&self, mut bytes: Bytes) -> Result<Parcel<T>> {
        let mut section = || {
            let length = bytes.try_get_u64_le().ok().map(|length| length as usize);
            let length = length.filter(|length| *length <= bytes.len());
            length.map(|length| bytes.split_to(length)).context("the parcel is cut short")
        };
        let label: Label<T> = serde_json::from_slice(&section()?)?;
        let live = IdSet::decode(&section()?)?;
        let files: Vec<_> = label.files.iter().map(|meta| self.data_file(meta)).collect();
        let table = Table {
            shape: label.shape,
            files: Files::new(files.iter().cloned()),
            live,
            ..Table::new(self, &label.table, Uuid::new_v4())
        };
        Ok(Parcel { table, files, task: label.task, rest: bytes })
    }

    /// The rows that [`Table::pack_parts`] put in a parcel.
    pub fn read_parcel(&self, parcel: Bytes) -> Result<Batches> {
        let Parcel { table, files, task, rest } = self.unpack(parcel)?;
        let Reading { columns, stretches } = task;
        let part = |(file, group, rows): (usize, _, _)| {
            let file = files.get(file).context("the parcel lacks a file")?.clone();
            Ok(Part { table: table.clone(), place: Place::Group { file, group, rows } })
        };
        let parts = stretches.into_iter().map(part).collect::<Result<Vec<_>>>()?;
        let tail = StreamReader::try_new(rest.reader(), None)?;
        let tail = tail.map(|batch| -> Result<RecordBatch> { Ok(batch?) });
        Ok(Box::new(Part::read_all(parts, columns).chain(tail)))
    }
}
