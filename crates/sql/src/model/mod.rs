//! A compiled model, and bringing its table up to date.

mod cost;
mod lineage;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use arrow::datatypes::SchemaRef;
use chrono::{DateTime, TimeDelta, Utc};
use lakefeed_lake::{Draft, Replacement, Table};
use parking_lot::Mutex;

use self::cost::{Costs, Work};
pub use self::lineage::Lineage;
use self::plan::Planned;
pub(crate) use self::plan::catalog_name;
use crate::error::Failure;
use crate::incremental::{Past, Program, STATE_FORMAT};
use crate::join_order::order_joins;
use crate::rows::avoid_hash_joins;
use crate::{Catalog, Rows, Session, SqlError, parse};

/// Stands in for `$start` and `$end` while a model is compiled.
fn any_interval() -> Range<DateTime<Utc>> {
    DateTime::UNIX_EPOCH..DateTime::UNIX_EPOCH + TimeDelta::days(1)
}

#[derive(Clone, Debug)]
pub struct ModelOptions {
    /// Tables whose changes leave alone the rows that already found a match in them.
    pub lookup: Vec<String>,
    /// Decides `current_date` for as long as this compiled model is used.
    pub now: DateTime<Utc>,
}

/// How a model's result depends on the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clock {
    #[default]
    None,
    /// Through `current_date`. Compile it again after midnight.
    Date,
    /// Through `now()` or `current_time`.
    Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refreshed {
    /// Whether all input rows were read, instead of the changes.
    pub full: bool,
}

/// A SELECT compiled against the schemas of its inputs. It holds no rows, only caches and timings.
pub struct Model {
    session: Session,
    sql: String,
    options: ModelOptions,
    schema: SchemaRef,
    key: Option<Vec<String>>,
    inputs: BTreeMap<String, BTreeSet<String>>,
    lineage: Lineage,
    clock: Clock,
    uses_interval: bool,
    is_volatile: bool,
    program: Option<Program>,
    explanation: String,
    plan_hash: String,
    costs: Mutex<Costs>,
}

impl Session {
    pub fn compile(
        &self,
        catalog: &Catalog,
        sql: &str,
        options: &ModelOptions,
    ) -> Result<Model, SqlError> {
        let planned = plan::plan(self, catalog, sql, options.now, &any_interval())?;
        let schema = planned.stored_schema()?;
        let (program, explanation) = match self.rules_for(catalog, &planned, options) {
            Ok(program) => {
                let explanation = program.explain();
                (Some(program), explanation)
            }
            Err(reason) if options.lookup.is_empty() => {
                (None, format!("Full: runs the query and stores the difference, because {reason}"))
            }
            Err(reason) => {
                return Err(SqlError::new(format!(
                    "`lookup` cannot be used here, because {reason}"
                )));
            }
        };
        let key = program.as_ref().and_then(Program::key);
        let hashed = match planned.traits.clock {
            Clock::Instant => &planned.analyzed,
            _ => &planned.plan,
        };
        let state = program.as_ref().map(|program| program.state_schemas());
        let (shown, zone, lookup) = (hashed.display_indent_schema(), self.zone(), &options.lookup);
        let state =
            state.map(|schemas| schemas.iter().map(ToString::to_string).collect::<Vec<_>>());
        Ok(Model {
            plan_hash: parse::hash(&format!("{STATE_FORMAT} {zone} {lookup:?} {state:?} {shown}")),
            session: self.clone(),
            sql: sql.to_owned(),
            options: options.clone(),
            key: key.map(|key| key.iter().map(|c| schema.field(*c).name().clone()).collect()),
            inputs: planned.inputs()?,
            lineage: lineage::lineage(&planned.analyzed)?,
            clock: planned.traits.clock,
            uses_interval: planned.traits.uses_interval,
            is_volatile: planned.traits.volatile.is_some(),
            costs: Mutex::default(),
            schema,
            program,
            explanation,
        })
    }

    /// The error says why the query has to run in full.
    fn rules_for(
        &self,
        catalog: &Catalog,
        planned: &Planned,
        options: &ModelOptions,
    ) -> Result<Program> {
        let traits = &planned.traits;
        ensure!(!traits.uses_interval, "each interval is computed by itself");
        ensure!(traits.clock != Clock::Instant, "it reads the time of day");
        if let Some(name) = &traits.volatile {
            anyhow::bail!("{name}() gives another value each time");
        }
        Program::new(self, &planned.state, catalog, &planned.plan, &options.lookup)
    }
}

impl Model {
    /// In the lake's types.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Columns that the query keeps unique. They may hold NULL.
    pub fn key(&self) -> Option<&[String]> {
        self.key.as_deref()
    }

    /// The hidden tables that [`Self::refresh`] needs, which must commit with the model's own.
    pub fn state_schemas(&self) -> &[SchemaRef] {
        self.program.as_ref().map_or(&[], Program::state_schemas)
    }

    /// The tables it reads, also through views, each with the columns that are used.
    pub fn inputs(&self) -> &BTreeMap<String, BTreeSet<String>> {
        &self.inputs
    }

    /// For each of its columns, the input columns that the value is computed from.
    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    pub fn is_incremental(&self) -> bool {
        self.program.is_some()
    }

    /// Whether [`Self::run`] gives the stored rows. It does not with `lookup` or `random()`.
    pub fn is_repeatable(&self) -> bool {
        self.options.lookup.is_empty() && !self.is_volatile && self.clock != Clock::Instant
    }

    /// Whether it can keep what it derived from rows that later vanish from `input` without being
    /// among the changes. `only_grows` says that the input loses rows in no other way.
    pub fn outlasts(&self, input: &str, only_grows: bool) -> bool {
        self.clock == Clock::None
            && self.program.as_ref().is_some_and(|program| program.outlasts(input, only_grows))
    }

