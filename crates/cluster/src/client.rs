//! Runs a job to its end, through the loss of executors, and fetches its rows.

use std::collections::HashSet;
use std::io::{BufReader, BufWriter, Seek};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use ballista_core::client::BallistaClient;
use ballista_core::config::BALLISTA_JOB_NAME;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, KeyValuePair, PartitionLocation,
    execute_query_result,
};
use ballista_core::version::insert_version_header;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use lakefeed_lake::Lake;
use lakefeed_project::Project;
use lakefeed_sql::{Session, Unavailable, conform};
use tempfile::SpooledTempFile;
use tokio::runtime::Runtime;

use crate::codec::Codec;
use crate::failure::Failure;
use crate::link::{Link, MESSAGE_BYTES, Scheduler, ask};
use crate::travel::Planner;

/// Of a whole job, which starts over when finished tasks are lost with an executor.
const ATTEMPTS: u32 = 4;
/// A larger result waits on disk until it is complete.
const RESULT_BYTES_IN_MEMORY: usize = 32 << 20;
/// The scheduler does not know of a job for a moment after it has taken it.
const UNKNOWN_FOR: Duration = Duration::from_secs(30);

/// Apart from the callers' runtimes, which either have no sockets or must not be kept busy.
pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).thread_name("cluster").enable_all().build();
    runtime.expect("the system refused to start a thread")
});

/// Sends work to the project's cluster. Cheap to clone.
#[derive(Clone)]
pub struct Cluster {
    pub(crate) min_rows: u64,
    pub(crate) planner: Arc<Planner>,
    link: Link,
    folder: PathBuf,
}

#[derive(Clone)]
pub(crate) struct Job {
    name: String,
    plan: Arc<[u8]>,
    schema: SchemaRef,
    settings: Vec<KeyValuePair>,
}

impl Job {
    pub fn new(name: String, plan: Vec<u8>, schema: SchemaRef, config: &SessionConfig) -> Self {
        let execution = &config.options().execution;
        // All other settings are the same in each process.
        let settings = [
            (BALLISTA_JOB_NAME, Some(name.clone())),
            (
                "datafusion.execution.target_partitions",
                Some(execution.target_partitions.to_string()),
            ),
            ("datafusion.execution.time_zone", execution.time_zone.clone()),
        ];
        let settings = settings.map(|(key, value)| KeyValuePair { key: key.into(), value }).into();
        Self { name, plan: plan.into(), schema, settings }
    }
}

/// Cancels a job that nobody waits for any more.
struct Submitted {
    scheduler: Scheduler,
    id: String,
    has_ended: bool,
}

impl Drop for Submitted {
    fn drop(&mut self) {
        if !self.has_ended {
            let (mut scheduler, job_id) = (self.scheduler.clone(), self.id.clone());
            RUNTIME.spawn(async move { scheduler.cancel_job(CancelJobParams { job_id }).await });
        }
    }
}

fn unavailable(reason: String) -> DataFusionError {
    DataFusionError::External(Box::new(Unavailable(reason)))
}

impl Cluster {
    /// `None` for a project without one. It connects only when there is work.
    pub fn of(project: &Project, session: &Session, lake: &Lake) -> anyhow::Result<Option<Self>> {
        let Some(settings) = &project.settings.cluster else { return Ok(None) };
        let link = Link::new(project)?;
        Ok(Some(Self {
            min_rows: settings.min_rows,
            planner: Planner::new(Codec::new(session, &link)?, lake.clone()).into(),
            link,
            folder: project.cache_dir(),
        }))
    }

