//! Commands that build models again.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use itertools::Itertools;
use lakefeed_lake::Snapshot;
use lakefeed_project::Project;

use super::{ask_first, refuse};
use crate::calendar::Span;
use crate::columns::Columns;
use crate::graph::{Definitions, unknown};
use crate::model::{Rehearsal, Unit, files, grid_conflict};
use crate::report::counted;
use crate::stored::{ALL_MODELS, DEFINITIONS, PAUSES, STANDINGS, State};
use crate::{Engine, Outcome, Report};

/// What happens to one model.
struct Step {
    model: String,
    action: &'static str,
    reason: String,
}

impl Engine {
    pub(super) fn plan(&self) -> Result<Report> {
        self.plan_for(&self.reload()?).map(|(report, _)| report)
    }

    pub(super) fn apply(&self) -> Result<Report> {
        let project = self.reload()?;
        let (mut report, names) = self.plan_for(&project)?;
        if report.outcome != Outcome::Done {
            report.messages.push("Nothing was applied.".into());
            return Ok(report);
        }
        if project.settings != self.project().settings {
            report.messages.push(
                "warning: lakefeed.yaml has changed, which takes effect at the next start".into(),
            );
        }
        self.control()?.change(move |pipeline| {
            pipeline.record("apply");
            pipeline.wake_models().apply(&project);
            pipeline.share_readers();
            Ok(())
        })?;
        self.follow_through(&names, report)
    }

    /// Also gives the models that the files change.
    fn plan_for(&self, project: &Project) -> Result<(Report, Vec<String>)> {
        let (head, files) = (self.snapshot(), files(project));
        let rehearsal = Rehearsal::new(&self.context, &head, &files)?;
        let (stored, standings) = (DEFINITIONS.all(&head)?, STANDINGS.all(&head)?);
        let mut steps: Vec<Step> = Vec::new();
        for unit in rehearsal.units.iter().filter(|unit| !unit.is_source) {
            let (name, header) = (unit.name(), unit.header());
            let built = standings.get(name).and_then(|standing| standing.built.as_ref());
            let rebuilt = steps.iter().find(|step| {
                matches!(step.action, "rebuild" | "follow") && unit.follows.contains(&step.model)
            });
            let (action, reason) = match (stored.get(name).zip(built), rebuilt) {
                (None, _) => ("create", "it is new".into()),
                (Some((_, built)), _) if built.fingerprint != unit.fingerprint => {
                    match header.interval {
                        Some(_) => (
                            "update",
                            "its query has changed; past intervals stay until a backfill".into(),
                        ),
                        None if header.view => ("update", "its query has changed".into()),
                        None => ("rebuild", "its query, or a view in it, has changed".into()),
                    }
                }
                (_, Some(step)) if unit.is_live() => ("follow", format!("it reads {}", step.model)),
                (Some((old, _)), _) if old.header != *header => {
                    ("update", "its header has changed".into())
                }
                _ if !files.contains_key(name)
                    && !project.broken_models.iter().any(|broken| broken.name == name) =>
                {
                    ("keep", format!("its file is gone; `lakefeed drop {name}` removes the table"))
                }
                _ => continue,
            };
            steps.push(Step { model: name.into(), action, reason });
        }
        let mut report = Report::from(sized(&steps, &rehearsal, &head)?);
        let broken = project.broken_models.iter().map(|broken| broken.error.to_string());
        broken
            .chain(rehearsal.faults().into_values())
            .for_each(|fault| report.note(Outcome::Invalid, format!("error: {fault}")));
        if steps.is_empty() && report.outcome == Outcome::Done {
            report.messages.push("The models match their files.".into());
        }
        Ok((report, steps.into_iter().map(|step| step.model).collect()))
    }

    pub(super) fn rebuild(&self, model: String, yes: bool) -> Result<Report> {
        let (unit, rehearsal) = self.redoable(&model)?;
        let built = STANDINGS.get(&self.snapshot(), &model)?.and_then(|standing| standing.built);
        // After a change of length, the last of the old intervals may lie in one that has not ended.
        let present = unit
            .header()
            .interval
            .map(|length| self.context.calendar.interval(length, self.context.now()));
        let mut covered = built.filter(|_| present.is_some()).unwrap_or_default().covered;
        present.into_iter().for_each(|span| covered.remove(span));
        let spans = covered.iter().collect_vec();
        let reason =
            if spans.is_empty() { "its query runs in full" } else { "every interval runs again" };
        self.redo(&unit, &rehearsal, spans, ("rebuild", reason.into()), yes)
    }

