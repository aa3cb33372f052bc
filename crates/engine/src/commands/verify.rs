//! Proves that what is stored is what it should be.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use itertools::Itertools;
use lakefeed_ingest::INGESTED_AT;
use lakefeed_lake::{IdSet, Replacement, Snapshot, Table};
use lakefeed_sql::Clock;
use tokio::sync::{mpsc, oneshot};

use super::refuse;
use crate::columns::{Columns, json_rows};
use crate::graph::Definitions;
use crate::model::{Job, Rehearsal, Tables, Unit};
use crate::pipeline::Comparison;
use crate::query::table_in;
use crate::report::counted;
use crate::stored::{DEFINITIONS, KEYS, STANDINGS, user_tables};
use crate::upkeep::outlived_inputs;
use crate::{Engine, Outcome, Report};

/// Compares a table with the rows that it should have, as a multiset, and writes nothing.
pub(super) struct Tally {
    table: Table,
    unmatched: Replacement,
    missing: u64,
    first_missing: Option<String>,
}

impl Tally {
    pub fn new(table: &Table, ignored_columns: &[&str]) -> Self {
        let unmatched = Replacement::new(table.ids().clone(), ignored_columns);
        Self { table: table.clone(), unmatched, missing: 0, first_missing: None }
    }

    /// Gives those of the rows that the table lacks.
    pub fn expect(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let missing = self.unmatched.new_rows(&self.table, rows)?;
        if self.missing == 0 && missing.num_rows() > 0 {
            self.first_missing = json_rows(&missing.slice(0, 1))?.pop();
        }
        self.missing += missing.num_rows() as u64;
        Ok(missing)
    }

    /// The table's rows that were not expected.
    pub fn surplus(self) -> IdSet {
        self.unmatched.finish(&mut self.table.draft())
    }

    fn verdict(mut self) -> Result<Verdict> {
        let (table, missing, first) = (self.table.clone(), self.missing, self.first_missing.take());
        let lacks = first.map(|row| format!("it lacks {}, such as {row}", counted(missing, "row")));
        let surplus = self.surplus();
        let first = surplus
            .iter()
            .next()
            .map(|id| json_rows(&table.take(&[id], &table.all_columns())?))
            .transpose()?;
        let has = first.map(|row| {
            format!("it has {} too many, such as {}", counted(surplus.len(), "row"), row.concat())
        });
        Ok(match lacks.into_iter().chain(has).join("; ") {
            none if none.is_empty() => Verdict("equal", counted(table.rows(), "row")),
            difference => Verdict(DIFFERS, difference),
        })
    }
}

const DIFFERS: &str = "differs";

