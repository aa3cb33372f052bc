//! Commands on whole tables.

use anyhow::Result;
use itertools::Itertools;
use lakefeed_lake::{Commit, Snapshot, StateChange};
use serde_json::json;

use super::{ask_first, refuse};
use crate::columns::Columns;
use crate::pipeline::Pipeline;
use crate::query::table_in;
use crate::stored::{DEFINITIONS, KEYS, LOADED, PLAIN, RESYNCS, STANDINGS};
use crate::{Engine, Report};

impl Engine {
    pub(super) fn flush(&self) -> Result<Report> {
        let control = self.control()?;
        let number = control.writer()?.flush()?.number();
        control.until(|pipeline| pipeline.follow_head().map(Some))?;
        Ok(Report::message(format!("Other engines now see snapshot {number}.")))
    }

    pub(super) fn drop_table(&self, name: String, yes: bool) -> Result<Report> {
        let control = self.control()?;
        let _turn = control.take_turn();
        let project = self.reload()?;
        if let Some(model) = project.models.iter().find(|model| model.name == name) {
            return refuse(format!(
                "{} would build {name} again; remove that file first",
                model.file.display()
            ));
        }
        control.change(move |pipeline| {
            let rows = droppable_rows(pipeline, &name)?;
            if !yes {
                let rows = Columns::of(&[rows])
                    .text("table", |_| &name)
                    .count("rows", |rows| *rows)
                    .finish()?;
                return ask_first(
                    rows,
                    format!("This removes {name}. Past snapshots keep it until they expire."),
                );
            }
            let mut commit = Commit { note: json!({"operation": "drop"}), ..Commit::default() };
            remove_table(&pipeline.world.head, &name, &mut commit)?;
            let head = pipeline.writer.commit(commit)?;
            pipeline.models.forget(&name);
            pipeline.follow_head()?;
            Ok(Report::message(format!("{name} is gone as of snapshot {}.", head.number())))
        })
    }
}

fn droppable_rows(pipeline: &Pipeline, name: &str) -> Result<Option<u64>> {
    let head = &pipeline.world.head;
    if name.starts_with("system.") {
        return refuse(format!("{name} belongs to Lakefeed"));
    }
    let is_model =
        STANDINGS.has(head, name) && head.table(name).is_none() || DEFINITIONS.has(head, name);
    if !is_model {
        table_in(head, name)?;
    }
    if let Some((source, _)) =
        pipeline.context.source_of(name).filter(|_| !is_model && !PLAIN.has(head, name))
    {
        return refuse(format!(
            "the source {source} fills {name}; take the table out of its settings first, or use `lakefeed resync`"
        ));
    }
    let dependants = pipeline.models.graph.downstream(name);
    if !dependants.is_empty() {
        return refuse(format!(
            "{name} is read by {}; drop or edit those first",
            dependants.iter().join(", ")
        ));
    }
    Ok(head.table(name).map(|table| table.rows()))
}

/// Removes a table with everything that is kept for it.
pub(super) fn remove_table(head: &Snapshot, name: &str, commit: &mut Commit) -> Result<()> {
    let built = STANDINGS.get(head, name)?.and_then(|standing| standing.built).unwrap_or_default();
    let (ingest_tables, ingest_state) = lakefeed_ingest::remains(head, name);
    for table in built.hidden.into_iter().chain(ingest_tables).chain([name.to_owned()]) {
        commit.state.push(KEYS.remove(&table));
        commit.dropped.extend(head.table(&table).map(|_| table));
    }
    let own: [StateChange; 5] = [
        DEFINITIONS.remove(name),
        STANDINGS.remove(name),
        LOADED.remove(name),
        RESYNCS.remove(name),
        PLAIN.remove(name),
    ];
    commit.state.extend(own.into_iter().chain(ingest_state));
    Ok(())
}
