//! What every source that carries bytes asks of a format.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use arrow::datatypes::{DataType, SchemaRef};
use chrono::format::StrftimeItems;
use chrono_tz::Tz;
use lakefeed_project::{Decoding, Format, Project, SourceSettings, normalize_name};
use serde_json::Value;

use crate::changes::StreamDecoder;
use crate::{BinaryDecoder, Records};

/// The settings of one source that carries bytes.
#[derive(Clone, Debug)]
pub struct DecodeOptions {
    /// The full name of the table that is named after the source.
    pub table: String,
    /// Patterns for the full names of all its tables.
    pub tables: Vec<String>,
    pub settings: SourceSettings,
    pub decoding: Decoding,
    pub timezone: Tz,
    /// The project's folder, where relative paths start.
    pub root: PathBuf,
}

impl DecodeOptions {
    pub fn of(source: &str, project: &Project) -> Result<Self> {
        let settings = project.settings.sources.get(source);
        let settings = settings.with_context(|| format!("there is no source `{source}`"))?;
        Self::new(source, settings.clone(), project.settings.timezone, project.root.clone())
    }

    pub fn new(
        source: &str,
        settings: SourceSettings,
        timezone: Tz,
        root: PathBuf,
    ) -> Result<Self> {
        let decoding = settings.decoding().context("a database has no format")?.clone();
        let (table, tables) = (settings.table_name(source), settings.tables(source));
        let options = Self { table, tables, settings, decoding, timezone, root };
        options.validate().with_context(|| format!("source `{source}`"))?;
        Ok(options)
    }

    fn validate(&self) -> Result<()> {
        let Decoding { tables, delimiter, date_format, epochs, .. } = &self.decoding;
        if tables.is_some() && !self.carries_changes() {
            bail!("`tables` needs `format: debezium` or `format: canal`");
        }
        if delimiter.is_some_and(|it| !it.is_ascii() || "\"\r\n".contains(it)) {
            bail!("`delimiter` must be one ASCII character, and not a quote");
        }
        if let Some(form) = date_format
            && (!form.contains('%') || StrftimeItems::new(form).parse().is_err())
        {
            bail!("`date_format` must be a strftime pattern, such as \"%d/%m/%Y\"");
        }
        for column in epochs.keys().map(|column| normalize_name(column)) {
            let mut tables = self.tables.iter().map(|table| self.settings.table_options(table));
            if !tables.any(|table| table.columns.get(&column).is_some_and(|it| it.0.is_temporal()))
            {
                bail!("`epochs` names `{column}`, which `columns` must declare as a date or time");
            }
        }
        Ok(())
    }

    pub fn format(&self) -> Format {
        self.decoding.format.unwrap_or(Format::Json)
    }

    /// Whether Avro or Protobuf messages have somewhere to take their schema from.
    pub fn has_schemas(&self) -> bool {
        self.decoding.registry.is_some() || self.decoding.schema_file.is_some()
    }

    pub fn carries_changes(&self) -> bool {
        matches!(self.format(), Format::Debezium | Format::Canal)
    }
}

/// The decoder for the source's format, going on from its committed `state`.
pub fn decoder(options: &DecodeOptions, state: Option<&Value>) -> Result<Box<dyn Decoder>> {
    match options.format() {
        Format::Json | Format::Debezium | Format::Canal => {
            Ok(Box::new(StreamDecoder::new(options, state)?))
        }
        Format::Avro | Format::Protobuf => Ok(Box::new(BinaryDecoder::new(options, state)?)),
        other => bail!("{other:?} is a format for whole files, not for single messages"),
    }
}

/// One line of a file, one record of a request, or one Kafka message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message<'a> {
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone: it deletes the row that `key` names.
    pub value: Option<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Message<'a> {
    fn from(value: &'a [u8]) -> Self {
        Self { key: None, value: Some(value) }
    }
}

/// Turns messages into rows. It is made from the settings and its last committed [`Self::state`].
pub trait Decoder: Send {
    /// Decodes in order, on all cores if there are enough messages. A bad message becomes a
    /// [`Reject`] and leaves no trace in the others. An error, such as a registry that does not
    /// answer, means that the same messages should be tried again later.
    fn decode(&mut self, messages: &[Message]) -> Result<Decoded>;

    /// What it has learned of names and types. This must commit with the rows.
    fn state(&self) -> Value;
}

#[derive(Debug, Default)]
pub struct Decoded {
    /// In order within each table, which is given by its full name.
    pub outputs: Vec<(String, Output)>,
    /// In order of their messages.
    pub rejects: Vec<Reject>,
}

#[derive(Debug)]
pub enum Output {
    Rows(Records),
    /// The stream itself names the table's columns and key.
    Define {
        schema: SchemaRef,
        key: Vec<String>,
    },
    /// The column takes this type, in which the decoder knows that every earlier value survives.
    Retype {
        column: String,
        to: DataType,
    },
    Truncate,
}

/// A message that could not be read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reject {
    /// Its index among the messages.
    pub message: usize,
    pub table: Option<String>,
    /// How many rows for that table come from earlier messages of this call.
    pub rows_before: usize,
    pub reason: String,
    /// The column at fault, with dots for nested ones.
    pub field: Option<String>,
}

impl Decoded {
    pub fn rows(&self) -> usize {
        let counts = self.outputs.iter().map(|(_, output)| match output {
            Output::Rows(records) => records.rows.num_rows(),
            _ => 0,
        });
        counts.sum()
    }
}
