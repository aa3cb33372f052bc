//! The `lakefeed` source: copies of another lake's tables, which follow its snapshots.
//!
//! The other lake is only read, and knows nothing of its followers. Between two of its snapshots a
//! table's change is a difference of row ids. Where the earlier one is gone, the whole table is sent
//! as a replacement, which keeps the rows that are equal.

mod columns;
mod difference;
mod position;
mod source;
mod upstream;

pub use source::LakeSource;
