//! The row images of a binlog event, decoded straight into columns.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::event::{RowsEvent, Verb};
use super::json;
use super::reader::{Reader, bit};
use super::table_map::{Form, LoggedColumn, Size};
use super::types::{Kind, ValueWriter};
use crate::column::ColumnBuilder;
use crate::rows::Rows;
use crate::table::Shape;

/// Where a column's value lies in the event.
#[derive(Clone, Copy, PartialEq)]
enum Cell {
    /// Left out by `binlog_row_image`.
    Absent,
    Null,
    Value(usize, usize),
    /// The edits that turn the JSON document of the image before into this one.
    Edits(usize, usize),
}

/// Which logged column feeds each column of a shape.
pub struct Alignment {
    pub shape: Arc<Shape>,
    columns: Vec<usize>,
    key: Vec<usize>,
}

impl Alignment {
    pub fn new(shape: Arc<Shape>, logged: &[LoggedColumn]) -> Result<Self> {
        let find = |name: &String| {
            let index = logged.iter().position(|column| column.name == *name);
            index.with_context(|| format!("the binlog has no column {name}"))
        };
        let columns = shape.columns.iter().map(|column| {
            let index = find(&column.name)?;
            ensure!(
                logged[index].kind.data_type() == column.data_type,
                "the column {} changed its type",
                column.name
            );
            Ok(index)
        });
        let columns = columns.collect::<Result<_>>()?;
        Ok(Self { columns, key: shape.key.iter().map(find).collect::<Result<_>>()?, shape })
    }
}

/// Keeps its buffers from one event to the next.
#[derive(Default)]
pub struct ImageDecoder {
    before: Vec<Cell>,
    after: Vec<Cell>,
    values: ValueWriter,
}

impl ImageDecoder {
    /// Adds the event's rows. Returns false at a row that the event does not say enough about.
    pub fn decode(
        &mut self,
        event: &RowsEvent,
        logged: &[LoggedColumn],
        alignment: &Alignment,
        rows: &mut Rows,
    ) -> Result<bool> {
        ensure!(event.column_count == logged.len(), "the rows do not match their table map");
        let data = &*event.images;
        let mut images = Images { data, rest: Reader(data), logged };
        let identity = if alignment.key.is_empty() { &alignment.columns } else { &alignment.key };
        let has_all =
            |needed: &[usize]| needed.iter().all(|&column| bit(event.first_columns, column));
        if !has_all(if event.verb == Verb::Insert { &alignment.columns } else { identity }) {
            return Ok(false);
        }
        while !images.rest.is_empty() {
            images.scan(event.first_columns, &[], &mut self.before)?;
            if matches!(event.verb, Verb::Insert | Verb::Delete) {
                self.add_first_image(&images, alignment, rows)?;
                if event.verb == Verb::Insert {
                    rows.end_insert()
                } else {
                    rows.end_delete()
                }
                continue;
            }
            let edited =
                if event.verb == Verb::PartialUpdate { images.edited_documents()? } else { &[] };
            images.scan(event.second_columns, edited, &mut self.after)?;
            let lacks_document = |&column: &usize| {
                matches!(
                    (self.before[column], self.after[column]),
                    (Cell::Absent | Cell::Null, Cell::Edits(..))
                )
            };
            if !edited.is_empty() && alignment.columns.iter().any(lacks_document) {
                return Ok(false);
            }
            let changed = |&column: &usize| match (self.before[column], self.after[column]) {
                (Cell::Value(a, b), Cell::Value(c, d)) => data[a..b] != data[c..d],
                (before, after) => after != Cell::Absent && before != after,
            };
            if alignment.key.is_empty() || alignment.key.iter().any(changed) {
                self.add_first_image(&images, alignment, rows)?;
                rows.end_delete();
            }
            self.add_second_image(&images, alignment, rows)?;
            rows.end_insert();
        }
        Ok(true)
    }

    #[inline]
    fn add_first_image(
        &mut self,
        images: &Images,
        alignment: &Alignment,
        rows: &mut Rows,
    ) -> Result<()> {
        for (&column, out) in alignment.columns.iter().zip(rows.columns()) {
            match self.before[column] {
                Cell::Value(start, end) => {
                    add(&mut self.values, &images.logged[column], &images.data[start..end], out)?
                }
                _ => out.null(),
            }
        }
        Ok(())
    }

