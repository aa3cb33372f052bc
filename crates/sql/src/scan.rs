//! Lake tables as DataFusion reads them: by column, and in parallel.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan};
use lakefeed_lake::{Part, Table};

use crate::error::external;
use crate::incremental::slices;
use crate::prune::Pruner;
use crate::types::{conform, sql_schema};

/// A thread of its own does not pay for fewer rows than this.
const ROWS_PER_PARTITION: usize = 32 << 10;

#[derive(Debug)]
pub(crate) struct LakeTable {
    table: Table,
    schema: SchemaRef,
}

impl LakeTable {
    pub(crate) fn new(table: Table, zone: &Arc<str>) -> Self {
        Self { schema: sql_schema(table.schema(), zone), table }
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }
}

#[async_trait]
impl TableProvider for LakeTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or_else(|| self.table.all_columns());
        let mut parts = self.table.parts();
        let all_parts = parts.len();
        // A filter that statistics cannot judge prunes nothing, and is applied above all the same.
        let pruner = conjunction(filters.iter().cloned())
            .and_then(|filter| Pruner::new(state, &self.table, &self.schema, filter).ok());
        if let Some(pruner) = &pruner {
            parts = pruner.narrow(parts).map_err(external)?;
        }
        let stored_rows: usize = parts.iter().map(Part::stored_rows).sum();
        let live_rows = self.table.rows() as usize;
        let rows = match pruner.is_none() {
            true => Precision::Exact(live_rows),
            false => Precision::Inexact(stored_rows.min(live_rows)),
        };
        let count = (stored_rows / ROWS_PER_PARTITION).min(parts.len());
        let mut partitions =
            vec![(0, Vec::new()); count.clamp(1, state.config().target_partitions())];
        for part in parts {
            if let Some((rows, least_busy)) = partitions.iter_mut().min_by_key(|(rows, _)| *rows) {
                *rows += part.stored_rows();
                least_busy.push(part);
            }
        }
        Ok(DataSourceExec::from_data_source(Scan {
            table: self.table.clone(),
            schema: Arc::new(self.schema.project(&columns)?),
            partitions: partitions.into_iter().map(|(_, parts)| parts).collect(),
            all_parts,
            columns,
            rows,
        }))
    }
}

#[derive(Debug)]
struct Scan {
    table: Table,
    schema: SchemaRef,
    columns: Vec<usize>,
    partitions: Vec<Vec<Part>>,
    all_parts: usize,
    rows: Precision<usize>,
}

/// All that a leaf of a physical plan reads, so that it can be read elsewhere.
pub struct Scanned<'a> {
    pub table: &'a Table,
    pub columns: &'a [usize],
    pub partitions: &'a [Vec<Part>],
}

impl<'a> Scanned<'a> {
    /// `None` unless the node reads a lake table.
    pub fn by(node: &'a dyn ExecutionPlan) -> Option<Self> {
        let scan = node.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref::<Scan>()?;
        // No `..`, since a new field that changes the rows would have to travel too.
        let Scan { table, columns, partitions, schema: _, all_parts: _, rows: _ } = scan;
        Some(Self { table, columns, partitions })
    }

    /// Dead rows included.
    pub fn stored_rows(&self) -> usize {
        self.partitions.iter().flatten().map(Part::stored_rows).sum()
    }
}

impl DataSource for Scan {
    fn open(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (parts, columns) = (self.partitions[partition].clone(), self.columns.clone());
        let (schema, batch_rows) = (self.schema.clone(), context.session_config().batch_size());
        let mut stream = RecordBatchReceiverStream::builder(schema.clone(), 4);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            for part in parts {
                for batch in part.read(&columns).map_err(external)? {
                    let batch = conform(&schema, &batch.map_err(external)?)?;
                    for (start, rows) in slices(batch.num_rows(), batch_rows) {
                        if sender.blocking_send(Ok(batch.slice(start, rows))).is_err() {
                            return Ok(());
                        }
                    }
                }
            }
            Ok(())
        });
        Ok(stream.build())
    }

    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let parts: usize = self.partitions.iter().map(Vec::len).sum();
        write!(f, "table={}, parts={parts} of {}", self.table.name(), self.all_parts)
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.schema.clone())
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let rows = if partition.is_none() { self.rows } else { Precision::Absent };
        Ok(Arc::new(Statistics::new_unknown(&self.schema).with_num_rows(rows)))
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(
        &self,
        _: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
