//! Commands that mend what a source delivered, or let it through.

use anyhow::{Result, bail};
use itertools::Itertools;
use lakefeed_ingest::{DEAD_LETTERS, read_again, stored_letters};
use lakefeed_project::SourceSettings;

use super::{ask_first, refuse};
use crate::columns::Columns;
use crate::graph::unknown;
use crate::pipeline::{Pipeline, start};
use crate::query::table_in;
use crate::report::counted;
use crate::stored::{ACCEPTS, Cause, DEFINITIONS, PLAIN, RESYNCS, STANDINGS, State};
use crate::{Engine, LetterAction, Report};

impl Engine {
    pub(super) fn accept(&self, table: String, by: String) -> Result<Report> {
        let (project, now) = (self.reload()?, self.context.now());
        let file = project.models.into_iter().find(|model| model.name == table);
        let (names, what) = self.control()?.change(move |pipeline| {
            let standing = STANDINGS.get(&pipeline.world.head, &table)?;
            let fault = standing.as_ref().and_then(|standing| standing.fault.clone());
            let check = fault
                .clone()
                .filter(|fault| fault.cause == Cause::Check)
                .map(|fault| fault.message);
            let drift = pipeline.world.holds.get(&table).cloned();
            let Some(what) = drift.clone().or(check.clone()) else {
                return match (standing, fault) {
                    (_, Some(fault)) if fault.cause != Cause::NotYet => refuse(format!(
                        "no check holds {table}, so there is nothing to accept: {}",
                        fault.message
                    )),
                    (Some(standing), _) if standing.state == State::Held => refuse(format!(
                        "accept what holds it instead: {}",
                        standing.reason.unwrap_or_default()
                    )),
                    (Some(_), _) => refuse(format!("nothing holds {table}")),
                    (None, _) => table_in(&pipeline.world.head, &table)
                        .and_then(|_| refuse(format!("nothing holds {table}"))),
                };
            };
            if let Some((source, _)) =
                pipeline.context.clone().source_of(&table).filter(|_| drift.is_some())
            {
                pipeline.source(source)?.ingest.accept(&table);
            }
            // An edit that a check has held is not stored, and a process of its own lacks it.
            if let Some(model) = file.filter(|_| !pipeline.models.is_applied(&table)) {
                pipeline.wake_models().apply_one(model.into());
            }
            let what = what.lines().next().unwrap_or_default().to_owned();
            pipeline.record("accept");
            pipeline.pending.note["by"] = by.as_str().into();
            pipeline.pending.state.push(ACCEPTS.set(&table, &(by, now, what.clone())));
            Ok((
                pipeline.wake_models().request(&table, |orders| orders.accept = check.is_some()),
                what,
            ))
        })?;
        self.control()?.until(|pipeline| Ok(pipeline.has_applied_commands().then_some(())))?;
        self.follow_through(&names, Report::message(format!("Accepted: {what}")))
    }

    pub(super) fn resync(&self, table: String, yes: bool) -> Result<Report> {
        let head = self.snapshot();
        if DEFINITIONS.has(&head, &table) {
            return refuse(format!("{table} is a model; `lakefeed rebuild {table}` runs it again"));
        }
        let source = self.context.source_of(&table).filter(|_| !PLAIN.has(&head, &table));
        let is_named =
            source.is_some_and(|(name, settings)| settings.tables(name).contains(&table));
        if !is_named {
            table_in(&head, &table)?;
        }
        let source = match source {
            None => return refuse(format!("no source fills {table}")),
            Some((_, SourceSettings::Http(_))) => {
                return refuse(format!(
                    "records are posted to {table}, so there is nothing to read again"
                ));
            }
            Some((source, _)) => source.to_owned(),
        };
        if !yes {
            let name = table.clone();
            let below = self.control()?.until(move |pipeline| {
                Ok(Some(
                    pipeline
                        .models
                        .graph
                        .downstream(&name)
                        .into_iter()
                        .map(str::to_owned)
                        .collect_vec(),
                ))
            })?;
            let names = [table.clone()].into_iter().chain(below).collect_vec();
            let rows = Columns::of(&names)
                .text("table", |name| name)
                .text("action", |name| if *name == table { "resync" } else { "follow" })
                .count("rows", |name| head.table(name).map(|table| table.rows()))
                .finish()?;
            return ask_first(
                rows,
                format!(
                    "This reads {table} again from {source}. Rows that are no longer there will go."
                ),
            );
        }
        self.read_again(&source, vec![table])
    }

