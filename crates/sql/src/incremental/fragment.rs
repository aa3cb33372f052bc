//! A few operators that DataFusion plans once and then runs on whatever rows they are fed.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, col};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::Session;
use crate::error::evaluation;
use crate::types::{conform, schema_of};

pub(super) struct Fragment {
    plan: Arc<dyn ExecutionPlan>,
    pub input: SchemaRef,
}

pub(super) type Feed<'a> = &'a (dyn Fn(&RecordBatch) -> Result<()> + Sync);
type Drain<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

/// Carries one run's rows to the plan's leaf, in the task's context.
struct Inbox(Mutex<Option<mpsc::Receiver<RecordBatch>>>);

#[derive(Debug)]
struct Leaf(SchemaRef);

impl PartitionStream for Leaf {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let inbox = context.session_config().get_extension::<Inbox>();
        let receiver = inbox.and_then(|inbox| inbox.0.lock().take());
        let batches = futures::stream::iter(receiver).flat_map(|mut receiver| {
            futures::stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.0.clone(), batches))
    }
}

impl Fragment {
    /// Plans the chain of operators from `top` down to, but without, `input`.
    pub(super) fn new(
        session: &Session,
        state: &SessionState,
        top: &LogicalPlan,
        input: &LogicalPlan,
    ) -> Result<Self> {
        let fields = input.schema().fields().iter().enumerate();
        let schema = schema_of(fields.map(|(n, f)| (format!("c{n}"), f.data_type().clone())));
        let table = StreamingTable::try_new(schema.clone(), vec![Arc::new(Leaf(schema.clone()))])?;
        let names = input.schema().iter().enumerate().map(|(n, (qualifier, field))| {
            col(format!("c{n}")).alias_qualified(qualifier.cloned(), field.name())
        });
        let leaf = LogicalPlanBuilder::scan("rows", provider_as_source(Arc::new(table)), None)?;
        let leaf = LogicalPlan::Projection(datafusion::logical_expr::Projection::try_new(
            names.collect(),
            leaf.build()?.into(),
        )?);
        let chain = top.clone().transform_down(|plan| {
            Ok(if plan == *input {
                Transformed::complete(leaf.clone())
            } else {
                Transformed::no(plan)
            })
        })?;

        let mut state = state.clone();
        let options = state.config_mut().options_mut();
        options.execution.target_partitions = 1;
        // A dynamic filter would carry one run's bounds into the next.
        options.optimizer.enable_dynamic_filter_pushdown = false;

        options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
        let plan =
            session.block_on(state.query_planner().create_physical_plan(&chain.data, &state))?;
        Ok(Self { plan, input: schema })
    }

    pub(super) fn run_on(&self, session: &Session, rows: &RecordBatch, drain: Drain) -> Result<()> {
        let (sender, receiver) = mpsc::channel(1);
        sender.try_send(conform(&self.input, rows)?)?;
        drop(sender);
        self.drain(session, receiver, drain)
    }

    /// Runs on the rows that `produce` feeds it, of which only a few are in memory at a time.
    /// Columns beyond those of the input are ignored.
    pub(super) fn run(
        &self,
        session: &Session,
        produce: impl FnOnce(Feed) -> Result<()> + Send,
        drain: Drain,
    ) -> Result<()> {
        let (sender, receiver) = mpsc::channel(2);
        std::thread::scope(|scope| {
            let producer = scope.spawn(move || {
                let fed = produce(&|rows| Ok(sender.blocking_send(conform(&self.input, rows)?)?));
                // A plan that has stopped reading either needs no more or reports its own error.
                fed.or_else(|e| e.downcast::<mpsc::error::SendError<RecordBatch>>().map(drop))
            });
            let drained = self.drain(session, receiver, drain);
            producer.join().map_err(|_| anyhow!("reading a model's input panicked"))?.and(drained)
        })
    }

    fn drain(
        &self,
        session: &Session,
        rows: mpsc::Receiver<RecordBatch>,
        drain: Drain,
    ) -> Result<()> {
        let context = session.task_context(Inbox(Mutex::new(Some(rows))));
        let start = async { execute_stream(reset_plan_states(self.plan.clone())?, context) };
        let mut stream = session.block_on(start).map_err(evaluation)?;
        while let Some(batch) = session.block_on(stream.next()) {
            drain(batch.map_err(evaluation)?)?;
        }
        Ok(())
    }
}
