//! Joins that may run in any order. Of those that can run next, the one with the fewest rows does.

use std::collections::HashSet;

use datafusion::common::{DFSchema, JoinConstraint, JoinType, NullEquality, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan};
use itertools::Itertools;

use super::estimate::{Estimated, PASSING, key_space};
use super::narrow::narrowed;
use super::{arrange, join_sides, joined_rows, keep_columns};

/// A bit for each input of the graph.
type Inputs = u64;

/// Inner joins, and the semi and anti joins that filter their rows.
#[derive(Default)]
pub(super) struct Graph<'a> {
    inputs: Vec<&'a LogicalPlan>,
    keys: Vec<&'a (Expr, Expr)>,
    tests: Vec<&'a Expr>,
    sieves: Vec<&'a Join>,
}

/// The equalities between two inputs, or between two sets of them.
struct Edge<'a> {
    ends: [Inputs; 2],
    keys: Vec<(&'a Expr, &'a Expr)>,
    key_space: f64,
}

/// A semi or anti join.
struct Sieve<'a> {
    join: &'a Join,
    needs: Inputs,
    other: Estimated,
    key_space: f64,
}

/// What is joined so far, and the conditions that are left.
struct Progress<'a> {
    pieces: Vec<(Inputs, Estimated)>,
    edges: Vec<Edge<'a>>,
    tests: Vec<(Inputs, &'a Expr)>,
    sieves: Vec<Sieve<'a>>,
}

enum Move {
    Join(usize, usize),
    Sift { piece: usize, sieve: usize },
}

fn within(inner: Inputs, outer: Inputs) -> bool {
    inner & !outer == 0
}

fn conditions(join: &Join) -> impl Iterator<Item = &Expr> {
    join.on.iter().flat_map(|(left, right)| [left, right]).chain(&join.filter)
}

impl<'a> Graph<'a> {
    /// `None` if the top join has no choice, or if names would clash in another order.
    pub(super) fn of(plan: &'a LogicalPlan) -> Option<Self> {
        let mut graph = Self::default();
        if !graph.absorb(plan) || graph.inputs.len() > Inputs::BITS as usize {
            return None;
        }
        let mut schemas = graph.inputs.iter().map(|input| input.schema());
        let all = schemas.try_fold(DFSchema::empty(), |all, schema| all.join(schema)).ok()?;
        graph.sieves.iter().all(|sieve| all.join(sieve.right.schema()).is_ok()).then_some(graph)
    }

    /// Takes in a plan's top joins, if they can be moved.
    fn absorb(&mut self, plan: &'a LogicalPlan) -> bool {
        let inputs = match plan {
            LogicalPlan::Projection(projection) => {
                let only_picks = projection.expr.iter().all(|expr| matches!(expr, Expr::Column(_)));
                return only_picks && self.absorb(&projection.input);
            }
            LogicalPlan::Join(join) => match (join.join_type, join.null_equality) {
                (JoinType::Inner, NullEquality::NullEqualsNothing) => {
                    self.keys.extend(&join.on);
                    self.tests.extend(join.filter.iter().flat_map(split_conjunction));
                    vec![&join.left, &join.right]
                }
                (JoinType::LeftSemi | JoinType::LeftAnti, _) => {
                    self.sieves.push(join);
                    vec![&join.left]
                }
                _ => return false,
            },
            _ => return false,
        };
        for input in inputs {
            if !self.absorb(input) {
                self.inputs.push(input);
            }
        }
        true
    }

    fn read_by(&self, expr: &Expr) -> Inputs {
        let owners = expr.column_refs().into_iter().filter_map(|column| {
            self.inputs.iter().position(|input| input.schema().has_column(column))
        });
        owners.fold(0, |all, input| all | 1 << input)
    }

    fn only_input(&self, expr: &Expr) -> Option<usize> {
        let read = self.read_by(expr);
        read.is_power_of_two().then_some(read.trailing_zeros() as usize)
    }

