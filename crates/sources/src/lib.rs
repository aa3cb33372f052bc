//! The contract between a source and the loop, and the sources that need no client library.

mod contract;
mod delivery;
mod feed;

pub use contract::{Problem, Source, SourceError, Start};
pub use delivery::{Action, Change, Checkpoint, DeadLetter, Delivery, Scope, SourceState};
pub use feed::{Committed, Feed, Inbox, Message, Progress};
