//! Pausing the models, and putting them and the sources back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;
use lakefeed_ingest::{DEAD_LETTERS, Rewind, origins, rewind, set_origins};
use lakefeed_lake::{Commit, Draft, IdSet, Snapshot, Table};
use lakefeed_project::{Mode, SourceSettings};
use serde_json::json;

use super::tables::remove_table;
use super::{ask_first, refuse};
use crate::columns::Columns;
use crate::model::{continues, same};
use crate::report::counted;
use crate::stored::{ALL_MODELS, DEFINITIONS, KEYS, LOADED, PAUSES, STANDINGS, State};
use crate::{Engine, Report};

impl Engine {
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

    pub(super) fn rollback(&self, when: &str, sources: bool, yes: bool) -> Result<Report> {
        let control = self.control()?;
        let (_turn, target) = (control.take_turn(), self.snapshot_at(Some(when))?);
        let (number, head) = (target.number(), self.snapshot());
        let models = |snapshot: &Snapshot| {
            snapshot.state(DEFINITIONS.namespace).keys().cloned().collect::<BTreeSet<_>>()
        };
        let rewound = if sources { self.rewindable(&head, &target)? } else { Vec::new() };
        let raw = rewound
            .iter()
            .flat_map(|(_, rewind)| &rewind.tables)
            .filter(|name| !name.starts_with('_'));
        let names = raw.chain(models(&head).union(&models(&target))).cloned().collect_vec();
        let rows = Columns::of(&names)
            .text("table", |name| name)
            .text("action", |name| {
                if DEFINITIONS.has(&target, name) || target.table(name).is_some() {
                    "restore"
                } else {
                    "remove"
                }
            })
            .count("rows_now", |name| head.table(name).map(Table::rows))
            .count("rows_then", |name| target.table(name).map(Table::rows))
            .finish()?;
        let time = self.context.calendar.show(target.created_at());
        if !yes {
            return ask_first(
                rows,
                format!(
                    "This puts {} back to snapshot {number} of {time}, and pauses the models.",
                    counted(names.len() as u64, "table")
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
        let stopped = rewound.iter().map(|(name, _)| *name).collect_vec();
        self.while_stopped(&stopped, || {
            let head = self.snapshot();
            let mut commit = self.restoring(&head, &target, &reason)?;
            let letters = self.rewinding(&head, &target, &stopped, &mut commit)?;
            control.change(move |pipeline| {
                // Other sources may have added dead letters meanwhile.
                commit.drafts.extend(letters(&pipeline.world.head)?);
                let head = pipeline.writer.commit(commit)?;
                pipeline.models.reload(&head)?;
                pipeline.follow_head()
            })
        })?;
        let message = format!(
            "The models are as at snapshot {number}, and paused. `lakefeed rollback {}{}` undoes this.",
            before.number(),
            if sources { " --sources" } else { "" }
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
                self.restore(head, target, table, &mut commit)?;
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

    /// The sources that have moved since `target`, if each of them can read the same again.
    fn rewindable(&self, head: &Snapshot, target: &Snapshot) -> Result<Vec<(&str, Rewind)>> {
        let mut moved = Vec::new();
        for (name, settings) in &self.project().settings.sources {
            let rewind = rewind(head, target, name)?;
            let is_unchanged = |table: &String| match (head.table(table), target.table(table)) {
                (Some(now), Some(then)) => same(then, now),
                (now, then) => now.or(then).is_none_or(|table| table.rows() == 0),
            };
            if rewind.tables.iter().all(is_unchanged) && rewind.letters[0] == rewind.letters[1] {
                continue;
            }
            let cause = match settings {
                SourceSettings::Http(_) => "nobody would post its records again",
                SourceSettings::Postgres(database) if database.mode == Mode::Cdc => {
                    "its server has let go of that log"
                }
                _ => {
                    moved.push((name.as_str(), rewind));
                    continue;
                }
            };
            return refuse(format!(
                "the source {name} cannot be rewound, since {cause}; leave out --sources"
            ));
        }
        Ok(moved)
    }

    /// Adds the stopped sources to the commit, and gives the way to their dead letters' draft.
    fn rewinding(
        &self,
        head: &Snapshot,
        target: &Snapshot,
        sources: &[&str],
        commit: &mut Commit,
    ) -> Result<impl FnOnce(&Snapshot) -> Result<Option<Draft>> + use<>> {
        let (mut gone, mut back) = (IdSet::default(), IdSet::default());
        for source in sources {
            let Rewind { tables, mut state, letters: [now, then] } = rewind(head, target, source)?;
            for table in &tables {
                self.restore(head, target, table, commit)?;
                commit.state.push(LOADED.as_in(target, table));
                // Its checks have not seen this change, so they start afresh.
                if let Some(mut checks) = STANDINGS.get(head, table)? {
                    checks.built.iter_mut().for_each(|built| built.plans.clear());
                    commit.state.push(STANDINGS.set(table, &checks));
                }
            }
            commit.state.append(&mut state);
            (gone, back) = (gone.union(&now.minus(&then)), back.union(&then.minus(&now)));
        }
        let letters = target.table(DEAD_LETTERS).map(|table| table.only(&back));
        Ok(move |head: &Snapshot| {
            let Some(mut draft) = head.table(DEAD_LETTERS).map(Table::draft) else {
                return Ok(None);
            };
            draft.remove(&gone);
            letters.iter().try_for_each(|letters| copy(letters, &mut draft).map(drop))?;
            Ok(Some(draft))
        })
    }

    /// Gives a table the columns and rows that it has in `target`, or drops it.
    fn restore(
        &self,
        head: &Snapshot,
        target: &Snapshot,
        name: &str,
        commit: &mut Commit,
    ) -> Result<()> {
        commit.state.push(KEYS.as_in(target, name));
        let Some(then) = target.table(name) else {
            commit.dropped.extend(head.table(name).map(|_| name.to_owned()));
            commit.state.extend(set_origins(head, name, &IdSet::default(), &[])?);
            return Ok(());
        };
        let mut draft = match head.table(name) {
            Some(now) => now.draft(),
            None => self.lake().create_table(name, then.schema())?,
        };
        if continues(then, &draft) && continues(&draft, then) {
            draft.remove(&draft.ids().minus(then.ids()));
        } else {
            draft.clear();
            draft.set_schema(then.schema())?;
        }
        draft.set_layout(then.layout().clone())?;
        // An id never comes back to life, so rows that had gone are copied, each origin's apart.
        let (kept, mut origins) = (draft.ids().clone(), origins(target, name)?);
        let mut back = then.ids().minus(&kept);
        for (_, ids) in &mut origins {
            let copies = copy(&then.only(&back.intersection(ids)), &mut draft)?;
            back = back.minus(ids);
            *ids = kept.intersection(ids).union(&copies);
        }
        copy(&then.only(&back), &mut draft)?;
        commit.state.extend(set_origins(head, name, draft.ids(), &origins)?);
        commit.drafts.push(draft);
        Ok(())
    }
}

/// Appends a table's rows, and gives their new ids.
fn copy(from: &Table, to: &mut Draft) -> Result<IdSet> {
    let mut ids = IdSet::default();
    for batch in from.scan(&from.all_columns()) {
        ids.insert_range(to.append(&batch?)?);
    }
    Ok(ids)
}
