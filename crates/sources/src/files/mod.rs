//! The `files` source. A ledger that commits with the data says how much of each file was read.

mod ledger;
mod listing;
mod open;
mod outbox;
mod parquet;
mod reader;
mod records;
mod renames;
mod text;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use lakefeed_formats::DecodeOptions;
use lakefeed_project::{Project, SourceSettings};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use self::ledger::Entry;
use self::listing::Pattern;
use self::outbox::Sent;
use self::reader::Reader;
use crate::intake::Intake;
use crate::{DeadLetter, Delivery, Feed, Preview, Problem, Source, SourceError, Start};

const POLL: Duration = Duration::from_millis(100);
const LONGEST_POLL: Duration = Duration::from_secs(10);
/// Looking at very many files may take one part in so many of a core.
const POLL_SHARE: u32 = 20;
/// After so long without a change, a project's sources together stay under 1% of a core.
const IDLE: Duration = Duration::from_secs(10);
const IDLE_POLL_SHARE: u32 = 200;
const IDLE_POLL_PER_SOURCE: Duration = Duration::from_millis(10);
/// A preview ends after two deliveries of this size.
const PREVIEW_BYTES: usize = 8 << 20;

pub struct FilesSource {
    options: Arc<DecodeOptions>,
    pattern: Pattern,
    /// How many sources of the project look at files.
    pollers: u32,
}

impl FilesSource {
    pub fn new(name: &str, project: &Project) -> Result<Self> {
        let options = DecodeOptions::of(name, project)?;
        let SourceSettings::Files(settings) = &options.settings else {
            bail!("source `{name}` is not of type files");
        };
        let pattern = Pattern::new(&settings.path, project, options.decoding.format);
        let pattern = pattern.with_context(|| format!("source `{name}`"))?;
        open::encoding(&options).with_context(|| format!("source `{name}`"))?;
        let sources = project.settings.sources.values();
        let pollers = sources.filter(|it| matches!(it, SourceSettings::Files(_))).count() as u32;
        Ok(Self { options: Arc::new(options), pattern, pollers })
    }
}

#[async_trait]
impl Source for FilesSource {
    async fn check(&self, start: &Start) -> Vec<Problem> {
        let problem = |message, warning| Problem { message, hint: None, warning };
        let files = Intake::new(&self.options, &start.state).and_then(|_| self.pattern.list());
        match files {
            Err(error) => vec![problem(format!("{error:#}"), false)],
            Ok(files) if files.is_empty() => vec![problem(self.pattern.matches_nothing(), true)],
            Ok(files) => {
                let closed = files.iter().filter_map(|file| {
                    let error = std::fs::File::open(&file.path).err()?;
                    Some(problem(format!("cannot read {}: {error}", file.name), false))
                });
                closed.collect()
            }
        }
    }

    async fn preview(&self, start: &Start) -> Result<Preview> {
        let start = Start { once: true, delivery_bytes: PREVIEW_BYTES, ..start.clone() };
        let mut reader = Reader::new(&self.options, self.pattern.clone(), start)?;
        let (sender, mut sent) = mpsc::channel(1);
        let pass = spawn_blocking(move || reader.pass(sender));
        let mut preview = Preview::default();
        while let Some(Sent { delivery, .. }) = sent.recv().await {
            if preview.deliveries.len() == 2 {
                return Ok(preview);
            }
            preview.deliveries.push(delivery);
        }
        let outcome = pass.await??;
        preview.has_every_column = outcome.warnings.is_empty();
        Ok(preview)
    }

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        let mut reader = Reader::new(&self.options, self.pattern.clone(), start)?;
        let mut changed = Instant::now();
        loop {
            // Reading goes on in its own thread while the loop commits what came before.
            let (sender, mut deliveries) = mpsc::channel(1);
            let pass = spawn_blocking(move || (reader.pass(sender), reader));
            let mut commits = Vec::new();
            while let Some(Sent { delivery, file, unread_bytes }) = deliveries.recv().await {
                feed.report(|progress| {
                    progress.activity = file.map(|file| format!("reading {file}"));
                    progress.lag_bytes = Some(unread_bytes);
                });
                commits.push(feed.send(delivery).await?);
                changed = Instant::now();
            }
            let outcome;
            (outcome, reader) = pass.await.context("the file reader failed")?;
            let outcome = outcome?;
            if outcome.is_first {
                feed.loaded(reader.tables());
            }
            for committed in commits {
                committed.snapshot().await?;
            }
            feed.report(|progress| {
                (progress.activity, progress.lag_bytes) = (None, Some(0));
                progress.warnings = outcome.warnings;
                progress.last_contact = Some(chrono::Utc::now());
            });
            if reader.start.once {
                return Ok(());
            }
            let pause = match changed.elapsed() < IDLE {
                true => outcome.listing * POLL_SHARE,
                false => {
                    (outcome.listing * IDLE_POLL_SHARE).max(IDLE_POLL_PER_SOURCE * self.pollers)
                }
            };
            tokio::time::sleep(pause.clamp(POLL, LONGEST_POLL)).await;
        }
    }

    async fn replay(&self, start: &Start, letters: Vec<DeadLetter>) -> Result<Delivery> {
        // These can only be mended by reading their file again.
        let needs_file = |letter: &DeadLetter| {
            let is_recoded = self.options.decoding.encoding.is_some();
            Entry::is_about_file(letter) || (is_recoded && str::from_utf8(&letter.raw).is_err())
        };
        let ledger = Entry::load(&start.state)?;
        let names: HashMap<_, _> =
            ledger.iter().map(|(name, entry)| (entry.origin(name), name.as_str())).collect();
        let name_of = |letter: &DeadLetter| names.get(letter.origin.as_deref()?).copied();
        let (files, records): (Vec<_>, Vec<_>) = letters.into_iter().partition(needs_file);
        let (files, gone): (Vec<_>, Vec<_>) = files.into_iter().partition(|letter| {
            name_of(letter).is_some_and(|name| self.options.root.join(name).exists())
        });
        let mut intake = Intake::new(&self.options, &start.state)?;
        let mut delivery = intake.replay(&records, |origin| names.get(origin).copied())?;
        delivery.dead_letters.extend(gone);
        let state = &mut delivery.checkpoint.get_or_insert_default().state;
        for name in files.iter().filter_map(name_of) {
            let origin = ledger[name].origin.clone();
            state.extend([Entry { origin, ..Entry::to_read_again() }.stored_as(name)]);
        }
        Ok(delivery)
    }
}