    /// Resyncs tables of one source, and waits for them and their dependants.
    pub(super) fn read_again(&self, source: &str, tables: Vec<String>) -> Result<Report> {
        let control = self.control()?;
        let (name, asked) = (source.to_owned(), tables.clone());
        control.change(move |pipeline| {
            let source = pipeline.source(&name)?;
            source.once.get_or_insert(true);
            source.restart();
            pipeline.record("resync");
            pipeline.pending.state.extend(asked.iter().map(|table| RESYNCS.set(table, &name)));
            Ok(())
        })?;
        let (name, asked) = (source.to_owned(), tables.clone());
        let names = control.until(move |pipeline| {
            let left = asked.iter().find(|table| RESYNCS.has(&pipeline.world.head, table)).cloned();
            let (status, source) = (pipeline.live.source(&name), pipeline.source(&name)?);
            let is_over = source.is_at_rest();
            let Some(table) = left else {
                let is_done = is_over || source.once == Some(false);
                return Ok(is_done.then(|| asked.iter().flat_map(|table| pipeline.models.request(table, |_| ())).collect_vec()));
            };
            let stop = status.progress().stopped_tables.remove(&table);
            match stop.or(status.error).or(is_over.then(|| format!("the source {name} ended without it"))) {
                Some(reason) => bail!("{table} was not read again: {reason}\nThe request stands for the source's next start."),
                None => Ok(None),
            }
        })?;
        let head = self.snapshot();
        let rows =
            |table: &String| counted(head.table(table).map_or(0, |table| table.rows()), "row");
        let messages = tables
            .iter()
            .map(|table| format!("{table} was read again, and has {}.", rows(table)))
            .collect();
        self.follow_through(&names, Report { messages, ..Report::default() })
    }

    pub(super) fn dead_letters(
        &self,
        action: LetterAction,
        source: Option<String>,
    ) -> Result<Report> {
        let known = &self.project().settings.sources;
        if let Some(name) = source.as_ref().filter(|name| !known.contains_key(*name)) {
            return refuse(unknown("source", name, known.keys()));
        }
        if action == LetterAction::List {
            let sql = format!(
                "select source, position, table_name, field, reason, raw, rejected_at from {DEAD_LETTERS} \
                 where cast($1 as varchar) is null or source = $1 order by rejected_at"
            );
            return self.select(&sql, vec![lakefeed_sql::ScalarValue::Utf8(source)], None);
        }
        let (control, mut report, mut tables) = (self.control()?, Report::default(), Vec::new());
        let _turn = control.take_turn();
        for name in known.keys().filter(|name| source.as_ref().is_none_or(|source| source == *name))
        {
            let count = || {
                anyhow::Ok(
                    stored_letters(&self.snapshot(), name)?
                        .iter()
                        .map(|group| group.letters.len() as u64)
                        .sum::<u64>(),
                )
            };
            let before = count()?;
            if before == 0 {
                continue;
            }
            tables.extend(self.while_stopped(&[name], || self.settle_letters(name, action))?);
            let (left, letters) = (count()?, counted(before, "dead letter"));
            report.messages.push(match action {
                LetterAction::Replay => {
                    format!("{name}: replayed {letters}; {left} still cannot be read.")
                }
                _ => format!("{name}: discarded {letters}."),
            });
        }
        if report.messages.is_empty() {
            report.messages.push("There are no dead letters.".into());
        }
        let names = control.change(move |pipeline| {
            let below = tables
                .iter()
                .flat_map(|table| pipeline.models.request(table, |_| ()))
                .collect_vec();
            Ok([tables, below].concat())
        })?;
        self.follow_through(&names, report)
    }

    /// Replays or discards the letters of a stopped source, and gives its tables.
    fn settle_letters(&self, name: &str, action: LetterAction) -> Result<Vec<String>> {
        let (control, owned) = (self.control()?, name.to_owned());
        let on_source = move |pipeline: &mut Pipeline| {
            let (context, head) = (pipeline.context.clone(), pipeline.world.head.clone());
            start(&context, &owned, &pipeline.source(&owned)?.ingest, &head).map(Some)
        };
        let from = control.until(on_source.clone())?;
        let groups = stored_letters(&self.snapshot(), name)?;
        let replays = match action {
            LetterAction::Replay => self.context.runtime.block_on(read_again(
                &*self.context.sources[name],
                from,
                groups,
            ))?,
            _ => groups.into_iter().map(|group| (group, Default::default())).collect(),
        };
        let owned = name.to_owned();
        control.change(move |pipeline| {
            pipeline.record(if action == LetterAction::Replay { "replay" } else { "discard" });
            let ingest = &mut pipeline.source(&owned)?.ingest;
            for (group, delivery) in replays {
                ingest.push_replay(group, delivery);
            }
            Ok(())
        })?;
        control.until(|pipeline| Ok(pipeline.has_applied_commands().then_some(())))?;
        if let Some(error) = self.live.source(name).error {
            bail!("the dead letters of {name} stay as they are: {error}");
        }
        Ok(control.until(on_source)?.schemas.into_keys().collect())
    }

    /// Does `work` while these sources neither run nor have anything uncommitted.
    pub(super) fn while_stopped<T>(
        &self,
        sources: &[&str],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (control, names) =
            (self.control()?, sources.iter().map(|name| name.to_string()).collect_vec());
        let park = |is_parked: bool| {
            let names = names.clone();
            control.until(move |pipeline| {
                for name in &names {
                    let source = pipeline.source(name)?;
                    source.is_parked = is_parked;
                    source.restart();
                }
                Ok(Some(()))
            })
        };
        park(true)?;
        let parked = names.clone();
        control.until(move |pipeline| {
            let mut sources =
                pipeline.sources.iter().filter(|source| parked.contains(&source.name));
            Ok(sources.all(|source| source.is_at_rest() && !source.ingest.has_work()).then_some(()))
        })?;
        let result = work();
        park(false).and(result)
    }
}
