//! Joins whose small side goes whole to every task.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements, PlanProperties,
    replace_children_if_necessary,
};

use crate::codec::Plan;

/// Whether the left side can be copied. Its unmatched rows are known only after all tasks.
pub(crate) fn may_broadcast(join: JoinType) -> bool {
    use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
    matches!(join, Inner | Right | RightSemi | RightAnti | RightMark)
}

/// Follows DataFusion's choice of joins, and partitions those that cannot broadcast.
#[derive(Debug)]
pub(crate) struct PartitionOtherJoins;

impl PhysicalOptimizerRule for PartitionOtherJoins {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let rewritten = plan.transform_up(|node| match node.downcast_ref::<HashJoinExec>() {
            Some(join) if !may_broadcast(*join.join_type()) && !join.null_aware => {
                let join = join.builder().with_partition_mode(PartitionMode::Partitioned);
                join.build_exec().map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        });
        Ok(rewritten?.data)
    }

    fn name(&self) -> &str {
        "partition_other_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Hides a hash join from the scheduler. That would change its mode by statistics of its own, and
/// with it the partitions and the order that the nodes above rely on.
#[derive(Debug)]
pub(crate) struct Broadcast(pub Plan);

impl DisplayAs for Broadcast {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt_as(format, f)
    }
}

impl ExecutionPlan for Broadcast {
    fn name(&self) -> &str {
        "Broadcast"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.0.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.0.input_distribution_requirements()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.0.maintains_input_order()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(replace_children_if_necessary(self.0.clone(), inputs)?)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.0.execute(partition, context)
    }
}
