//! The operators that keep no state. Each can list its changes, and read its rows before or after
//! them, either all or only those with given keys.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::SchemaRef;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::PhysicalExpr;

use super::fragment::Fragment;
use super::join::Join;
use super::keys::{Groups, KeySet, NO_GROUP, mask, select};
use super::source::{Source, Tick};
use super::{CHUNK_ROWS, slices};
use crate::error::evaluation;
use crate::types::{assemble, conform};

/// When a row exists: before the changes, after them, or both.
///
/// A joined row lives as long as both of its parts, so no expression ever sees a pair that never
/// existed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Life(u8);

impl Life {
    pub(super) const NEVER: Self = Self(0);
    pub(super) const REMOVED: Self = Self(1);
    pub(super) const ADDED: Self = Self(2);
    pub(super) const KEPT: Self = Self(3);

    pub(super) fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(super) fn except(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// Which rows to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Want {
    /// The rows before the changes, all marked as removed.
    Before,
    /// The rows after the changes, all marked as added.
    After,
    /// The rows that are there before and after.
    Kept,
    /// The rows of either time, each with its true life.
    Either,
}

impl Want {
    /// What a row with this life can meet.
    pub(super) fn during(life: Life) -> Self {
        match life {
            Life::REMOVED => Self::Before,
            Life::ADDED => Self::After,
            _ => Self::Either,
        }
    }
}

/// Takes batches whose rows share one life. It is called from several threads at once.
pub(super) type Sink<'a> = &'a (dyn Fn(RecordBatch, Life) -> Result<()> + Sync);

/// Asks for the rows in which some columns hold one of these keys.
pub(super) struct Seek {
    pub columns: Vec<usize>,
    /// One array for each column. A type may be wider than its column's.
    pub keys: Vec<ArrayRef>,
}

impl Seek {
    /// The part of the request that can be put to an input, given where each column comes from.
    pub(super) fn narrow(&self, origin: impl Fn(usize) -> Option<usize>) -> Result<Option<Self>> {
        let known = |(column, key): (&usize, &ArrayRef)| Some((origin(*column)?, key.clone()));
        let (columns, mut keys): (Vec<_>, Vec<_>) =
            self.columns.iter().zip(&self.keys).filter_map(known).unzip();
        if columns.is_empty() {
            return Ok(None);
        }
        if columns.len() < self.columns.len() {
            keys = Groups::new(keys, self.keys[0].len())?.keys()?;
        }
        Ok(Some(Self { columns, keys }))
    }
}

/// Computes one column from each expression.
pub(super) struct Projector {
    pub expressions: Vec<Arc<dyn PhysicalExpr>>,
    pub schema: SchemaRef,
}

impl Projector {
    pub(super) fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.expressions.iter().map(|expression| evaluate(expression, batch));
        Ok(assemble(&self.schema, &columns.collect::<Result<Vec<_>>>()?, batch.num_rows())?)
    }
}

pub(super) fn evaluate(
    expression: &Arc<dyn PhysicalExpr>,
    batch: &RecordBatch,
) -> Result<ArrayRef> {
    let value = expression.evaluate(batch);
    value.and_then(|value| value.into_array(batch.num_rows())).map_err(evaluation)
}

pub(super) fn test(
    predicate: &Arc<dyn PhysicalExpr>,
    batch: &RecordBatch,
) -> Result<arrow::array::BooleanArray> {
    let passed = cast(&evaluate(predicate, batch)?, &arrow::datatypes::DataType::Boolean)?;
    Ok(as_boolean_array(&passed)?.clone())
}

/// What is done to each row by itself.
pub(super) enum Step {
    Filter(Arc<dyn PhysicalExpr>),
    Project(Projector),
    Unnest(Fragment),
}

pub(super) enum Operator {
    Source(Source),
    Map {
        input: Box<Node>,
        step: Step,
        /// For each column, the input column that it repeats or widens.
        origins: Vec<Option<usize>>,
    },
    Union(Vec<Node>),
    Join(Box<Join>),
}

pub(super) struct Node {
    pub operator: Operator,
    pub schema: SchemaRef,
    /// Columns that no two rows share.
    pub key: Option<Vec<usize>>,
    /// Its line in `explain`, or empty.
    pub label: String,
}

impl Node {
    /// Sends the rows that were added or removed.
    pub(super) fn changes(&self, tick: &Tick, sink: Sink) -> Result<()> {
        match &self.operator {
            Operator::Source(source) => source.changes(tick, sink),
            Operator::Map { input, step, .. } => {
                input.changes(tick, &|rows, life| self.map(step, tick, &rows, life, sink))
            }
            Operator::Union(inputs) => inputs.iter().try_for_each(|input| {
                input.changes(tick, &|rows, life| sink(conform(&self.schema, &rows)?, life))
            }),
            Operator::Join(join) => join.changes(tick, sink),
        }
    }

