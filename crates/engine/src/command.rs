use clap::Subcommand;
use serde::{Deserialize, Serialize};

/// What a person asks of a project. It is the same value on the command line and on its way to
/// a running process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Subcommand)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Command {
    /// Validate the settings, the models and each source's prerequisites
    Check,
    /// Run one SQL statement
    #[command(skip)]
    Sql { query: String, at: Option<String> },
    /// Show each table's state, rows and freshness, and each source's lag
    Status,
    /// List the snapshots, or show one's record
    Log {
        /// A snapshot number, a time or a tag
        when: Option<String>,
        /// How many of the newest snapshots to list
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Show how each step of a model is kept up to date
    Explain { model: String },
    /// Publish everything committed so far to the Iceberg tables
    Flush,
    /// Take over a copied lake, so that it can be written
    Adopt,
    /// Remove a table
    Drop {
        table: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

impl Command {
    /// The command as it is sent again once the person has agreed.
    pub fn confirmed(mut self) -> Self {
        if let Self::Drop { yes, .. } = &mut self {
            *yes = true;
        }
        self
    }

    /// Whether a running process should get this command, because it changes the lake or
    /// reports what only that process knows.
    pub fn prefers_running_process(&self) -> bool {
        self.writes() || matches!(self, Self::Status | Self::Sql { .. })
    }

    pub(crate) fn works_without_lake(&self) -> bool {
        matches!(self, Self::Check | Self::Explain { .. })
    }

    pub(crate) fn creates_lake(&self) -> bool {
        false
    }

    pub fn writes(&self) -> bool {
        matches!(self, Self::Flush | Self::Adopt | Self::Drop { .. })
    }
}
