//! Bytes to Arrow: decoders, type inference and lossless schema evolution.

mod records;

pub use records::Records;
