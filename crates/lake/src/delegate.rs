//! Data files that other processes write, for the writer to commit.
//!
//! Each piece of work is a parcel, and is answered by a receipt that lists its files. Work may be
//! done twice. Only the files of one receipt are then taken, and expiry deletes the others.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::data_file::DataFile;
use crate::draft::Draft;
use crate::ids::IdSet;
use crate::lake::Lake;
use crate::parcel::{Parcel, live_in, pack};
use crate::table::{Files, Table};
use crate::write::{indexed_columns, rewrite_with_filters};

/// Nobody knows beforehand how many rows a share will have, so each gets this many ids.
const IDS_PER_SHARE: u64 = 1 << 31;

/// Compacts files elsewhere.
pub trait Rewriter {
    /// Whether so many rows are worth it.
    fn takes(&self, rows: u64) -> bool;

    /// Has [`Lake::rewrite_parcel`] called for each parcel, and gives the receipts in any order.
    fn rewrite(&self, table: &Table, parcels: Vec<Vec<u8>>) -> Result<Vec<Bytes>>;
}

#[derive(Serialize, Deserialize)]
struct Order {
    number: usize,
    /// For new rows.
    ids: Range<u64>,
    /// The columns that get bloom filters.
    keys: Vec<String>,
}

/// A receipt's set of ids is the rows to remove.
#[derive(Serialize, Deserialize)]
struct Done {
    number: usize,
    added: Range<u64>,
}

/// New rows of a draft that are being written elsewhere. Until it is dropped, expiry leaves the
/// table's folder alone, since nothing names those files yet.
pub struct Delegation {
    /// One for each share, for [`Lake::open_share`].
    pub parcels: Vec<Vec<u8>>,
    _folder: Arc<str>,
}

/// One process's part of a [`Delegation`].
pub struct Share {
    /// Starts empty, and takes the new rows.
    pub draft: Draft,
    order: Order,
}

impl Lake {
    /// Writes the live rows of a parcel's files anew, and gives the receipt.
    pub fn rewrite_parcel(&self, parcel: Bytes) -> Result<Vec<u8>> {
        let Parcel::<Order> { table, task, .. } = self.unpack(parcel)?;
        let files = rewrite_with_filters(&table, task.keys)?;
        pack(&table, &files, &IdSet::default(), Done { number: task.number, added: 0..0 })
    }

    pub fn open_share(&self, parcel: Bytes) -> Result<Share> {
        let Parcel::<Order> { table, task, .. } = self.unpack(parcel)?;
        table.identity.next_id.store(task.ids.start, Ordering::Relaxed);
        Ok(Share { draft: table.draft(), order: task })
    }

    /// Refuses all but exactly one receipt for each of `count` parcels.
    fn open_receipts(&self, receipts: Vec<Bytes>, count: usize) -> Result<Vec<Parcel<Done>>> {
        let receipts = receipts.into_iter().map(|receipt| self.unpack::<Done>(receipt));
        let mut receipts = receipts.collect::<Result<Vec<_>>>()?;
        receipts.sort_by_key(|receipt| receipt.task.number);
        ensure!(
            receipts.iter().map(|receipt| receipt.task.number).eq(0..count),
            "the {count} pieces of the work were not each done once, so none is committed"
        );
        Ok(receipts)
    }
}

impl Share {
    /// Writes the remaining rows, and gives the receipt. `removed` are rows of the real table.
    pub fn finish(self, removed: &IdSet) -> Result<Vec<u8>> {
        let Self { mut draft, order: Order { number, ids, .. } } = self;
        let added = ids.start..draft.identity.next_id.load(Ordering::Relaxed);
        ensure!(added.end <= ids.end, "one task cannot write more than {IDS_PER_SHARE} rows");
        draft.spill()?;
        pack(&draft, &draft.own_files, removed, Done { number, added })
    }
}

impl Draft {
    pub fn delegate(&self, shares: usize) -> Result<Delegation> {
        let reserve = |next: u64| next.checked_add(shares as u64 * IDS_PER_SHARE);
        let reserve = |next| reserve(next).filter(|end| i64::try_from(*end).is_ok());
        let first =
            self.identity.next_id.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve);
        let first = first.ok().with_context(|| format!("{} has no row ids left", self.name()))?;
        let parcel = |number: usize| {
            let start = first + number as u64 * IDS_PER_SHARE;
            let order = Order { number, ids: start..start + IDS_PER_SHARE, keys: Vec::new() };
            pack(self, &[], &IdSet::default(), order)
        };
        Ok(Delegation {
            parcels: (0..shares).map(parcel).collect::<Result<_>>()?,
            _folder: self.lake().keep_folder(&self.folder()),
        })
    }

    /// Takes what each share has added and removed. After an error the draft is as it was.
    pub fn accept(&mut self, delegation: &Delegation, receipts: Vec<Bytes>) -> Result<()> {
        let receipts = self.lake().open_receipts(receipts, delegation.parcels.len())?;
        let (mut files, mut added) = (Vec::new(), IdSet::default());
        for receipt in receipts {
            self.remove(&receipt.table.live);
            added.insert_range(receipt.task.added);
            files.extend(receipt.files);
        }
        self.add_written(files, &added);
        Ok(())
    }
}

/// Has lists of files rewritten, each of which lies in one partition, and gives the new files.
pub(crate) fn rewrite_elsewhere(
    table: &Table,
    lists: &[Arc<Files>],
    rewriter: &dyn Rewriter,
) -> Result<Vec<Arc<DataFile>>> {
    let mut parcels = Vec::new();
    for files in lists.iter().flat_map(|files| pieces(table, &files.list)) {
        let order = Order { number: parcels.len(), ids: 0..0, keys: indexed_columns(table) };
        parcels.push(pack(table, files, &live_in(table, files), order)?);
    }
    let count = parcels.len();
    let receipts = table.lake().open_receipts(rewriter.rewrite(table, parcels)?, count)?;
    Ok(receipts.into_iter().flat_map(|receipt| receipt.files).collect())
}

/// Cuts a list into runs whose live rows make about one whole file.
fn pieces<'a>(table: &Table, mut files: &'a [Arc<DataFile>]) -> Vec<&'a [Arc<DataFile>]> {
    let live_bytes = |DataFile { meta, .. }: &DataFile| {
        let live_rows = table.live.count_in(meta.ids.clone()).min(meta.rows);
        (meta.bytes as f64 * live_rows as f64 / meta.rows as f64) as usize
    };
    let mut pieces = Vec::new();
    while !files.is_empty() {
        let mut bytes = 0;
        let fills = files.iter().position(|file| {
            bytes += live_bytes(file);
            bytes >= table.lake().file_bytes() / 4 * 3
        });
        let piece;
        (piece, files) = files.split_at(fills.map_or(files.len(), |last| last + 1));
        pieces.push(piece);
    }
    pieces
}
