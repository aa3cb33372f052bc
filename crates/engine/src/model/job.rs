//! One run of one unit, which ends in drafts or in a fault.
//!
//! A run is a row of steps, each of which keeps one table equal to one query: the model's own,
//! the filter that leaves out quarantined rows, and the failing rows of each check.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::ensure;
use arrow::datatypes::SchemaRef;
use chrono::NaiveDate;
use lakefeed_lake::{Draft, Layout, Snapshot, Table};
use lakefeed_project::Interval;
use lakefeed_sql::{Clock, ModelOptions, SqlError};

use super::check_sql;
use super::unit::{Keys, Tables, Unit, continues, same};
use crate::calendar::{Span, Time};
use crate::graph::{located, unknown};
use crate::setup::Context;
use crate::stored::{Built, Cause, CheckResult, Fault, Standing};

/// What the loop wants of a run, beside bringing the unit up to date.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Orders {
    /// Run in full, whatever has changed.
    pub rebuild: bool,
    /// Let through what fails a check.
    pub accept: bool,
    /// The schedule has come round.
    pub due: bool,
    pub span: Option<Span>,
    /// Until then the checks that go by the clock are taken to pass.
    pub next_look: Option<Time>,
}

/// Compiled queries, by the table that each fills. They last from one run to the next.
pub(crate) type Plans = BTreeMap<String, Arc<Plan>>;

/// A table's name, columns and key.
type Input = (String, SchemaRef, Option<Arc<[String]>>);

pub(crate) struct Plan {
    pub compiled: lakefeed_sql::Model,
    sql: String,
    fingerprint: String,
    /// The tables that it reads, as they were when it was compiled.
    inputs: Vec<Input>,
    date: NaiveDate,
}

pub(crate) struct Job {
    pub context: Arc<Context>,
    pub unit: Arc<Unit>,
    /// Has the unit's own tables, which nothing else changes meanwhile.
    pub head: Arc<Snapshot>,
    pub previous: Standing,
    pub orders: Orders,
    /// The inputs of the last good run.
    pub before: Tables,
    /// The inputs of this run, and each table that a step has filled.
    pub after: Tables,
    pub keys: Keys,
    pub plans: Plans,
    pub now: Time,
    pub made: Made,
}

/// What a run has produced so far.
#[derive(Default)]
pub(crate) struct Made {
    pub drafts: Vec<Draft>,
    pub built: Built,
    pub keys: Keys,
    pub checks: Vec<CheckResult>,
    /// A timed model that was not due stays with the inputs that it had.
    pub kept_inputs: bool,
    /// Some step had changes to follow.
    pub has_worked: bool,
    /// When the clock alone calls for another run.
    pub again_at: Option<Time>,
}

impl Job {
    pub fn run(&mut self) -> Result<(), Fault> {
        let unit = self.unit.clone();
        let previous = self.previous.built.clone().unwrap_or_default();
        self.made.built = Built {
            fingerprint: unit.fingerprint.clone(),
            plans: BTreeMap::new(),
            hidden: BTreeSet::new(),
            ..previous
        };
        if unit.header().view {
            self.made.built.columns = self.compile_model()?.compiled.inputs().clone();
            return Ok(());
        }

        let rows = if unit.is_source { unit.name().to_owned() } else { self.fill_rows()? };
        let visible = if unit.is_source { unit.hidden("passed") } else { unit.name().to_owned() };
        let filtered = unit.quarantines() || unit.header().interval.is_some();
        if filtered {
            let columns = unit.header().interval.map_or("*", |_| "* except (_interval_start)");
            let sql = check_sql::passing(&unit.header().checks, &rows, columns);
            self.step(&visible, &sql, "a check that quarantines")?;
        }
        self.check(&rows, if filtered { &visible } else { &rows })
    }

    /// Runs the model's own query, and gives the name of the table that has its rows.
    fn fill_rows(&mut self) -> Result<String, Fault> {
        let unit = self.unit.clone();
        let plan = self.compile_model()?;
        self.made.built.columns.clone_from(plan.compiled.inputs());
        if let Err(error) = self.fits_header(&plan.compiled) {
            return Err(
                Cause::Definition.fault(format!("{}: {error:#}", unit.model.file.display()))
            );
        }
        if let Some(length) = unit.header().interval {
            return self.fill_interval(&plan, length);
        }
        (self.made.built.covered, self.made.built.grid) = Default::default();
        let target = if unit.quarantines() { unit.hidden("all") } else { unit.name().to_owned() };
        let unedited =
            self.previous.built.as_ref().filter(|built| built.fingerprint == unit.fingerprint);
        let rests = unit.is_timed() && !self.orders.due && !self.orders.rebuild;
        let has_inputs = unit.inputs.values().all(|name| self.before.contains_key(name));
        match unedited.and_then(|built| built.plans.get(&target)).filter(|_| rests && has_inputs) {
            Some(hash) => {
                self.made.built.plans.insert(target.clone(), hash.clone());
                (self.after, self.made.kept_inputs) = (self.before.clone(), true);
                self.keep(&target, &plan)?;
            }
            None => {
                self.refresh_rows(&target, &plan)?;
                self.made.built.incremental = plan.compiled.is_incremental();
                self.made.built.ran_at = unit.is_timed().then_some(self.now);
            }
        }
        Ok(target)
    }

