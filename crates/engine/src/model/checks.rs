//! Judges a run's result before it commits.

use std::time::Duration;

use anyhow::{Context, Result};
use arrow::array::{Array, AsArray};
use arrow::datatypes::Int64Type;
use itertools::Itertools;
use lakefeed_lake::{IdSet, Table};
use lakefeed_project::{Check, OnFail, Rule, Share};

use super::check_sql;
use super::job::Job;
use super::unit::{digest, same};
use crate::calendar::Time;
use crate::columns::json_rows;
use crate::graph::unknown;
use crate::stored::{Cause, CheckFailure, CheckResult, Fault};

const SAMPLE_ROWS: usize = 3;

/// What is wrong, and whether any of it is new since the last good run.
type Finding = Option<(CheckFailure, bool)>;

impl Job {
    /// Rows are set aside from the table `all`. Every other check looks at `passed`.
    pub(super) fn check(&mut self, all: &str, passed: &str) -> Result<(), Fault> {
        let mut blocking = Vec::new();
        for check in
            self.unit.checks().into_iter().unique_by(|check| serde_json::json!(check).to_string())
        {
            let table = if check.on_fail == OnFail::Quarantine { all } else { passed };
            let previous = self.previous.checks.iter().find(|result| result.name == check.name);
            let previous = previous.and_then(|result| result.failure.clone());
            let was_accepted = previous.as_ref().is_some_and(|failure| failure.accepted);
            let (finding, failures) = match check_sql::failures(&check, table) {
                _ if self.is_implied(&check.rule, table) => (None, None),
                Some(sql) => {
                    // Named after all that decides, so that a changed check judges every row anew.
                    let target = self.unit.hidden(&digest(&format!("{sql} {:?}", check.on_fail)));
                    self.step(&target, &sql, &check.name)?;
                    (self.failing_rows(&target, previous.as_ref())?, Some(target))
                }
                None => {
                    let detail = self.judge_table(&check, table, previous.as_ref())?;
                    (detail.map(|detail| (self.failure(detail), !was_accepted)), None)
                }
            };
            let failure = finding.map(|(mut failure, is_new)| {
                failure.since = previous.map_or(self.now, |previous| previous.since);
                failure.accepted =
                    check.on_fail == OnFail::Block && (self.orders.accept || !is_new);
                if check.on_fail == OnFail::Block && !failure.accepted {
                    let example = failure.sample.first().map(|row| format!(", such as {row}"));
                    blocking.push(format!(
                        "{} fails: {}{}",
                        check.name,
                        failure.detail,
                        example.unwrap_or_default()
                    ));
                }
                failure
            });
            self.made.checks.push(CheckResult {
                name: check.name,
                on_fail: check.on_fail,
                table: failures,
                failure,
            });
        }
        if blocking.is_empty() {
            return Ok(());
        }
        let hint =
            format!("mend the data, or let it through with `lakefeed accept {}`", self.unit.name());
        Err(Cause::Check.fault(format!("the check {}\nhint: {hint}", blocking.join("; "))))
    }

    /// Whether the way that the table is made already guarantees the rule.
    fn is_implied(&self, rule: &Rule, table: &str) -> bool {
        let (Rule::Unique(columns), Some(key)) = (rule, self.keys.get(table)) else { return false };
        let exists = |name: &String| self.after[table].schema().index_of(name).is_ok();
        !key.is_empty()
            && key.iter().all(|name| columns.contains(name))
            && columns.iter().all(exists)
    }

    fn failure(&self, detail: String) -> CheckFailure {
        CheckFailure { since: self.now, detail, rows: None, sample: Vec::new(), accepted: false }
    }

    fn failing_rows(&self, target: &str, previous: Option<&CheckFailure>) -> Result<Finding> {
        let (table, stored) = (&self.after[target], self.head.table(target));
        if table.rows() == 0 {
            return Ok(None);
        }
        let added =
            stored.map_or_else(|| table.ids().clone(), |stored| table.changes_since(stored).added);
        if let Some(previous) =
            previous.filter(|old| added.is_empty() && old.rows == Some(table.rows()))
        {
            return Ok(Some((previous.clone(), false)));
        }
        let shown = if added.is_empty() { table.ids() } else { &added };
        let shown: Vec<u64> = shown.iter().take(SAMPLE_ROWS).collect();
        let failure = CheckFailure {
            rows: Some(table.rows()),
            sample: json_rows(&table.take(&shown, &table.all_columns())?)?,
            ..self.failure(crate::report::counted(table.rows(), "row"))
        };
        Ok(Some((failure, !added.is_empty())))
    }