    pub(super) fn backfill(
        &self,
        model: String,
        from: &str,
        to: &str,
        yes: bool,
    ) -> Result<Report> {
        let ((unit, rehearsal), calendar) = (self.redoable(&model)?, self.context.calendar);
        let Some(length) = unit.header().interval else {
            return refuse(format!(
                "{model} has no `interval`; `lakefeed rebuild {model}` runs it again"
            ));
        };
        let built = STANDINGS.get(&self.snapshot(), &model)?.and_then(|standing| standing.built);
        if let Some(conflict) = built.and_then(|built| grid_conflict(calendar, &unit.model, &built))
        {
            return refuse(conflict);
        }
        let (from, to, now) = (calendar.parse(from)?, calendar.parse(to)?, self.context.now());
        let spans = calendar
            .intervals(length, from)
            .take_while(|span| from < to && span.start < to && span.end <= now);
        let ends = spans
            .enumerate()
            .map(|(index, span)| (index + 1, span))
            .reduce(|(_, all), (count, last)| (count, Span { end: last.end, ..all }));
        let Some((count, span)) = ends else {
            return refuse(
                "no interval that has ended lies between --from and --to; the latter is not included",
            );
        };
        let (start, end) = (calendar.show(span.start), calendar.show(span.end));
        let reason = format!("{} from {start} to {end}", counted(count as u64, "interval"));
        self.redo(&unit, &rehearsal, vec![span], ("backfill", reason), yes)
    }

    /// A model as its file defines it, among the others as they are stored.
    fn redoable(&self, model: &str) -> Result<(Arc<Unit>, Rehearsal)> {
        let (project, head) = (self.reload()?, self.snapshot());
        if PAUSES.has(&head, ALL_MODELS) {
            return refuse("the models are paused; `lakefeed resume` comes first");
        }
        let mut files: Definitions = files(&project);
        let known = files.keys().cloned().collect_vec();
        files.retain(|name, _| name == model);
        let rehearsal = Rehearsal::new(&self.context, &head, &files)?;
        let broken = project.broken_models.iter().find(|broken| broken.name == model);
        if let Some(fault) =
            rehearsal.faults().remove(model).or(broken.map(|broken| broken.error.to_string()))
        {
            return refuse(fault);
        }
        match rehearsal.unit(model).cloned() {
            Some(unit) if unit.header().view => {
                refuse(format!("{model} is a view, which stores nothing"))
            }
            Some(unit) if !unit.is_source => Ok((unit, rehearsal)),
            _ if self.context.source_of(model).is_some() && head.table(model).is_some() => refuse(
                format!("{model} is a source's table; `lakefeed resync {model}` reads it again"),
            ),
            _ => refuse(unknown("model", model, &known)),
        }
    }

    /// Runs these intervals of a model, or with none the whole model.
    fn redo(
        &self,
        unit: &Unit,
        rehearsal: &Rehearsal,
        spans: Vec<Span>,
        (action, reason): (&'static str, String),
        yes: bool,
    ) -> Result<Report> {
        let name = unit.name().to_owned();
        let below = rehearsal.graph.downstream(&name).into_iter();
        let below = below.map(|model| Step {
            model: model.into(),
            action: "follow",
            reason: format!("it depends on {name}"),
        });
        let steps = [Step { model: name.clone(), action, reason: reason.clone() }]
            .into_iter()
            .chain(below)
            .collect_vec();
        let rows = sized(&steps, rehearsal, &self.snapshot())?;
        if !yes {
            return ask_first(rows, format!("This will {action} {name}: {reason}."));
        }
        let model = unit.model.clone();
        let names = self.control()?.change(move |pipeline| {
            pipeline.record(action);
            let models = pipeline.wake_models();
            models.apply_one(model);
            spans.iter().for_each(|span| models.redo(&name, *span));
            Ok(models.request(&name, |orders| orders.rebuild |= action == "rebuild"))
        })?;
        let mut report = self.follow_through(&names, rows.into())?;
        let standing = STANDINGS.get(&self.snapshot(), unit.name())?.unwrap_or_default();
        let is_left = !standing.redo.is_empty() || standing.state > State::Behind;
        if is_left && report.outcome == Outcome::Done {
            report.note(
                Outcome::Failed,
                format!("error: {} cannot run until its inputs are ready", unit.name()),
            );
        }
        Ok(report)
    }
}

/// The steps, each with the rows that the model has and the rows that it reads.
fn sized(steps: &[Step], rehearsal: &Rehearsal, head: &Snapshot) -> Result<RecordBatch> {
    let rows = |name: &str| head.table(name).map(|table| table.rows());
    Columns::of(steps)
        .text("model", |step| &step.model)
        .text("action", |step| step.action)
        .count("rows", |step| rows(&step.model))
        .count("input_rows", |step| {
            rehearsal
                .unit(&step.model)
                .map(|unit| unit.inputs.keys().filter_map(|name| rows(name)).sum())
        })
        .text("reason", |step| &step.reason)
        .finish()
}
