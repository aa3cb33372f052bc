//! The ports of a running project.
//!
//! [`Ports`] claims them before the engine starts, so that a busy port stops the process
//! before it has touched the lake. Nothing here knows how a tick works.

mod access;
mod encode;
mod http;
mod listener;
mod ports;
mod postgres;
mod process;
mod queries;
mod sql_text;

pub use access::{TOKEN_VARIABLE, stored_token};
pub use encode::{CellText, Layout, RowEncoder};
pub use http::{ARROW_STREAM, SNAPSHOT_HEADER};
pub use ports::{Button, Ports, Served, Serving};
pub use process::{AlreadyRunning, RunningProcess};
pub use sql_text::{is_query, split_statements};
