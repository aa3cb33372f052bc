//! `lakefeed cluster scheduler`. It keeps nothing that a restart could lose: jobs are sent again.

use std::sync::Arc;

use anyhow::Result;
use axum::middleware::map_response;
use axum::response::Response;
use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::create_scheduler;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use lakefeed_project::Project;
use lakefeed_sql::Session;
use tonic::service::Routes;

use crate::codec::Codec;
use crate::link::{Link, MESSAGE_BYTES, THREADS_HEADER};

/// An executor that is silent for this long has its tasks given to others.
const LOST_AFTER_SECONDS: u64 = 6;

/// Serves until it is dropped, by default on the address in the settings.
pub async fn scheduler(project: &Project, session: &Session, listen: Option<String>) -> Result<()> {
    let link = Link::new(project)?;
    let (incoming, address) = link.listen(listen.as_ref().unwrap_or(&link.address)).await?;
    let codec = Codec::new(session, &link)?;
    let (for_config, for_state) = (codec.clone(), codec.clone());
    let config = SchedulerConfig {
        // Executors then need no port for orders, which Ballista cannot put behind TLS.
        scheduling_policy: TaskSchedulingPolicy::PullStaged,
        executor_timeout_seconds: LOST_AFTER_SECONDS,
        expire_dead_executor_interval_seconds: 1,
        // A job's state holds its plan, and with that the tail.
        finished_job_state_clean_up_interval_seconds: 30,
        finished_job_data_clean_up_interval_seconds: 3600,
        override_physical_codec: Some(codec),
        override_config_producer: Some(Arc::new(move || for_config.state.config().clone())),
        override_session_builder: Some(Arc::new(move |config| {
            let mut state = for_state.state.clone();
            *state.config_mut() = config;
            Ok(state)
        })),
        ..SchedulerConfig::default()
    };
    let cluster = BallistaCluster::new_from_config(&config).await?;
    let members = cluster.cluster_state();
    let server = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, config.into());
    let service = SchedulerGrpcServer::new(server.await?)
        .max_encoding_message_size(MESSAGE_BYTES)
        .max_decoding_message_size(MESSAGE_BYTES);
    let count_threads = map_response(move |mut response: Response| {
        let members = members.clone();
        async move {
            let executors = members.registered_executor_metadata().await;
            let threads: u32 = executors.iter().map(|each| each.specification.vcores).sum();
            response.headers_mut().insert(THREADS_HEADER, threads.into());
            response
        }
    });
    tracing::info!("the scheduler is listening on {address}");
    link.serve(incoming, Routes::new(service).into_axum_router().layer(count_threads)).await
}