/// A result and its detail.
pub(crate) struct Verdict(pub &'static str, pub String);

impl Engine {
    pub(super) fn verify(&self, tables: &[String]) -> Result<Report> {
        report(&self.verify_lake(tables)?)
    }

    fn verify_lake(&self, tables: &[String]) -> Result<Vec<(String, Verdict)>> {
        let head = self.snapshot();
        tables.iter().try_for_each(|name| table_in(&head, name).map(drop))?;
        let files = match self.lake().verify_files(tables) {
            Ok(count) => Verdict(
                "equal",
                format!("{} match their checksums", counted(count as u64, "object")),
            ),
            Err(error) => {
                return Ok(vec![("files".into(), Verdict(DIFFERS, format!("{error:#}")))]);
            }
        };
        let mut verdicts = vec![("files".to_owned(), files)];
        verdicts.extend(self.verify_models(tables, &head)?);
        Ok(verdicts)
    }

    pub(crate) fn verify_models(
        &self,
        tables: &[String],
        head: &Snapshot,
    ) -> Result<Vec<(String, Verdict)>> {
        let mut verdicts = Vec::new();
        let rehearsal = Rehearsal::new(&self.context, head, &Definitions::new())?;
        for unit in rehearsal.units.iter().filter(|unit| !unit.is_source && !unit.header().view) {
            if tables.is_empty() || tables.iter().any(|name| name == unit.name()) {
                let verdict = self
                    .verify_model(unit, head)
                    .with_context(|| format!("cannot verify {}", unit.name()))?;
                verdicts.push((unit.name().into(), verdict));
            }
        }
        Ok(verdicts)
    }

    /// Runs the model's query on its inputs as it last read them.
    fn verify_model(&self, unit: &std::sync::Arc<Unit>, head: &Snapshot) -> Result<Verdict> {
        let skipped = |reason: &str| Ok(Verdict("skipped", reason.into()));
        if unit.header().interval.is_some() {
            return skipped("each interval was made from the data of its own time");
        }
        let standing = STANDINGS.get(head, unit.name())?.unwrap_or_default();
        let built = standing.built.unwrap_or_default();
        if built.fingerprint != unit.fingerprint {
            return skipped("a view that it reads has changed since it ran");
        }
        if !outlived_inputs(head, &built)?.is_empty() {
            return skipped("it keeps what it derived from rows that `retain` has removed");
        }
        let mut inputs = Tables::new();
        for name in unit.inputs.values() {
            let past =
                standing.inputs_at.get(name).map(|number| self.lake().at(*number)).transpose()?;
            inputs.extend(
                past.as_ref()
                    .unwrap_or(head)
                    .table(name)
                    .map(|table| (name.clone(), table.clone())),
            );
        }
        let mut job = Job::apart(&self.context, unit, &inputs, &KEYS.all(head)?)?;
        let plan = job.compile_model().map_err(|fault| anyhow::anyhow!(fault.message))?;
        let all = unit.hidden("all");
        let stored = head.table(&all).or(head.table(unit.name())).context("its table is gone")?;
        if !plan.compiled.is_repeatable() {
            return skipped("its rows depend on when it ran");
        }
        if plan.compiled.clock() == Clock::Date
            && built.plans.get(stored.name()).is_none_or(|hash| hash != plan.compiled.plan_hash())
        {
            return skipped("it last ran on another day");
        }
        let mut tally = Tally::new(stored, &[]);
        for batch in plan.compiled.run(&job.catalog(), job.now, None)?.blocking() {
            tally.expect(&batch?)?;
        }
        tally.verdict()
    }

    pub(super) fn verify_sources(&self, tables: &[String], repair: bool) -> Result<Report> {
        let head = self.snapshot();
        let database_of = |table: &str| {
            let (name, _) =
                self.context.source_of(table).filter(|_| !DEFINITIONS.has(&head, table))?;
            self.context.sources.get(name)?.is_comparable().then_some(name)
        };
        for name in tables {
            table_in(&head, name)?;
            if database_of(name).is_none() {
                return refuse(format!("{name} does not come from a database"));
            }
        }
        let wanted = user_tables(&head)
            .map(Table::name)
            .filter(|name| tables.is_empty() || tables.iter().any(|table| table == name));
        let mut by_source = BTreeMap::<&str, Vec<String>>::new();
        wanted
            .filter_map(|name| Some((database_of(name)?, name)))
            .for_each(|(source, name)| by_source.entry(source).or_default().push(name.into()));
        if by_source.is_empty() {
            return refuse("no table comes from a database");
        }

        let _turn = self.control()?.take_turn();
        let (mut verdicts, mut repairs) = (Vec::new(), Report::default());
        for (source, tables) in by_source {
            let mut found = self.compare(source, tables)?;
            let mut differing = found
                .iter_mut()
                .filter(|(_, verdict)| repair && verdict.0 == DIFFERS)
                .collect_vec();
            if !differing.is_empty() {
                let repaired = self
                    .read_again(source, differing.iter().map(|(name, _)| name.clone()).collect())?;
                repaired
                    .messages
                    .into_iter()
                    .for_each(|message| repairs.note(repaired.outcome, message));
                differing.iter_mut().for_each(|(_, verdict)| verdict.0 = "repaired");
            }
            verdicts.append(&mut found);
        }
        verdicts.extend(self.verify_lake(tables)?);
        let mut report = report(&verdicts)?;
        repairs.messages.into_iter().for_each(|message| report.note(repairs.outcome, message));
        Ok(report)
    }

    fn compare(&self, source: &str, tables: Vec<String>) -> Result<Vec<(String, Verdict)>> {
        let ((rows, mut batches), (outcome, ended)) = (mpsc::channel(4), oneshot::channel());
        let (name, comparison) =
            (source.to_owned(), Comparison { tables: tables.clone(), rows, outcome });
        // The source's next ordinary run must not move the tables before they are pinned here.
        let park = |name: String, comparison: Option<Comparison>| {
            self.control()?.change(move |pipeline| {
                let source = pipeline.source(&name)?;
                source.is_parked = comparison.is_some();
                comparison.into_iter().for_each(|comparison| source.compare(comparison));
                Ok(())
            })
        };
        park(name.clone(), Some(comparison))?;
        let mut tallies = BTreeMap::new();
        let compared = std::iter::from_fn(move || batches.blocking_recv()).try_for_each(
            |(table, batch): (String, RecordBatch)| {
                let tally = match tallies.entry(table) {
                    std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
                    std::collections::btree_map::Entry::Vacant(new) => {
                        let tally =
                            Tally::new(&table_in(&self.snapshot(), new.key())?, &[INGESTED_AT]);
                        new.insert(tally)
                    }
                };
                tally.expect(&batch).map(drop)
            },
        );
        let ended = ended.blocking_recv();
        park(name, None)?;
        compared?;
        ended?.with_context(|| format!("cannot compare with the source {source}"))?;
        let verdict = |table: String| match tallies.remove(&table) {
            Some(tally) => Ok((table, tally.verdict()?)),
            None => Ok((table, Verdict(DIFFERS, "the database does not have it".into()))),
        };
        tables.into_iter().map(verdict).collect()
    }
}

fn report(verdicts: &[(String, Verdict)]) -> Result<Report> {
    let rows = Columns::of(verdicts)
        .text("name", |(name, _)| name)
        .text("result", |(_, verdict)| verdict.0)
        .text("detail", |(_, verdict)| &verdict.1);
    let mut report = Report::from(rows.finish()?);
    for (name, Verdict(_, detail)) in verdicts.iter().filter(|(_, verdict)| verdict.0 == DIFFERS) {
        report.note(Outcome::Held, format!("error: {name}: {detail}"));
    }
    Ok(report)
}
