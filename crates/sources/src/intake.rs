//! Decodes the bytes of files and requests into deliveries, and remembers what it learns.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use bytes::Bytes;
use lakefeed_formats::{
    BinaryDecoder, DecodeOptions, Decoded, Decoder, Dialect, Framing, Message, Split, TableDecoder,
    decoder,
};
use lakefeed_project::{Decoding, Format};
use memchr::memchr_iter;
use serde_json::{Value, json};

use crate::folders::FolderColumns;
use crate::{Action, Change, Checkpoint, DeadLetter, Delivery, SourceState};

/// Keys of the source's state.
const SHAPE: &str = "shape";
const FOLDER_SHAPE: &str = "folder shape";
const MESSAGES: &str = "decoder";
const BINARY_SHAPE: &str = "binary shape";
const INFERRED_UNDER: &str = "inferred under";

/// What leads the context of a dead letter from an Avro container, before its schema.
const AVRO_SCHEMA: &str = "avro ";

/// Text is judged by so many bytes at its start.
pub(crate) const SAMPLE_BYTES: usize = 1 << 20;

/// Fewer than these fit in memory however many fields they have.
const MANY_RECORDS: usize = 16 << 10;

pub(crate) struct Intake {
    pub options: Arc<DecodeOptions>,
    table: TableDecoder,
    folders: TableDecoder,
    /// For formats whose records are more than rows.
    messages: Option<Box<dyn Decoder>>,
    binary: BinaryDecoder,
    /// The settings for reading text that were in force when types were first inferred.
    inferred_under: Value,
    saved: BTreeMap<&'static str, Value>,
}

/// Where some bytes come from.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub name: &'a str,
    /// For a file, what its rows are known by.
    pub origin: Option<&'a str>,
    pub lines_before: u64,
}

impl Place<'_> {
    fn path(&self) -> Option<&str> {
        self.origin.and(Some(self.name))
    }
}

impl Intake {
    pub fn new(options: &Arc<DecodeOptions>, state: &SourceState) -> Result<Self> {
        let has_messages = options.carries_changes();
        let mut intake = Self {
            options: options.clone(),
            table: TableDecoder::new(&options.table, options, state.get(SHAPE))?,
            folders: TableDecoder::new(&options.table, options, state.get(FOLDER_SHAPE))?,
            messages: has_messages.then(|| decoder(options, state.get(MESSAGES))).transpose()?,
            binary: BinaryDecoder::new(options, state.get(BINARY_SHAPE))?,
            inferred_under: state.get(INFERRED_UNDER).cloned().unwrap_or(text_settings(options)),
            saved: BTreeMap::new(),
        };
        if state.contains_key(INFERRED_UNDER) {
            intake.save(&mut Checkpoint::default());
        }
        Ok(intake)
    }

    /// Starts to infer afresh if the settings for reading text have changed, and says if it did.
    pub fn forget_if_stale(&mut self) -> Result<bool> {
        let is_stale = self.inferred_under != text_settings(&self.options);
        if is_stale {
            *self = Self::new(&self.options, &SourceState::new())?;
        }
        Ok(is_stale)
    }

    /// Puts what it has learned since the last call into a checkpoint.
    pub fn save(&mut self, checkpoint: &mut Checkpoint) {
        let shapes = [
            (SHAPE, self.table.state()),
            (FOLDER_SHAPE, self.folders.state()),
            (BINARY_SHAPE, self.binary.state()),
            (INFERRED_UNDER, self.inferred_under.clone()),
        ];
        let messages = self.messages.as_ref().map(|decoder| (MESSAGES, decoder.state()));
        for (key, state) in shapes.into_iter().chain(messages) {
            if self.saved.get(key) != Some(&state) {
                checkpoint.state.insert(key.into(), Some(state.clone()));
                self.saved.insert(key, state);
            }
        }
    }

    /// Roughly what the records will take as rows, where that may be far more than their text.
    pub fn unpacked_bytes(&self, framing: &Framing, input: &[u8], split: &Split) -> usize {
        let count = split.records.len();
        if count < MANY_RECORDS || matches!(framing, Framing::Csv(_)) || self.messages.is_some() {
            return split.consumed;
        }
        count * self.table.json_row_bytes(split.records.iter().map(|range| &input[range.clone()]))
    }

    /// Decodes the records at these places in `input`, and says how many were rejected.
    pub fn add_text(
        &mut self,
        delivery: &mut Delivery,
        framing: &Framing,
        input: &[u8],
        ranges: &[Range<usize>],
        place: Place,
    ) -> Result<usize> {
        let records: Vec<&[u8]> = ranges.iter().map(|range| &input[range.clone()]).collect();
        let decoded = self.in_folders(place.path(), |intake| intake.decode(framing, &records))?;
        let rejected = decoded.rejects.len();
        let (mut counted, mut line) = (0, place.lines_before + 1);
        delivery.add_decoded(decoded, place.origin, |index| {
            let start = ranges[index].start;
            line += memchr_iter(framing.line_end(), &input[counted..start]).count() as u64;
            counted = start;
            let is_csv = matches!(framing, Framing::Csv(_));
            DeadLetter {
                position: format!("{}:{line}", place.name),
                raw: Bytes::copy_from_slice(records[index]),
                context: is_csv.then(|| json!(framing).to_string()),
                ..DeadLetter::default()
            }
        });
        Ok(rejected)
    }

