//! One pass over a source's files: what is new, grown or rewritten becomes deliveries.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use arrow::datatypes::Schema;
use lakefeed_formats::DecodeOptions;
use lakefeed_project::Format;
use tokio::sync::mpsc;

use super::ledger::{Ending, Entry, Stamp, WHOLE_FILE};
use super::listing::{Found, Pattern};
use super::outbox::{Outbox, Sent};
use super::text::{BLOCK_BYTES, Cursor};
use crate::delivery::rows_bytes;
use crate::intake::Intake;
use crate::{Action, Change, Checkpoint, DeadLetter, Delivery, Scope, Start};

/// After so long without a write, a file's writer is taken to have finished.
pub(super) const QUIET: Duration = Duration::from_secs(2);
/// The ledger is part of each commit, which so many small files are enough for.
const FILES_PER_DELIVERY: usize = 4096;

pub(super) struct Outcome {
    pub is_first: bool,
    pub listing: Duration,
    pub warnings: Vec<String>,
}

/// Why a file was not read to its end.
pub(super) enum Stop {
    /// It may be complete after this long, even if it does not change.
    Unfinished(Duration, &'static str),
    /// Its content is at fault.
    Broken(anyhow::Error),
    /// The source must start again.
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        let error = error.into();
        let is_system = |cause: &(dyn std::error::Error + 'static)| {
            cause.downcast_ref::<std::io::Error>().is_some_and(|it| it.raw_os_error().is_some())
        };
        if error.chain().any(is_system) { Self::Failed(error) } else { Self::Broken(error) }
    }
}

struct Waiting {
    stamp: Stamp,
    until: Instant,
    why: &'static str,
}

pub(super) struct Reader {
    pub start: Start,
    pub intake: Intake,
    pub ledger: HashMap<String, Entry>,
    /// For large files read in this run, enough to go on without reading them from the start.
    pub cursors: HashMap<String, Cursor>,
    pub buffer: Vec<u8>,
    /// How much text is decoded at once.
    pub block_bytes: usize,
    pattern: Pattern,
    waiting: HashMap<String, Waiting>,
    tables: BTreeSet<String>,
    is_first: bool,
}

impl Reader {
    pub fn new(options: &Arc<DecodeOptions>, pattern: Pattern, mut start: Start) -> Result<Self> {
        let state = take(&mut start.state);
        Ok(Self {
            intake: Intake::new(options, &state)?,
            ledger: Entry::load(&state)?,
            tables: start.schemas.keys().cloned().collect(),
            start,
            pattern,
            cursors: HashMap::new(),
            buffer: Vec::new(),
            block_bytes: BLOCK_BYTES,
            waiting: HashMap::new(),
            is_first: true,
        })
    }

