//! Steps that recompute partitions, and top-N.

use anyhow::{Result, bail};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Expr, FetchType, Filter, Limit, LogicalPlan, Operator, SkipType, SortExpr,
};
use datafusion::physical_expr::expressions::{binary, lit};

use super::{
    Lowering, Stored, all_columns, filter, list, numbered, place_keys, project, projector, types_of,
};
use crate::incremental::Rule;
use crate::incremental::fragment::Fragment;
use crate::incremental::node::Node;
use crate::incremental::recompute::Recompute;
use crate::incremental::top::{Ranking, Top};
use crate::incremental::window::Stage;
use crate::ties::{columns, window_call};

/// The highest whole number that a predicate lets a column have.
fn upper_bound(predicate: &Expr, column: &Expr) -> Option<usize> {
    split_conjunction(predicate).into_iter().find_map(|part| {
        let Expr::BinaryExpr(test) = part else { return None };
        let Expr::Literal(ScalarValue::UInt64(Some(value)), _) = *test.right else { return None };
        match test.op {
            _ if test.left.as_ref() != column => None,
            Operator::Eq | Operator::LtEq => value.try_into().ok(),
            Operator::Lt => value.saturating_sub(1).try_into().ok(),
            _ => None,
        }
    })
}

/// Which rows of each partition are wanted.
pub(super) struct Best<'a> {
    pub keys: &'a [Expr],
    pub order: &'a [SortExpr],
    pub ranking: Ranking,
    pub last_rank: usize,
    with_rank: bool,
}

impl Lowering<'_> {
    /// A step that runs the operators from `top` down to `input` on each touched partition.
    /// `keys` are the partition's expressions over the input, and over the result.
    pub(super) fn recompute(
        &mut self,
        top: &LogicalPlan,
        input: &LogicalPlan,
        [input_keys, result_keys]: [&[Expr]; 2],
        stages: Option<Vec<Stage>>,
        label: String,
    ) -> Result<Stored> {
        let fragment = Fragment::new(self.session, self.state, top, input)?;
        let node = self.lower(input)?;
        let key = node.key.clone();
        let (below, keys) = (input, input_keys);
        let (node, input_keys) = self.with_keys(node, keys, below.schema())?;
        let input = self.seekable(node, &input_keys, (below, keys))?;
        let result = numbered(types_of(top.schema().as_arrow()));
        let (stored, stored_keys) = place_keys(&result, self.keys(result_keys, top.schema())?);
        let to_stored = projector(stored, &result)?;
        let types = types_of(&to_stored.schema);
        let rule = Recompute { input, input_keys, fragment, stages, to_stored, stored_keys };
        let stored = self.add_step(Rule::Recompute(rule), vec![types], label)?;
        self.describe_recomputed(top, below, result_keys);
        Stored { key, ..stored }.first(result.fields().len())
    }

    /// The input's columns for its best rows, then their ranks if those are asked for.
    fn top(&mut self, plan: &LogicalPlan, best: Best) -> Result<Node> {
        let Best { ranking, last_rank, with_rank, .. } = best;
        let node = self.lower(plan)?;
        let (width, mut key) = (node.schema.fields().len(), node.key.clone());
        let mut sought = self.keys(best.keys, plan.schema())?;
        for sort in best.order {
            sought.push(self.physical(&sort.expr, plan.schema())?);
        }
        // A partition is seldom read again, so a computed key does not earn a copy of all rows.
        let (columns, mut keys) = place_keys(&node.schema, sought);
        let input = project(node, columns)?;
        let options = best.order.iter().map(|sort| SortOptions::new(!sort.asc, sort.nulls_first));
        let order = keys.split_off(best.keys.len()).into_iter().zip(options).collect();
        if ranking == Ranking::RowNumber && last_rank == 1 && keys.iter().all(|key| *key < width) {
            key = Some(keys.clone());
        }

        // A rank that is always 1 needs no storing.
        let stores_rank = with_rank && last_rank > 1;
        let mut types = types_of(&input.schema);
        let visible: Vec<_> = (0..width).chain(stores_rank.then_some(types.len())).collect();
        types.extend(stores_rank.then_some(DataType::UInt64));
        let label = format!(
            "top {last_rank} of {}: new rows compete with the kept ones; reads again when one leaves",
            list(best.keys)
        );
        let rule = Rule::Top(Top { input, keys, order, ranking, last_rank, stores_rank });
        let stored = Stored { key, ..self.add_step(rule, vec![types], label)? }.only(&visible)?;
        self.describe_rows(plan, |rows| super::whole::best_of(rows, &best, stores_rank));
        let node = self.read(&stored);
        let mut columns = all_columns(&node.schema);
        columns.extend((with_rank && !stores_rank).then(|| lit(1u64)));
        project(node, columns)
    }

    /// The input of a filter that keeps only the first ranks of a window, less the other rows.
    pub(super) fn best_ranked(&mut self, filter: &Filter) -> Result<Option<Node>> {
        let (projection, plan) = match filter.input.as_ref() {
            LogicalPlan::Projection(projection) => (Some(projection), &projection.input),
            _ => (None, &filter.input),
        };
        let Some((input, best)) = ranks_asked_for(plan, &filter.predicate) else { return Ok(None) };
        let rank = columns(plan).pop().unwrap_or_default();
        Ok(match projection {
            None => Some(self.top(input, best)?),
            Some(projection) if projection.expr.contains(&rank) => Some(project(
                self.top(input, best)?,
                self.physicals(&projection.expr, plan.schema())?,
            )?),
            Some(_) => None,
        })
    }

    pub(super) fn limit(&mut self, limit: &Limit) -> Result<Node> {
        let (LogicalPlan::Sort(sort), SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.input.as_ref(), limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            bail!("its LIMIT is not a constant, or has no column to choose rows by");
        };
        let last_rank = fetch.map_or(usize::MAX, |fetch| fetch.saturating_add(skip));
        let (ranking, with_rank) = (Ranking::RowNumber, skip > 0);
        let best = Best { keys: &[], order: &sort.expr, ranking, last_rank, with_rank };
        let node = self.top(&sort.input, best)?;
        let mut columns = all_columns(&node.schema);
        let Some(rank) = columns.pop_if(|_| with_rank) else { return Ok(node) };
        let past_offset = binary(rank, Operator::Gt, lit(skip as u64), &node.schema)?;
        project(filter(node, past_offset, format!("skip {skip}")), columns)
    }
}

/// A window's input and what is wanted of it, if its one call ranks and the predicate bounds that.
fn ranks_asked_for<'a>(
    plan: &'a LogicalPlan,
    predicate: &Expr,
) -> Option<(&'a LogicalPlan, Best<'a>)> {
    let LogicalPlan::Window(window) = plan else { return None };
    let [call] = &window.window_expr[..] else { return None };
    let call = window_call(call)?;
    let ranking = match call.fun.name() {
        "row_number" => Ranking::RowNumber,
        "rank" => Ranking::Rank,
        "dense_rank" => Ranking::DenseRank,
        _ => return None,
    };
    let last_rank = upper_bound(predicate, columns(plan).last()?)?;
    let (keys, order) = (&call.params.partition_by, &call.params.order_by);
    Some((&window.input, Best { keys, order, ranking, last_rank, with_rank: true }))
}
