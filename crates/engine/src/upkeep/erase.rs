//! Removing rows for good.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, ensure};
use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use itertools::Itertools;
use lakefeed_ingest::DEAD_LETTERS;
use lakefeed_lake::{Commit, Draft, IdSet, ROW_ID, Snapshot, Table};
use lakefeed_sql::Condition;

use crate::columns::Columns;
use crate::commands::{ask_first, refuse};
use crate::model::{World, carry_erasure};
use crate::pipeline::Pipeline;
use crate::query::table_in;
use crate::report::counted;
use crate::setup::Context;
use crate::stored::{DEFINITIONS, STANDINGS, Shelf, State};
use crate::upkeep::outlived_inputs;
use crate::{Engine, Invalid, Outcome, Report};

/// By table, the conditions of the rows that must never come back.
const ERASURES: Shelf<BTreeSet<String>> = Shelf::named("erasures");

#[derive(Clone)]
struct Erasure {
    table: String,
    /// As it is stored.
    condition: String,
    /// A dead letter has no columns, so it matches by holding one of these.
    literals: Vec<String>,
}

impl Engine {
    pub(super) fn erase(&self, name: &str, text: &str, yes: bool) -> Result<Report> {
        let (context, control, head) = (self.context.clone(), self.control()?, self.snapshot());
        let _turn = control.take_turn();
        let table = table_in(&head, name)?;
        if DEFINITIONS.has(&head, name) || name.starts_with("system.") {
            return refuse(format!(
                "{name} is derived, so its rows would come back; erase them from the table that they come from"
            ));
        }
        let invalid = |error| Invalid(format!("--where: {error}"));
        context.session.condition(table.schema(), text).map_err(invalid)?;
        let erasure = Erasure {
            table: name.into(),
            condition: Condition::concealed(table.schema(), text).map_err(invalid)?,
            literals: Condition::literals(text).map_err(invalid)?,
        };
        if !yes {
            return erasure.preview(&context, &head);
        }
        drop((head, table));

        let present = erasure.clone();
        let (erased, dependants) = control.change(move |pipeline| present.start(pipeline))?;
        control.settle(&dependants)?;
        for model in &dependants {
            let standing = STANDINGS.get(&self.snapshot(), model)?.unwrap_or_default();
            ensure!(
                standing.built.is_none()
                    || matches!(standing.state, State::Current | State::Behind),
                "the rows are gone from {name}, but {model} is {} and may still have them\n\
                 hint: mend that, and run this command again to finish",
                standing.state
            );
        }

        let writer = control.writer()?;
        let mut tables = BTreeSet::from([name.to_owned(), DEAD_LETTERS.to_owned()]);
        for unit in dependants.iter().map(String::as_str).chain([name]) {
            let built = STANDINGS.get(&writer.head(), unit)?.and_then(|standing| standing.built);
            tables
                .extend(built.into_iter().flat_map(|built| built.hidden).chain([unit.to_owned()]));
        }
        let sinks = control.until(|pipeline| Ok(Some(pipeline.sinks.clone())))?;
        sinks.forget_removed(&writer)?;
        let halted = sinks.halt(&tables).map_err(|error| {
            anyhow!(
                "the rows are gone from {name}, but not from its history, since {error:#}\n\
                 hint: mend that, and run this command again to finish"
            )
        })?;
        let pinned = super::pins::pinned(&context, &writer.head())?;
        writer.purge(&tables, &pinned, |past| {
            let mut commit = erasure.removal(&context, past, Some(&erased))?;
            let mut world = World::of(past.clone().into())?;
            world.tables.extend(
                commit.drafts.iter().map(|draft| (draft.name().into(), draft.table().clone())),
            );
            carry_erasure(&context, name, world, &writer.head(), &mut commit)?;
            Ok(commit)
        })?;
        drop(halted);
        // The loop now lets go of the old files, which makes them free to delete.
        control.until(|pipeline| pipeline.follow_head().map(Some))?;
        let count = counted(erased.rows(), "row");
        drop(erased);
        super::expire(&context, &writer)?;
        let mut report =
            Report::message(format!("Erased {count} from {name}, its dependants and all history."));
        for (model, standing) in STANDINGS.all(&writer.head())? {
            if outlived_inputs(&writer.head(), &standing.built.unwrap_or_default())?
                .contains_key(name)
            {
                let text = format!(
                    "{model} keeps what it derived from rows that `retain` had already removed; rebuild it to drop that"
                );
                report.note(Outcome::Held, text);
            }
        }
        Ok(report)
    }
}

