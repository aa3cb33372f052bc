//! The way by which large work leaves this process.

use std::sync::Arc;

use arrow::datatypes::TimeUnit;
use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use datafusion::physical_plan::ExecutionPlan;
use lakefeed_lake::Draft;

use crate::Session;
use crate::error::evaluation;
use crate::functions::{checked, sum, zone};

/// Other processes that can read and write the lake. Both plans that it is given are optimized.
#[async_trait]
pub trait Remote: Send + Sync {
    /// Whether work that reads so many rows is worth sending.
    fn takes(&self, rows: u64) -> bool;

    /// A plan to run in this process, whose large parts fetch their rows from there.
    async fn plan(
        &self,
        state: &SessionState,
        plan: &LogicalPlan,
    ) -> Result<Arc<dyn ExecutionPlan>>;

    /// Makes the table hold the plan's rows, keeping those that it has already. Gives false and
    /// changes nothing if the plan is small, or cannot run there as a whole.
    async fn store(&self, plan: &LogicalPlan, table: &mut Draft) -> Result<bool>;
}

/// Why work for a [`Remote`] cannot be done for now, through no fault of its own.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

impl Session {
    /// A state that finds by name each function of a plan, also those that SQL cannot name.
    pub fn portable_state(&self) -> anyhow::Result<SessionState> {
        let mut state = self.state().clone();
        for function in checked::all().chain([zone::in_zone(TimeUnit::Microsecond, self.zone())]) {
            state.register_udf(function.into())?;
        }
        state.register_udaf(sum::sum_state().into())?;
        Ok(state)
    }

    /// [`Remote::store`] for a plan whose tables have `rows` in all.
    pub(crate) fn store_remotely(
        &self,
        plan: &LogicalPlan,
        rows: u64,
        table: &mut Draft,
    ) -> anyhow::Result<bool> {
        match self.remote().filter(|remote| remote.takes(rows)) {
            Some(remote) => self.block_on(remote.store(plan, table)).map_err(evaluation),
            None => Ok(false),
        }
    }
}

/// Expressions over `rows`, under the names of the columns of `original`.
pub fn in_place_of(
    original: &LogicalPlan,
    rows: LogicalPlan,
    columns: impl IntoIterator<Item = Expr>,
) -> Result<LogicalPlan> {
    let named = columns.into_iter().zip(original.schema().iter());
    let named = named.map(|(column, (qualifier, field))| {
        column.alias_qualified(qualifier.cloned(), field.name())
    });
    Ok(LogicalPlan::Projection(Projection::try_new(named.collect(), rows.into())?))
}
