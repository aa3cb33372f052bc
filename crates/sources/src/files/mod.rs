//! The `files` source. A ledger that commits with the data says how much of each file was read.

mod ledger;
mod listing;
mod open;
mod reader;
mod records;
mod text;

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
use self::reader::{Reader, Sent};
use crate::intake::Intake;
use crate::{DeadLetter, Delivery, Feed, Problem, Source, SourceError, Start};

const POLL: Duration = Duration::from_millis(100);
/// Looking at very many files may take one part in so many of a core.
const POLL_SHARE: u32 = 20;

pub struct FilesSource {
    options: Arc<DecodeOptions>,
    pattern: Pattern,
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
        Ok(Self { options: Arc::new(options), pattern })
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

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        let mut reader = Reader::new(&self.options, self.pattern.clone(), start)?;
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
            tokio::time::sleep_until(
                (Instant::now() + POLL.max(outcome.listing * POLL_SHARE)).into(),
            )
            .await;
        }
    }

    async fn replay(&self, start: &Start, letters: Vec<DeadLetter>) -> Result<Delivery> {
        // These can only be mended by reading their file again.
        let needs_file = |letter: &DeadLetter| {
            let is_recoded = self.options.decoding.encoding.is_some();
            Entry::is_about_file(letter) || (is_recoded && str::from_utf8(&letter.raw).is_err())
        };
        let (files, records): (Vec<_>, Vec<_>) = letters.into_iter().partition(needs_file);
        let (files, gone): (Vec<_>, Vec<_>) = files.into_iter().partition(|letter| {
            letter.origin.as_ref().is_some_and(|name| self.options.root.join(name).exists())
        });
        let mut delivery = Intake::new(&self.options, &start.state)?.replay(&records)?;
        delivery.dead_letters.extend(gone);
        let state = &mut delivery.checkpoint.get_or_insert_default().state;
        let names = files.iter().filter_map(|letter| letter.origin.as_deref());
        state.extend(names.map(|name| Entry::to_read_again().stored_as(name)));
        Ok(delivery)
    }
}