impl Erasure {
    fn preview(&self, context: &Context, head: &Snapshot) -> Result<Report> {
        let drafts = self.removal(context, head, None)?.drafts;
        let shown = drafts.iter().filter(|draft| !draft.is_hidden()).collect_vec();
        let rows = Columns::of(&shown)
            .text("table", |draft| draft.name())
            .count("rows", |draft| draft.changes().removed.len())
            .finish()?;
        let text = "This removes these rows for good, from every dependant and past snapshot too, and keeps \
            matching rows out from now on. History is thinned to its flushes and tags. It cannot be undone.";
        ask_first(rows, text.into())
    }

    /// Adds the removal to the next tick. Gives the erased rows, and the models that must follow.
    fn start(&self, pipeline: &mut Pipeline) -> Result<(Table, Vec<String>)> {
        let head = pipeline.world.head.clone();
        let commit = self.removal(&pipeline.context, &head, None)?;
        let erased = table_in(&head, &self.table)?.only(&commit.drafts[0].changes().removed);
        if !pipeline.offer("erase", commit) {
            let table = &self.table;
            return refuse(format!(
                "{table} is in the middle of a copy or a large transaction; try again after it"
            ));
        }

        let dependants = pipeline.wake_models().request(&self.table, |_| ());
        for name in &dependants {
            let Some(model) = DEFINITIONS.get(&head, name)? else { continue };
            pipeline.models.request(name, |orders| {
                orders.rebuild |= !model.header.lookup.is_empty();
                orders.due = true;
            });
            let built =
                STANDINGS.get(&head, name)?.and_then(|standing| standing.built).unwrap_or_default();
            built.covered.iter().for_each(|span| pipeline.models.redo(name, span));
        }
        Ok((erased, dependants))
    }

    /// Takes the rows out of one snapshot's table, which comes first, and out of what is kept
    /// beside it. `erased` finds them where the condition's columns had other names.
    fn removal(
        &self,
        context: &Context,
        snapshot: &Snapshot,
        erased: Option<&Table>,
    ) -> Result<Commit> {
        let mut conditions = ERASURES.get(snapshot, &self.table)?.unwrap_or_default();
        conditions.insert(self.condition.clone());
        let mut commit =
            Commit { state: vec![ERASURES.set(&self.table, &conditions)], ..Commit::default() };
        let (beside, _) = lakefeed_ingest::remains(snapshot, &self.table);
        for table in
            [&self.table].into_iter().chain(&beside).filter_map(|name| snapshot.table(name))
        {
            let mut draft = table.draft();
            if let Ok(condition) = context.session.condition(table.schema(), &self.condition) {
                draft.remove(&condition.matching(table)?);
            }
            if let Some(erased) = erased.filter(|erased| erased.uuid() == table.uuid()) {
                draft.remove(erased.ids());
            }
            commit.drafts.push(draft);
        }
        if let Some(letters) = snapshot.table(DEAD_LETTERS) {
            let mut draft = letters.draft();
            draft.remove(&self.letters(context, letters)?);
            commit.drafts.push(draft);
        }
        Ok(commit)
    }

    fn letters(&self, context: &Context, letters: &Table) -> Result<IdSet> {
        let source = context.source_of(&self.table).map(|(source, _)| source);
        let columns = ["source", "table_name", "raw"].map(|name| letters.schema().index_of(name));
        let columns: Vec<usize> = columns.into_iter().chain([Ok(ROW_ID)]).try_collect()?;
        let mut ids = Vec::new();
        for batch in letters.scan(&columns) {
            let batch = batch?;
            let [sources, tables, raws] =
                [0, 1, 2].map(|column| batch.column(column).as_string::<i32>());
            let rows = itertools::izip!(
                sources,
                tables,
                raws,
                batch.column(3).as_primitive::<UInt64Type>().values()
            );
            for (from, table, raw, id) in rows {
                let is_ours = table.map_or(from == source, |table| table == self.table);
                if is_ours
                    && self
                        .literals
                        .iter()
                        .any(|literal| has_word(raw.unwrap_or_default(), literal))
                {
                    ids.push(*id);
                }
            }
        }
        Ok(ids.into_iter().collect())
    }
}

/// Whether the word stands in the text with no letter or digit next to it.
fn has_word(text: &str, word: &str) -> bool {
    let stands_alone = |(at, _)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + word.len()..].starts_with(char::is_alphanumeric)
    };
    !word.is_empty() && text.match_indices(word).any(stands_alone)
}

/// Takes the rows that an earlier `erase` matches out of what a source has just delivered.
pub(crate) fn keep_erased_out(context: &Context, head: &Snapshot, draft: &mut Draft) -> Result<()> {
    let Some(conditions) = ERASURES.get(head, draft.name())? else { return Ok(()) };
    for text in conditions {
        // Without its columns, a condition matches nothing.
        let Ok(condition) = context.session.condition(draft.schema(), &text) else { continue };
        draft.expunge(&condition.matching(&draft.only(&draft.changes().added))?)?;
    }
    Ok(())
}
