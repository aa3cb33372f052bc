//! The commands that only look.

use anyhow::Result;
use itertools::Itertools;
use lakefeed_sources::Progress;
use lakefeed_sql::ScalarValue;

use super::refuse;
use crate::columns::Columns;
use crate::graph::unknown;
use crate::model::{Rehearsal, files, next_interval};
use crate::query::blame_user;
use crate::report::counted;
use crate::sinks::sink_rows;
use crate::stored::STANDINGS;
use crate::system::{TableRow, snapshots, source_rows, table_rows};
use crate::{Engine, Report, Rows};

impl Engine {
    pub(super) fn select(
        &self,
        sql: &str,
        params: Vec<ScalarValue>,
        at: Option<&str>,
    ) -> Result<Report> {
        let snapshot = self.snapshot_at(at)?;
        let catalog = self.catalog_for(&snapshot, sql, None)?;
        let rows =
            self.context.session.query_blocking(&catalog, sql, params).map_err(blame_user)?;
        Ok(Report {
            rows: Some(Rows { schema: rows.schema(), batches: rows.blocking().try_collect()? }),
            messages: at
                .map(|_| format!("at snapshot {}", snapshot.number()))
                .into_iter()
                .collect(),
            ..Report::default()
        })
    }

    pub(super) fn status(&self) -> Result<Report> {
        let head = self.snapshot();
        let sources = source_rows(self, &head)?.into_iter().map(|source| {
            let row = TableRow {
                name: source.name,
                kind: "source",
                state: source.state,
                detail: source.detail,
                ..TableRow::default()
            };
            (row, source.progress)
        });
        let tables = table_rows(self, &head)?.into_iter().map(|row| (row, Progress::default()));
        let sinks = sink_rows(self, &head)?.into_iter().map(|sink| {
            let row = TableRow {
                name: format!("{} {}", sink.name, sink.table),
                kind: "sink",
                state: sink.state,
                detail: sink.detail,
                ..TableRow::default()
            };
            (row, Progress { lag_seconds: sink.lag_seconds, ..Progress::default() })
        });
        let rows = sources.chain(tables).chain(sinks).collect_vec();
        let batch = Columns::of(&rows)
            .text("name", |(row, _)| &row.name)
            .text("kind", |(row, _)| row.kind)
            .text("state", |(row, _)| row.state)
            .count("rows", |(row, _)| row.rows)
            .maybe_text("refresh", |(row, _)| row.refresh)
            .time("updated_at", |(row, _)| row.updated_at)
            .number("lag_seconds", |(_, progress)| progress.lag_seconds)
            .count("lag_records", |(_, progress)| progress.lag_records)
            .count("retained_bytes", |(_, progress)| progress.retained_bytes)
            .maybe_text("detail", |(row, _)| row.detail.as_ref())
            .finish()?;
        let letters = head.table(lakefeed_ingest::DEAD_LETTERS).map_or(0, |table| table.rows());
        let time = self.context.calendar.show(head.created_at());
        let summary = format!(
            "Snapshot {} of {time}, with {}.",
            head.number(),
            counted(letters, "dead letter")
        );
        let pause = self.lake().obstacle().map(|reason| format!("Paused: {reason}"));
        let health = self.health(&head)?.into_iter().map(|figure| figure.to_string());
        Ok(Report {
            messages: [summary].into_iter().chain(health).chain(pause).collect(),
            ..batch.into()
        })
    }

    pub(super) fn log(&self, when: Option<&str>, limit: usize) -> Result<Report> {
        let head = self.snapshot();
        let Some(when) = when else {
            let numbers =
                self.lake().numbers()?.into_iter().rev().filter(|number| *number <= head.number());
            let records = self.lake().records(&numbers.take(limit).collect_vec())?;
            return Ok(snapshots(&records, Some(&head))?.into());
        };
        Ok(snapshots(&[self.lake().record(self.number_at(&head, when)?)?], Some(&head))?.into())
    }

    pub(super) fn explain(&self, model: &str) -> Result<Report> {
        let head = self.snapshot();
        let previews = self.previews(&head, &mut Report::default())?;
        let rehearsal =
            Rehearsal::with(&self.context, &head, &files(self.project()), &previews.tables)?;
        let broken = self.project().broken_models.iter().find(|broken| broken.name == model);
        if let Some(fault) =
            rehearsal.faults().remove(model).or(broken.map(|broken| broken.error.to_string()))
        {
            return refuse(fault);
        }
        let Some(unit) = rehearsal.unit(model).filter(|unit| !unit.is_source) else {
            return refuse(unknown("model", model, &rehearsal.graph.order));
        };
        let Some(compiled) = rehearsal.compiled(model) else {
            anyhow::bail!(
                "the inputs of {model} have no columns yet\nhint: `lakefeed run --once` reads them"
            );
        };
        let (header, calendar) = (unit.header(), self.context.calendar);
        let way = if compiled.is_incremental() { "incremental" } else { "full" };
        let built = STANDINGS.get(&head, model)?.and_then(|standing| standing.built);
        let next = built.and_then(|built| next_interval(calendar, header, &built));
        let summary = match (&header.schedule, next) {
            _ if header.view => "a view, which runs when it is read".to_owned(),
            (_, Some((span, due))) => format!(
                "runs for each interval; the one from {} is due at {}",
                calendar.show(span.start),
                calendar.show(due)
            ),
            _ if header.interval.is_some() => "runs for each interval".to_owned(),
            (Some(schedule), _) => format!("{way} refresh on the schedule {schedule}"),
            _ => format!("{way} refresh at every snapshot"),
        };
        let steps =
            compiled.explain().lines().filter(|_| !header.view && header.interval.is_none());
        let lines = [format!("{model}: {summary}")]
            .into_iter()
            .chain(steps.map(str::to_owned))
            .collect_vec();
        Ok(Columns::of(&lines).text("step", |line| line).finish()?.into())
    }
}
