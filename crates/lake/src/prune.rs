//! What a query can know of a part without reading its rows.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use parquet::basic::Type;
use parquet::bloom_filter::Sbbf;
use parquet::data_type::ByteArray;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::statistics::Statistics;

use crate::data_file::ColumnMeta;
use crate::scalar::Scalar;
use crate::scan::{Part, Place};
use crate::shape::{Column, Kind};
use crate::stretches::Stretches;
use crate::table::Table;

/// Covers dead rows too, and perhaps rows around the part, so it serves only to prune.
#[derive(Clone, Debug)]
pub struct ColumnStatistics {
    pub rows: u64,
    pub nulls: u64,
    /// One element each, in the column's type.
    pub min: Option<ArrayRef>,
    pub max: Option<ArrayRef>,
}

/// One column of one row group.
struct Chunk<'a> {
    footer: &'a ParquetMetaData,
    group: usize,
    leaf: usize,
}

impl Table {
    pub(crate) fn has_index(&self, column: usize) -> bool {
        self.identity.indexes.lock().get(&[self.wanted(column)][..]).is_some_and(|i| i.is_in_use())
    }

    /// Parts with just the rows whose column is one of the values, if this process has its index.
    pub fn parts_by_key(&self, column: usize, values: &ArrayRef) -> Result<Option<Vec<Part>>> {
        if !self.has_index(column) {
            return Ok(None);
        }
        let table = self
            .only(&self.find(&[column], std::slice::from_ref(values))?.ids.into_iter().collect());
        let mut stretches: BTreeMap<(usize, usize), Range<usize>> = BTreeMap::new();
        for id in table.live.iter() {
            if let Some((file, position)) = table.locate_in_files(id)? {
                let group_rows = table.files.list[file].meta.group_rows as usize;
                let row = position % group_rows;
                let rows = stretches.entry((file, position / group_rows)).or_insert(row..row + 1);
                *rows = rows.start.min(row)..rows.end.max(row + 1);
            }
        }
        let in_files = stretches.into_iter().map(|((file, group), rows)| {
            let place = Place::Group { file: table.files.list[file].clone(), group, rows };
            Part { table: table.clone(), place }
        });
        let in_tail = Table { files: Default::default(), ..table.clone() }.parts();
        Ok(Some(in_files.chain(in_tail).collect()))
    }
}

impl Part {
    /// By the file's bounds for a whole file, the row group's for a whole row group, and else the
    /// page's.
    pub fn statistics(&self, column: usize) -> Option<ColumnStatistics> {
        let Place::Group { file, group, rows } = &self.place else { return None };
        let column = self.table.shape.columns.get(column)?;
        let of_file = (file.meta.rows, file.meta.columns.get(&column.id)?.clone());
        // In a bucket each footer is a request, which the file's own bounds often spare.
        let is_cheap = self.table.lake().location().folder.is_some() || file.is_open();
        let finer = || {
            let chunk = self.chunk(column)?;
            chunk.page(rows, &column.kind).or_else(|| {
                let groups = &chunk.footer.row_groups()[*group..=*group];
                Some((
                    file.rows_in(*group) as u64,
                    ColumnMeta::of(groups, chunk.leaf, &column.kind)?,
                ))
            })
        };
        let is_whole = rows.len() as u64 == file.meta.rows;
        let (rows, stored) = (is_cheap && !is_whole).then(finer).flatten().unwrap_or(of_file);
        Some(ColumnStatistics {
            rows,
            nulls: stored.nulls,
            min: stored.bounds.as_ref().and_then(|(min, _)| min.to_array(&column.kind)),
            max: stored.bounds.as_ref().and_then(|(_, max)| max.to_array(&column.kind)),
        })
    }

    /// The part cut at the pages of a column that the table is sorted by, each with its own bounds.
    pub fn pages(&self, column: usize) -> Vec<Self> {
        let split = || {
            let Place::Group { file, group, rows } = &self.place else { return None };
            let pages = self.chunk(&self.table.shape.columns[column])?.pages()?;
            let stretches =
                pages.into_iter().map(|page| page.start.max(rows.start)..page.end.min(rows.end));
            let parts = stretches.filter(|rows| !rows.is_empty()).map(|rows| Self {
                table: self.table.clone(),
                place: Place::Group { file: file.clone(), group: *group, rows },
            });
            Some(parts.collect())
        };
        split().unwrap_or_else(|| vec![self.clone()])
    }

