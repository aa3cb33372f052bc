//! From a logical plan to a job. An error says why the plan cannot travel.

use std::sync::Arc;

use anyhow::{Result, ensure};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    ExecutionPlanProperties, displayable, replace_children_if_necessary,
};
use lakefeed_lake::Lake;
use lakefeed_sql::Scanned;

use crate::broadcast::{Broadcast, PartitionOtherJoins, may_broadcast};
use crate::client::Job;
use crate::codec::{Codec, Plan};
use crate::errand::{Errand, Task};
use crate::failure::from_lake;
use crate::link::MESSAGE_BYTES;

/// Bounds what a task holds in memory, and what is lost with an executor.
const ROWS_PER_PARTITION: usize = 4 << 20;
/// A shuffle has the square of this many pieces.
const MOST_PARTITIONS: usize = 1024;

/// The nodes whose partitions share nothing while they run, unless [`can_travel`] finds otherwise.
const SEPARABLE: &[&str] = &[
    "AggregateExec",
    "BoundedWindowAggExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "CrossJoinExec",
    "FilterExec",
    "GlobalLimitExec",
    "InterleaveExec",
    "LocalLimitExec",
    "PlaceholderRowExec",
    "ProjectionExec",
    "SortExec",
    "SortExec(TopK)",
    "SortMergeJoinExec",
    "SortPreservingMergeExec",
    "UnionExec",
    "UnnestExec",
    "WindowAggExec",
];

/// Plans jobs under the settings of one query.
#[derive(Clone)]
pub(crate) struct Planner {
    codec: Arc<Codec>,
    state: SessionState,
    pub lake: Lake,
}

impl Planner {
    pub fn new(codec: Arc<Codec>, lake: Lake) -> Self {
        let mut rules = codec.state.physical_optimizers().to_vec();
        let choice = rules.iter().position(|rule| rule.name() == JoinSelection::new().name());
        rules.insert(choice.map_or(0, |at| at + 1), Arc::new(PartitionOtherJoins));
        let state = SessionStateBuilder::new_from_existing(codec.state.clone());
        Self { state: state.with_physical_optimizer_rules(rules).build(), codec, lake }
    }

    pub fn state(&self) -> &SessionState {
        &self.state
    }

    /// For work that reads `rows` on a cluster with so many threads. `local` are the settings that
    /// it would have in this process.
    pub fn fitted(&self, local: &ConfigOptions, rows: usize, threads: usize) -> Self {
        let mut fitted = self.clone();
        let options = fitted.state.config_mut().options_mut();
        // With one partition a join cannot be partitioned.
        let partitions = (rows / ROWS_PER_PARTITION).max(2).next_multiple_of(threads.max(1));
        options.execution.target_partitions = partitions.min(MOST_PARTITIONS);
        options.execution.time_zone.clone_from(&local.execution.time_zone);
        options.optimizer.prefer_hash_join = local.optimizer.prefer_hash_join;
        options.optimizer.join_reordering = local.optimizer.join_reordering;
        fitted.state.mark_start_execution();
        fitted
    }

    pub fn partitions(&self) -> usize {
        self.state.config().target_partitions()
    }

    /// A physical plan that only executors can run.
    pub async fn physical(&self, plan: &LogicalPlan) -> Result<Plan> {
        let plan = self.state.query_planner().create_physical_plan(plan, &self.state).await?;
        let mut obstacle = None;
        plan.exists(|node| {
            obstacle = (!can_travel(node, &self.lake)).then(|| node.name().to_owned());
            Ok(obstacle.is_some())
        })?;
        ensure!(obstacle.is_none(), "its {} cannot be split", obstacle.unwrap_or_default());
        Ok(plan.transform_up(for_executors)?.data)
    }

