//! Bytes to Arrow: decoders, type inference and lossless schema evolution.
//!
//! A [`Framing`] cuts a file or a request into records. A [`TableDecoder`] reads JSON or CSV
//! records into one table, and keeps a *shape*: each field's source name, column and type. The
//! shape directs the reading, and grows when a value does not fit but a wider type loses nothing.
//! A [`Decoder`] reads messages, which may also be changes to several tables.

mod avro;
mod binary;
mod block;
mod changes;
mod column;
mod csv;
mod decoder;
mod framing;
mod infer;
mod json;
mod names;
mod number;
mod parquet;
mod protobuf;
mod records;
mod rows;
mod scalar;
mod shape;
mod table;
mod time;
mod types;

pub use binary::file::{Block, RecordFile, is_avro_container};
pub use binary::{BinaryDecoder, Registry, RegistryUnavailable};
pub use decoder::{DecodeOptions, Decoded, Decoder, Message, Output, Reject, decoder};
pub use framing::{Framing, Split};
pub use json::write::{LosslessJson, write_json};
pub use lakefeed_project::normalize_name as column_name;
pub use names::ColumnNames;
pub use records::Records;
pub use rows::{RECORD_LIMIT_BYTES, too_large};
pub use table::TableDecoder;
pub use types::{common_type, widen_array};

pub use self::csv::Dialect;
pub use self::parquet::read_parquet;

#[cfg(test)]
mod tests;
