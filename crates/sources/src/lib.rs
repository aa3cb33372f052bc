//! The contract between a source and the loop, and the sources that need no client library.

mod contract;
mod delivery;
mod feed;
mod files;
mod folders;
mod http;
mod intake;
mod thread;

pub use contract::{Preview, Problem, Source, SourceError, Start};
pub use delivery::{Action, Change, Checkpoint, DeadLetter, Delivery, Scope, SourceState};
pub use feed::{Committed, Feed, Inbox, Message, Progress};
pub use files::FilesSource;
pub use http::{HttpSource, Post, PostError, Receipt};
pub use thread::on_thread;
