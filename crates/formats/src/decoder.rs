//! What every source that carries bytes asks of a format.

use arrow::datatypes::{DataType, SchemaRef};
use serde_json::Value;

use crate::Records;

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
    fn decode(&mut self, messages: &[Message]) -> anyhow::Result<Decoded>;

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
