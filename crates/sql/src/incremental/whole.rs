//! Full builds on a cluster, which runs a plain query for each table of a model.
//!
//! The tables come out as the rules would have filled them, so changes go on from there. A table
//! without such a query, or with a small input, is filled by its rule.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::LogicalPlan;
use lakefeed_lake::Draft;

use crate::plan_cache::with_sources;
use crate::scan::LakeTable;
use crate::{Catalog, Session};

/// In the queries, a hidden table is named by this and its number.
pub(super) const STATE_PREFIX: &str = "_state.";

/// Their scans have only their schemas, so that they keep no snapshot alive.
#[derive(Default)]
pub(super) struct Wholes {
    pub state: BTreeMap<usize, LogicalPlan>,
    pub result: Option<LogicalPlan>,
}

impl Wholes {
    /// Fills the empty tables of one step, or gives false and leaves them empty.
    pub(super) fn fill_state(
        &self,
        session: &Session,
        inputs: &Catalog,
        state: &mut [Draft],
        tables: Range<usize>,
    ) -> Result<bool> {
        let mut filled = state[tables.clone()].to_vec();
        for (number, table) in tables.clone().zip(&mut filled) {
            if !fill(self.state.get(&number), session, inputs, state, table)? {
                return Ok(false);
            }
        }
        state[tables].swap_with_slice(&mut filled);
        Ok(true)
    }

    pub(super) fn fill_result(
        &self,
        session: &Session,
        inputs: &Catalog,
        state: &[Draft],
        table: &mut Draft,
    ) -> Result<bool> {
        fill(self.result.as_ref(), session, inputs, state, table)
    }
}

fn fill(
    plan: Option<&LogicalPlan>,
    session: &Session,
    inputs: &Catalog,
    state: &[Draft],
    target: &mut Draft,
) -> Result<bool> {
    let rows = Cell::new(0);
    let bound = plan.and_then(|plan| {
        with_sources(plan.clone(), |name, _| {
            let table = match name.strip_prefix(STATE_PREFIX) {
                Some(number) => state.get(number.parse::<usize>().ok()?)?.table(),
                None => inputs.table(name)?,
            };
            rows.update(|rows| rows + table.rows());
            Some(provider_as_source(Arc::new(LakeTable::new(table.clone(), session.zone()))))
        })
    });
    bound.map_or(Ok(false), |plan| session.store_remotely(&plan, rows.get(), target))
}
