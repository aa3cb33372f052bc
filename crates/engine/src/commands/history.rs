//! Commands that name, compare and restore past snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch};
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;
use lakefeed_lake::{Commit, Draft, IdSet, Replacement, Snapshot, Table, conform_batch};
use serde_json::json;

use super::tables::remove_table;
use super::verify::Tally;
use super::{ask_first, refuse};
use crate::columns::Columns;
use crate::model::{continues, same};
use crate::query::table_in;
use crate::report::counted;
use crate::stored::{ALL_MODELS, DEFINITIONS, KEYS, PAUSES, STANDINGS, State, TAGS};
use crate::{Engine, Report};

impl Engine {
    pub(super) fn tag(&self, name: String, when: Option<&str>, delete: bool) -> Result<Report> {
        let control = self.control()?;
        let (_turn, head) = (control.take_turn(), self.snapshot());
        let number = when.map_or(Ok(head.number()), |when| self.number_at(&head, when))?;
        let is_word = name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        let (change, message) = match TAGS.get(&head, &name)? {
            Some(old) if delete => {
                (TAGS.remove(&name), format!("Snapshot {old} is no longer tagged {name}."))
            }
            None if delete => return refuse(format!("there is no tag {name}")),
            Some(old) if old != number => {
                return refuse(format!(
                    "{name} already names snapshot {old}; `lakefeed tag {name} --delete` frees it"
                ));
            }
            _ if !is_word => {
                return refuse(
                    "a tag starts with a letter, and goes on in letters, digits, `_`, `-` and `.`",
                );
            }
            _ => (TAGS.set(&name, &number), format!("Snapshot {number} is tagged {name}.")),
        };
        control.change(|pipeline| {
            pipeline.record("tag");
            pipeline.pending.state.push(change);
            Ok(Report::message(message))
        })
    }

    pub(super) fn diff(&self, name: &str, from: &str, to: Option<&str>) -> Result<Report> {
        let (older, newer) = (self.snapshot_at(Some(from))?, self.snapshot_at(to)?);
        let (old, new) = match (table_in(&older, name), table_in(&newer, name)) {
            (Ok(old), Ok(new)) if continues(&old, &new) || continues(&new, &old) => {
                let changes = new.changes_since(&old);
                (old.only(&changes.removed), new.only(&changes.added))
            }
            (Ok(old), Ok(new)) => (old, new),
            (Ok(old), Err(_)) => (old.clone(), old.only(&IdSet::default())),
            (Err(_), new) => new.map(|new| (new.only(&IdSet::default()), new))?,
        };
        let (removed, added) = difference(&old, &new)?;
        let key = KEYS.get(&newer, name)?.unwrap_or_default();
        let (rows, changed) = labelled(&removed, &added, &key)?;
        let [added, removed] = [added, removed].map(|rows| rows.num_rows() - changed);
        let (from, to) = (older.number(), newer.number());
        let summary = format!(
            "From snapshot {from} to {to}: {added} added, {removed} removed, {changed} changed."
        );
        Ok(Report { messages: vec![summary], ..rows.into() })
    }

    pub(super) fn pause(&self) -> Result<Report> {
        self.set_pause(
            Some("a person paused the models; `lakefeed resume` lets them go on"),
            "pause",
        )?;
        Ok(Report::message("The models are paused. Sources go on."))
    }

    pub(super) fn resume(&self) -> Result<Report> {
        let names = self.set_pause(None, "resume")?;
        self.follow_through(&names, Report::message("The models go on."))
    }

    /// Gives the names of all units, with none of which a run is in progress if they are paused.
    fn set_pause(&self, reason: Option<&str>, operation: &'static str) -> Result<Vec<String>> {
        let reason = reason.map(str::to_owned);
        self.control()?.change(move |pipeline| {
            pipeline.record(operation);
            pipeline.pending.state.push(
                reason
                    .as_ref()
                    .map_or(PAUSES.remove(ALL_MODELS), |reason| PAUSES.set(ALL_MODELS, reason)),
            );
            match reason {
                Some(_) => pipeline.models.abandon_runs(),
                None => pipeline.wake_models().request_all(),
            }
            pipeline.world.pause = reason;
            Ok(pipeline.models.names())
        })
    }

