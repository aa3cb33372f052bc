use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use lakefeed_engine::{ClusterRole, Command};
use lakefeed_project::{Project, ProjectError};

/// Keeps Iceberg tables and the SQL models over them up to date, from files, HTTP, Kafka and
/// databases.
#[derive(Parser)]
#[command(name = "lakefeed", version, arg_required_else_help = true)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Action,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// The project's folder
    #[arg(short = 'C', global = true, value_name = "DIR", default_value = ".")]
    pub directory: PathBuf,
    /// Lay lakefeed.<ENV>.yaml over lakefeed.yaml
    #[arg(long, global = true, env = "LAKEFEED_ENV")]
    pub env: Option<String>,
    /// How to print results
    #[arg(long, global = true, value_enum, default_value_t)]
    pub format: Format,
    /// Send the command to a process elsewhere, with the token in LAKEFEED_TOKEN
    #[arg(long, global = true, value_name = "URL")]
    pub server: Option<reqwest::Url>,
    /// How to write progress and logs; LAKEFEED_LOG sets the level
    #[arg(long, global = true, value_enum, default_value_t, env = "LAKEFEED_LOG_FORMAT")]
    pub log_format: LogFormat,
}

impl Options {
    pub fn load_project(&self) -> Result<Project, ProjectError> {
        Project::load(&self.directory, self.env.as_deref())
    }
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a small shop with live traffic
    Demo(Demo),
    /// Write a starter project
    Init {
        #[arg(value_name = "DIR", default_value = ".")]
        folder: PathBuf,
    },
    /// Keep every table up to date until stopped
    Run(RunOptions),
    /// Run one SQL statement, those on standard input, or a shell
    Sql {
        #[arg(allow_hyphen_values = true)]
        query: Option<String>,
        /// Read the lake as of a snapshot number, a time or a tag
        #[arg(long, value_name = "WHEN")]
        at: Option<String>,
    },
    #[command(flatten)]
    Engine(Command),
    /// Run a process of the cluster that takes large work
    #[command(subcommand)]
    Cluster(ClusterRole),
    /// Print the JSON Schema of lakefeed.yaml
    Schema,
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Clone, Default)]
pub struct RunOptions {
    /// Read each source to its present end, refresh what is due, flush and exit
    #[arg(long)]
    pub once: bool,
    /// Only this model; +model adds what it reads, model+ what reads it
    #[arg(long, requires = "once", value_name = "MODEL")]
    pub select: Vec<String>,
    /// While another process writes the lake, wait to take over
    #[arg(long)]
    pub standby: bool,
    /// Serve queries on a lake that another process writes
    #[arg(long, conflicts_with_all = ["once", "standby"])]
    pub read_only: bool,
}

#[derive(Args)]
pub struct Demo {
    /// Keep the project here, instead of in a temporary folder
    #[arg(value_name = "DIR")]
    pub folder: Option<PathBuf>,
    /// The HTTP port; 0 takes any free one
    #[arg(long, default_value_t = 7470)]
    pub port: u16,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
