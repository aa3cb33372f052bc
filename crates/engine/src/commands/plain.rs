//! Tables that people fill with SQL statements. Each statement is one snapshot.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, TimeUnit, UInt64Type};
use arrow::row::{OwnedRow, RowConverter, SortField};
use datafusion::sql::sqlparser::ast::{CreateTable, Statement};
use itertools::Itertools;
use lakefeed_lake::{
    Draft, IdSet, Layout, Partition, ROW_ID, Snapshot, Table, Transform, conform, conform_batch,
};
use lakefeed_sql::{Rows, SqlError};

use super::refuse;
use super::statement::{self, Part};
use super::verify::Tally;
use crate::graph::unknown;
use crate::query::table_in;
use crate::report::counted;
use crate::stored::{DEFINITIONS, PLAIN};
use crate::{Engine, Invalid, Report};

impl Engine {
    pub(super) fn sql(&self, sql: &str, at: Option<&str>) -> Result<Report> {
        let Some(statement) = statement::parse(sql) else {
            return self.select(sql, Vec::new(), at);
        };
        if at.is_some() {
            return refuse("a past snapshot cannot be changed; leave out --at");
        }
        let control = self.control()?;
        let (_turn, head, name) =
            (control.take_turn(), self.snapshot(), statement::target(&statement)?);
        self.ensure_plain(&name, &head)?;
        let draft = match &statement {
            Statement::CreateTable(create) => self.create(create, &name, &head)?,
            change => self.change(change, &table_in(&head, &name)?, &head)?,
        };
        let (changes, now) = (draft.changes(), self.context.now());
        let (added, removed) = (counted(changes.added.len(), "row"), changes.removed.len());
        let message = format!("{name}: {added} written, {removed} removed");
        let names = control.change(move |pipeline| {
            pipeline.record("sql");
            pipeline
                .pending
                .state
                .extend((!PLAIN.has(&head, &name)).then(|| PLAIN.set(&name, &now)));
            pipeline.pending.drafts.push(draft);
            let graph = &pipeline.wake_models().graph;
            Ok(graph.downstream(&name).into_iter().map(str::to_owned).collect_vec())
        })?;
        self.follow_through(
            &names,
            Report::message(format!("{message}, in snapshot {}.", self.snapshot().number())),
        )
    }

    fn ensure_plain(&self, name: &str, head: &Snapshot) -> Result<()> {
        if PLAIN.has(head, name) {
            return Ok(());
        }
        if !name.contains('.') {
            return refuse(format!("a table's name has its schema, such as ref.{name}"));
        }
        if name.starts_with('_')
            || ["system", "information_schema", "pg_catalog"]
                .iter()
                .any(|schema| name.split('.').next() == Some(schema))
        {
            return refuse(format!("the schema of {name} belongs to Lakefeed"));
        }
        if DEFINITIONS.has(head, name)
            || self.reload()?.models.iter().any(|model| model.name == name)
        {
            return refuse(format!(
                "{name} is a model, so its query decides its rows; change its file or its inputs"
            ));
        }
        match self.context.source_of(name) {
            Some((source, _)) => refuse(format!(
                "{name} belongs to the source {source}; put corrections in a table of your own, and join it in a model"
            )),
            None => Ok(()),
        }
    }

    fn create(&self, create: &CreateTable, name: &str, head: &Arc<Snapshot>) -> Result<Draft> {
        let existing = head.table(name).map(Table::draft);
        match existing {
            Some(draft) if create.if_not_exists => return Ok(draft),
            Some(_) if !create.or_replace => return refuse(format!("{name} already exists")),
            _ => {}
        }
        let (sql, partitions) = statement::creation(create)?;
        let rows = self.rows_of(&sql, head)?;
        let schema = rows.schema();
        let columns = schema.fields().iter().map(|field| field.name());
        if let Some(name) = partitions.iter().find(|name| schema.index_of(name).is_err()) {
            return refuse(unknown("column", name, columns));
        }
        let draft = existing.map_or_else(|| self.lake().create_table(name, &schema), Ok);
        let mut draft = draft.map_err(|error| Invalid(format!("{error:#}")))?;
        draft.clear();
        draft.set_schema(&schema)?;
        let partition_by = partitions
            .into_iter()
            .map(|column| Partition { column, transform: Transform::Identity })
            .collect();
        draft.set_layout(Layout { partition_by, sort_by: Vec::new() })?;
        rows.blocking().try_for_each(|batch| draft.append(&batch?).map(drop))?;
        Ok(draft)
    }