    /// What is wrong with the table as a whole, if anything.
    fn judge_table(
        &mut self,
        check: &Check,
        name: &str,
        previous: Option<&CheckFailure>,
    ) -> Result<Option<String>, Fault> {
        let table = self.after[name].clone();
        let period = match &check.rule {
            Rule::NullRate { column, max, rows } => {
                let position = table.schema().index_of(column).map_err(|_| {
                    let columns = table.schema().fields().iter().map(|field| field.name());
                    let (file, message) =
                        (self.unit.model.file.display(), unknown("column", column, columns));
                    Cause::Definition.fault(format!("{file}: {}: {message}", check.name))
                })?;
                return Ok(null_rate(&table, position, *max, *rows)?);
            }
            Rule::Freshness { max_age: period, .. }
            | Rule::RowCountChange { window: period, .. } => period.0,
            _ => return Ok(None),
        };
        // These scan the table, so while they pass they run by the clock and not for each change.
        if let Some(time) =
            self.orders.next_look.filter(|time| self.now < *time && previous.is_none())
        {
            self.again_at(time);
            return Ok(None);
        }
        self.again_at(
            self.now + (period / 10).clamp(Duration::from_secs(1), Duration::from_secs(60)),
        );
        let detail = match &check.rule {
            Rule::Freshness { max_age, time } => {
                let newest = match time {
                    Some(column) => self
                        .number(check, &check_sql::newest(name, column))?
                        .and_then(Time::from_timestamp_micros),
                    None => Some(self.changed_at(&table)?),
                };
                match newest {
                    Some(newest) if self.now - max_age.0 <= newest => None,
                    Some(newest) => Some(format!(
                        "the newest data is from {}",
                        self.context.calendar.show(newest)
                    )),
                    None => Some("there is no data".into()),
                }
            }
            Rule::RowCountChange { max, time, window, versus } => {
                let now = self.now;
                let mut count = |end: Time| {
                    self.number(check, &check_sql::count_between(name, time, end - window.0, end))
                };
                let (recent, earlier) =
                    (count(now)?.unwrap_or(0), count(now - versus.0)?.unwrap_or(0));
                let is_off = earlier > 0
                    && (recent - earlier).abs() as f64 > earlier as f64 * max.fraction();
                is_off.then(|| format!("{recent} rows in the last {window}, against {earlier} in the same time {versus} earlier"))
            }
            _ => None,
        };
        Ok(detail)
    }

    fn changed_at(&self, table: &Table) -> Result<Time> {
        match self.head.table(table.name()).filter(|stored| same(stored, table)) {
            Some(stored) => Ok(self.context.lake.record(stored.version())?.created_at),
            None => Ok(self.now),
        }
    }

    /// The result of a query that gives one integer.
    fn number(&mut self, check: &Check, sql: &str) -> Result<Option<i64>, Fault> {
        let plan = self.compile_derived(&check.name, sql, &check.name)?;
        let mut batches = plan.compiled.run(&self.catalog(), self.now, None)?.blocking();
        let batch = batches.find(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        let batch = batch.context("the check's query gave no row")??;
        Ok(batch.column(0).as_primitive::<Int64Type>().iter().next().flatten())
    }
}

fn null_rate(table: &Table, column: usize, max: Share, rows: u64) -> Result<Option<String>> {
    let recent = newest_ids(table.ids(), rows);
    let nulls = table.read(&recent, &[column]).map_ok(|batch| batch.column(0).logical_null_count());
    let (nulls, rows) = (nulls.sum::<Result<usize>>()?, recent.len());
    let is_over = nulls as f64 > rows as f64 * max.fraction();
    Ok(is_over.then(|| format!("{nulls} of the last {rows} rows are NULL")))
}

/// The greatest `count` ids, which are those of the rows written last.
fn newest_ids(ids: &IdSet, count: u64) -> IdSet {
    const END: u64 = 1 << 62;
    let (mut low, mut high) = (0, END);
    while low < high {
        let middle = low + (high - low) / 2;
        if ids.count_in(middle..END) > count {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    let mut end = low + 1;
    while ids.count_in(end..END) > 0 {
        end += end - low;
    }
    ids.intersection(&(low..end).into())
}
