//! `lakefeed test`: given these rows, this model returns those.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema};
use itertools::Itertools;
use lakefeed_formats::{DecodeOptions, Message, Output, decoder};
use lakefeed_ingest::INGESTED_AT;
use lakefeed_lake::{Lake, Snapshot, Table};
use lakefeed_project::{
    ColumnType, Decoding, HttpSource, Row, Size, SourceSettings, TableOptions, TestCase,
};

use super::verify::Tally;
use crate::calendar::Span;
use crate::columns::{Columns, json_rows};
use crate::graph::unknown;
use crate::model::{Job, Keys, Rehearsal, Tables, Unit, files};
use crate::report::counted;
use crate::{Engine, Invalid, Outcome, Report};

impl Engine {
    pub(super) fn test(&self) -> Result<Report> {
        let (project, head) = (self.reload()?, self.snapshot());
        let cases = project.tests().map_err(|error| Invalid(error.to_string()))?;
        let rehearsal = Rehearsal::new(&self.context, &head, &files(&project))?;
        let mut faults = rehearsal.faults();
        faults.extend(
            project
                .broken_models
                .iter()
                .map(|broken| (broken.name.clone(), broken.error.to_string())),
        );
        let run = |case: &TestCase| match faults.get(&case.model) {
            Some(fault) => Err(anyhow!(fault.clone())),
            None => self.run_case(case, &rehearsal, &head),
        };
        let results = cases.iter().map(|case| (case, run(case))).collect_vec();
        let rows = Columns::of(&results)
            .text("name", |(case, _)| &case.name)
            .text("model", |(case, _)| &case.model)
            .text("result", |(_, result)| match result {
                Ok(difference) if difference.is_empty() => "passed",
                Ok(_) => "failed",
                Err(_) => "error",
            });
        let mut report = Report::from(rows.finish()?);
        let mut passed = 0;
        for (case, result) in &results {
            let place = format!("{}: {}", case.file.display(), case.name);
            match result {
                Ok(difference) if difference.is_empty() => passed += 1,
                Ok(difference) => report.note(
                    Outcome::Held,
                    format!("{place}: {} differs\n{}", case.model, difference.join("\n")),
                ),
                Err(error) => report.note(Outcome::Invalid, format!("error: {place}: {error:#}")),
            }
        }
        report
            .messages
            .push(format!("{passed} of {} passed.", counted(cases.len() as u64, "test")));
        Ok(report)
    }

    /// One line for each row that is missing or too much.
    fn run_case(
        &self,
        case: &TestCase,
        rehearsal: &Rehearsal,
        head: &Snapshot,
    ) -> Result<Vec<String>> {
        let graph = &rehearsal.graph;
        ensure!(graph.nodes.contains_key(&case.model), unknown("model", &case.model, &graph.order));
        let above = graph.upstream(&case.model);
        if let Some(name) = case.given.keys().find(|name| !above.contains(name.as_str())) {
            bail!("`given` has {name}, which {} does not read", case.model);
        }
        // A model between the given tables and the tested one runs too.
        let mut needed = BTreeSet::from([case.model.as_str()]);
        for name in graph.order.iter().rev().filter(|name| !case.given.contains_key(*name)) {
            if needed.contains(name.as_str()) {
                needed.extend(graph.nodes[name].inputs.iter().map(String::as_str));
            }
        }
        let mut tables = Tables::new();
        for name in needed
            .iter()
            .filter(|name| case.given.contains_key(**name) || !graph.nodes.contains_key(**name))
        {
            let rows = case.given.get(*name).map_or(&[][..], Vec::as_slice);
            let table = self.table_of(name, self.known_columns(name, rehearsal, head), rows);
            tables.insert(
                (*name).into(),
                table.with_context(|| format!("the given rows of {name}"))?,
            );
        }
        for unit in rehearsal.units.iter().filter(|unit| needed.contains(unit.name())) {
            if !tables.contains_key(unit.name()) {
                let table =
                    self.run_alone(unit, case, &tables).with_context(|| unit.name().to_owned())?;
                tables.insert(unit.name().into(), table);
            }
        }
        self.differences(&tables[&case.model], &case.expect)
    }