    fn change(&self, statement: &Statement, table: &Table, head: &Arc<Snapshot>) -> Result<Draft> {
        let rewrite = statement::rewrite(statement, table.schema())?;
        let all = table.schema().fields().iter().map(|field| field.name().clone()).collect_vec();
        let (mut draft, mut staying) = (table.draft(), Tally::new(table, &[]));
        let mut written = Partitions::of(table)?;
        for Part { sql, removes, adds } in &rewrite.parts {
            let (rows, skipped) = (self.rows_of(sql, head)?, if *removes { all.len() } else { 0 });
            let given = rows.schema().fields().len() - skipped;
            if given != adds.len() {
                return refuse(format!(
                    "{} for {}",
                    counted(given as u64, "value"),
                    counted(adds.len() as u64, "column")
                ));
            }
            for batch in rows.blocking() {
                let batch = batch?;
                let (old, new) = batch.columns().split_at(skipped);
                if *removes && staying.expect(&self.as_rows(table, &all, old)?)?.num_rows() > 0 {
                    anyhow::bail!(
                        "a row of {} has more than one match, so nothing was changed",
                        table.name()
                    );
                }
                if !new.is_empty() {
                    let rows = self.as_rows(table, adds, new)?;
                    if rewrite.overwrites {
                        written.insert(&rows)?;
                    }
                    draft.append(&rows)?;
                }
            }
        }
        draft.remove(&table.ids().minus(&staying.surplus()));
        if let Some(Part { sql, adds, .. }) = &rewrite.partition {
            let partitions = table.layout().partition_by.iter().map(|partition| &partition.column);
            if !adds.iter().sorted().eq(partitions.clone().sorted()) {
                return refuse(format!(
                    "{} is partitioned by ({})",
                    table.name(),
                    partitions.format(", ")
                ));
            }
            for batch in self.rows_of(sql, head)?.blocking() {
                written.insert(&self.as_rows(table, adds, batch?.columns())?)?;
            }
        }
        if rewrite.overwrites {
            draft.remove(&written.rows_in(table)?);
        }
        Ok(draft)
    }

    /// The places in the rewritten text would mean nothing to the person.
    fn rows_of(&self, sql: &str, head: &Arc<Snapshot>) -> Result<Rows> {
        let rows = self.context.session.query_blocking(
            &self.catalog_for(head, sql, None)?,
            sql,
            Vec::new(),
        );
        rows.map_err(|error| {
            error
                .downcast::<SqlError>()
                .map_or_else(|other| other, |mistake| Invalid(mistake.message).into())
        })
    }

    /// Values for the named columns as rows of the table.
    fn as_rows(&self, table: &Table, names: &[String], values: &[ArrayRef]) -> Result<RecordBatch> {
        let local =
            DataType::Timestamp(TimeUnit::Microsecond, Some(self.context.calendar.0.name().into()));
        let column = |(name, values): (&String, &ArrayRef)| {
            // A time without a zone is one in the project's.
            let is_instant = matches!(
                table.schema().field_with_name(name)?.data_type(),
                DataType::Timestamp(_, Some(_))
            );
            anyhow::Ok((
                name.clone(),
                if is_instant { conform(values, &local)? } else { values.clone() },
            ))
        };
        let columns: Vec<_> = names.iter().zip(values).map(column).try_collect()?;
        conform_batch(&RecordBatch::try_from_iter(columns)?, table.schema())
    }
}

/// The partitions that a statement writes.
struct Partitions {
    columns: Vec<usize>,
    converter: RowConverter,
    values: HashSet<OwnedRow>,
}

impl Partitions {
    fn of(table: &Table) -> Result<Self> {
        let partitions = table.layout().partition_by.iter();
        let columns: Vec<usize> =
            partitions.map(|partition| table.schema().index_of(&partition.column)).try_collect()?;
        let fields = columns
            .iter()
            .map(|column| SortField::new(table.schema().field(*column).data_type().clone()));
        Ok(Self {
            converter: RowConverter::new(fields.collect())?,
            columns,
            values: HashSet::new(),
        })
    }

    fn insert(&mut self, rows: &RecordBatch) -> Result<()> {
        let values = self.converter.convert_columns(rows.project(&self.columns)?.columns())?;
        self.values.extend(values.iter().dedup().map(|row| row.owned()));
        Ok(())
    }

    /// A table without partitions is one.
    fn rows_in(&self, table: &Table) -> Result<IdSet> {
        if self.columns.is_empty() {
            return Ok(table.ids().clone());
        }
        let (wanted, mut found): (HashSet<_>, _) =
            (self.values.iter().map(OwnedRow::row).collect(), IdSet::default());
        for batch in table.scan(&[&[ROW_ID], &self.columns[..]].concat()) {
            let batch = batch?;
            let (ids, values) = (
                batch.column(0).as_primitive::<UInt64Type>(),
                self.converter.convert_columns(&batch.columns()[1..])?,
            );
            let rows = values.iter().zip(ids.values()).filter(|(row, _)| wanted.contains(row));
            found = found.union(&rows.map(|(_, id)| *id).collect());
        }
        Ok(found)
    }
}
