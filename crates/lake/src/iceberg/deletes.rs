//! Dead row ids as position deletes.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use rayon::prelude::*;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::{DeleteFile, Published, PublishedFile};
use crate::data_file::DataFile;
use crate::encode::{Encoder, Hints};
use crate::flush::FlushedTable;
use crate::shape::with_field_id;
use crate::table::Table;

pub(super) const FILE_PATH_FIELD: i32 = 2_147_483_546;
const POSITION_FIELD: i32 = 2_147_483_545;
/// With more delete files than this in a partition, the table's are all written afresh.
const MAX_DELETE_FILES: usize = 32;

/// Writes delete files for the rows of the table's files that died since the previous flush.
/// Files without a live row are left out of the result.
pub(crate) fn account_deletes(
    snapshot: u64,
    table: &Table,
    previous: Option<&FlushedTable>,
    moved: bool,
) -> Result<Published> {
    let version = previous.map_or(0, |previous| previous.published.version) + 1;
    let previous = previous.filter(|previous| previous.table.uuid() == table.uuid());
    let known = |file: &DataFile| previous?.published.files.get(&file.meta.path);
    // Delete files name data files by their full location.
    let standing = previous.filter(|previous| !moved && !is_crowded(&previous.published));

    let mut dead: Vec<Vec<i64>> = vec![Vec::new(); table.files.list.len()];
    if let Some(previous) = standing {
        for id in previous.table.live.minus(&table.live).iter() {
            if let Some((file, position)) = table.locate_in_files(id)? {
                dead[file].push(position as i64);
            }
        }
    }
    let mut published = Published { version, snapshot, ..Published::default() };
    let mut by_partition: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (file, mut positions) in table.files.list.iter().zip(dead) {
        let already_dead = match known(file).filter(|_| standing.is_some()) {
            Some(known) => known.dead_rows,
            None => {
                positions = dead_positions(table, file)?;
                0
            }
        };
        let dead_rows = already_dead + positions.len() as u64;
        if dead_rows == file.meta.rows {
            continue;
        }
        let snapshot = known(file).map_or(snapshot, |known| known.snapshot);
        published.files.insert(file.meta.path.clone(), PublishedFile { snapshot, dead_rows });
        if !positions.is_empty() && !table.is_hidden() {
            by_partition.entry(&file.meta.partition).or_default().push((&**file, positions));
        }
    }

    let still_apply =
        standing.into_iter().flat_map(|previous| &previous.published.deletes).filter(|deletes| {
            deletes.targets.iter().any(|target| published.files.contains_key(target))
        });
    let written =
        by_partition.into_par_iter().map(|(_, dead)| write_deletes(snapshot, table, dead));
    published.deletes = still_apply.cloned().chain(written.collect::<Result<Vec<_>>>()?).collect();
    Ok(published)
}

fn is_crowded(published: &Published) -> bool {
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    for deletes in &published.deletes {
        *counts.entry(&deletes.partition).or_default() += 1;
    }
    counts.values().any(|count| *count >= MAX_DELETE_FILES)
}

fn dead_positions(table: &Table, file: &DataFile) -> Result<Vec<i64>> {
    if file.meta.consecutive {
        let dead = !&table.live.mask(file.meta.ids.clone());
        return Ok(dead.set_indices().map(|position| position as i64).collect());
    }
    let ids = (0..).zip(file.ids(table.lake())?);
    Ok(ids.filter(|(_, id)| !table.live.contains(*id)).map(|(position, _)| position).collect())
}

fn write_deletes(
    snapshot: u64,
    table: &Table,
    mut dead: Vec<(&DataFile, Vec<i64>)>,
) -> Result<DeleteFile> {
    let location = table.lake().location();
    dead.sort_by_key(|(file, _)| &file.meta.path);
    let paths = DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8));
    let schema = Arc::new(Schema::new(vec![
        with_field_id(Field::new("file_path", paths, false), FILE_PATH_FIELD),
        with_field_id(Field::new("pos", DataType::Int64, false), POSITION_FIELD),
    ]));
    let mut batches = Vec::new();
    for (file, positions) in &mut dead {
        positions.sort_unstable();
        let path = Arc::new(StringArray::from(vec![location.url_of(&file.meta.path)]));
        let paths = DictionaryArray::new(Int32Array::from(vec![0; positions.len()]), path);
        let positions: ArrayRef = Arc::new(Int64Array::from(std::mem::take(positions)));
        batches.push(RecordBatch::try_new(schema.clone(), vec![Arc::new(paths), positions])?);
    }
    let mut encoder = Encoder::new(schema, vec![1, 1], &batches, &Hints::default())?;
    encoder.write(&[batches])?;
    let (bytes, footer) = encoder.finish()?;
    let file = DeleteFile {
        path: format!("{}/data/{}-deletes.parquet", table.folder(), Uuid::new_v4().simple()),
        bytes: bytes.len() as u64,
        checksum: xxh3_64(&bytes),
        rows: footer.file_metadata().num_rows() as u64,
        snapshot,
        partition: dead[0].0.meta.partition.clone(),
        targets: dead.iter().map(|(file, _)| file.meta.path.clone()).collect(),
    };
    location.put(&file.path, bytes).map(|()| file)
}
