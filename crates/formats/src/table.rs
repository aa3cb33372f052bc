//! Decodes the records of one table, and says how its columns must change for them.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use lakefeed_project::{ColumnType, Format, TableOptions, normalize_name};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::csv::{self, Dialect};
use crate::rows::{self, Reader};
use crate::scalar::Style;
use crate::shape::{Kind, Node};
use crate::{DecodeOptions, Decoded, Output, Reject, common_type, infer, json};

/// JSON, CSV and Parquet share one shape, so a source may mix them.
#[derive(Clone)]
pub struct TableDecoder {
    pub(crate) name: String,
    pub(crate) root: Node,
    pub(crate) options: TableOptions,
    style: Style,
    nulls: Vec<String>,
}

impl TableDecoder {
    /// `table` is a full name, and `state` what [`Self::state`] gave at the last commit.
    pub fn new(table: &str, source: &DecodeOptions, state: Option<&Value>) -> Result<Self> {
        let stored = state.map(Node::deserialize).transpose();
        let stored = stored.with_context(|| format!("the stored shape of {table} is damaged"))?;
        let mut root = stored.unwrap_or(Node::of(Kind::Struct));
        let (options, decoding) = (source.settings.table_options(table), &source.decoding);
        root.children.retain(|column| column.source.is_some());
        for (name, ColumnType(data_type)) in &options.columns {
            let index = root.child_named(name);
            let column = &mut root.children[index];
            column.become_like(&Node::declared(data_type));
            let epoch = decoding.epochs.iter().find(|(of, _)| normalize_name(of) == *name);
            column.unit = epoch.map(|(_, unit)| *unit);
        }
        let style = Style {
            format: if source.carries_changes() { source.format() } else { Format::Json },
            timezone: source.timezone,
            date_format: decoding.date_format.clone(),
            decimal_comma: None,
            has_serial_dates: false,
        };
        Ok(Self { name: table.into(), root, options, style, nulls: decoding.nulls.clone() })
    }

    /// This must commit with the rows.
    pub fn state(&self) -> Value {
        json!(self.root)
    }

    /// The columns that have a type so far.
    pub fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.root.fields()))
    }

    pub fn json(&mut self, records: &[&[u8]]) -> Decoded {
        self.decode(&self.root.fields(), records, &self.style.clone(), &json::read_record)
    }

    /// Roughly what each row will take, judged by a sample. A field takes room in every row, so
    /// short records with many different keys grow manifold.
    pub fn json_row_bytes<'a>(&self, records: impl ExactSizeIterator<Item = &'a [u8]>) -> usize {
        const SAMPLE_RECORDS: usize = 256;
        let (mut root, step) = (self.root.clone(), records.len() / SAMPLE_RECORDS + 1);
        let sample: Vec<_> = records.step_by(step).collect();
        rows::decode(&mut root, &sample, &self.style, &json::read_record);
        root.size() * size_of::<i64>()
    }

    /// Fields meet columns by the names in the dialect's header.
    pub fn csv(&mut self, dialect: &Dialect, records: &[&[u8]]) -> Decoded {
        let before = self.root.fields();
        let mut bind = |source: &String| {
            let index = self.root.bind(source);
            let column = &mut self.root.children[index];
            if column.kind == Kind::Unknown {
                column.kind = Kind::Blank;
            }
            index
        };
        let columns: Vec<usize> = dialect.header.iter().map(&mut bind).collect();
        let style = Style {
            format: Format::Csv,
            decimal_comma: dialect.decimal_comma,
            has_serial_dates: true,
            ..self.style.clone()
        };
        let nulls = self.nulls.clone();
        let reader = csv::RowReader { dialect, columns: &columns, nulls: &nulls };
        self.decode(&before, records, &style, &|root, record, style| {
            reader.read(root, record, style)
        })
    }

    /// The column of a field that has been seen.
    pub fn column_of(&self, source: &str) -> Option<&str> {
        Some(&self.root.children[self.root.find(source)?].name)
    }

    fn decode(
        &mut self,
        before: &Fields,
        records: &[&[u8]],
        style: &Style,
        read: &impl Reader,
    ) -> Decoded {
        let (batches, bad) = rows::decode(&mut self.root, records, style, read);
        for column in &mut self.root.children {
            if let Some(culprit) = column.doubt.take()
                && let Some(values) = batches.first().and_then(|it| it.column_by_name(&column.name))
                && let Some(values) = values.as_string_opt::<i32>()
                && let Some(doubt) = infer::doubt(&culprit, values.iter().flatten())
            {
                tracing::warn!("{}.{} is text because of {doubt}", self.name, column.name);
            }
        }
        let rejects = bad.into_iter().zip(0..).map(|(bad, earlier)| Reject {
            message: bad.row,
            table: Some(self.name.clone()),
            rows_before: bad.row - earlier,
            reason: bad.reason,
            field: bad.field,
        });
        Decoded { rejects: rejects.collect(), outputs: self.outputs(before, batches) }
    }

    /// The batches, led by the changes of type that the table could not work out by itself.
    pub(crate) fn outputs(
        &self,
        before: &Fields,
        batches: Vec<RecordBatch>,
    ) -> Vec<(String, Output)> {
        let now = Some(self.root.fields()).filter(|now| now != before).unwrap_or_default();
        let retyped = now.iter().filter_map(|field| {
            let (old, new) = (before.find(field.name())?.1.data_type(), field.data_type());
            let follows = common_type(old, new).is_some_and(|common| common.equals_datatype(new));
            (!follows).then(|| Output::Retype { column: field.name().clone(), to: new.clone() })
        });
        let mut outputs: Vec<Output> = retyped.collect();
        outputs.extend(batches.into_iter().map(|batch| Output::Rows(batch.into())));
        outputs.into_iter().map(|output| (self.name.clone(), output)).collect()
    }

    /// The type that holds both a column's values so far and those of a schema that arrives.
    pub(crate) fn meet(column: &Node, arriving: &DataType) -> Result<DataType, String> {
        let Some(stored) = column.data_type().filter(|_| column.settled != Kind::Unknown) else {
            return Ok(arriving.clone());
        };
        common_type(&stored, arriving).ok_or_else(|| {
            format!(
                "field `{}`: its type changed from {} to {}; declare the right one under `columns`",
                column.name,
                ColumnType(stored),
                ColumnType(arriving.clone()),
            )
        })
    }
}