    pub fn tables(&self) -> Vec<String> {
        let named = self.intake.options.tables.iter().filter(|table| !table.contains('*'));
        self.tables.iter().chain(named).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn pass(&mut self, sender: mpsc::Sender<Sent>) -> Result<Outcome> {
        let began = Instant::now();
        let mut files = self.pattern.list()?;
        let nothing = files.is_empty().then(|| self.pattern.matches_nothing());
        let is_first = take(&mut self.is_first);
        if let Some(message) = nothing.as_ref().filter(|_| is_first) {
            tracing::warn!("{message}");
        }
        let mut outbox = Outbox::new(sender, !take(&mut self.start.resync).is_empty());
        if outbox.is_resync {
            self.start_over(&mut outbox)?;
        }
        if !self.waiting.is_empty() {
            let names: HashSet<&str> = files.iter().map(|file| file.name.as_str()).collect();
            self.waiting.retain(|name, _| names.contains(name.as_str()));
        }
        files.retain(|file| self.is_due(file));
        let listing = began.elapsed();
        self.follow_renames(&mut files, &mut outbox)?;
        outbox.unread_bytes = files.iter().map(|file| file.stamp.size).sum();
        for file in &files {
            self.read(file, &mut outbox).with_context(|| format!("cannot read {}", file.name))?;
            outbox.unread_bytes -= file.stamp.size;
        }
        outbox.end_replace();
        if is_first {
            let filled =
                |change: &Change| outbox.delivery.changes.iter().any(|it| it.table == change.table);
            let mut declared = self.start.declare(&self.intake.options);
            declared.retain(|change| !filled(change));
            outbox.delivery.changes.extend(declared);
        }
        if !outbox.delivery.changes.is_empty() || !outbox.checkpoint.state.is_empty() {
            self.send(None, &mut outbox)?;
        }
        self.buffer = Vec::new();
        let waiting = self.waiting.iter().map(|(name, waiting)| format!("{name} {}", waiting.why));
        Ok(Outcome { is_first, listing, warnings: waiting.chain(nothing).collect() })
    }

    /// Forgets every file, and the inferred types too if text is now read in another way.
    fn start_over(&mut self, outbox: &mut Outbox) -> Result<()> {
        if self.intake.forget_if_stale()? {
            let recreate = |table: &String| {
                let action = Action::Recreate { schema: Schema::empty().into(), key: Vec::new() };
                Change { table: table.clone(), action }
            };
            outbox.delivery.changes.extend(self.start.schemas.keys().map(recreate));
        }
        outbox.begin_replace(self.tables().into_iter(), &Scope::Table);
        let forget = |(name, entry): (String, Entry)| (entry.stored_as(&name).0, None);
        outbox.checkpoint.state.extend(self.ledger.drain().map(forget));
        Ok(())
    }

    pub fn is_due(&self, file: &Found) -> bool {
        let entry = self.ledger.get(&file.name);
        let is_read = entry.is_some_and(|it| it.is_complete && it.stamp == Some(file.stamp));
        let waits = |it: &Waiting| it.stamp == file.stamp && Instant::now() < it.until;
        !is_read && !self.waiting.get(&file.name).is_some_and(waits)
    }

    fn read(&mut self, file: &Found, outbox: &mut Outbox) -> Result<()> {
        self.waiting.remove(&file.name);
        let handle = match File::open(&file.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        // It was rotated since it was listed, which the next pass will see.
        let now = Stamp::of(&handle.metadata()?);
        if now.identity() != file.stamp.identity() || now.size < file.stamp.size {
            return Ok(());
        }
        let read = match file.format {
            Format::Parquet => self.read_parquet(file, handle, outbox),
            Format::Avro | Format::Protobuf => self.read_records(file, outbox),
            _ => self.read_text(file, handle, outbox),
        };
        let is_replacing = !outbox.replacing.is_empty();
        match read {
            Ok(()) => {}
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Broken(_)) if !self.start.once && file.age < QUIET && !is_replacing => {
                self.wait(file, QUIET, "cannot be read yet");
            }
            Err(Stop::Broken(error)) => self.give_up(file, &error, outbox),
            Err(Stop::Unfinished(patience, why)) => self.wait(file, patience, why),
        }
        if !outbox.is_resync {
            outbox.end_replace();
        }
        if outbox.checkpoint.ranges.len() >= FILES_PER_DELIVERY && !outbox.is_resync {
            self.send(Some(file), outbox)?;
        }
        Ok(())
    }

    fn wait(&mut self, file: &Found, patience: Duration, why: &'static str) {
        if self.start.once {
            tracing::warn!("{} {why}", file.name);
        }
        let until = Instant::now() + patience.saturating_sub(file.age);
        self.waiting.insert(file.name.clone(), Waiting { stamp: file.stamp, until, why });
    }

    /// The file becomes one dead letter. The rows that it gave so far stay.
    fn give_up(&mut self, file: &Found, error: &anyhow::Error, outbox: &mut Outbox) {
        self.reject_unread(file, file.name.clone(), format!("{error:#}"), &[], outbox);
        let entry = Entry { is_complete: true, ..Entry::to_read_again() };
        self.record(file, entry, outbox);
    }

    /// A dead letter for what is too large to keep. Its replay reads the file again.
    pub fn reject_unread(
        &self,
        file: &Found,
        position: String,
        reason: String,
        start: &[u8],
        outbox: &mut Outbox,
    ) {
        let options = &self.intake.options;
        outbox.delivery.dead_letters.push(DeadLetter {
            table: options.decoding.tables.is_none().then(|| options.table.clone()),
            position,
            reason,
            raw: start.to_vec().into(),
            context: Some(WHOLE_FILE.into()),
            origin: Some(self.origin(file)),
            ..DeadLetter::default()
        });
    }

    /// What follows takes the place of all that the file gave before.
    pub fn replace(&mut self, file: &Found, outbox: &mut Outbox) {
        self.tables.extend(outbox.delivery.changes.iter().map(|change| change.table.clone()));
        outbox.begin_replace(self.tables().into_iter(), &Scope::Origin(self.origin(file)));
        if let Some(entry) = self.ledger.get_mut(&file.name) {
            *entry = Entry { origin: entry.origin.take(), ..Entry::default() };
        }
    }

    /// What the file's rows are known by.
    pub fn origin(&self, file: &Found) -> String {
        self.ledger.get(&file.name).map_or(file.name.as_str(), |it| it.origin(&file.name)).into()
    }

    /// Notes how far a file is read, to be committed with the delivery.
    pub fn record(&mut self, file: &Found, entry: Entry, outbox: &mut Outbox) {
        let old = self.ledger.get(&file.name).cloned().unwrap_or_default();
        let entry = Entry { stamp: Some(file.stamp), origin: old.origin.clone(), ..entry };
        if old == entry {
            return;
        }
        let from = if entry.ending == Ending::Broken { 0 } else { old.offset.min(entry.offset) };
        let range = outbox.checkpoint.ranges.entry(file.name.clone());
        range.or_insert((from.to_string(), String::new())).1 = entry.offset.to_string();
        outbox.checkpoint.state.extend([entry.stored_as(&file.name)]);
        self.ledger.insert(file.name.clone(), entry);
    }

    /// Counts the changes from `first` on, and sends the delivery if it is full.
    pub fn count(&mut self, first: usize, file: &Found, outbox: &mut Outbox) -> Result<(), Stop> {
        outbox.bytes += rows_bytes(&outbox.delivery.changes[first..]);
        let letters = &outbox.delivery.dead_letters;
        let letter_bytes = letters.iter().map(|it| it.raw.len() + it.reason.len()).sum::<usize>();
        if outbox.bytes + letter_bytes >= self.start.delivery_bytes {
            self.send(Some(file), outbox).map_err(Stop::Failed)?;
        }
        Ok(())
    }

    fn send(&mut self, file: Option<&Found>, outbox: &mut Outbox) -> Result<()> {
        let checkpoint = outbox.replacing.is_empty().then(|| {
            self.intake.save(&mut outbox.checkpoint);
            take(&mut outbox.checkpoint)
        });
        self.hand_over(file, checkpoint, outbox)
    }

    pub fn hand_over(
        &mut self,
        file: Option<&Found>,
        checkpoint: Option<Checkpoint>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let delivery = Delivery { checkpoint, ..take(&mut outbox.delivery) };
        self.tables.extend(delivery.changes.iter().map(|change| change.table.clone()));
        let entry = file.and_then(|file| self.ledger.get(&file.name));
        let read = file.zip(entry).map_or(0, |(file, entry)| entry.offset.min(file.stamp.size));
        let (file, unread_bytes) = (file.map(|it| it.name.clone()), outbox.unread_bytes);
        outbox.bytes = 0;
        let sent = Sent { delivery, file, unread_bytes: unread_bytes.saturating_sub(read) };
        outbox.sender.blocking_send(sent).map_err(|_| anyhow!("the source was stopped"))
    }
}