    /// How many tasks can run at once.
    pub(crate) async fn threads(&self) -> Result<usize> {
        let cluster = self.clone();
        let asking = RUNTIME.spawn(async move { cluster.reach().await });
        match asking.await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))? {
            Ok((_, threads)) => Ok(threads),
            Err(reason) => Err(unavailable(reason)),
        }
    }

    async fn reach(&self) -> Result<(Scheduler, usize), String> {
        let mut scheduler = self.link.connect().await.map_err(|it| self.link.unreachable(&it))?;
        let (_, threads) = self.ask(&mut scheduler, "").await?;
        Ok((scheduler, threads))
    }

    async fn ask(
        &self,
        scheduler: &mut Scheduler,
        job: &str,
    ) -> Result<(Option<Status>, usize), String> {
        match ask(scheduler, job).await.map_err(|error| self.link.unreachable(&error))? {
            (_, 0) => Err(format!("the cluster at {} has no executor", self.link.address)),
            answer => Ok(answer),
        }
    }

    /// The job's rows. None comes out before all are here, so that the job can still be repeated.
    pub(crate) fn run(&self, job: Job, schema: SchemaRef) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(schema.clone(), 2);
        let (cluster, sender) = (self.clone(), stream.tx());
        let run = async move {
            let rows = BufReader::new(cluster.complete(&job).await?);
            for batch in StreamReader::try_new(rows, None)? {
                if sender.send(Ok(conform(&schema, &batch?)?)).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        stream.spawn_on(run, RUNTIME.handle());
        stream.build()
    }

    async fn complete(&self, job: &Job) -> Result<SpooledTempFile> {
        let (started, mut attempt) = (Instant::now(), 1);
        loop {
            match self.attempt(job).await {
                Ok(rows) => {
                    tracing::debug!("{} ran on the cluster in {:.2?}", job.name, started.elapsed());
                    return Ok(rows);
                }
                Err(Failure::Query(error)) => return Err(error),
                Err(Failure::Down(reason)) => return Err(unavailable(reason)),
                Err(Failure::Passing(reason)) if attempt < ATTEMPTS => {
                    tracing::warn!("{} starts over on the cluster: {reason}", job.name);
                }
                Err(Failure::Passing(reason)) => {
                    let address = &self.link.address;
                    return Err(unavailable(format!("the cluster at {address} fails: {reason}")));
                }
            }
            attempt += 1;
        }
    }

    async fn attempt(&self, job: &Job) -> Result<SpooledTempFile, Failure> {
        let passing = |error: anyhow::Error| Failure::Passing(format!("{error:#}"));
        let (scheduler, _) = self.reach().await.map_err(Failure::Down)?;
        let mut submitted = submit(scheduler, job).await.map_err(passing)?;
        let places = self.wait_for(&mut submitted).await?;
        let rows = self.fetch(job, places).await.context("cannot fetch the result");
        let job_id = submitted.id.clone();
        // Should this be lost, the scheduler has the files deleted in its own time.
        let clean = CleanJobDataParams { job_id, remove_stage_ids: Vec::new() };
        submitted.scheduler.clean_job_data(clean).await.ok();
        rows.map_err(passing)
    }

    async fn wait_for(&self, job: &mut Submitted) -> Result<Vec<PartitionLocation>, Failure> {
        let (started, mut known_at) = (Instant::now(), Instant::now());
        loop {
            let pause = started.elapsed() / 50;
            tokio::time::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(250)))
                .await;
            let (status, _) = self.ask(&mut job.scheduler, &job.id).await.map_err(Failure::Down)?;
            job.has_ended = matches!(status, Some(Status::Successful(_) | Status::Failed(_)));
            match status {
                Some(Status::Successful(done)) => return Ok(done.partition_location),
                Some(Status::Failed(failed)) => return Err(Failure::unwrap(failed.error)),
                Some(_) => known_at = Instant::now(),
                None if known_at.elapsed() < UNKNOWN_FOR => {}
                None => return Err(Failure::Passing("the scheduler has lost the job".into())),
            }
        }
    }

    async fn fetch(
        &self,
        job: &Job,
        places: Vec<PartitionLocation>,
    ) -> anyhow::Result<SpooledTempFile> {
        let file = tempfile::spooled_tempfile_in(RESULT_BYTES_IN_MEMORY, &self.folder);
        let mut rows = StreamWriter::try_new(BufWriter::new(file), &job.schema)?;
        let secure = self.planner.state().config().ballista_override_create_grpc_client_endpoint();
        let mut fetched = HashSet::new();
        for place in places {
            let layout = place.layout();
            let (executor, partition) =
                place.executor_meta.zip(place.partition_id).context("its place is not known")?;
            // An executor that was taken for lost may still have what was then computed again.
            ensure!(fetched.insert(partition.partition_id), "a part of it was computed twice");
            let (host, port, tls) =
                (&executor.host, executor.port.try_into()?, self.link.has_tls());
            let mut client =
                BallistaClient::try_new(host, port, MESSAGE_BYTES, tls, secure.clone(), 1, 0, 0, 0)
                    .await?;
            let partition = partition.into();
            let fetch =
                client.fetch_partition(&executor.id, &partition, place.file_id, layout, false);
            let mut batches = fetch.await?;
            while let Some(batch) = batches.try_next().await? {
                rows.write(&batch)?;
            }
        }
        let mut file = rows.into_inner()?.into_inner().map_err(|error| error.into_error())?;
        file.rewind()?;
        Ok(file)
    }
}

async fn submit(mut scheduler: Scheduler, job: &Job) -> anyhow::Result<Submitted> {
    let mut request = tonic::Request::new(ExecuteQueryParams {
        query: Some(Query::PhysicalPlan(job.plan.to_vec())),
        settings: job.settings.clone(),
        ..ExecuteQueryParams::default()
    });
    insert_version_header(request.metadata_mut());
    match scheduler.execute_query(request).await?.into_inner().result {
        Some(execute_query_result::Result::Success(taken)) => {
            Ok(Submitted { scheduler, id: taken.job_id, has_ended: false })
        }
        refusal => bail!("the scheduler did not take the job: {refusal:?}"),
    }
}
