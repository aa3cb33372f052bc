//! Decides which parts of a query run on the cluster. The rest runs here, on their results.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, col, lit};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use lakefeed_lake::Draft;
use lakefeed_sql::{Remote, in_place_of};

use crate::client::{Cluster, Job};
use crate::codec::Plan;
use crate::travel::{only_reads, rows_read};

#[async_trait]
impl Remote for Cluster {
    fn takes(&self, rows: u64) -> bool {
        rows >= self.min_rows.max(1)
    }

    async fn plan(&self, state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
        let here = physical(state, plan).await?;
        if !self.takes(rows_read(&here, &self.planner.lake) as u64) {
            return Ok(here);
        }
        let plan = self.place(state, self.with_subquery_values(state, plan.clone()).await?).await?;
        // What comes back may be in an order that only the cluster's plan knows of.
        let mut state = state.clone();
        state.config_mut().options_mut().optimizer.enable_round_robin_repartition = false;
        physical(&state, &plan).await
    }

    async fn store(&self, plan: &LogicalPlan, table: &mut Draft) -> Result<bool> {
        self.build(plan, table).await
    }
}

pub(crate) async fn physical(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    state.query_planner().create_physical_plan(plan, state).await
}

impl Cluster {
    /// Puts a job in the place of each of the largest parts that can travel.
    fn place<'a>(
        &'a self,
        state: &'a SessionState,
        plan: LogicalPlan,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        async move {
            let here = physical(state, &plan).await?;
            let rows = rows_read(&here, &self.planner.lake);
            let is_recursive = matches!(plan, LogicalPlan::RecursiveQuery(_));
            if !self.takes(rows as u64) || only_reads(&here) || is_recursive {
                return Ok(plan);
            }
            let planner = self.planner.fitted(state.config_options(), rows, self.threads().await?);
            match planner.physical(&plan).await.and_then(|sent| planner.job("a query".into(), sent))
            {
                Ok(job) => return self.results_of(job, &plan),
                Err(reason) => tracing::debug!("a part of a query stays here: {reason:#}"),
            }
            let mut inputs = Vec::new();
            for input in plan.inputs() {
                inputs.push(self.place(state, input.clone()).await?);
            }
            let mut inputs = inputs.into_iter();
            Ok(plan.map_children(|old| Ok(Transformed::yes(inputs.next().unwrap_or(old))))?.data)
        }
        .boxed()
    }

    fn results_of(&self, job: Job, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let fields = plan.schema().fields().iter().enumerate();
        let fields =
            fields.map(|(n, it)| Field::new(format!("c{n}"), it.data_type().clone(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let columns: Vec<_> = schema.fields().iter().map(|field| col(field.name())).collect();
        let results = Results { cluster: self.clone(), job, schema: schema.clone() };
        let table = Arc::new(StreamingTable::try_new(schema, vec![Arc::new(results)])?);
        let rows = LogicalPlanBuilder::scan("cluster", provider_as_source(table), None)?;
        in_place_of(plan, rows.build()?, columns)
    }

    /// Runs the scalar subqueries first, since the tasks of a job share no memory for their values.
    pub(crate) async fn with_subquery_values(
        &self,
        state: &SessionState,
        plan: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let mut values = HashMap::new();
        plan.apply(|node| {
            node.apply_expressions(|expr| {
                expr.apply(|expr| {
                    if let Expr::ScalarSubquery(query) = expr
                        && query.outer_ref_columns.is_empty()
                    {
                        values.insert(query.subquery.clone(), ScalarValue::Null);
                    }
                    Ok(TreeNodeRecursion::Continue)
                })
            })
        })?;
        for (query, value) in &mut values {
            *value = self.value_of(state, query).await?;
        }
        let fill = |expr: Expr| match &expr {
            Expr::ScalarSubquery(query) if let Some(value) = values.get(&query.subquery) => {
                Ok(Transformed::yes(lit(value.clone())))
            }
            _ => Ok(Transformed::no(expr)),
        };
        let filled = plan.transform_up(|node| {
            let names = NamePreserver::new(&node);
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_down(fill)?.update_data(|expr| name.restore(expr)))
            })
        });
        Ok(filled?.data)
    }

    async fn value_of(&self, state: &SessionState, query: &LogicalPlan) -> Result<ScalarValue> {
        let mut batches = execute_stream(self.plan(state, query).await?, state.task_ctx())?;
        let (mut value, mut rows) = (query.schema().field(0).data_type().try_into()?, 0);
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows();
            if rows > 1 {
                return exec_err!("Scalar subquery returned more than one row");
            } else if batch.num_rows() == 1 {
                value = ScalarValue::try_from_array(batch.column(0), 0)?;
            }
        }
        Ok(value)
    }
}

/// Runs its job when it is read.
struct Results {
    cluster: Cluster,
    job: Job,
    schema: SchemaRef,
}

impl fmt::Debug for Results {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Results")
    }
}

impl PartitionStream for Results {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.cluster.run(self.job.clone(), self.schema.clone())
    }
}
