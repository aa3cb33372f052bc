//! Optimized plans of recent queries, since a dashboard sends the same few again and again.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalTableSource, TableSource, Volatility};
use parking_lot::Mutex;

use crate::catalog::{Definition, Provider};
use crate::model::catalog_name;

const MOST_PLANS: usize = 512;
const LONGEST_SQL_BYTES: usize = 16 << 10;

/// A statement and its parameters, which are folded into the plan.
pub(crate) type Request = (String, Vec<ScalarValue>);

struct Entry {
    /// Its scans have only their schemas, so that it keeps no snapshot alive.
    plan: LogicalPlan,
    /// What each name meant when it was planned.
    names: Vec<(String, Definition)>,
}

#[derive(Default)]
pub(crate) struct PlanCache(Mutex<HashMap<Request, Arc<Entry>>>);

pub(crate) fn with_sources(
    plan: LogicalPlan,
    source: impl Fn(&str, &dyn TableSource) -> Option<Arc<dyn TableSource>>,
) -> Option<LogicalPlan> {
    let mut complete = true;
    let replaced = plan.transform_up_with_subqueries(|mut plan| {
        if let LogicalPlan::TableScan(scan) = &mut plan {
            match catalog_name(&scan.table_name)
                .and_then(|name| source(&name, scan.source.as_ref()))
            {
                Some(source) => scan.source = source,
                None => complete = false,
            }
        }
        Ok(Transformed::yes(plan))
    });
    replaced.ok().filter(|_| complete).map(|replaced| replaced.data)
}

/// Whether optimizing a plan, which folds `now()` to a constant, gives the same each time.
pub(crate) fn is_timeless(plan: &LogicalPlan) -> Result<bool> {
    let is_stable = |expr: &Expr| {
        Ok(
            matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility == Volatility::Stable),
        )
    };
    let walked = plan.apply_with_subqueries(|plan| {
        plan.apply_expressions(|expr| {
            Ok(if expr.exists(is_stable)? {
                TreeNodeRecursion::Stop
            } else {
                TreeNodeRecursion::Continue
            })
        })
    })?;
    Ok(walked != TreeNodeRecursion::Stop
        && !matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)))
}

impl PlanCache {
    /// The plan over this provider's tables, if every name in it still means the same.
    pub(crate) fn get(&self, request: &Request, provider: &Provider) -> Option<LogicalPlan> {
        let entry = self.0.lock().get(request).cloned()?;
        let holds = |(name, was): &(String, Definition)| {
            provider.catalog.definition(name).as_ref() == Some(was)
        };
        let plan = entry.names.iter().all(holds).then(|| entry.plan.clone())?;
        with_sources(plan, |name, _| provider.scannable(name).map(provider_as_source))
    }

    /// Remembers a plan that `provider` made, unless it reads more than the catalog's tables.
    pub(crate) fn put(&self, request: Request, provider: &Provider, plan: &LogicalPlan) {
        let defined = |name: &String| Some((name.clone(), provider.catalog.definition(name)?));
        let names: Option<Vec<_>> = provider.resolved.lock().iter().map(defined).collect();
        let plan = with_sources(plan.clone(), |name, source| {
            provider.catalog.definition(name)?;
            Some(Arc::new(LogicalTableSource::new(source.schema())))
        });
        let bytes = request.0.len() + ScalarValue::size_of_vec(&request.1);
        let Some((plan, names)) = plan.zip(names).filter(|_| bytes <= LONGEST_SQL_BYTES) else {
            return;
        };
        let mut entries = self.0.lock();
        if entries.len() >= MOST_PLANS {
            entries.clear();
        }
        entries.insert(request, Arc::new(Entry { plan, names }));
    }
}
