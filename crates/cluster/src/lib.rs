//! Large work on Apache DataFusion Ballista.
//!
//! A [`Cluster`] is a process's handle on it. That plans the work with the project's own SQL
//! session, puts an `errand` in the place of each scan, and hands the physical plan to the
//! [`scheduler`], which cuts it into stages for each [`executor`]. An errand's parcels say what to
//! read or write. Executors open the lake from their own settings, and commit nothing.

mod broadcast;
mod client;
mod codec;
mod errand;
mod executor;
mod failure;
mod link;
mod placement;
mod scheduler;
mod stage;
mod travel;
mod worker;
mod writing;

pub use client::Cluster;
pub use executor::{ExecutorOptions, executor};
pub use scheduler::scheduler;
