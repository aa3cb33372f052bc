//! Applies what a source delivers to drafts of its tables.
//!
//! An [`Ingest`] queues one source's deliveries. Once a tick it turns them into a [`Prepared`]:
//! drafts, state and holds, which the loop commits together. Keys, replacement, schema changes,
//! dead letters and the drift guard all live here, so they mean the same for every source.

mod columns;
mod deletions;
mod drift;
mod ingest;
mod keyed;
mod letters;
mod memo;
mod origins;
mod piece;
mod reduce;
mod replay;
mod rewind;
mod system;
mod table;
mod transaction;

pub use ingest::{Counts, Ingest, Prepared};
pub use letters::{DEAD_LETTERS, json_rows};
pub use memo::{holds, lagging, remains, source_state};
pub use replay::{Letters, read_again, stored_letters};
pub use rewind::{Rewind, origins, rewind, set_origins};
pub use system::{SCHEMA_CHANGES, SystemRows, system_drafts};
pub use table::layout;

/// The column that every source table has, stamped on entry.
pub const INGESTED_AT: &str = "_ingested_at";

/// Microseconds since 1970. A source's stamps never go back, and a dead letter's stamp lies
/// between those of the rows before and after it, so they order the versions of a key.
type Stamp = i64;
