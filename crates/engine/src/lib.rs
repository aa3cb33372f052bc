//! The loop that turns deliveries into snapshots, and the logic of every command.
//!
//! An [`Engine`] is a handle on one project. Started, it runs the loop in `pipeline`: each tick
//! applies what the sources have delivered, runs the `model`s and their checks on the result, and
//! commits all of it as one snapshot. A [`Command`] runs on a thread of its own, reads snapshots
//! directly, and hands the loop whatever changes the lake. With no process running, [`execute`]
//! starts a loop for that one command, so a command has one implementation.

mod calendar;
mod cluster;
mod columns;
mod command;
mod commands;
mod figures;
mod graph;
mod handle;
mod live;
mod model;
mod pipeline;
mod query;
mod report;
mod selection;
mod setup;
mod sinks;
mod stored;
mod summary;
mod system;
#[cfg(test)]
mod tests;
mod threads;
mod upkeep;

pub use cluster::ClusterRole;
pub use command::{Command, LetterAction, LineageForm};
pub use figures::Figure;
pub use handle::{Engine, execute};
pub use query::{Answer, Query};
pub use report::{Invalid, Outcome, Report, Rows};
pub use setup::{Run, Setup};
pub use upkeep::UpkeepCommand;
