//! JSON messages as changes to tables: plain records, Debezium and Canal.
//!
//! Envelopes are taken apart in parallel, without decoding the rows in them. Each table then
//! decodes its own rows in order.

mod canal;
mod debezium;
mod stream_table;

use anyhow::Result;
use lakefeed_project::{Format, matches_pattern};
use rayon::prelude::*;
use serde_json::{Value, json};

use self::stream_table::{Pending, StreamTable};
use crate::infer::{Cause, Fit, Misfit};
use crate::{DecodeOptions, Decoded, Decoder, Message, Reject};

/// Fewer are not worth handing to another core.
const PARALLEL_MESSAGES: usize = 2048;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Operation {
    /// A heartbeat, a transaction marker or DDL.
    #[default]
    None,
    Insert,
    Update,
    Delete,
    Tombstone,
    Truncate,
}

/// The parts of a message as they were written. One that is missing or null is empty.
#[derive(Clone, Copy, Default)]
struct Envelope<'a> {
    operation: Operation,
    table: &'a [u8],
    /// The types of the fields.
    schema: &'a [u8],
    /// Debezium's message key, or Canal's list of the key's fields.
    key: &'a [u8],
    before: &'a [u8],
    after: &'a [u8],
}

pub(crate) struct StreamDecoder {
    options: DecodeOptions,
    stored: Value,
    tables: Vec<StreamTable>,
    /// From a table's name in the source to its index. `None` if it is not wanted.
    routes: hashbrown::HashMap<Box<[u8]>, Option<usize>>,
}

impl StreamDecoder {
    pub fn new(options: &DecodeOptions, state: Option<&Value>) -> Result<Self> {
        let stored = state.filter(|state| state.is_object()).cloned().unwrap_or(json!({}));
        let mut decoder =
            Self { options: options.clone(), stored, tables: vec![], routes: Default::default() };
        if options.decoding.tables.is_none() {
            decoder.open(&options.table)?;
        }
        Ok(decoder)
    }

    fn open(&mut self, table: &str) -> Result<usize> {
        if let Some(index) = self.tables.iter().position(|open| open.decoder.name == table) {
            return Ok(index);
        }
        self.tables.push(StreamTable::new(table, &self.options, self.stored.get(table))?);
        Ok(self.tables.len() - 1)
    }

    fn envelopes<'a>(&self, messages: &[Message<'a>]) -> Vec<Fit<Envelope<'a>>> {
        let known: Vec<&[u8]> = self.tables.iter().map(|table| &table.schema[..]).collect();
        let format = self.options.format();
        let open = |message: &Message<'a>| match (format, message.value) {
            (_, Some(value)) if value.len() > crate::RECORD_LIMIT_BYTES => {
                Err(Misfit::malformed(crate::too_large()))
            }
            (Format::Debezium, _) => debezium::envelope(message, &known),
            (Format::Canal, Some(value)) => canal::envelope(value),
            (Format::Canal, None) => Ok(Envelope::default()),
            (_, Some(after)) => {
                Ok(Envelope { operation: Operation::Insert, after, ..Envelope::default() })
            }
            (_, None) => {
                let before = message.key.unwrap_or_default();
                Ok(Envelope { operation: Operation::Tombstone, before, ..Envelope::default() })
            }
        };
        if messages.len() < 2 * PARALLEL_MESSAGES {
            return messages.iter().map(open).collect();
        }
        messages.par_iter().with_min_len(PARALLEL_MESSAGES).map(open).collect()
    }

    /// The table for a change, or `None` if the settings leave it out.
    fn route(&mut self, envelope: &Envelope) -> Result<Fit<Option<usize>>> {
        let is_single = self.options.decoding.tables.is_none();
        if envelope.table.is_empty() {
            return Ok(match envelope.operation {
                _ if is_single => Ok(Some(0)),
                // The delete before it has named the table.
                Operation::Tombstone => Ok(None),
                _ => Err(Misfit::malformed("the change does not name its table")),
            });
        }
        if let Some(route) = self.routes.get(envelope.table) {
            return Ok(Ok(*route));
        }
        let name = String::from_utf8_lossy(envelope.table);
        let full = self.options.settings.table_name(&name);
        let route = if is_single {
            if let Err(misfit) = self.tables[0].claim(&name) {
                return Ok(Err(misfit));
            }
            Some(0)
        } else if self.options.tables.iter().any(|pattern| matches_pattern(pattern, &full)) {
            Some(self.open(&full)?)
        } else {
            None
        };
        self.routes.insert(envelope.table.into(), route);
        Ok(Ok(route))
    }

    fn reject(&self, message: usize, table: Option<usize>, misfit: Misfit) -> Reject {
        let Cause::Malformed(reason) = misfit.cause else { unreachable!("no row was read") };
        let field = reason.strip_prefix("field `").and_then(|rest| rest.split('`').next());
        let table = table.or(self.options.decoding.tables.is_none().then_some(0));
        let table = table.map(|index| self.tables[index].decoder.name.clone());
        Reject { message, table, field: field.map(String::from), reason, rows_before: 0 }
    }
}

impl Decoder for StreamDecoder {
    fn decode(&mut self, messages: &[Message]) -> Result<Decoded> {
        let format = self.options.format();
        if format == Format::Json
            && let Some(values) = messages.iter().map(|it| it.value).collect::<Option<Vec<_>>>()
        {
            return Ok(self.tables[0].decoder.json(&values));
        }
        let (mut decoded, mut pending) = (Decoded::default(), Vec::<Pending>::new());
        for (message, envelope) in self.envelopes(messages).into_iter().enumerate() {
            let routed = match envelope {
                Ok(envelope) if envelope.operation == Operation::None => continue,
                Ok(envelope) => self.route(&envelope)?.map(|index| (index, envelope)),
                Err(misfit) => Err(misfit),
            };
            match routed {
                Ok((None, _)) => {}
                Ok((Some(index), envelope)) => {
                    if pending.len() <= index {
                        let share = messages.len() / self.tables.len();
                        pending.resize_with(index + 1, || Pending::with_capacity(share));
                    }
                    let (table, rows) = (&mut self.tables[index], &mut pending[index]);
                    if let Err(misfit) = table.add(format, &envelope, message, rows, &mut decoded) {
                        decoded.rejects.push(self.reject(message, Some(index), *misfit));
                    }
                }
                Err(misfit) => decoded.rejects.push(self.reject(message, None, *misfit)),
            }
        }
        for (table, rows) in self.tables.iter_mut().zip(&mut pending) {
            table.flush(format, rows, &mut decoded);
            let own = |reject: &&mut Reject| reject.table.as_ref() == Some(&table.decoder.name);
            for reject in decoded.rejects.iter_mut().filter(own) {
                reject.rows_before = rows.rows_before(reject.message);
            }
        }
        decoded.rejects.sort_by_key(|reject| reject.message);
        Ok(decoded)
    }

    fn state(&self) -> Value {
        let mut state = self.stored.clone();
        self.tables.iter().for_each(|table| state[&table.decoder.name] = table.state());
        state
    }
}

/// A value as written, or nothing for `null`.
fn unless_null(value: &[u8]) -> &[u8] {
    if value == b"null" { &[] } else { value }
}

/// A string without its quotes, or nothing for any other value.
fn unquoted(value: &[u8]) -> &[u8] {
    match value {
        [b'"', text @ .., b'"'] => text,
        _ => &[],
    }
}