    /// Whether the query has the columns and tables that the header names, and can be stored.
    fn fits_header(&self, compiled: &lakefeed_sql::Model) -> anyhow::Result<()> {
        let (name, header, schema) = (self.unit.name(), self.unit.header(), compiled.schema());
        for table in header.as_of.iter().chain(&header.lookup) {
            ensure!(
                compiled.inputs().contains_key(table),
                "the header names {table}, which the query does not read"
            );
        }
        let layout = self.layout(name);
        if self
            .head
            .table(name)
            .is_some_and(|table| table.schema() == schema && *table.layout() == layout)
        {
            return Ok(());
        }
        for column in layout.partition_by.iter().map(|part| &part.column).chain(&layout.sort_by) {
            let columns = schema.fields().iter().map(|field| field.name());
            ensure!(schema.index_of(column).is_ok(), unknown("column", column, columns));
        }
        self.context.lake.create_table(name, schema)?.set_layout(layout)
    }

    /// The model's query, refused if it does not suit the header.
    pub fn compile_model(&mut self) -> Result<Arc<Plan>, Fault> {
        let model = self.unit.model.clone();
        let refuse = |error: &SqlError| Cause::Definition.fault(located(&model, error));
        let plan =
            self.compile("", &model.sql, &model.header.lookup).map_err(|error| refuse(&error))?;
        let message = match (plan.compiled.uses_interval(), model.header.interval) {
            (true, None) => "the query uses $start or $end, so its header needs `interval`",
            (false, Some(_)) => "the header has `interval`, so the query must use $start or $end",
            _ if plan.compiled.clock() == Clock::Instant && self.unit.is_live() => {
                "the query's result changes with each run, as with now() or random(), so no table \
                 can stay equal to it; give the model a `schedule`, or `view: true`"
            }
            _ => return Ok(plan),
        };
        Err(refuse(&SqlError { message: message.into(), place: None }))
    }

    /// Keeps `target` equal to a query that was made from the header.
    pub fn step(&mut self, target: &str, sql: &str, purpose: &str) -> Result<(), Fault> {
        let plan = self.compile_derived(target, sql, purpose)?;
        self.refresh(target, &plan, false)
    }

    pub fn compile_derived(
        &mut self,
        slot: &str,
        sql: &str,
        purpose: &str,
    ) -> Result<Arc<Plan>, Fault> {
        self.compile(slot, sql, &[]).map_err(|error| {
            let file = self.unit.model.file.display();
            Cause::Definition.fault(format!("{file}: {purpose}: {}", error.message))
        })
    }

    fn compile(&mut self, slot: &str, sql: &str, lookup: &[String]) -> Result<Arc<Plan>, SqlError> {
        let date = self.now.with_timezone(&self.context.calendar.0).date_naive();
        let still_holds = |plan: &&Arc<Plan>| {
            let unchanged = |(name, schema, key): &(String, SchemaRef, _)| {
                self.after.get(name).is_some_and(|table| table.schema() == schema)
                    && self.keys.get(name) == Option::as_ref(key)
            };
            plan.sql == sql
                && plan.fingerprint == self.unit.fingerprint
                && (plan.date == date || plan.compiled.clock() == Clock::None)
                && plan.inputs.iter().all(unchanged)
        };
        if let Some(plan) = self.plans.get(slot).filter(still_holds) {
            return Ok(plan.clone());
        }
        let options = ModelOptions { lookup: lookup.to_vec(), now: self.now };
        let compiled = self.context.session.compile(&self.catalog(), sql, &options)?;
        let stored =
            compiled.inputs().keys().map(|name| self.unit.inputs.get(name).unwrap_or(name));
        let inputs = stored
            .filter_map(|name| {
                Some((
                    name.clone(),
                    self.after.get(name)?.schema().clone(),
                    self.keys.get(name).cloned(),
                ))
            })
            .collect();
        let plan = Arc::new(Plan {
            compiled,
            sql: sql.into(),
            fingerprint: self.unit.fingerprint.clone(),
            inputs,
            date,
        });
        self.plans.insert(slot.into(), plan.clone());
        Ok(plan)
    }

    pub fn catalog(&self) -> lakefeed_sql::Catalog {
        self.unit.catalog(&self.after, &self.keys)
    }

