//! The one plan node through which executors read and write the lake.
//!
//! Its first input is a table in memory with one parcel for each partition. Ballista cuts such a
//! table down to the partitions of a task, so an executor is sent only its own files and tail.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};

use crate::codec::Plan;
use crate::failure::from_lake;
use crate::worker::Worker;

/// Of parcels and of receipts.
pub(crate) static PARCELS: LazyLock<SchemaRef> =
    LazyLock::new(|| Schema::new(vec![Field::new("parcel", DataType::LargeBinary, true)]).into());

#[derive(Clone, Copy, Debug)]
pub(crate) enum Task {
    /// Gives the parcel's rows.
    Read = 2,
    /// Compacts the parcel's files, and gives a receipt.
    Rewrite = 3,
    /// Writes the rows of the second input, and gives a receipt. A third input has the stored rows
    /// that may equal them, each ending in its id.
    Store = 4,
}

impl Task {
    pub fn numbered(number: u8) -> Option<Self> {
        [Self::Read, Self::Rewrite, Self::Store].into_iter().find(|task| *task as u8 == number)
    }
}

#[derive(Debug)]
pub(crate) struct Errand {
    pub task: Task,
    inputs: Vec<Plan>,
    properties: Arc<PlanProperties>,
}

pub(crate) fn batch_of(parcel: Vec<u8>) -> Result<RecordBatch> {
    let column = Arc::new(LargeBinaryArray::from_iter_values([parcel]));
    Ok(RecordBatch::try_new(PARCELS.clone(), vec![column])?)
}

pub(crate) fn parcels_in(batch: &RecordBatch) -> Vec<Bytes> {
    batch.column(0).as_binary::<i64>().iter().flatten().map(Bytes::copy_from_slice).collect()
}

impl Errand {
    /// Each of `rows` has as many partitions as there are parcels.
    pub fn with_parcels(
        task: Task,
        schema: SchemaRef,
        parcels: Vec<Vec<u8>>,
        rows: Vec<Plan>,
    ) -> Result<Plan> {
        let partitions = parcels.into_iter().map(|parcel| Ok(vec![batch_of(parcel)?]));
        let partitions = partitions.collect::<Result<Vec<_>>>()?;
        let parcels: Plan = MemorySourceConfig::try_new_exec(&partitions, PARCELS.clone(), None)?;
        Self::over(task, schema, [vec![parcels], rows].concat())
    }

    pub fn over(task: Task, schema: SchemaRef, inputs: Vec<Plan>) -> Result<Plan> {
        let mut counts = inputs.iter().map(|input| input.output_partitioning().partition_count());
        let Some(count) = counts.next().filter(|first| counts.all(|count| count == *first)) else {
            return internal_err!("the inputs of an errand differ in their partitions");
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(count),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(Self { task, inputs, properties: properties.into() }))
    }
}

impl DisplayAs for Errand {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Errand: {:?}", self.task)
    }
}

impl ExecutionPlan for Errand {
    fn name(&self) -> &str {
        "Errand"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Self::over(self.task, self.schema(), inputs)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let worker = context.session_config().get_extension::<Worker>();
        let worker = worker.ok_or_else(|| internal_datafusion_err!("this is no executor"))?;
        let (task, schema, inputs) = (self.task, self.schema(), self.inputs.clone());
        let mut stream = RecordBatchReceiverStream::builder(schema.clone(), 4);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            let open = |input: &Plan| crate::worker::pull(input.clone(), partition, &context);
            let perform = || {
                for parcels in open(&inputs[0])? {
                    for parcel in parcels_in(&parcels?) {
                        let rows = inputs[1..].iter().map(open);
                        for batch in worker.perform(task, parcel, rows)? {
                            let batch = lakefeed_sql::conform(&schema, &batch?)?;
                            if sender.blocking_send(Ok(batch)).is_err() {
                                return Ok(());
                            }
                        }
                    }
                }
                anyhow::Ok(())
            };
            perform().map_err(from_lake)
        });
        Ok(stream.build())
    }
}
