//! Leaving out the parts of a table that a filter rules out: by the key index where there is one,
//! and else by the bounds of files, row groups and pages, and by bloom filters.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, BooleanArray, UInt64Array, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee, collect_columns};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use lakefeed_lake::{ColumnStatistics, Part, Table};

use crate::types::convert;

pub(crate) struct Pruner<'a> {
    table: &'a Table,
    schema: &'a SchemaRef,
    filter: Arc<dyn PhysicalExpr>,
}

impl<'a> Pruner<'a> {
    pub(crate) fn new(
        state: &dyn Session,
        table: &'a Table,
        schema: &'a SchemaRef,
        filter: Expr,
    ) -> Result<Self> {
        let names = DFSchema::try_from(schema.clone())?;
        Ok(Self {
            table,
            schema,
            filter: state.create_physical_expr(unnormalize_col(filter), &names)?,
        })
    }

    /// The parts that may hold rows which pass the filter.
    pub(crate) fn narrow(&self, parts: Vec<Part>) -> Result<Vec<Part>> {
        let keys = self.keys();
        for (column, values) in &keys {
            if let Some(parts) = self.table.parts_by_key(*column, values)? {
                return Ok(parts);
            }
        }
        if self.table.files().is_empty() {
            return Ok(parts);
        }
        let mut parts = self.within_bounds(parts);
        parts.retain(|part| keys.iter().all(|(column, values)| part.may_hold(*column, values)));

        let filtered = collect_columns(&self.filter);
        let sorted = self.table.layout().sort_by.iter();
        for column in sorted.filter_map(|name| filtered.iter().find(|column| column.name() == name))
        {
            let pages = |part: Part| {
                let pages = part.pages(column.index());
                let (count, kept) = (pages.len(), self.within_bounds(pages));
                // One read of the whole is cheaper than one of each page.
                if kept.len() * 2 > count { vec![part] } else { kept }
            };
            parts = parts.into_iter().flat_map(pages).collect();
        }
        Ok(parts)
    }

    /// The columns that must have one of a few values, with those values.
    fn keys(&self) -> Vec<(usize, ArrayRef)> {
        let key = |LiteralGuarantee { column, guarantee, literals }| {
            let column = self.schema.index_of(&column.name).ok()?;
            let values = ScalarValue::iter_to_array(literals).ok()?;
            let stored = self.table.schema().field(column).data_type();
            // SQL's equality of floats is not that of their bits.
            let is_key = guarantee == Guarantee::In && !stored.is_floating() && !stored.is_nested();
            Some((column, is_key.then(|| convert(&values, stored).ok())??))
        };
        LiteralGuarantee::analyze(&self.filter).into_iter().filter_map(key).collect()
    }

    fn within_bounds(&self, mut parts: Vec<Part>) -> Vec<Part> {
        let predicate = PruningPredicateBuilder::new().with_file_schema(self.schema.clone());
        let statistics = PartStatistics { parts: &parts, schema: self.schema };
        let wanted = predicate.try_build(self.filter.clone()).and_then(|p| p.prune(&statistics));
        let mut wanted = wanted.into_iter().flatten();
        parts.retain(|_| wanted.next().unwrap_or(true));
        parts
    }
}

struct PartStatistics<'a> {
    parts: &'a [Part],
    schema: &'a SchemaRef,
}

impl PartStatistics<'_> {
    fn bounds(
        &self,
        column: &Column,
        bound: fn(ColumnStatistics) -> Option<ArrayRef>,
    ) -> Option<ArrayRef> {
        let (position, field) = self.schema.column_with_name(&column.name)?;
        // Bounds leave out NaN, which SQL sorts above every number.
        if field.data_type().is_floating() {
            return None;
        }
        let of_part = |part: &Part| {
            let known = part.statistics(position).and_then(bound);
            let known = known.and_then(|value| convert(&value, field.data_type()).ok());
            known.unwrap_or_else(|| new_null_array(field.data_type(), 1))
        };
        let values: Vec<_> = self.parts.iter().map(of_part).collect();
        concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()
    }
}

impl PruningStatistics for PartStatistics<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, |statistics| statistics.min)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, |statistics| statistics.max)
    }

    fn num_containers(&self) -> usize {
        self.parts.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let (position, field) = self.schema.column_with_name(&column.name)?;
        // The statistics may cover more rows than the part has, so only none and all carry over.
        let counts = self.parts.iter().map(|part| match part.statistics(position)? {
            ColumnStatistics { nulls: 0, .. } => Some(0),
            known => (known.nulls == known.rows).then(|| part.stored_rows() as u64),
        });
        (!field.data_type().is_nested()).then(|| Arc::new(counts.collect::<UInt64Array>()) as _)
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        let counts = self.parts.iter().map(|part| Some(part.stored_rows() as u64));
        Some(Arc::new(counts.collect::<UInt64Array>()))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
