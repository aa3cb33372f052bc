//! `lakefeed cluster executor`: asks the scheduler for tasks, and serves their results.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::BALLISTA_PROTOCOL_VERSION;
use ballista_core::serde::protobuf::{ExecutorRegistration, HeartBeatParams};
use ballista_core::serde::scheduler::{
    ExecutorOperatingSystemSpecification, ExecutorSpecification,
};
use ballista_core::serde::{BallistaCodec, BallistaLogicalExtensionCodec};
use ballista_executor::execution_loop::poll_loop;
use ballista_executor::executor::Executor;
use ballista_executor::flight_service::BallistaFlightService;
use ballista_executor::health::ExecutorHealth;
use ballista_executor::metrics::LoggingMetricsCollector;
use lakefeed_lake::Lake;
use lakefeed_project::Project;
use lakefeed_sql::Session;
use tokio::sync::Notify;
use tokio::time::sleep;
use tonic::service::Routes;

use crate::codec::Codec;
use crate::link::{Link, MESSAGE_BYTES, Scheduler, ask};
use crate::stage::Engine;
use crate::worker::Worker;

const HEARTBEAT: Duration = Duration::from_secs(1);
const JOIN_PAUSE: Duration = Duration::from_millis(250);
/// Between requests for work: just after a task, when the next stage is near, and at rest.
const BRISK_PAUSE: Duration = Duration::from_millis(2);
const IDLE_PAUSE: Duration = Duration::from_millis(50);

pub struct ExecutorOptions {
    /// `host:port`. By default any free port, on loopback or, with TLS, on every interface.
    pub listen: Option<String>,
    /// The name under which the others reach it.
    pub host: Option<String>,
    pub threads: Option<NonZero<usize>>,
    pub memory_bytes: usize,
}

/// Works until it is dropped, and outlasts restarts of the scheduler.
pub async fn executor(
    project: &Project,
    session: &Session,
    lake: &Lake,
    options: ExecutorOptions,
) -> Result<()> {
    let link = Link::new(project)?;
    let anywhere = if link.has_tls() { "0.0.0.0:0" } else { "127.0.0.1:0" };
    let (incoming, address) = link.listen(options.listen.as_deref().unwrap_or(anywhere)).await?;
    let threads = options.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    let (folder, _lock) = own_folder(&project.cache_dir().join("executors"))?;
    let work_dir = folder.to_str().context("the project's path is not valid UTF-8")?;

    let codec = Codec::new(session, &link)?;
    let memory_bytes = options.memory_bytes / threads;
    let worker = Worker { lake: lake.clone(), folder: folder.clone(), memory_bytes };
    let config = codec.state.config().clone().with_extension(Arc::new(worker));
    let (resources, engine) = (codec.state.runtime_env().clone(), Arc::new(Engine::default()));
    let host = options.host.map_or_else(|| host_of(address), Ok)?;
    let registration = ExecutorRegistration {
        id: String::new(),
        host: Some(host.clone()),
        port: address.port().into(),
        grpc_port: address.port().into(),
        specification: Some(ExecutorSpecification::default().with_vcores(threads as u32).into()),
        os_info: Some(ExecutorOperatingSystemSpecification::default().into()),
        ballista_protocol_version: BALLISTA_PROTOCOL_VERSION,
    };
    let executor = Executor::new(
        registration,
        work_dir,
        Arc::new(move |_| Ok(resources.clone())),
        Arc::new(move || config.clone()),
        Arc::new((&codec.state).into()),
        Arc::new(LoggingMetricsCollector::default()),
        threads,
        engine.clone(),
    );

    let results = FlightServiceServer::new(BallistaFlightService::new(work_dir.into()))
        .max_encoding_message_size(MESSAGE_BYTES);
    tracing::info!("the executor is listening on {address}, and is reached as {host}");
    let working = async {
        loop {
            let scheduler = join(&link).await;
            work(scheduler, executor.clone(), &codec, &engine).await?;
            tracing::warn!("lost the scheduler");
        }
    };
    tokio::select! {
        ended = link.serve(incoming, Routes::new(results).into_axum_router()) => ended,
        ended = working => ended,
    }
}

async fn join(link: &Link) -> Scheduler {
    let mut told = String::new();
    loop {
        let reach = async {
            let mut scheduler = link.connect().await?;
            ask(&mut scheduler, "").await.map(|_| scheduler)
        };
        match reach.await.map_err(|error| link.unreachable(&error)) {
            Ok(scheduler) => return scheduler,
            Err(reason) if reason != told => {
                tracing::warn!("waiting: {reason}");
                told = reason;
            }
            Err(_) => {}
        }
        sleep(JOIN_PAUSE).await;
    }
}

/// Ends when a request to the scheduler fails. That may have lost a task or its outcome, so the
/// executor joins under a new name each time, and the tasks of the old one are run again.
async fn work(
    mut scheduler: Scheduler,
    mut executor: Executor,
    codec: &Arc<Codec>,
    engine: &Engine,
) -> Result<()> {
    executor.metadata.id = uuid::Uuid::new_v4().to_string();
    let heartbeat = HeartBeatParams {
        executor_id: executor.metadata.id.clone(),
        metadata: Some(executor.metadata.clone()),
        ..HeartBeatParams::default()
    };
    let codec: BallistaCodec =
        BallistaCodec::new(Arc::new(BallistaLogicalExtensionCodec::default()), codec.clone());
    let (nudge, health) = (Arc::new(Notify::new()), ExecutorHealth::new());
    let polling = poll_loop(
        scheduler.clone(),
        executor.into(),
        codec,
        Some(nudge.clone()),
        None,
        health.clone(),
    );
    let pacing = async {
        let (started, mut has_joined) = (Instant::now(), false);
        while health.is_ready() || (!has_joined && started.elapsed() < 10 * HEARTBEAT) {
            if health.is_ready() && !std::mem::replace(&mut has_joined, true) {
                tracing::info!("joined the cluster");
            }
            nudge.notify_waiters();
            let is_brisk = engine.last_task.lock().is_some_and(|time| time.elapsed() < HEARTBEAT);
            sleep(if is_brisk { BRISK_PAUSE } else { IDLE_PAUSE }).await;
        }
    };
    // An executor whose threads are all busy asks too seldom to be known as alive by that.
    let beating = async {
        loop {
            sleep(HEARTBEAT).await;
            scheduler.heart_beat_from_executor(heartbeat.clone()).await.ok();
        }
    };
    tokio::select! {
        ended = polling => Ok(ended?),
        () = pacing => Ok(()),
        () = beating => Ok(()),
    }
}

fn host_of(address: SocketAddr) -> Result<String> {
    match address.ip() {
        ip if ip.is_unspecified() => {
            sysinfo::System::host_name().context("this machine has no name; pass --host")
        }
        IpAddr::V4(ip) => Ok(ip.to_string()),
        IpAddr::V6(ip) => Ok(format!("[{ip}]")),
    }
}

/// An empty folder that stays this process's while it holds the file. It may be one that a killed
/// executor has left.
fn own_folder(parent: &Path) -> Result<(PathBuf, File)> {
    let cannot = || format!("cannot make a folder in {}", parent.display());
    fs::create_dir_all(parent).with_context(cannot)?;
    for number in 0..u16::MAX {
        let lock = File::create(parent.join(format!("{number}.lock"))).with_context(cannot)?;
        if lock.try_lock().is_ok() {
            let folder = parent.join(number.to_string());
            fs::remove_dir_all(&folder).ok();
            fs::create_dir(&folder).with_context(cannot)?;
            return Ok((folder, lock));
        }
    }
    bail!(cannot())
}
