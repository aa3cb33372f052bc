//! A database as a source, in whichever mode.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use arrow::array::RecordBatch;
use async_trait::async_trait;
use lakefeed_project::{DatabaseSource, Mode};
use lakefeed_sources::{Change, Feed, Preview, Problem, Source, SourceError, Start};
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::capture::{Capture, Goal, Setup};
use crate::copy;
use crate::driver::{Driver, Reader, Snapshot};
use crate::layout::Layout;
use crate::poll::Poller;
use crate::selection::{Selected, Selection};
use crate::stored::POSITION;

const DEFAULT_EVERY: Duration = Duration::from_secs(60);

pub struct Database<D> {
    pub name: String,
    pub settings: DatabaseSource,
    pub scratch: PathBuf,
    /// Each run gets a driver of its own, and with it new connections.
    pub driver: fn(&DatabaseSource) -> Result<D>,
}

impl<D: Driver> Database<D> {
    fn select(&self, start: &Start) -> Result<Arc<Selection<D>>> {
        let reader = Reader { lake_id: start.lake_id.clone(), source: self.name.clone() };
        Ok(Arc::new(Selection::new((self.driver)(&self.settings)?, reader, &self.settings)))
    }

    async fn capture(
        &self,
        selection: &Arc<Selection<D>>,
        start: &Start,
        feed: Feed,
    ) -> Result<Capture<D::Position>, SourceError> {
        let scratch = self.scratch.clone();
        let setup = Setup { feed: Arc::new(feed), delivery_bytes: start.delivery_bytes, scratch };
        Capture::start(selection, start, setup).await
    }

    async fn problems(&self, start: &Start) -> Result<Vec<Problem>> {
        let selection = self.select(start)?;
        let Selection { driver, reader, .. } = &*selection;
        let selected = selection.find().await?;
        let by_log = self.settings.mode == Mode::Cdc;
        let tables: Vec<_> = selected.iter().flat_map(|target| target.tables.clone()).collect();
        let mut problems = driver.check(reader, &tables, by_log).await?;
        let mut add = |message, hint, warning| problems.push(Problem { message, hint, warning });
        if by_log && self.settings.every.is_some() {
            add("`every` has no effect in `mode: cdc`".into(), None, true);
        }
        for (pattern, entry) in self.settings.entries() {
            if self.settings.mode != Mode::Cursor
                && (entry.cursor.is_some() || entry.overlap.is_some())
            {
                add(format!("{pattern}: `cursor` and `overlap` need `mode: cursor`"), None, true);
            }
        }
        if selected.is_empty() {
            add("no table matches `tables`".into(), None, true);
        }
        for Selected { name, obstacle, .. } in selected {
            if let Some(obstacle) = obstacle {
                add(format!("{name}: {}", obstacle.reason), Some(obstacle.remedy), false);
            }
        }
        tables.into_iter().flat_map(|table| table.warnings).for_each(|text| add(text, None, true));
        if let Some(position) = start.state.get(POSITION).filter(|_| by_log)
            && let Some(gap) = driver.find_gap(reader, &Deserialize::deserialize(position)?).await?
        {
            add(gap, Some("copy each table again with `lakefeed resync TABLE`".into()), false);
        }
        Ok(problems)
    }

    /// Brings the lake to the position of a snapshot, and returns that.
    async fn meet(
        &self,
        start: &Start,
        feed: Feed,
    ) -> Result<(Arc<dyn Snapshot>, Vec<Selected>), SourceError> {
        let selection = self.select(start)?;
        if self.settings.mode != Mode::Cdc {
            return Ok(Poller::new(&selection, start, &feed)?.read().await?);
        }
        let mut capture = self.capture(&selection, start, feed).await?;
        let selected = capture.readable();
        let names = copy::table_names(&selected);
        let (snapshot, position) =
            selection.driver.snapshot_at_position(&names, copy::readers()).await?;
        capture.set_goal(Goal::Exactly(position));
        selection.driver.follow(&selection.reader, &mut capture).await?;
        Ok((snapshot.into(), selected))
    }
}

#[async_trait]
impl<D: Driver> Source for Database<D> {
    async fn check(&self, start: &Start) -> Vec<Problem> {
        self.problems(start).await.unwrap_or_else(|error| {
            vec![Problem { message: format!("{error:#}"), hint: None, warning: false }]
        })
    }

    async fn preview(&self, start: &Start) -> Result<Preview> {
        let define = |target: Selected| {
            let action = Layout::of(&target.tables, &target.options).ok()?.define();
            Some(Change { table: target.name, action })
        };
        let changes = self.select(start)?.find().await?.into_iter().filter_map(define).collect();
        Ok(Preview { has_every_column: true, ..Preview::of(changes) })
    }

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        let selection = self.select(&start)?;
        if self.settings.mode != Mode::Cdc {
            let every = self.settings.every.map_or(DEFAULT_EVERY, |every| every.0);
            return Poller::new(&selection, &start, &feed)?
                .run((!start.once).then_some(every))
                .await;
        }
        // A server that is not set up to log changes must not look like one that has none.
        let problems = selection.driver.check(&selection.reader, &[], true).await?;
        if let Some(Problem { message, hint, .. }) = problems.into_iter().find(|p| !p.warning) {
            let hint = hint.map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
            return Err(anyhow!("{message}{hint}").into());
        }
        let mut capture = self.capture(&selection, &start, feed).await?;
        if start.once {
            capture.set_goal(Goal::AtLeast(selection.driver.log_end().await?));
        }
        selection.driver.follow(&selection.reader, &mut capture).await?;
        finish_once(&capture.stopped_tables())
    }

    fn is_comparable(&self) -> bool {
        true
    }

    async fn compare(
        &self,
        start: Start,
        feed: Feed,
        tables: Vec<String>,
        rows: mpsc::Sender<(String, RecordBatch)>,
    ) -> Result<(), SourceError> {
        let (snapshot, mut selected) = self.meet(&start, feed).await?;
        for name in tables {
            let Some(target) = selected.iter_mut().find(|target| target.name == name) else {
                let reason = "it is stopped, or no longer in the database or under `tables`";
                return Err(anyhow!("cannot compare {name}: {reason}").into());
            };
            let send = async |batch| {
                rows.send((name.clone(), batch))
                    .await
                    .map_err(|_| anyhow!("the comparison stopped"))
            };
            copy::align(target, &*snapshot)?;
            let layout = Layout::of(&target.tables, &target.options);
            let layout = layout.map_err(|obstacle| anyhow!("cannot compare {name}: {obstacle}"))?;
            send(RecordBatch::new_empty(layout.schema())).await?;
            let (mut reading, mappings) =
                copy::read_whole(&snapshot, target, start.delivery_bytes).await?;
            while let Some((index, batch)) = reading.next().await? {
                send(layout.conform(&mappings[index].records(batch, |_, _| ())?.rows)?).await?;
            }
        }
        Ok(())
    }
}

/// A single run has failed if it left a table behind.
pub fn finish_once(stopped: &BTreeMap<String, String>) -> Result<(), SourceError> {
    if stopped.is_empty() {
        return Ok(());
    }
    let lines = stopped.iter().map(|(table, reason)| format!("{table} is stopped: {reason}"));
    Err(SourceError::NeedsPerson {
        message: lines.collect::<Vec<_>>().join("\n"),
        hint: "the source's other tables are up to date".into(),
    })
}
