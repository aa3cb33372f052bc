//! The result of a query, as it is produced.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{Stream, StreamExt};

use crate::Session;
use crate::error::evaluation;
use crate::join_order::keep_order;
use crate::types::conform;

/// A stream of batches. The query runs on the session's threads, and stops when this is dropped.
pub struct Rows {
    batches: SendableRecordBatchStream,
    /// Keeps those threads alive.
    _session: Session,
}

impl Rows {
    /// Starts an optimized plan, whose columns are converted to `schema`.
    pub(crate) async fn start(
        session: &Session,
        mut state: SessionState,
        plan: LogicalPlan,
        schema: SchemaRef,
    ) -> Result<Self> {
        keep_order(&mut state);
        let mut physical = physical_plan(session, &state, &plan).await.map_err(evaluation)?;
        let mut stream = RecordBatchReceiverStream::builder(schema.clone(), 2);
        let (sender, planning) = (stream.tx(), session.clone());
        let run = async move {
            let mut batches = execute_stream(physical, state.task_ctx())?;
            let mut first = batches.next().await;
            if let Some(Err(error)) = &first
                && matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
                && state.config_options().optimizer.prefer_hash_join
            {
                drop(batches);
                avoid_hash_joins(&mut state);
                physical = physical_plan(&planning, &state, &plan).await?;
                batches = execute_stream(physical, state.task_ctx())?;
                first = batches.next().await;
            }
            let mut batches = futures::stream::iter(first).chain(batches);
            while let Some(batch) = batches.next().await {
                if sender.send(Ok(conform(&schema, &batch?)?)).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        stream.spawn_on(run, session.threads());
        Ok(Self { batches: stream.build(), _session: session.clone() })
    }

    pub fn schema(&self) -> SchemaRef {
        self.batches.schema()
    }

    /// For callers outside async code.
    pub fn blocking(self) -> impl Iterator<Item = Result<RecordBatch>> + Send {
        futures::executor::block_on_stream(self)
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.batches.poll_next_unpin(context).map_err(evaluation)
    }
}

/// Hash joins cannot spill to disk. Sort-merge joins can, but need several partitions.
pub(crate) fn avoid_hash_joins(state: &mut SessionState) {
    let options = state.config_mut().options_mut();
    options.optimizer.prefer_hash_join = false;
    options.execution.target_partitions = 2;
}

async fn physical_plan(
    session: &Session,
    state: &SessionState,
    plan: &LogicalPlan,
) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
    match session.remote() {
        Some(remote) => remote.plan(state, plan).await,
        None => state.query_planner().create_physical_plan(plan, state).await,
    }
}
