//! What is amiss, for the end of a run or a command, and for alerts.

use anyhow::Result;
use itertools::Itertools;
use lakefeed_lake::Snapshot;
use lakefeed_project::OnFail;
use serde::{Deserialize, Serialize};

use crate::live::{Live, SourceState};
use crate::pipeline::Pipeline;
use crate::report::counted;
use crate::sinks::sink_troubles;
use crate::stored::{REFUSED, STANDINGS, State};
use crate::{Outcome, Report};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Trouble {
    /// The table, source or sink.
    pub subject: String,
    /// Such as `held`. With the subject, it tells one trouble from another.
    pub kind: String,
    pub message: String,
    /// What it makes of a run's exit status.
    pub outcome: Outcome,
    /// The command to run next.
    pub next: String,
    /// The source that reported it, if only a running one can.
    pub source: Option<String>,
}

pub(crate) fn of_run(pipeline: &Pipeline) -> Result<Report> {
    let mut report = Report::default();
    for (table, counts) in &pipeline.live.totals.lock().counts {
        let parts = [
            (counts.repeats, "repeated"),
            (counts.rejected, "rejected (see `lakefeed dead-letters list`)"),
        ];
        let parts = parts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, fate)| format!(", {count} {fate}"));
        if counts.received + counts.rejected > 0 {
            report.messages.push(format!(
                "{table}: {}{}",
                counted(counts.received, "record"),
                parts.format("")
            ));
        }
    }
    let selection = pipeline.models.selection.as_ref();
    let head = &pipeline.world.head;
    report.add_troubles(source_troubles(&pipeline.live));
    report.add_troubles(sink_troubles(&pipeline.live));
    report.add_tables(head, |name| {
        selection.is_none_or(|names| names.contains(name) || REFUSED.has(head, name))
    })?;
    report.messages.push(format!("The lake is at snapshot {}.", head.number()));
    Ok(report)
}

impl Report {
    /// Says what is amiss with these tables.
    pub(crate) fn add_tables(
        &mut self,
        snapshot: &Snapshot,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<()> {
        self.add_troubles(
            table_troubles(snapshot)?.into_iter().filter(|trouble| is_wanted(&trouble.subject)),
        );
        for (name, standing) in
            STANDINGS.all(snapshot)?.into_iter().filter(|(name, _)| is_wanted(name))
        {
            let is_told = standing.fault.is_some() && standing.state == State::Held;
            if let Some(reason) = standing.reason.filter(|_| !is_told) {
                let cause = reason.lines().next().unwrap_or_default();
                self.messages.push(format!("{name} is {}: {cause}", standing.state));
            }
        }
        Ok(())
    }

    pub(crate) fn add_troubles(&mut self, troubles: impl IntoIterator<Item = Trouble>) {
        for Trouble { outcome, message, .. } in troubles {
            let label = if outcome == Outcome::Done { "warning" } else { "error" };
            self.note(outcome, format!("{label}: {message}"));
        }
    }
}

pub(crate) fn source_troubles(live: &Live) -> Vec<Trouble> {
    let mut troubles = Vec::new();
    for (name, status) in live.sources.lock().iter() {
        let mut add = |subject: &str, kind: &str, outcome, next: String, message| {
            troubles.push(Trouble {
                subject: subject.into(),
                kind: kind.into(),
                message,
                outcome,
                next,
                source: Some(name.clone()),
            });
        };
        if let Some(error) = &status.error {
            let verb =
                if status.state == SourceState::Failed { "has stopped" } else { "is failing" };
            add(
                name,
                "source",
                Outcome::Failed,
                "lakefeed check".into(),
                format!("the source {name} {verb}: {error}"),
            );
        }
        let progress = status.progress();
        for (table, reason) in &progress.stopped_tables {
            add(
                table,
                "stopped",
                Outcome::Failed,
                format!("lakefeed resync {table}"),
                format!("{table} has stopped: {reason}"),
            );
        }
        if !progress.warnings.is_empty() {
            add(
                name,
                "warning",
                Outcome::Done,
                "lakefeed status".into(),
                format!("{name}: {}", progress.warnings.join("; ")),
            );
        }
    }
    troubles
}

/// The causes alone: a model that is held because of another is left out.
pub(crate) fn table_troubles(snapshot: &Snapshot) -> Result<Vec<Trouble>> {
    let mut troubles = Vec::new();
    let mut add = |subject: &str, kind: &str, outcome, next: &str, message| {
        troubles.push(Trouble {
            subject: subject.into(),
            kind: kind.into(),
            message,
            outcome,
            next: next.into(),
            source: None,
        });
    };
    for (table, reason) in lakefeed_ingest::holds(snapshot) {
        let next = format!("lakefeed accept {table}");
        add(
            &table,
            "drift",
            Outcome::Held,
            &next,
            format!("the dependants of {table} are held: {reason}"),
        );
    }
    for (name, problem) in REFUSED.all(snapshot)? {
        add(&name, "file", Outcome::Invalid, "lakefeed check", problem);
    }
    let show_checks = "lakefeed sql \"select * from system.checks where not passed\"";
    for (name, standing) in STANDINGS.all(snapshot)? {
        if let Some(fault) = standing.fault.filter(|_| standing.state == State::Held) {
            let outcome = fault.cause.outcome();
            let next = if outcome == Outcome::Held { show_checks } else { "lakefeed status" };
            add(&name, "held", outcome, next, format!("{name} is held: {}", fault.message));
        }
        for check in standing.checks.iter().filter(|check| check.on_fail != OnFail::Block) {
            if let Some(failure) = &check.failure {
                let fate = if check.on_fail == OnFail::Quarantine {
                    ", set aside in system.quarantine"
                } else {
                    ""
                };
                let message =
                    format!("{name} fails the check {}: {}{fate}", check.name, failure.detail);
                add(&name, &check.name, Outcome::Done, show_checks, message);
            }
        }
    }
    Ok(troubles)
}
