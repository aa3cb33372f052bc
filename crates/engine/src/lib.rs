//! The loop that turns deliveries into snapshots, and the logic of every command.

mod command;
mod report;

pub use command::Command;
pub use report::{Invalid, Outcome, Report, Rows};
