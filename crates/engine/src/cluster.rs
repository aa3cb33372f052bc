//! The processes of a cluster. They share a project's settings, functions and lake with its writer.

use std::num::NonZero;

use anyhow::Result;
use clap::Subcommand;
use lakefeed_cluster::ExecutorOptions;
use lakefeed_project::Project;

use crate::Invalid;
use crate::setup::{Context, Setup};

#[derive(Clone, Debug, Subcommand)]
pub enum ClusterRole {
    /// Deal out large work to executors
    Scheduler {
        /// By default the address in `cluster`
        #[arg(long, value_name = "HOST:PORT")]
        listen: Option<String>,
    },
    /// Read and write the lake for the scheduler's tasks
    Executor {
        /// By default any free port, on loopback or, with TLS, on every interface
        #[arg(long, value_name = "HOST:PORT")]
        listen: Option<String>,
        /// The name by which the others reach it, which its certificate must bear
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        /// How many tasks run at once; by default one for each core
        #[arg(long, value_name = "COUNT")]
        threads: Option<NonZero<usize>>,
    },
}

impl ClusterRole {
    /// Serves until it is dropped.
    pub async fn serve(self, project: Project) -> Result<()> {
        let missing =
            "the project has no cluster\nhint: add `cluster: 127.0.0.1:7472` to lakefeed.yaml";
        anyhow::ensure!(project.settings.cluster.is_some(), Invalid(missing.into()));
        let uses_lake = matches!(self, Self::Executor { .. });
        let context = Context::new(Setup::new(project, Default::default()), uses_lake)?;
        let Context { project, session, lake, memory_bytes, .. } = &*context;
        match self {
            Self::Scheduler { listen } => {
                lakefeed_cluster::scheduler(project, session, listen).await
            }
            Self::Executor { listen, host, threads } => {
                let options =
                    ExecutorOptions { listen, host, threads, memory_bytes: *memory_bytes };
                lakefeed_cluster::executor(project, session, lake, options).await
            }
        }
    }
}