    /// Sends every row that `seek` asks for, and possibly others, each once.
    pub(super) fn read(
        &self,
        tick: &Tick,
        seek: Option<&Seek>,
        want: Want,
        sink: Sink,
    ) -> Result<()> {
        match &self.operator {
            Operator::Source(source) => source.read(tick, seek, want, sink),
            Operator::Map { input, step, origins } => {
                let origin =
                    |column: usize| origins[column].filter(|from| input.is_seekable(*from));
                let seek = seek.map(|seek| seek.narrow(origin)).transpose()?.flatten();
                input.read(tick, seek.as_ref(), want, &|rows, life| {
                    self.map(step, tick, &rows, life, sink)
                })
            }
            Operator::Union(inputs) => inputs.iter().try_for_each(|input| {
                input
                    .read(tick, seek, want, &|rows, life| sink(conform(&self.schema, &rows)?, life))
            }),
            Operator::Join(join) => join.read(tick, seek, want, sink),
        }
    }

    /// Sends exactly the rows with one of these distinct keys. Without columns, that is all rows.
    pub(super) fn read_keys(&self, tick: &Tick, seek: &Seek, want: Want, sink: Sink) -> Result<()> {
        let Some(first) = seek.keys.first() else { return self.read(tick, None, want, sink) };
        let wanted = Groups::new(seek.keys.clone(), first.len())?;
        self.read(tick, Some(seek), want, &|rows, life| {
            let found = wanted.find(&select(rows.columns(), &seek.columns), rows.num_rows())?;
            let asked_for = mask(found.len(), |row| found[row] != NO_GROUP);
            send(filter_record_batch(&rows, &asked_for)?, life, sink)
        })
    }

    /// The distinct values that some columns have in the changes, a bounded number at a time.
    pub(super) fn changed_keys(
        &self,
        tick: &Tick,
        columns: &[usize],
    ) -> Result<Vec<Vec<ArrayRef>>> {
        let seen = parking_lot::Mutex::new(KeySet::new(self.schema.project(columns)?)?);
        self.changes(tick, &|rows, _| {
            seen.lock().insert(&select(rows.columns(), columns), rows.num_rows()).map(drop)
        })?;
        key_slices(seen.into_inner())
    }

    fn map(
        &self,
        step: &Step,
        tick: &Tick,
        rows: &RecordBatch,
        life: Life,
        sink: Sink,
    ) -> Result<()> {
        match step {
            Step::Filter(predicate) => {
                send(filter_record_batch(rows, &test(predicate, rows)?)?, life, sink)
            }
            Step::Project(projector) => sink(projector.apply(rows)?, life),
            Step::Unnest(fragment) => fragment.run_on(tick.session, rows, &mut |unnested| {
                send(conform(&self.schema, &unnested)?, life, sink)
            }),
        }
    }

    pub(super) fn inputs(&self) -> Vec<&Node> {
        match &self.operator {
            Operator::Source(_) => Vec::new(),
            Operator::Map { input, .. } => vec![input],
            Operator::Union(inputs) => inputs.iter().collect(),
            Operator::Join(join) => join.sides.iter().map(|side| &side.node).collect(),
        }
    }

    pub(super) fn sources(&self) -> Vec<&Source> {
        match &self.operator {
            Operator::Source(source) => vec![source],
            _ => self.inputs().into_iter().flat_map(Node::sources).collect(),
        }
    }

    /// How many stored rows lie under this node, which is what reading all of it costs.
    pub(super) fn stored_rows(&self, tick: &Tick) -> u64 {
        self.sources().iter().map(|source| source.rows(tick)).sum()
    }

    /// How many of them changed.
    pub(super) fn changed_rows(&self, tick: &Tick) -> u64 {
        self.sources().iter().map(|source| source.changed_rows(tick)).sum()
    }

    /// The table whose index finds rows by this column.
    pub(super) fn source_of(&self, column: usize) -> Option<&Source> {
        match &self.operator {
            Operator::Source(source) => Some(source),
            Operator::Map { input, origins, .. } => input.source_of(origins[column]?),
            Operator::Union(inputs) => {
                inputs.iter().map(|input| input.source_of(column)).reduce(Option::and)?
            }
            Operator::Join(join) => {
                let (side, column) = join.origin(column)?;
                join.sides[side].node.source_of(column)
            }
        }
    }

    /// Whether one column is another, or a wider copy of it.
    pub(super) fn repeats(&self, column: usize, other: usize) -> bool {
        column == other
            || matches!(&self.operator, Operator::Map { origins, .. }
                if origins[column].is_some() && origins[column] == origins[other])
    }

    pub(super) fn is_seekable(&self, column: usize) -> bool {
        self.source_of(column).is_some()
    }

    pub(super) fn explain(&self, depth: usize, lines: &mut Vec<String>) {
        if !self.label.is_empty() {
            lines.push(format!("{}{}", "  ".repeat(depth), self.label));
        }
        let depth = depth + usize::from(!self.label.is_empty());
        self.inputs().iter().for_each(|input| input.explain(depth, lines));
    }
}

/// No sink is ever handed an empty batch.
pub(super) fn send(rows: RecordBatch, life: Life, sink: Sink) -> Result<()> {
    if rows.num_rows() == 0 { Ok(()) } else { sink(rows, life) }
}

/// The keys of a set, a bounded number at a time.
pub(super) fn key_slices(set: KeySet) -> Result<Vec<Vec<ArrayRef>>> {
    let count = set.count();
    let keys = if count == 0 { Vec::new() } else { set.into_keys()? };
    let part = |(start, rows)| keys.iter().map(|key| key.slice(start, rows)).collect();
    Ok(slices(count, CHUNK_ROWS).map(part).collect())
}
