//! The handle through which the command line and the servers use the engine.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use lakefeed_lake::{Lake, LakeError, Snapshot, Writer};
use lakefeed_project::Project;
use tokio::sync::watch;

use crate::live::Live;
use crate::pipeline::{Control, Pipeline};
use crate::setup::{Context, empty_snapshot};
use crate::{Command, Outcome, Report, Run, Setup, threads};

/// Cheap to clone. It needs a multi-threaded Tokio runtime.
#[derive(Clone)]
pub struct Engine {
    pub(crate) context: Arc<Context>,
    pub(crate) live: Arc<Live>,
    /// `None` for an engine that only reads.
    control: Option<Control>,
    ended: watch::Receiver<Option<Report>>,
}

/// Executes one command in this process. One that only reads works beside a running process.
pub async fn execute(setup: Setup, command: Command) -> Report {
    let verifies = matches!(command, Command::Verify { .. });
    let alone = async {
        if !command.writes() {
            let engine = Engine::open_or(setup, command.works_without_lake()).await?;
            return Ok(engine.execute(command).await);
        }
        let context = Context::new(setup, command.creates_lake())?;
        let (adopts, creates) = (command == Command::Adopt, command.creates_lake());
        let open = move |lake: &Lake| match lake.numbers()?.is_empty() && !creates {
            true => Err(LakeError::Missing(lake.location().url.clone()).into()),
            false if adopts => Writer::adopt(lake),
            false => Writer::open(lake),
        };
        let engine = Engine::spawn(context, None, open).await?;
        let mut report = match adopts {
            true => Report::message("The copy is now a lake of its own."),
            false => engine.execute(command).await,
        };
        let control = engine.control()?.clone();
        // If the loop has failed instead, its own report says why.
        threads::unblock(move || control.settle_all()).await.ok();
        engine.stop();
        let end = engine.wait().await;
        end.messages.into_iter().for_each(|message| report.note(end.outcome, message));
        anyhow::Ok(report)
    };
    alone.await.unwrap_or_else(|error| {
        let is_finding = verifies && matches!(error.downcast_ref(), Some(LakeError::Damaged(_)));
        let report = Report::from(error);
        Report { outcome: if is_finding { Outcome::Held } else { report.outcome }, ..report }
    })
}

impl Engine {
    /// Opens the lake for writing, applies the project's files, and starts the loop.
    pub async fn start(setup: Setup, run: Run) -> Result<Self> {
        // A single run fails instead, so that its scheduler learns of it.
        let is_patient = !run.once && setup.location.is_none();
        let engine = Self::spawn(Context::new(setup, true)?, Some(run), Writer::open).await?;
        if is_patient {
            engine.lake().wait_out_failures();
        }
        Ok(engine)
    }

    /// Opens the lake for reading. Each query takes the newest snapshot.
    pub async fn open(setup: Setup) -> Result<Self> {
        Self::open_or(setup, false).await
    }

    async fn open_or(setup: Setup, may_be_missing: bool) -> Result<Self> {
        let context = Context::new(setup, false)?;
        let lake = context.lake.clone();
        let head = threads::unblock(move || match lake.latest() {
            Err(error)
                if may_be_missing
                    && matches!(error.downcast_ref(), Some(LakeError::Missing(_))) =>
            {
                empty_snapshot()
            }
            latest => latest.map(Arc::new),
        });
        let live = Live::new(head.await?);
        live.is_ready.store(true, Ordering::Relaxed);
        Ok(Self { context, live, control: None, ended: watch::channel(None).1 })
    }

    async fn spawn(
        context: Arc<Context>,
        run: Option<Run>,
        open: impl FnOnce(&Lake) -> Result<Writer> + Send + 'static,
    ) -> Result<Self> {
        let shared = context.clone();
        let (pipeline, control) = threads::unblock(move || {
            let writer = open(&shared.lake)?;
            Pipeline::new(shared, writer, run)
        })
        .await?;
        let (live, (end, ended)) = (pipeline.live.clone(), watch::channel(None));
        threads::spawn("loop", move || {
            end.send_replace(Some(
                threads::catching(|| pipeline.run()).unwrap_or_else(Report::from),
            ));
        })?;
        Ok(Self { context, live, control: Some(control), ended })
    }

    /// An error is part of the report.
    pub async fn execute(&self, command: Command) -> Report {
        let engine = self.clone();
        threads::unblock(move || engine.dispatch(command)).await.unwrap_or_else(Report::from)
    }

    /// The number of the newest durable snapshot, as it changes.
    pub fn snapshots(&self) -> watch::Receiver<u64> {
        self.live.numbers.subscribe()
    }

    /// The newest durable snapshot that this handle has seen.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.live.head()
    }

    pub fn lake(&self) -> &Lake {
        &self.context.lake
    }

    pub fn project(&self) -> &Project {
        &self.context.project
    }

    pub fn is_ready(&self) -> bool {
        self.live.is_ready.load(Ordering::Relaxed)
    }

    /// Asks the loop to commit what has arrived, flush and end.
    pub fn stop(&self) {
        self.context.lake.interrupt();
        self.control.iter().for_each(Control::stop);
    }

    /// Waits until the loop has ended and has let go of the lake.
    pub async fn wait(&self) -> Report {
        let mut ended = self.ended.clone();
        let report = ended.wait_for(Option::is_some).await.ok().and_then(|report| report.clone());
        report.unwrap_or_default()
    }

    pub(crate) fn control(&self) -> Result<&Control> {
        self.control.as_ref().ok_or_else(|| anyhow::anyhow!("this process only reads the lake"))
    }

    pub(crate) fn is_writer(&self) -> bool {
        self.control.is_some()
    }
}
