//! Bytes to Arrow: decoders, type inference and lossless schema evolution.

mod decoder;
mod names;
mod records;
mod types;

pub use decoder::{Decoded, Decoder, Message, Output, Reject};
pub use names::{ColumnNames, column_name};
pub use records::Records;
pub use types::{common_type, widen_array};
