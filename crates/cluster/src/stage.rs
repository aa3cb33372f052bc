//! Runs one task on Ballista's engine, logs it and wraps its error.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::config::BALLISTA_JOB_NAME;
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor,
};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;
use parking_lot::Mutex;

use crate::codec::Plan;
use crate::failure;

#[derive(Default)]
pub(crate) struct Engine {
    /// When the latest one ended.
    pub last_task: Arc<Mutex<Option<Instant>>>,
}

#[derive(Debug)]
struct Stage {
    inner: Arc<dyn QueryStageExecutor>,
    name: String,
    last_task: Arc<Mutex<Option<Instant>>>,
}

impl ExecutionEngine for Engine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Plan,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let entries = config.options().entries().into_iter();
        let mut named = entries.filter(|entry| entry.key == BALLISTA_JOB_NAME);
        let purpose = named.next().and_then(|entry| entry.value).unwrap_or_default();
        let name = format!("task {stage}.{task} of {purpose} (job {job})");
        let inner = DefaultExecutionEngine::new()
            .create_query_stage_exec(job, stage, task, partitions, plan, work_dir, config)?;
        Ok(Arc::new(Stage { inner, name, last_task: self.last_task.clone() }))
    }
}

/// Of the task's stage, as only its id tells: `TID job/stage.attempt/task.attempt`.
fn is_first_attempt(context: &TaskContext) -> bool {
    let id = context.task_id().unwrap_or_default();
    id.split('/').nth(1).is_some_and(|stage| stage.ends_with(".0"))
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[async_trait]
impl QueryStageExecutor for Stage {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        // When Ballista runs a stage again, it keeps what the first attempt had finished, and the
        // rows come out twice.
        if !is_first_attempt(&context) {
            return Err(failure::start_over("results were lost with an executor"));
        }
        let started = Instant::now();
        let outcome = self.inner.execute_query_stage(task, context).await;
        *self.last_task.lock() = Some(Instant::now());
        match &outcome {
            Ok(_) => tracing::info!("ran {self} in {:.2?}", started.elapsed()),
            Err(error) => tracing::warn!("{self} failed: {}", error.find_root().message()),
        }
        outcome.map_err(failure::wrap)
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.inner.collect_plan_metrics()
    }
}