    /// Like [`Self::refresh`], but never in full, for a model that outlasts rows of its inputs.
    pub fn apply_changes(
        &self,
        before: &Catalog,
        after: &Catalog,
        table: &mut Draft,
        state: &mut [Draft],
    ) -> Result<()> {
        let program = self.program.as_ref().context("the model is not incremental")?;
        let past = self.past(before, after).context("the columns of an input have changed")?;
        program.refresh(&self.session, Some(&past), after, table, state)
    }

    /// How each step is kept up to date, or why the query runs in full.
    pub fn explain(&self) -> &str {
        &self.explanation
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// Whether the query uses `$start` or `$end`.
    pub fn uses_interval(&self) -> bool {
        self.uses_interval
    }

    /// Tables that were filled under another hash must be refreshed in full, with new state.
    pub fn plan_hash(&self) -> &str {
        &self.plan_hash
    }

    /// Runs the query from scratch. `interval` gives `$start` and `$end`.
    pub fn run(
        &self,
        catalog: &Catalog,
        now: DateTime<Utc>,
        interval: Option<Range<DateTime<Utc>>>,
    ) -> Result<Rows> {
        self.start(self.plan(catalog, now, interval)?)
    }

    fn plan(
        &self,
        catalog: &Catalog,
        now: DateTime<Utc>,
        interval: Option<Range<DateTime<Utc>>>,
    ) -> Result<Planned> {
        ensure!(interval.is_some() || !self.uses_interval, "$start and $end need an `interval`");
        let interval = interval.unwrap_or_else(any_interval);
        Ok(plan::plan(&self.session, catalog, &self.sql, now, &interval)?)
    }

    fn start(&self, Planned { state, plan, .. }: Planned) -> Result<Rows> {
        let plan = order_joins(&state, plan)?;
        self.session.block_on(Rows::start(&self.session, state, plan, self.schema.clone()))
    }

    /// Makes `table` equal to the query over `after`, changing only rows that differ.
    ///
    /// `before` has the inputs that `table` and `state` were last made from; without it the query
    /// runs in full. The drafts must have [`Self::schema`] and [`Self::state_schemas`], and are to
    /// be dropped after an error.
    pub fn refresh(
        &self,
        before: Option<&Catalog>,
        after: &Catalog,
        now: DateTime<Utc>,
        table: &mut Draft,
        state: &mut [Draft],
    ) -> Result<Refreshed> {
        let past = before.and_then(|before| self.past(before, after));
        let work = past.as_ref().map(Work::of);
        let Some(program) = &self.program else {
            let unchanged = work.is_some_and(|work| work.added + work.removed == 0);
            let full = !unchanged || !self.is_repeatable();
            if full {
                self.run_into(after, now, table)?;
            }
            return Ok(Refreshed { full });
        };
        ensure!(state.len() == self.state_schemas().len(), "the model's state tables are missing");
        // A full run would match every row anew.
        let may_choose = self.options.lookup.is_empty();
        let started = Instant::now();
        let mut full = work.is_none_or(|work| may_choose && self.costs.lock().prefer_full(work));
        if !full {
            match program.refresh(&self.session, past.as_ref(), after, table, state) {
                // The expression may have failed on a row that is leaving, and was never needed.
                Err(error)
                    if may_choose
                        && work.is_some_and(|work| work.removed > 0)
                        && matches!(error.downcast_ref(), Some(Failure::Expression(_))) =>
                {
                    full = true;
                }
                outcome => outcome?,
            }
        }
        if full {
            program.refresh(&self.session, None, after, table, state)?;
        }
        // A first load is left out, as it has no stored rows to compare with.
        if let Some(work) = work {
            self.costs.lock().record(work, full, started.elapsed());
        }
        Ok(Refreshed { full })
    }

    /// `None` if some input is not a later version of the same columns.
    fn past(&self, before: &Catalog, after: &Catalog) -> Option<Past<'_>> {
        let mut past = Past::new();
        for (name, columns) in &self.inputs {
            let (old, new) = (before.table(name)?, after.table(name)?);
            let identity = |table: &Table| {
                let (ids, schema) = (table.field_ids(), table.schema());
                let column = |name: &String| {
                    schema.column_with_name(name).map(|(at, f)| (ids[at], f.data_type().clone()))
                };
                (table.uuid(), columns.iter().map(column).collect::<Vec<_>>())
            };
            if identity(old) != identity(new) {
                return None;
            }
            past.insert(name, (old.clone(), new.changes_since(old)));
        }
        Some(past)
    }

    fn run_into(&self, catalog: &Catalog, now: DateTime<Utc>, table: &mut Draft) -> Result<()> {
        let rows = self.inputs.keys().filter_map(|name| catalog.table(name)).map(Table::rows).sum();
        let attempt = |planned: Planned| -> Result<Draft> {
            let mut draft = table.clone();
            if self.session.store_remotely(&planned.plan, rows, &mut draft)? {
                return Ok(draft);
            }
            let mut replacement = Replacement::new(draft.ids().clone(), &[]);
            for batch in self.start(planned)?.blocking() {
                replacement.add(&mut draft, &batch?).context("cannot store the result")?;
            }
            replacement.finish(&mut draft);
            Ok(draft)
        };
        *table = match attempt(self.plan(catalog, now, None)?) {
            // A query retries by itself only until its first rows are out.
            Err(error) if matches!(error.downcast_ref(), Some(Failure::OutOfMemory(_))) => {
                let mut planned = self.plan(catalog, now, None)?;
                avoid_hash_joins(&mut planned.state);
                attempt(planned)?
            }
            outcome => outcome?,
        };
        Ok(())
    }
}
