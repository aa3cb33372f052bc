//! Copies of published tables in outside systems.
//!
//! The engine gives a [`Sink`] one [`Step`] after another, each from the version of a table that
//! the target has to a newer one. A [`Catalog`] takes no rows, and is told where each flush put a
//! table's Iceberg metadata.

mod contract;
mod step;

pub use contract::{Catalog, Outlet, Sink, SinkError};
pub use step::{Change, ROW_ID_COLUMN, Step, TableVersion};
