//! `lakefeed run`: the engine and its ports, until a signal stops them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lakefeed_engine::{ClusterRole, Engine, Report, Run, Setup};
use lakefeed_lake::LakeError;
use lakefeed_project::Project;
use lakefeed_server::{AlreadyRunning, Button, Ports, Served, Serving};
use lakefeed_sources::HttpSource;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::cli::RunOptions;
use crate::sources::Sources;

const STANDBY_PAUSE: Duration = Duration::from_secs(1);
const FOLLOW_PAUSE: Duration = Duration::from_millis(250);

pub async fn run(project: Project, options: RunOptions) -> Result<Report> {
    let stop_asked = watch_signals()?;
    let mut stands_by = false;
    loop {
        match Running::start(project.clone(), &options, Vec::new()).await {
            Err(error) if options.standby && has_other_writer(&error) => {
                if !std::mem::replace(&mut stands_by, true) {
                    tracing::info!("standing by: {error}");
                }
            }
            started => return started?.finish(stop_asked).await,
        }
        if stop_asked.run_until_cancelled(sleep(STANDBY_PAUSE)).await.is_none() {
            return Ok(Report::default());
        }
    }
}

/// A signal ends it at once, as its tasks are run again elsewhere.
pub async fn cluster(project: Project, role: ClusterRole) -> Result<Report> {
    watch_signals()?.run_until_cancelled(role.serve(project)).await.transpose()?;
    Ok(Report::default())
}

fn has_other_writer(error: &anyhow::Error) -> bool {
    error.is::<AlreadyRunning>() || matches!(error.downcast_ref(), Some(LakeError::Busy(_)))
}

pub struct Running {
    pub http_url: Option<String>,
    pub http_sources: BTreeMap<String, Arc<HttpSource>>,
    engine: Engine,
    serving: Serving,
    options: RunOptions,
}

impl Running {
    pub async fn start(
        project: Project,
        options: &RunOptions,
        buttons: Vec<Button>,
    ) -> Result<Self> {
        let Sources { all, mut http } = Sources::of(&project)?;
        let mut ports = Ports::default();
        if !options.read_only {
            ports.announce(&project).await?;
        }
        if !options.once {
            ports.listen(&project).await?;
        }
        let setup = Setup::new(project, all);
        let engine = if options.read_only {
            http.clear();
            Engine::open(setup).await?
        } else {
            Engine::start(setup, Run { once: options.once, select: options.select.clone() }).await?
        };
        let http_url = ports.http_url.clone();
        let postgres_url = ports.postgres_address.map(|address| format!("postgres://{address}"));
        http_url.iter().chain(&postgres_url).for_each(|url| tracing::info!("listening on {url}"));
        let serving =
            ports.serve(Served { engine: engine.clone(), http_sources: http.clone(), buttons });
        Ok(Self { http_url, http_sources: http, engine, serving, options: options.clone() })
    }

    /// Waits for the engine's end, or brings it about after a signal.
    pub async fn finish(mut self, stop_asked: CancellationToken) -> Result<Report> {
        let working = async {
            if self.options.read_only {
                follow(&self.engine).await;
            }
            self.engine.wait().await
        };
        let ended = stop_asked.run_until_cancelled(working).await;
        // After a signal, posts that are under way get their answer before the loop stops.
        self.serving.close().await;
        if let Some(report) = ended {
            return Ok(report);
        }
        self.engine.stop();
        let report = self.engine.wait().await;
        // A scheduler must not take a run that was cut short for a complete one.
        anyhow::ensure!(
            !self.options.once,
            "stopped early; the next run goes on from the last snapshot"
        );
        Ok(report)
    }
}

/// Keeps the change streams, the catalog and the figures of a reader moving.
async fn follow(engine: &Engine) {
    let mut was_following = true;
    loop {
        let followed = engine.catch_up().await;
        if let (Err(error), true) = (&followed, was_following) {
            tracing::warn!("cannot follow the lake: {error:#}");
        }
        was_following = followed.is_ok();
        sleep(FOLLOW_PAUSE).await;
    }
}

/// The first Ctrl-C or SIGTERM asks for a clean stop. The second ends the process, which is safe.
pub fn watch_signals() -> Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop_asked = CancellationToken::new();
    let asked = stop_asked.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if asked.is_cancelled() {
                std::process::exit(1);
            }
            tracing::info!("stopping; a second signal ends the process at once");
            asked.cancel();
        }
    });
    Ok(stop_asked)
}
