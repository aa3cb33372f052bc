//! Jobs in which executors write data files: the tables of a model, and compaction.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use bytes::Bytes;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::{CastExpr, Column, lit};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::repartition::RepartitionExec;
use futures::TryStreamExt;
use lakefeed_lake::{Delegation, Draft, ROW_ID, Rewriter, Table};
use lakefeed_sql::{Remote, Unavailable};

use crate::client::{Cluster, Job, RUNTIME};
use crate::codec::Plan;
use crate::errand::{Errand, PARCELS, Task, parcels_in};
use crate::failure::from_lake;
use crate::placement::physical;
use crate::travel::{Planner, rows_read};

const STOP_CHECK: Duration = Duration::from_millis(100);

impl Cluster {
    pub(crate) async fn build(&self, plan: &LogicalPlan, table: &mut Draft) -> Result<bool> {
        let state = self.planner.state();
        let rows = rows_read(&physical(state, plan).await?, &self.planner.lake);
        if !Remote::takes(self, rows as u64) || !self.planner.lake.holds(table) {
            return Ok(false);
        }
        let plan = self.with_subquery_values(state, plan.clone()).await?;
        let mut options = ConfigOptions::clone(state.config_options());
        loop {
            let planner = self.planner.fitted(&options, rows, self.threads().await?);
            let (job, delegation) = match storing(&planner, &plan, table).await {
                Ok(planned) => planned,
                Err(reason) => {
                    tracing::debug!("{} is built here: {reason:#}", table.name());
                    return Ok(false);
                }
            };
            match self.receipts(job).await {
                // Hash joins cannot spill to disk.
                Err(DataFusionError::ResourcesExhausted(_))
                    if options.optimizer.prefer_hash_join =>
                {
                    options.optimizer.prefer_hash_join = false;
                }
                receipts => {
                    return table.accept(&delegation, receipts?).map(|()| true).map_err(from_lake);
                }
            }
        }
    }

    async fn receipts(&self, job: Job) -> Result<Vec<Bytes>> {
        let batches: Vec<_> = self.run(job, PARCELS.clone()).try_collect().await?;
        Ok(batches.iter().flat_map(parcels_in).collect())
    }

    async fn compact(&self, table: &str, parcels: Vec<Vec<u8>>) -> Result<Vec<Bytes>> {
        let plan = Errand::with_parcels(Task::Rewrite, PARCELS.clone(), parcels, Vec::new())?;
        let job = self.planner.job(format!("the compaction of {table}"), plan);
        self.receipts(job.map_err(from_lake)?).await
    }
}

async fn storing(
    planner: &Planner,
    plan: &LogicalPlan,
    table: &Draft,
) -> anyhow::Result<(Job, Delegation)> {
    let mut rows = vec![planner.physical(plan).await?];
    if table.rows() > 0 {
        // Equal rows must meet in one task, so that those which come again keep their ids.
        let (parts, columns) = (table.parts(), [table.all_columns(), vec![ROW_ID]].concat());
        let count = parts.len().clamp(1, planner.partitions());
        let parcels = table.pack_parts(parts, &columns, count)?;
        rows.push(Errand::with_parcels(
            Task::Read,
            table.projected(&columns),
            parcels,
            Vec::new(),
        )?);
        let spread = rows.into_iter().map(|rows| by_value(rows, table, planner.partitions()));
        rows = spread.collect::<Result<_>>()?;
    }
    let delegation = table.delegate(rows[0].output_partitioning().partition_count())?;
    let plan =
        Errand::with_parcels(Task::Store, PARCELS.clone(), delegation.parcels.clone(), rows)?;
    Ok((planner.job(format!("the build of {}", table.name()), plan)?, delegation))
}

/// Partitions rows by their flat columns, as the table would store them.
fn by_value(rows: Plan, table: &Table, partitions: usize) -> Result<Plan> {
    let (given, mut keys) = (rows.schema(), vec![lit(0)]);
    for (at, stored) in table.schema().fields().iter().enumerate() {
        if !stored.data_type().is_nested() {
            let column = Arc::new(Column::new(given.field(at).name(), at));
            keys.push(Arc::new(CastExpr::new(column, stored.data_type().clone(), None)));
        }
    }
    Ok(Arc::new(RepartitionExec::try_new(rows, Partitioning::Hash(keys, partitions))?))
}

impl Rewriter for Cluster {
    fn takes(&self, rows: u64) -> bool {
        Remote::takes(self, rows)
    }

    fn rewrite(&self, table: &Table, parcels: Vec<Vec<u8>>) -> anyhow::Result<Vec<Bytes>> {
        let stopping = async {
            while !self.planner.lake.is_interrupted() {
                tokio::time::sleep(STOP_CHECK).await;
            }
        };
        let outcome = RUNTIME.block_on(async {
            tokio::select! {
                outcome = self.compact(table.name(), parcels) => Some(outcome),
                () = stopping => None,
            }
        });
        match outcome {
            None => bail!("the process is stopping"),
            Some(Err(DataFusionError::External(error))) if error.is::<Unavailable>() => {
                bail!(Unavailable(error.to_string()))
            }
            Some(outcome) => Ok(outcome?),
        }
    }
}