    /// False if a bloom filter shows that the column has none of the values.
    pub fn may_hold(&self, column: usize, values: &ArrayRef) -> bool {
        let check = || {
            let Place::Group { file, group, .. } = &self.place else { return None };
            let chunk = self.chunk(&self.table.shape.columns[column])?;
            let chunk = chunk.footer.row_group(*group).column(chunk.leaf);
            let start = chunk.bloom_filter_offset()? as u64;
            let range = std::iter::once(start..start + chunk.bloom_filter_length()? as u64);
            let mapped = &file.content(self.table.lake()).ok()?.mapped;
            let bytes = Stretches::fetch(self.table.lake(), &file.meta, mapped, range).ok()?;
            let filter = Sbbf::read_from_column_chunk(chunk, &bytes).ok()??;
            Some(match (values.data_type(), chunk.column_type()) {
                (DataType::Utf8, Type::BYTE_ARRAY) => {
                    values.as_string::<i32>().iter().flatten().any(|text| filter.check(text))
                }
                (DataType::Int64, Type::INT64) => {
                    values.as_primitive::<Int64Type>().values().iter().any(|n| filter.check(n))
                }
                (DataType::Int32, Type::INT32) => {
                    values.as_primitive::<Int32Type>().values().iter().any(|n| filter.check(n))
                }
                _ => true,
            })
        };
        check().unwrap_or(true)
    }

    fn chunk(&self, column: &Column) -> Option<Chunk<'_>> {
        let Place::Group { file, group, .. } = &self.place else { return None };
        let footer = file.content(self.table.lake()).ok()?.footer.metadata();
        let mut leaves = footer.file_metadata().schema_descr().columns().iter();
        let leaf = leaves.position(|leaf| leaf.self_type().get_basic_info().id() == column.id)?;
        Some(Chunk { footer, group: *group, leaf })
    }
}

impl Chunk<'_> {
    fn index(&self) -> Option<&ColumnIndexMetaData> {
        let index = self.footer.column_index()?.get(self.group)?.get(self.leaf)?;
        (!matches!(index, ColumnIndexMetaData::NONE)).then_some(index)
    }

    /// The rows of each page, if pages have bounds.
    fn pages(&self) -> Option<Vec<Range<usize>>> {
        self.index()?;
        let locations =
            self.footer.offset_index()?.get(self.group)?.get(self.leaf)?.page_locations();
        let starts = locations.iter().map(|page| page.first_row_index as usize);
        let ends =
            starts.clone().skip(1).chain([self.footer.row_group(self.group).num_rows() as usize]);
        Some(starts.zip(ends).map(|(start, end)| start..end).collect())
    }

    /// The size and statistics of the page that has all of the rows.
    fn page(&self, rows: &Range<usize>, kind: &Kind) -> Option<(u64, ColumnMeta)> {
        let (index, pages) = (self.index()?, self.pages()?);
        let at = pages.iter().position(|page| page.start <= rows.start && rows.end <= page.end)?;
        let bytes = |bytes: Option<&[u8]>| bytes.map(|bytes| ByteArray::from(bytes.to_vec()));
        let statistics = match index {
            ColumnIndexMetaData::INT32(page) => Statistics::int32(
                page.min_value(at).copied(),
                page.max_value(at).copied(),
                None,
                None,
                false,
            ),
            ColumnIndexMetaData::INT64(page) => Statistics::int64(
                page.min_value(at).copied(),
                page.max_value(at).copied(),
                None,
                None,
                false,
            ),
            ColumnIndexMetaData::BYTE_ARRAY(page) => Statistics::byte_array(
                bytes(page.min_value(at)),
                bytes(page.max_value(at)),
                None,
                None,
                false,
            ),
            _ => return None,
        };
        let nulls = index.null_count(at)? as u64;
        Some((
            pages[at].len() as u64,
            ColumnMeta { nulls, bounds: Scalar::bounds(&statistics, kind) },
        ))
    }
}