    /// Whether the stored rows can be brought up to date from the changes of their inputs.
    pub(super) fn can_apply_changes(&self, target: &str, plan: &Plan) -> bool {
        let built_by = self.previous.built.as_ref().and_then(|built| built.plans.get(target));
        built_by.is_some_and(|hash| hash == plan.compiled.plan_hash())
            && !self.orders.rebuild
            && self.all_inputs(plan, continues)
    }

    fn all_inputs(&self, plan: &Plan, test: fn(&Table, &Table) -> bool) -> bool {
        let pair = |name: &String| self.before.get(name).zip(self.after.get(name));
        plan.inputs.iter().all(|(name, ..)| pair(name).is_some_and(|(old, new)| test(old, new)))
    }

    pub(super) fn refresh(
        &mut self,
        target: &str,
        plan: &Plan,
        never_in_full: bool,
    ) -> Result<(), Fault> {
        let compiled = &plan.compiled;
        self.made.built.plans.insert(target.into(), compiled.plan_hash().into());
        if compiled.clock() == Clock::Date && self.unit.is_live() {
            self.again_at(self.context.calendar.interval(Interval::Day, self.now).end);
        }
        let by_changes = self.can_apply_changes(target, plan);
        if by_changes && compiled.clock() != Clock::Instant && self.all_inputs(plan, same) {
            return self.keep(target, plan);
        }

        let mut table = self.draft(target, compiled.schema(), false)?;
        let state = self.state_names(target, plan).zip(compiled.state_schemas());
        let state = state.map(|(name, schema)| self.draft(&name, schema, !by_changes));
        let mut state = state.collect::<anyhow::Result<Vec<_>>>()?;
        let before = by_changes.then(|| self.unit.catalog(&self.before, &self.keys));
        match before {
            Some(before) if never_in_full => {
                compiled.apply_changes(&before, &self.catalog(), &mut table, &mut state)?
            }
            _ => {
                _ = compiled.refresh(
                    before.as_ref(),
                    &self.catalog(),
                    self.now,
                    &mut table,
                    &mut state,
                )?
            }
        }
        self.made.has_worked = true;
        self.filled(table, compiled.key());
        for draft in state {
            self.made.built.hidden.insert(draft.name().into());
            self.made.drafts.push(draft);
        }
        Ok(())
    }

    /// Leaves a step's tables as they are.
    fn keep(&mut self, target: &str, plan: &Plan) -> Result<(), Fault> {
        let mut table =
            self.head.table(target).ok_or_else(|| anyhow::anyhow!("{target} is gone"))?.draft();
        table.set_layout(self.layout(target))?;
        let key = self.keys.get(target).cloned();
        self.filled(table, key.as_deref());
        let state: Vec<_> = self.state_names(target, plan).collect();
        self.made.built.hidden.extend(state);
        Ok(())
    }

    /// Takes a step's result, which later steps may read.
    pub fn filled(&mut self, draft: Draft, key: Option<&[String]>) {
        let name = draft.name().to_owned();
        self.before.extend(self.head.table(&name).map(|table| (name.clone(), table.clone())));
        self.after.insert(name.clone(), draft.table().clone());
        let key: Arc<[String]> = key.unwrap_or_default().into();
        self.keys.insert(name.clone(), key.clone());
        self.made.keys.insert(name.clone(), key);
        if draft.is_hidden() {
            self.made.built.hidden.insert(name);
        }
        self.made.drafts.push(draft);
    }

    fn state_names(&self, target: &str, plan: &Plan) -> impl Iterator<Item = String> + use<> {
        let stem = if target == self.unit.name() {
            self.unit.hidden("state")
        } else {
            format!("{target}-state")
        };
        (0..plan.compiled.state_schemas().len()).map(move |index| format!("{stem}{index}"))
    }

    /// A draft with these columns. A table that had others starts empty.
    fn draft(&self, name: &str, schema: &SchemaRef, empty: bool) -> anyhow::Result<Draft> {
        let mut draft = match self.head.table(name) {
            Some(table) => table.draft(),
            None => self.context.lake.create_table(name, schema)?,
        };
        if empty || draft.schema().fields() != schema.fields() {
            draft.clear();
            draft.set_schema(schema)?;
        }
        draft.set_layout(self.layout(name))?;
        Ok(draft)
    }

    fn layout(&self, table: &str) -> Layout {
        let header = self.unit.header();
        match table == self.unit.name() {
            true => lakefeed_ingest::layout(&header.partition_by, &header.sort_by),
            false => Layout::default(),
        }
    }

    pub fn again_at(&mut self, time: Time) {
        self.made.again_at = Some(self.made.again_at.map_or(time, |other| other.min(time)));
    }
}