    /// Decodes Avro or Protobuf records, and says how many were rejected. `schema` is that of the
    /// container which held them.
    pub fn add_records(
        &mut self,
        delivery: &mut Delivery,
        schema: Option<&str>,
        records: &[&[u8]],
        place: Place,
    ) -> Result<usize> {
        let decoded =
            self.in_folders(place.path(), |it| it.binary.decode_records(schema, records))?;
        let rejected = decoded.rejects.len();
        delivery.add_decoded(decoded, place.origin, |index| DeadLetter {
            position: format!("{}:{}", place.name, place.lines_before + index as u64 + 1),
            raw: Bytes::copy_from_slice(records[index]),
            context: schema.map(|schema| format!("{AVRO_SCHEMA}{schema}")),
            ..DeadLetter::default()
        });
        Ok(rejected)
    }

    /// Adds Parquet batches: all of them, or after an error none.
    pub fn add_batches(
        &mut self,
        delivery: &mut Delivery,
        batches: &[RecordBatch],
        place: Place,
    ) -> Result<()> {
        let decoded = self.in_folders(place.path(), |intake| {
            let (mut table, mut all) = (intake.table.clone(), Decoded::default());
            for batch in batches {
                all.outputs.extend(table.parquet(batch)?.outputs);
            }
            intake.table = table;
            Ok(all)
        })?;
        delivery.add_decoded(decoded, place.origin, |_| DeadLetter::default());
        Ok(())
    }

    /// Whether [`Self::add_batches`] would take it.
    pub fn try_batch(&self, batch: &RecordBatch) -> Result<()> {
        self.table.clone().parquet(&batch.slice(0, batch.num_rows().min(1))).map(drop)
    }

    /// Gives the table the columns of a CSV file that has no rows.
    pub fn define_header(&mut self, delivery: &mut Delivery, dialect: &Dialect) {
        if !dialect.header.is_empty() {
            self.table.csv(dialect, &[]);
            let action = Action::Define { schema: self.table.schema(), key: Vec::new() };
            delivery.changes.push(Change { table: self.options.table.clone(), action });
        }
    }

    fn in_folders(
        &mut self,
        path: Option<&str>,
        decode: impl FnOnce(&mut Self) -> Result<Decoded>,
    ) -> Result<Decoded> {
        let Some(path) = path.filter(|path| path.contains('=')) else { return decode(self) };
        let mut folders = self.folders.clone();
        let columns = FolderColumns::of(path, &mut folders)?;
        let mut decoded = decode(self)?;
        columns.add_to(&mut decoded)?;
        self.folders = folders;
        Ok(decoded)
    }

    fn decode(&mut self, framing: &Framing, records: &[&[u8]]) -> Result<Decoded> {
        match (framing, &mut self.messages) {
            (Framing::Csv(dialect), _) => Ok(self.table.csv(dialect, records)),
            (_, None) => Ok(self.table.json(records)),
            (_, Some(decoder)) => {
                decoder.decode(&records.iter().copied().map(Message::from).collect::<Vec<_>>())
            }
        }
    }

    /// Decodes dead letters again, each with its file's header and folders.
    /// `path_of` gives the file that an origin stands for.
    pub fn replay<'a>(
        &mut self,
        letters: &[DeadLetter],
        path_of: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<Delivery> {
        let mut delivery = Delivery::default();
        for alike in letters.chunk_by(|a, b| (&a.origin, &a.context) == (&b.origin, &b.context)) {
            let (origin, context) = (alike[0].origin.as_deref(), alike[0].context.as_deref());
            let path = origin.and_then(&path_of).or(origin);
            let records: Vec<&[u8]> = alike.iter().map(|letter| &letter.raw[..]).collect();
            let schema = context.and_then(|context| context.strip_prefix(AVRO_SCHEMA));
            if schema.is_some() || matches!(self.options.format(), Format::Avro | Format::Protobuf)
            {
                let decoded =
                    self.in_folders(path, |it| it.binary.decode_records(schema, &records))?;
                delivery.add_decoded(decoded, origin, |index| alike[index].clone());
                continue;
            }
            let mut framing = context.map_or(Ok(Framing::Values), serde_json::from_str)?;
            if let Framing::Csv(dialect) = &mut framing {
                let settings = &self.options.decoding;
                dialect.decimal_comma = settings.decimal_comma.or(dialect.decimal_comma);
            }
            let decoded = self.in_folders(path, |intake| intake.decode(&framing, &records))?;
            delivery.add_decoded(decoded, origin, |index| alike[index].clone());
        }
        self.save(delivery.checkpoint.insert(Checkpoint::default()));
        Ok(delivery)
    }
}

fn text_settings(options: &DecodeOptions) -> Value {
    let Decoding {
        nulls, delimiter, header, skip_rows, encoding, date_format, decimal_comma, ..
    } = &options.decoding;
    json!([nulls, delimiter, header, skip_rows, encoding, date_format, decimal_comma])
}