    fn known_columns(&self, table: &str, rehearsal: &Rehearsal, head: &Snapshot) -> Fields {
        let schema = rehearsal
            .compiled(table)
            .map(|model| model.schema())
            .or(head.table(table).map(Table::schema));
        let declared = self.context.source_of(table).map(|(_, source)| {
            let stamp =
                DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, Some("+00:00".into()));
            [
                source.table_options(table).declared_fields(),
                vec![Field::new(INGESTED_AT, stamp, true)],
            ]
            .concat()
            .into()
        });
        schema.map(|schema| schema.fields().clone()).or(declared).unwrap_or_default()
    }

    /// The model's query on `tables`, without its checks.
    fn run_alone(&self, unit: &Unit, case: &TestCase, tables: &Tables) -> Result<Table> {
        let calendar = self.context.calendar;
        let mut job = Job::apart(&self.context, &unit.unfiltered(), tables, &Keys::new())?;
        let plan = job.compile_model().map_err(|fault| anyhow!(fault.message))?;
        let span = unit.header().interval.map(|length| {
            let start = calendar.parse(
                case.start.as_ref().context("the test of an interval model needs `start`")?,
            )?;
            let end = case
                .end
                .as_ref()
                .map_or(Ok(calendar.interval(length, start).end), |end| calendar.parse(end))?;
            anyhow::Ok(Span { start, end })
        });
        let range = span.transpose()?.map(|span| span.start..span.end);
        let rows = plan.compiled.run(&job.catalog(), job.now, range)?;
        in_memory(unit.name(), plan.compiled.schema(), rows.blocking())
    }

    /// Compares in the columns that the expected rows name.
    fn differences(&self, actual: &Table, expected: &[Row]) -> Result<Vec<String>> {
        let schema = actual.schema();
        let names = expected.iter().flat_map(Row::keys).unique();
        let position = |name: &String| {
            let known = schema.fields().iter().map(|field| field.name());
            schema
                .index_of(name)
                .map_err(|_| anyhow!("`expect`: {}", unknown("column", name, known)))
        };
        let columns: Vec<usize> = if expected.is_empty() {
            actual.all_columns()
        } else {
            names.map(position).try_collect()?
        };
        let shown = actual.projected(&columns);
        let actual = in_memory(actual.name(), &shown, actual.scan(&columns))?;
        let expected = self
            .table_of(actual.name(), shown.fields().clone(), expected)
            .context("the expected rows")?;
        let (mut tally, mut lines) = (Tally::new(&actual, &[]), Vec::new());
        for batch in expected.scan(&expected.all_columns()) {
            lines.extend(
                json_rows(&tally.expect(&batch?)?)?
                    .iter()
                    .map(|row| format!("  missing:    {row}")),
            );
        }
        for batch in actual.read(&tally.surplus(), &actual.all_columns()) {
            lines.extend(json_rows(&batch?)?.iter().map(|row| format!("  unexpected: {row}")));
        }
        Ok(lines)
    }

    /// Reads rows as a source would read them, with the known columns declared.
    fn table_of(&self, name: &str, known: Fields, rows: &[Row]) -> Result<Table> {
        let columns = known
            .iter()
            .map(|field| (field.name().clone(), ColumnType(field.data_type().clone())))
            .collect();
        let table = TableOptions { columns, ..TableOptions::default() };
        let source = HttpSource {
            schema: "test".into(),
            max_body: Size(u64::MAX),
            decoding: Decoding::default(),
            table,
        };
        let settings = SourceSettings::Http(source.into());
        let options = DecodeOptions::new(
            "rows",
            settings,
            self.context.calendar.0,
            self.project().root.clone(),
        )?;
        let lines: Vec<Vec<u8>> = rows.iter().map(serde_json::to_vec).try_collect()?;
        let messages = lines.iter().map(|line| Message::from(&line[..])).collect_vec();
        let decoded = decoder(&options, None)?.decode(&messages)?;
        if let Some(reject) = decoded.rejects.first() {
            bail!("row {}: {}", reject.message + 1, reject.reason);
        }
        let batches = decoded.outputs.into_iter().filter_map(|(_, output)| match output {
            Output::Rows(records) => Some(records.rows),
            _ => None,
        });
        let batches = batches.collect_vec();
        let inferred =
            batches.last().map(|batch| batch.schema_ref().fields().clone()).unwrap_or_default();
        let fields =
            known.iter().chain(&inferred).unique_by(|field| field.name()).cloned().collect_vec();
        ensure!(!fields.is_empty(), "its columns are unknown; give it a row");
        in_memory(name, &Schema::new(fields), batches.into_iter().map(Ok))
    }
}

fn in_memory(
    name: &str,
    schema: &Schema,
    mut batches: impl Iterator<Item = Result<RecordBatch>>,
) -> Result<Table> {
    let mut draft = Lake::in_memory().create_table(name, schema)?;
    batches.try_for_each(|batch| draft.append(&batch?).map(drop))?;
    Ok(draft.table().clone())
}