    pub(super) fn rollback(&self, when: &str, yes: bool) -> Result<Report> {
        let control = self.control()?;
        let (_turn, target) = (control.take_turn(), self.snapshot_at(Some(when))?);
        let (number, head) = (target.number(), self.snapshot());
        let models = |snapshot: &Snapshot| {
            snapshot.state(DEFINITIONS.namespace).keys().cloned().collect::<BTreeSet<_>>()
        };
        let names = models(&head).union(&models(&target)).cloned().collect_vec();
        let rows = Columns::of(&names)
            .text("model", |name| name)
            .text(
                "action",
                |name| if DEFINITIONS.has(&target, name) { "restore" } else { "remove" },
            )
            .count("rows_now", |name| head.table(name).map(Table::rows))
            .count("rows_then", |name| target.table(name).map(Table::rows))
            .finish()?;
        let time = self.context.calendar.show(target.created_at());
        if !yes {
            return ask_first(
                rows,
                format!(
                    "This puts {} back to snapshot {number} of {time}, and pauses them.",
                    counted(names.len() as u64, "model")
                ),
            );
        }
        if let Some(name) = models(&target)
            .iter()
            .find(|name| head.table(name).is_some() && !DEFINITIONS.has(&head, name))
        {
            return refuse(format!("{name} was a model then, and is another kind of table now"));
        }

        // Paused, the models' tables stand still while their old rows are copied.
        let reason =
            format!("rolled back to snapshot {number}; `lakefeed resume` lets the models go on");
        self.set_pause(Some(&reason), "pause")?;
        let before = self.snapshot();
        let commit = self.restoring(&before, &target, &reason)?;
        control.change(move |pipeline| {
            let head = pipeline.writer.commit(commit)?;
            pipeline.models.reload(&head)?;
            pipeline.follow_head()
        })?;
        let message = format!(
            "The models are as at snapshot {number}, and paused. `lakefeed rollback {}` undoes this.",
            before.number()
        );
        Ok(Report { messages: vec![message], ..rows.into() })
    }

    /// The commit that gives every model its rows and definition of `target`.
    fn restoring(&self, head: &Snapshot, target: &Snapshot, reason: &str) -> Result<Commit> {
        let mut commit = Commit {
            note: json!({"operation": "rollback", "to": target.number()}),
            ..Commit::default()
        };
        let definitions = DEFINITIONS.all(target)?;
        for name in
            head.state(DEFINITIONS.namespace).keys().filter(|name| !definitions.contains_key(*name))
        {
            remove_table(head, name, &mut commit)?;
        }
        for (name, definition) in &definitions {
            let mut standing = STANDINGS.get(target, name)?.unwrap_or_default();
            let built = standing.built.get_or_insert_default();
            let hidden_now = STANDINGS
                .get(head, name)?
                .and_then(|standing| standing.built)
                .unwrap_or_default()
                .hidden;
            for table in hidden_now.union(&built.hidden).chain([name]) {
                commit.state.push(
                    KEYS.get(target, table)?
                        .map_or(KEYS.remove(table), |key| KEYS.set(table, &key)),
                );
                match target.table(table) {
                    Some(then) => commit.drafts.push(self.restored(head.table(table), then)?),
                    None => commit.dropped.extend(head.table(table).map(|_| table.clone())),
                }
            }
            // Restored rows have new ids, so no change leads from here: the next run is in full.
            built.plans.clear();
            let versions = built
                .inputs
                .iter()
                .filter_map(|input| Some((input.clone(), target.table(input)?.version())));
            standing.inputs_at = versions.chain(standing.inputs_at).collect::<BTreeMap<_, _>>();
            (standing.state, standing.reason, standing.fault) =
                (State::Paused, Some(reason.into()), None);
            commit
                .state
                .extend([DEFINITIONS.set(name, definition), STANDINGS.set(name, &standing)]);
        }
        Ok(commit)
    }