    fn start(&self, state: &SessionState) -> Result<Progress<'a>> {
        let mut inputs: Vec<_> = self.inputs.iter().map(|it| arrange(state, it)).try_collect()?;
        for (own, other) in
            self.keys.iter().flat_map(|(left, right)| [(left, right), (right, left)])
        {
            if let (Some(groups), Some(few)) = (self.only_input(own), self.only_input(other))
                && let Some(plan) = narrowed((&inputs[groups], own), (&inputs[few], other))
            {
                inputs[groups].plan = plan;
            }
        }
        let first_of = |set: Inputs| &inputs[set.trailing_zeros() as usize % inputs.len()];
        let keys =
            self.keys.iter().map(|(left, right)| match [self.read_by(left), self.read_by(right)] {
                [own, other] if own <= other => ([own, other], (left, right)),
                [own, other] => ([other, own], (right, left)),
            });
        let by_ends = keys.into_group_map().into_iter().sorted_by_key(|(ends, _)| *ends);
        let edges = by_ends.map(|(ends, keys)| Edge {
            key_space: key_space(ends.map(first_of), keys.iter().copied()),
            ends,
            keys,
        });
        let sieve = |&join: &&'a Join| -> Result<Sieve<'a>> {
            let needs = conditions(join).fold(0, |all, expr| all | self.read_by(expr));
            let mut other = arrange(state, &join.right)?;
            let ignores_nulls =
                join.null_equality == NullEquality::NullEqualsNothing && !join.null_aware;
            for (key, group_key) in join.on.iter().filter(|_| ignores_nulls) {
                let narrow = |few: usize| narrowed((&other, group_key), (&inputs[few], key));
                other.plan = self.only_input(key).and_then(narrow).unwrap_or(other.plan);
            }
            let keys = join.on.iter().map(|(left, right)| (left, right));
            Ok(Sieve { key_space: key_space([first_of(needs), &other], keys), join, needs, other })
        };
        Ok(Progress {
            edges: edges.collect(),
            tests: self.tests.iter().map(|test| (self.read_by(test), *test)).collect(),
            sieves: self.sieves.iter().map(sieve).try_collect()?,
            pieces: inputs.into_iter().enumerate().map(|(at, input)| (1 << at, input)).collect(),
        })
    }

    /// The result has at least the columns of `wanted`, in no set order.
    pub(super) fn join(&self, state: &SessionState, wanted: &DFSchema) -> Result<Estimated> {
        let (mut progress, wanted) = (self.start(state)?, wanted.columns());
        while let Some((next, rows)) = progress.best_move() {
            let (inputs, joined) = progress.make(next, rows)?;
            let keys = progress.edges.iter().flat_map(|edge| &edge.keys).flat_map(|&(l, r)| [l, r]);
            let tests = progress.tests.iter().map(|(_, test)| *test);
            let sieves = progress.sieves.iter().flat_map(|sieve| conditions(sieve.join));
            let read = keys.chain(tests).chain(sieves).flat_map(Expr::column_refs);
            let needed: HashSet<_> = read.chain(&wanted).collect();
            let narrowed = keep_columns(joined, &needed)?;
            progress.pieces.push((inputs, narrowed));
        }
        Ok(progress.pieces.remove(0).1)
    }
}

impl Progress<'_> {
    /// With the rows that it gives. Pieces without a key in common are joined last.
    fn best_move(&self) -> Option<(Move, f64)> {
        let pieces = || self.pieces.iter().enumerate();
        let joins = pieces().tuple_combinations().map(|((a, (own, left)), (b, (other, right)))| {
            let edges = self.edges.iter().filter(|it| within(it.ends[0] | it.ends[1], own | other));
            let space = edges.map(|edge| edge.key_space).product1::<f64>();
            let tests = self.tests.iter().filter(|(read, _)| within(*read, own | other)).count();
            let rows = left.rows * right.rows * PASSING.powi(tests as i32) / space.unwrap_or(1.0);
            (space.is_none() && left.rows.min(right.rows) > 1.0, rows, Move::Join(a, b))
        });
        let sifts = pieces().cartesian_product(self.sieves.iter().enumerate());
        let sifts = sifts.filter(|((_, (inputs, _)), (_, sieve))| within(sieve.needs, *inputs));
        let sifts = sifts.map(|((piece, (_, own)), (at, sieve))| {
            let rows = joined_rows(sieve.join, [own.rows, sieve.other.rows], sieve.key_space);
            (false, rows, Move::Sift { piece, sieve: at })
        });
        let best = sifts.chain(joins).min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        best.map(|(_, rows, next)| (next, rows))
    }

    /// Takes out the pieces and conditions that a move uses, and gives the joined piece.
    fn make(&mut self, next: Move, rows: f64) -> Result<(Inputs, Estimated)> {
        let ((other, right), (own, left)) = match next {
            Move::Join(first, second) => (self.pieces.remove(second), self.pieces.remove(first)),
            Move::Sift { piece, sieve } => {
                let ((inputs, own), sieve) = (self.pieces.remove(piece), self.sieves.remove(sieve));
                return Ok((inputs, join_sides(sieve.join, [own, sieve.other], rows)?));
            }
        };
        let both = own | other;
        let tests = self.tests.extract_if(.., |(read, _)| within(*read, both));
        let (mut on, mut tests) = (Vec::new(), tests.map(|(_, test)| test.clone()).collect_vec());
        for edge in self.edges.extract_if(.., |edge| within(edge.ends[0] | edge.ends[1], both)) {
            let [first, second] = edge.ends;
            for (a, b) in edge.keys.into_iter().map(|(a, b)| (a.clone(), b.clone())) {
                if within(first, own) && within(second, other) {
                    on.push((a, b));
                } else if within(first, other) && within(second, own) {
                    on.push((b, a));
                } else {
                    tests.push(a.eq(b));
                }
            }
        }
        let join = Join::try_new(
            left.plan.clone(),
            right.plan.clone(),
            on,
            conjunction(tests),
            JoinType::Inner,
            JoinConstraint::On,
            NullEquality::NullEqualsNothing,
            false,
        )?;
        Ok((both, join_sides(&join, [left, right], rows)?))
    }
}
