//! The source as the loop sees it.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use lakefeed_lake::{Lake, LakeOptions, Location};
use lakefeed_project::{LakeSource as Settings, Project, Variables};
use lakefeed_sources::{Delivery, Feed, Problem, Progress, Source, SourceError, Start, on_thread};
use tokio::sync::{mpsc, oneshot};

use crate::upstream::{Upstream, followed, missing};

/// For the row cache of the other lake, which gets a quarter and then moves to disk.
const MEMORY_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub struct LakeSource(Arc<(Settings, Project)>);

enum Event {
    /// The reply comes once it is queued or, if it ends a transaction, durable.
    Delivery(Delivery, oneshot::Sender<()>),
    Loaded(Vec<String>),
    Progress(Progress),
}

impl LakeSource {
    /// Touches no storage.
    pub fn new(settings: &Settings, project: &Project) -> Self {
        Self(Arc::new((settings.clone(), project.clone())))
    }

    fn lake(&self) -> Result<Lake> {
        let (Settings { lake: place, .. }, project) = &*self.0;
        // Opening a folder would create it.
        let is_there = place.contains("://") || project.path(place).is_dir();
        ensure!(is_there, "there is no lake at {}", project.path(place).display());
        let location =
            Location::parse(place, &project.root, Variables::load(&project.root)?.all())?;
        let (memory_bytes, cache_folder) = (MEMORY_BYTES, project.cache_dir());
        Ok(Lake::open(location, LakeOptions { memory_bytes, cache_folder, ..Default::default() }))
    }

    fn test(&self, start: &Start) -> Result<(), SourceError> {
        let (settings, head) = (&self.0.0, self.lake()?.latest()?);
        followed(settings, start, &head)?;
        first_reason(missing(settings, &head).into_values())
    }

    fn follow(&self, start: &Start, events: &mpsc::Sender<Event>) -> Result<(), SourceError> {
        let settings = &self.0.0;
        let tell = |event| events.blocking_send(event).map_err(|_| anyhow!("it was stopped"));
        let (mut upstream, mut loaded) = (Upstream::open(self.lake()?, settings, start)?, None);
        loop {
            let began = Instant::now();
            upstream.advance()?;
            let copies = upstream.catch_up(|delivery| {
                let (reply, taken) = oneshot::channel();
                tell(Event::Delivery(delivery, reply))?;
                taken.blocking_recv().context("it was stopped")
            })?;
            if loaded.as_ref() != Some(&copies) {
                tell(Event::Loaded(loaded.insert(copies).clone()))?;
            }
            let progress = upstream.progress(began);
            tell(Event::Progress(progress.clone()))?;
            if start.once {
                return first_reason(progress.stopped_tables.into_values());
            }
            std::thread::sleep(settings.every.0.saturating_sub(began.elapsed()));
        }
    }
}

fn first_reason(mut missing: impl Iterator<Item = String>) -> Result<(), SourceError> {
    let hint = "run that project first, and name tables that it stores, not views".into();
    missing.next().map_or(Ok(()), |message| Err(SourceError::NeedsPerson { message, hint }))
}

#[async_trait]
impl Source for LakeSource {
    async fn check(&self, start: &Start) -> Vec<Problem> {
        let (source, start) = (self.clone(), start.clone());
        let tested = on_thread("follow", move || source.test(&start)).await;
        let tested = tested.unwrap_or_else(|error| Err(error.into()));
        tested.err().map(Problem::from).into_iter().collect()
    }

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        let (source, (sender, mut events)) = (self.clone(), mpsc::channel(1));
        let following = on_thread("follow", move || source.follow(&start, &sender));
        while let Some(event) = events.recv().await {
            match event {
                Event::Delivery(delivery, reply) => {
                    let ends = delivery.checkpoint.is_some();
                    let committed = feed.send(delivery).await?;
                    if ends {
                        committed.snapshot().await?;
                    }
                    reply.send(()).ok();
                }
                Event::Loaded(tables) => feed.loaded(tables),
                Event::Progress(progress) => feed.report(|shown| *shown = progress),
            }
        }
        following.await?
    }
}