    /// A draft of the table `now` with the columns and rows of `then`.
    fn restored(&self, now: Option<&Table>, then: &Table) -> Result<Draft> {
        let mut draft = now.map_or_else(
            || self.lake().create_table(then.name(), then.schema()),
            |now| Ok(now.draft()),
        )?;
        if same(&draft, then) {
            return Ok(draft);
        }
        let (gone, back) = match continues(then, &draft) && continues(&draft, then) {
            true => (draft.ids().minus(then.ids()), then.ids().minus(draft.ids())),
            false => {
                draft.clear();
                draft.set_schema(then.schema())?;
                (IdSet::default(), then.ids().clone())
            }
        };
        draft.set_layout(then.layout().clone())?;
        let mut replacement = Replacement::new(gone, &[]);
        then.read(&back, &then.all_columns())
            .try_for_each(|batch| replacement.add(&mut draft, &batch?))?;
        replacement.finish(&mut draft);
        Ok(draft)
    }
}

/// The rows that only `old` has and those that only `new` has, by value and with the same columns.
fn difference(old: &Table, new: &Table) -> Result<(RecordBatch, RecordBatch)> {
    let read = |table: &Table| {
        anyhow::Ok(concat_batches(
            table.schema(),
            &table.scan(&table.all_columns()).collect::<Result<Vec<_>>>()?,
        )?)
    };
    if old.schema() == new.schema() {
        let mut tally = Tally::new(old, &[lakefeed_ingest::INGESTED_AT]);
        let added = tally.expect(&read(new)?)?;
        return Ok((read(&old.only(&tally.surplus()))?, added));
    }
    // A column of two types is shown as text.
    let both = new.schema().fields().iter().chain(old.schema().fields());
    let fields = both.clone().unique_by(|field| field.name()).map(|field| {
        let differs = both
            .clone()
            .any(|other| other.name() == field.name() && other.data_type() != field.data_type());
        Field::new(
            field.name(),
            if differs { DataType::Utf8 } else { field.data_type().clone() },
            true,
        )
    });
    let schema = Arc::new(Schema::new(fields.collect_vec()));
    Ok((conform_batch(&read(old)?, &schema)?, conform_batch(&read(new)?, &schema)?))
}

/// Both, with a first column that says what became of each row. Also counts the changed keys.
fn labelled(
    removed: &RecordBatch,
    added: &RecordBatch,
    key: &[String],
) -> Result<(RecordBatch, usize)> {
    let mut rows = concat_batches(&removed.schema(), [removed, added])?;
    let mut order = (0..rows.num_rows()).collect_vec();
    let mut is_changed = vec![false; rows.num_rows()];
    let keys = key.iter().filter_map(|name| rows.column_by_name(name).cloned()).collect_vec();
    if !keys.is_empty() {
        let position: ArrayRef =
            Arc::new(arrow::array::UInt64Array::from_iter_values(0..rows.num_rows() as u64));
        let columns = keys
            .iter()
            .chain([&position])
            .map(|values| SortColumn { values: values.clone(), options: None });
        let sorted = lexsort_to_indices(&columns.collect_vec(), None)?;
        (order, rows) = (
            sorted.values().iter().map(|row| *row as usize).collect(),
            take_record_batch(&rows, &sorted)?,
        );
        let equal = lakefeed_lake::keys_comparator(&keys, &keys)?;
        for (from, to) in order.iter().copied().tuple_windows() {
            if from < removed.num_rows() && to >= removed.num_rows() && equal(from, to) {
                (is_changed[from], is_changed[to]) = (true, true);
            }
        }
    }
    let labels = order.iter().map(|row| match (*row < removed.num_rows(), is_changed[*row]) {
        (true, false) => "removed",
        (true, true) => "changed_from",
        (false, true) => "changed_to",
        (false, false) => "added",
    });
    let labels: ArrayRef = Arc::new(StringArray::from_iter_values(labels));
    let columns = rows
        .schema_ref()
        .fields()
        .iter()
        .map(|field| field.name().as_str())
        .zip(rows.columns().iter().cloned());
    let rows = RecordBatch::try_from_iter([("_change", labels)].into_iter().chain(columns))?;
    Ok((rows, is_changed.iter().filter(|is_changed| **is_changed).count() / 2))
}