    #[inline]
    fn add_second_image(
        &mut self,
        images: &Images,
        alignment: &Alignment,
        rows: &mut Rows,
    ) -> Result<()> {
        let data = images.data;
        for (index, &column) in alignment.columns.iter().enumerate() {
            let out = &mut rows.columns()[index];
            match (self.before[column], self.after[column]) {
                (_, Cell::Value(start, end)) | (Cell::Value(start, end), Cell::Absent) => {
                    add(&mut self.values, &images.logged[column], &data[start..end], out)?;
                }
                (Cell::Value(a, b), Cell::Edits(c, d)) => {
                    self.values
                        .written(out, |text| json::write_edited(&data[a..b], &data[c..d], text))?;
                }
                (Cell::Absent, Cell::Absent) => rows.unchanged(index),
                _ => out.null(),
            }
        }
        Ok(())
    }
}

struct Images<'a> {
    data: &'a [u8],
    rest: Reader<'a>,
    logged: &'a [LoggedColumn],
}

impl<'a> Images<'a> {
    /// Finds the cells of the next image. `edited` has a bit for each JSON column, or is empty.
    #[inline]
    fn scan(&mut self, present: &[u8], edited: &[u8], cells: &mut Vec<Cell>) -> Result<()> {
        let count = self.logged.len();
        // The bits past the last column may be set.
        let whole_bytes: u32 = present[..count / 8].iter().map(|byte| byte.count_ones()).sum();
        let last_byte =
            present.get(count / 8).map_or(0, |byte| (byte & ((1 << (count % 8)) - 1)).count_ones());
        let nulls = self.rest.take((whole_bytes + last_byte).div_ceil(8) as usize)?;
        ensure!(!nulls.is_empty(), "a row image has no columns");
        let (mut seen, mut documents) = (0, 0);
        cells.clear();
        for (index, column) in self.logged.iter().enumerate() {
            let is_edited = !edited.is_empty() && column.kind == Kind::Json && {
                documents += 1;
                bit(edited, documents - 1)
            };
            if !bit(present, index) {
                cells.push(Cell::Absent);
                continue;
            }
            seen += 1;
            if bit(nulls, seen - 1) {
                cells.push(Cell::Null);
                continue;
            }
            let value = match column.size {
                Size::Fixed(bytes) => self.rest.take(bytes)?,
                Size::Prefixed(width) => self.rest.prefixed(width)?,
            };
            let end = self.data.len() - self.rest.0.len();
            let cell = if is_edited { Cell::Edits } else { Cell::Value };
            cells.push(cell(end - value.len(), end));
        }
        Ok(())
    }

    fn edited_documents(&mut self) -> Result<&'a [u8]> {
        const PARTIAL_JSON: usize = 1;
        let options = self.rest.packed()?;
        ensure!(options <= PARTIAL_JSON, "a row has the unknown value options {options}");
        let documents = self.logged.iter().filter(|column| column.kind == Kind::Json).count();
        self.rest.take(if options == PARTIAL_JSON { documents.div_ceil(8) } else { 0 })
    }
}

#[inline]
fn add(
    values: &mut ValueWriter,
    column: &LoggedColumn,
    bytes: &[u8],
    out: &mut ColumnBuilder,
) -> Result<()> {
    match &column.form {
        Form::Padded(length) if column.kind == Kind::Bytes => out.write(|data| {
            data.extend_from_slice(bytes);
            data.resize(data.len() + length.saturating_sub(bytes.len()), 0);
        }),
        Form::Plain | Form::Padded(_) => values.logged(column.kind, &column.charset, bytes, out)?,
        Form::Compressed => values.logged(column.kind, &column.charset, &inflate(bytes)?, out)?,
        Form::Enum(labels) => out.bytes(match Reader(bytes).uint(bytes.len())? as usize {
            // What a server that is not strict stores for a wrong label.
            0 => b"",
            number => labels.get(number - 1).context("an ENUM value has no label")?.as_bytes(),
        }),
        Form::Set(labels) => out.write(|data| {
            let start = data.len();
            for (index, label) in labels.iter().enumerate().take(8 * bytes.len()) {
                if bit(bytes, index) {
                    data.extend((data.len() > start).then_some(b','));
                    data.extend_from_slice(label.as_bytes());
                }
            }
        }),
    }
    Ok(())
}

/// Undoes MariaDB's compression of a column or an event.
pub fn inflate(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    const WITHOUT_ZLIB_HEADER: u8 = 8;
    let mut reader = Reader(bytes);
    let header = if bytes.is_empty() { 0 } else { reader.byte()? };
    if header == 0 {
        return Ok(Cow::Borrowed(reader.0));
    }
    let length = reader.big_endian(usize::from(header & 7))?;
    let decompress = flate2::Decompress::new(header & WITHOUT_ZLIB_HEADER == 0);
    let mut plain = Vec::new();
    flate2::bufread::ZlibDecoder::new_with_decompress(reader.0, decompress)
        .take(length)
        .read_to_end(&mut plain)?;
    ensure!(plain.len() as u64 == length, "a compressed value is cut short");
    Ok(Cow::Owned(plain))
}
