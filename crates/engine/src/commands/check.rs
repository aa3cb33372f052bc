//! `check`: the faults that can be found without changing anything.

use anyhow::Result;
use futures::future::join_all;
use lakefeed_ingest::Ingest;
use lakefeed_lake::{Commit, Lake, Snapshot, Table, Writer};
use lakefeed_project::SourceSettings;
use lakefeed_sources::{Delivery, Preview};

use crate::model::{Rehearsal, base_tables, files};
use crate::pipeline::start;
use crate::report::counted;
use crate::stored::DEFINITIONS;
use crate::{Engine, Outcome, Report};

/// The tables that the sources which were never read would start with.
#[derive(Default)]
pub(super) struct Previews {
    pub tables: Vec<Table>,
    /// Those among them that can gain no column from what their source holds now.
    certain: Vec<Table>,
}

impl Engine {
    pub(super) fn check(&self) -> Result<Report> {
        let (context, head, mut report) = (&self.context, self.snapshot(), Report::default());
        let project = self.reload()?;
        self.check_layouts(&head, &mut report)?;
        self.check_sources(&head, &mut report)?;
        let previews = match report.outcome {
            Outcome::Done => self.previews(&head, &mut report)?,
            _ => Previews::default(),
        };

        let rehearse = |tables| Rehearsal::with(context, &head, &files(&project), tables);
        let mut rehearsal = rehearse(&previews.certain)?;
        let faults = rehearsal.faults();
        let broken = project.broken_models.iter().map(|broken| broken.error.to_string());
        for fault in broken.chain(faults.values().cloned()) {
            report.note(Outcome::Invalid, format!("error: {fault}"));
        }
        if previews.certain.len() < previews.tables.len() {
            rehearsal = rehearse(&previews.tables)?;
            for (_, fault) in rehearsal.faults().iter().filter(|it| !faults.contains_key(it.0)) {
                report.messages.push(format!("warning: unless more columns arrive, {fault}"));
            }
        }
        self.check_sinks(&head, &rehearsal, &mut report);

        if report.outcome == Outcome::Done {
            let sinks = match project.settings.sinks.len() {
                0 => String::new(),
                count => format!(", {}", counted(count as u64, "sink")),
            };
            let sources = counted(project.settings.sources.len() as u64, "source");
            let models = counted(project.models.len() as u64, "model");
            report.messages.push(format!("No fault in {sources}{sinks} and {models}."));
            let names = rehearsal.graph.order.iter();
            if let count @ 1.. = names.filter(|name| rehearsal.compiled(name).is_none()).count() {
                let models = counted(count as u64, "model");
                report.messages.push(format!(
                    "The columns of {models} can be checked once their sources have been read."
                ));
            }
        }
        Ok(report)
    }

    fn check_layouts(&self, head: &Snapshot, report: &mut Report) -> Result<()> {
        let names = base_tables(head, &DEFINITIONS.all(head)?);
        for table in names.iter().filter_map(|name| head.table(name)) {
            let Some((source, settings)) = self.context.source_of(table.name()) else { continue };
            let options = settings.table_options(table.name());
            let layout = lakefeed_ingest::layout(&options.partition_by, &options.sort_by);
            let mut trial = self.lake().create_table(table.name(), table.schema())?;
            if let Err(error) = trial.set_layout(layout) {
                let message = format!("error: lakefeed.yaml: the source {source}: {error:#}");
                report.note(Outcome::Invalid, message);
            }
        }
        Ok(())
    }

    fn check_sources(&self, head: &Snapshot, report: &mut Report) -> Result<()> {
        let (context, mut checks) = (&self.context, Vec::new());
        for (name, settings) in &context.project.settings.sources {
            let start = start(context, name, &Ingest::new(name, settings, &context.lake), head)?;
            let source = context.sources.get(name);
            checks.extend(source.map(|source| async move { (name, source.check(&start).await) }));
        }
        for (name, problems) in context.runtime.block_on(join_all(checks)) {
            for problem in problems {
                let (outcome, label) = match problem.warning {
                    true => (Outcome::Done, "warning"),
                    false => (Outcome::Failed, "error"),
                };
                let hint = problem.hint.map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
                report.note(
                    outcome,
                    format!("{label}: the source {name}: {}{hint}", problem.message),
                );
            }
        }
        Ok(())
    }

    /// Takes the start of each source that has no table yet into a lake in memory.
    pub(super) fn previews(&self, head: &Snapshot, report: &mut Report) -> Result<Previews> {
        let (context, mut previews) = (&self.context, Previews::default());
        for (name, settings) in &context.project.settings.sources {
            let start = start(context, name, &Ingest::new(name, settings, &context.lake), head)?;
            let Some(source) = context.sources.get(name).filter(|_| start.schemas.is_empty())
            else {
                continue;
            };
            let tried = context.runtime.block_on(source.preview(&start)).and_then(|preview| {
                let Preview { deliveries, has_every_column } = preview;
                report.messages.extend(rejections(name, &deliveries));
                Ok((self.try_deliveries(name, settings, deliveries)?, has_every_column))
            });
            match tried {
                Ok((mut tables, has_every_column)) => {
                    tables.retain(|table| head.table(table.name()).is_none());
                    previews.certain.extend(tables.iter().filter(|_| has_every_column).cloned());
                    previews.tables.extend(tables);
                }
                Err(error) => {
                    report.note(Outcome::Failed, format!("error: the source {name}: {error:#}"))
                }
            }
        }
        Ok(previews)
    }

    fn try_deliveries(
        &self,
        name: &str,
        settings: &SourceSettings,
        deliveries: Vec<Delivery>,
    ) -> Result<Vec<Table>> {
        let writer = Writer::open(&Lake::in_memory())?;
        let mut ingest = Ingest::new(name, settings, writer.lake());
        for mut delivery in deliveries {
            delivery.checkpoint.get_or_insert_default();
            ingest.push(0, delivery);
        }
        while ingest.has_work() {
            let prepared = ingest.prepare(&writer.head(), self.context.now())?;
            writer.commit(Commit {
                drafts: prepared.drafts,
                state: prepared.state,
                ..Commit::default()
            })?;
        }
        Ok(ingest.tables(&writer.head()).into_iter().cloned().collect())
    }
}

fn rejections(source: &str, deliveries: &[Delivery]) -> Option<String> {
    let letters = || deliveries.iter().flat_map(|delivery| &delivery.dead_letters);
    let (first, count) = (letters().next()?, counted(letters().count() as u64, "dead letter"));
    let (position, reason) = (&first.position, &first.reason);
    Some(format!(
        "warning: the source {source} would start with {count}, as at {position}: {reason}"
    ))
}
