//! `lakefeed run`: the engine and its ports, until a signal stops them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use lakefeed_engine::{Engine, Report, Run, Setup};
use lakefeed_project::Project;
use lakefeed_server::{Ports, Served, Serving};
use lakefeed_sources::HttpSource;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::sources::Sources;

pub struct Running {
    pub http_url: Option<String>,
    pub http_sources: BTreeMap<String, Arc<HttpSource>>,
    engine: Engine,
    serving: Serving,
    once: bool,
    stop_asked: CancellationToken,
}

pub async fn start(project: Project, run: Run) -> Result<Running> {
    let stop_asked = watch_signals()?;
    let once = run.once;
    let sources = Sources::of(&project)?;
    let ports = Ports::bind(&project, !once).await?;
    let http_url = ports.http_url();
    let postgres_address = ports.postgres_address();
    let engine = Engine::start(Setup::new(project, sources.all), run).await?;
    let serving =
        ports.serve(Served { engine: engine.clone(), http_sources: sources.http.clone() });
    if let Some(url) = &http_url {
        tracing::info!("listening on {url}");
    }
    if let Some(address) = postgres_address {
        tracing::info!("listening on postgres://{address}");
    }
    Ok(Running { http_url, http_sources: sources.http, engine, serving, once, stop_asked })
}

impl Running {
    /// Waits for the engine's end, or brings it about after a signal.
    pub async fn finish(mut self) -> Result<Report> {
        let mut ended = std::pin::pin!(self.engine.wait());
        if let Some(report) = self.stop_asked.run_until_cancelled(&mut ended).await {
            self.serving.close().await;
            return Ok(report);
        }
        // Posts that are under way get their answer before the loop stops.
        self.serving.close().await;
        self.engine.stop();
        let report = ended.await;
        // A scheduler must not take a run that was cut short for a complete one.
        anyhow::ensure!(!self.once, "stopped early; the next run goes on from the last snapshot");
        Ok(report)
    }
}

/// The first Ctrl-C or SIGTERM asks for a clean stop. The second ends the process, which is safe.
fn watch_signals() -> Result<CancellationToken> {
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
