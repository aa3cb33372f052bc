//! Rows as JSON, CSV or Arrow, a batch at a time. Numbers keep every digit.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{FieldRef, Schema};
use arrow::ipc::writer::StreamWriter;
use arrow::json::writer::{EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use lakefeed_formats::{LosslessJson, write_json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[{"a": 1}, {"a": 2}]`
    JsonObjects,
    /// `[[1], [2]]`
    JsonArrays,
    /// With a header. NULL is an empty field, and empty text is `""`.
    Csv,
    /// An IPC stream.
    Arrow,
}

/// Appends a result to a buffer that the caller may empty at any time.
pub struct RowEncoder {
    kind: Kind,
    has_rows: bool,
}

enum Kind {
    /// `labels` holds what precedes each column's value.
    Json {
        labels: Vec<Vec<u8>>,
        brackets: [u8; 2],
    },
    Csv,
    Arrow(Box<StreamWriter<Vec<u8>>>),
}

impl RowEncoder {
    pub fn start(layout: Layout, schema: &Schema, out: &mut Vec<u8>) -> Result<Self> {
        let kind = match layout {
            Layout::JsonObjects => Kind::Json { labels: object_keys(schema)?, brackets: *b"{}" },
            Layout::JsonArrays => {
                Kind::Json { labels: vec![Vec::new(); schema.fields().len()], brackets: *b"[]" }
            }
            Layout::Csv => Kind::Csv,
            Layout::Arrow => Kind::Arrow(Box::new(StreamWriter::try_new(Vec::new(), schema)?)),
        };
        match kind {
            Kind::Json { .. } => out.push(b'['),
            Kind::Csv => {
                for (index, field) in schema.fields().iter().enumerate() {
                    separate(index > 0, out);
                    write_csv_field(field.name(), out);
                }
                out.push(b'\n');
            }
            Kind::Arrow(_) => {}
        }
        Ok(Self { kind, has_rows: false })
    }

    pub fn write(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        match &mut self.kind {
            Kind::Json { labels, brackets } => {
                let mut columns = (batch.schema_ref().fields().iter().zip(batch.columns()))
                    .map(|(field, column)| make_encoder(field, column, &JSON))
                    .collect::<Result<Vec<_>, _>>()?;
                for row in 0..batch.num_rows() {
                    separate(std::mem::replace(&mut self.has_rows, true), out);
                    out.extend([b'\n', brackets[0]]);
                    for (index, (column, label)) in columns.iter_mut().zip(&*labels).enumerate() {
                        separate(index > 0, out);
                        out.extend(label);
                        write_json(column, row, out);
                    }
                    out.push(brackets[1]);
                }
            }
            Kind::Csv => {
                let mut columns = CellText::of(batch)?;
                for row in 0..batch.num_rows() {
                    for (index, column) in columns.iter_mut().enumerate() {
                        separate(index > 0, out);
                        if let Some(text) = column.get(row)? {
                            write_csv_field(text, out);
                        }
                    }
                    out.push(b'\n');
                }
            }
            Kind::Arrow(writer) => {
                writer.write(batch)?;
                out.append(writer.get_mut());
            }
        }
        Ok(())
    }

    pub fn finish(self, out: &mut Vec<u8>) -> Result<()> {
        match self.kind {
            Kind::Json { .. } => out.extend(if self.has_rows { "\n]" } else { "]" }.bytes()),
            Kind::Csv => {}
            Kind::Arrow(writer) => out.extend(writer.into_inner()?),
        }
        Ok(())
    }
}

pub(crate) fn json_objects(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut encoder = RowEncoder::start(Layout::JsonObjects, batch.schema_ref(), &mut text)?;
    encoder.write(batch, &mut text)?;
    encoder.finish(&mut text)?;
    Ok(text)
}

/// A repeated name gets a number, since a JSON reader would keep only one of the columns.
fn object_keys(schema: &Schema) -> Result<Vec<Vec<u8>>> {
    let mut taken = HashSet::new();
    let keys = schema.fields().iter().map(|field| {
        let (mut name, mut number) = (field.name().clone(), 1);
        while !taken.insert(name.clone()) {
            number += 1;
            name = format!("{}_{number}", field.name());
        }
        Ok([serde_json::to_vec(&name)?, vec![b':']].concat())
    });
    keys.collect()
}

fn separate(needed: bool, out: &mut Vec<u8>) {
    if needed {
        out.push(b',');
    }
}

fn write_csv_field(text: &str, out: &mut Vec<u8>) {
    if !text.is_empty() && !text.bytes().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r')) {
        return out.extend(text.as_bytes());
    }
    out.push(b'"');
    for byte in text.bytes() {
        if byte == b'"' {
            out.push(b'"');
        }
        out.push(byte);
    }
    out.push(b'"');
}

/// One column's values as text. Lists, structs and maps are written as JSON.
pub struct CellText<'a> {
    nulls: Option<arrow::buffer::NullBuffer>,
    writer: CellWriter<'a>,
}

enum CellWriter<'a> {
    Plain(ArrayFormatter<'a>, String),
    Nested(NullableEncoder<'a>, Vec<u8>),
}

impl<'a> CellText<'a> {
    pub fn of(batch: &'a RecordBatch) -> Result<Vec<Self>> {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        columns.map(|(field, column)| Self::new(field, column)).collect()
    }

    pub fn new(field: &'a FieldRef, column: &'a dyn Array) -> Result<Self> {
        const PLAIN: FormatOptions = FormatOptions::new();
        let writer = if column.data_type().is_nested() {
            CellWriter::Nested(make_encoder(field, column, &JSON)?, Vec::new())
        } else {
            CellWriter::Plain(ArrayFormatter::try_new(column, &PLAIN)?, String::new())
        };
        Ok(Self { nulls: column.logical_nulls(), writer })
    }

    /// `None` for NULL.
    pub fn get(&mut self, row: usize) -> Result<Option<&str>> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(None);
        }
        Ok(Some(match &mut self.writer {
            CellWriter::Plain(formatter, text) => {
                text.clear();
                formatter.value(row).write(text)?;
                text
            }
            CellWriter::Nested(encoder, bytes) => {
                bytes.clear();
                encoder.encode(row, bytes);
                str::from_utf8(bytes)?
            }
        }))
    }
}

static JSON: LazyLock<EncoderOptions> = LazyLock::new(|| {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(LosslessJson))
});