    pub fn job(&self, name: String, plan: Plan) -> Result<Job> {
        let bytes = self.codec.encode(plan.clone())?;
        ensure!(bytes.len() < MESSAGE_BYTES / 2, "its plan is too large");
        // The encoding leaves out some settings of some nodes, without an error.
        let decoded = self.codec.decode(&bytes, &self.codec.state.task_ctx())?;
        let [sent, received] =
            [&plan, &decoded].map(|plan| displayable(plan.as_ref()).indent(true).to_string());
        let difference =
            sent.lines().zip(received.lines()).find(|(sent, received)| sent != received);
        if let Some((sent, received)) = difference {
            anyhow::bail!("`{}` would arrive as `{}`", sent.trim(), received.trim());
        }
        Ok(Job::new(name, bytes, plan.schema(), self.state.config()))
    }
}

fn can_travel(node: &Plan, lake: &Lake) -> bool {
    if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        !join.null_aware
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        may_broadcast(*join.join_type())
    } else if let Some(exchange) = node.downcast_ref::<RepartitionExec>() {
        // A shuffle keeps no order.
        matches!(exchange.partitioning(), Partitioning::Hash(..))
            && node.output_ordering().is_none()
    } else if let Some(source) = node.downcast_ref::<DataSourceExec>() {
        // The scheduler forgets the limit of a table in memory.
        let in_memory = source.data_source().downcast_ref::<MemorySourceConfig>();
        in_memory.is_some_and(|table| table.fetch().is_none())
            || Scanned::by(source).is_some_and(|scan| lake.holds(scan.table))
    } else {
        SEPARABLE.contains(&node.name())
    }
}

fn for_executors(node: Plan) -> datafusion::common::Result<Transformed<Plan>> {
    if let Some(Scanned { table, columns, partitions }) = Scanned::by(node.as_ref()) {
        let parcels = table.pack_parts(partitions.concat(), columns, partitions.len());
        let parcels = parcels.map_err(from_lake)?;
        return Errand::with_parcels(Task::Read, node.schema(), parcels, Vec::new())
            .map(Transformed::yes);
    }
    let collects = |join: &HashJoinExec| *join.partition_mode() == PartitionMode::CollectLeft;
    let is_hashed = node.downcast_ref().is_some_and(collects);
    if !is_hashed && !node.is::<CrossJoinExec>() && !node.is::<NestedLoopJoinExec>() {
        return Ok(Transformed::no(node));
    }
    // As a stage of its own the left side is computed once, and is the same for every task.
    let mut inputs: Vec<Plan> = node.children().into_iter().cloned().collect();
    if !inputs[0].is::<CoalescePartitionsExec>() || inputs[0].fetch().is_some() {
        inputs[0] = Arc::new(CoalescePartitionsExec::new(inputs[0].clone()));
    }
    let join = replace_children_if_necessary(node, inputs)?;
    Ok(Transformed::yes(if is_hashed { Arc::new(Broadcast(join)) } else { join }))
}

/// How many of the lake's stored rows a plan of this process would read.
pub(crate) fn rows_read(plan: &Plan, lake: &Lake) -> usize {
    let below = plan.children().into_iter().map(|input| rows_read(input, lake)).sum();
    let scan = Scanned::by(plan.as_ref()).filter(|scan| lake.holds(scan.table));
    let rows = scan.map_or(below, |scan| scan.stored_rows());
    plan.fetch().filter(|_| only_reads(plan)).map_or(rows, |most| most.min(rows))
}

/// Whether the plan passes rows on as it reads them, so that sending it would spare nothing.
pub(crate) fn only_reads(plan: &Plan) -> bool {
    let name = plan.name();
    let passes = ["CoalescePartitionsExec", "CooperativeExec", "DataSourceExec", "ProjectionExec"];
    let is_dealing = matches!(plan.output_partitioning(), Partitioning::RoundRobinBatch(_));
    (passes.contains(&name)
        || name.ends_with("LimitExec")
        || (is_dealing && plan.is::<RepartitionExec>()))
        && plan.children().into_iter().all(only_reads)
}
