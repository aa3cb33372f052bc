//! SQL over lake tables, and the rules that keep a model equal to its query.
//!
//! A [`Session`] runs read-only queries over a [`Catalog`] and compiles a [`Model`]. DataFusion
//! parses, plans and optimizes both, and implements every function. A model is then refreshed from
//! the changes of its inputs by the operators in `incremental`, or, where they have no rule for
//! its query, by running it and storing the difference.
//!
//! Calls that are not `async` block, and must not be made from async code or from the rayon pool.

mod catalog;
mod condition;
mod error;
mod float_sum;
mod functions;
mod history;
mod incremental;
mod join_order;
mod model;
mod parse;
mod plan_cache;
mod prune;
mod query_text;
mod remote;
mod rows;
mod scan;
mod semantics;
mod session;
mod spelling;
mod ties;
mod totals;
mod types;

pub use catalog::Catalog;
pub use condition::Condition;
pub use datafusion::common::ScalarValue;
pub use error::{Place, SqlError};
pub use model::{Clock, Lineage, Model, ModelOptions, Refreshed};
pub use parse::{Reference, fingerprint, references};
pub use query_text::{numbered_name, qualify, shown_name};
pub use remote::{Remote, Unavailable, in_place_of};
pub use rows::Rows;
pub use scan::Scanned;
pub use session::{Options, Session};
pub use types::conform;
