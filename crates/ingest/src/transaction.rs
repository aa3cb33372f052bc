//! Deliveries that become visible together.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use anyhow::{Context, Result};
use lakefeed_lake::IdSet;
use lakefeed_project::SourceSettings;
use lakefeed_sources::{Action, Change, Checkpoint, DeadLetter, Delivery};

use crate::drift::Readers;
use crate::letters::Letter;
use crate::piece::{Piece, Runs, extend};
use crate::table::{TableWork, Tick};
use crate::{Letters, Stamp};

/// What is needed to start work on a table.
pub(crate) struct Setup {
    pub settings: SourceSettings,
    pub readers: BTreeMap<String, Arc<Readers>>,
}

#[derive(Default)]
pub(crate) struct Transaction {
    pub tables: BTreeMap<String, TableWork>,
    /// Dead letters whose table is not known.
    pub letters: Vec<Letter>,
    pub removed_letters: Vec<u64>,
    pub checkpoint: Checkpoint,
    pub tickets: Vec<u64>,
}

/// A delivery's dead letters for one table, which are dealt out between its rows.
#[derive(Default)]
struct Interleaving {
    /// The latest first.
    letters: Vec<DeadLetter>,
    rows_seen: usize,
}

/// Gives out stamps. A replay gives each record back the stamp that it was rejected with.
enum Stamper<'a> {
    Clock,
    Replay { group: &'a Letters, next: usize },
}

impl Stamper<'_> {
    fn for_rows(&self, tick: &Tick) -> Stamp {
        match self {
            Self::Clock => tick.clock,
            Self::Replay { group, next } => group.stamps[(*next).min(group.stamps.len() - 1)],
        }
    }

    /// The clock stands one past the letter, and a letter that follows at once takes that place.
    fn for_letter(&mut self, tick: &mut Tick, letter: &DeadLetter, follows_letter: bool) -> Stamp {
        match self {
            Self::Clock => {
                tick.clock += if follows_letter { 1 } else { 2 };
                tick.clock - 1
            }
            Self::Replay { group, next } => {
                let is_same = |old: &DeadLetter| old.position == letter.position;
                *next += group.letters.iter().skip(*next).position(is_same).unwrap_or(0) + 1;
                group.stamps[(*next).min(group.stamps.len()) - 1]
            }
        }
    }
}

impl Transaction {
    pub fn table(&mut self, tick: &mut Tick, setup: &Setup, name: &str) -> Result<&mut TableWork> {
        Ok(match self.tables.entry(name.into()) {
            Entry::Occupied(work) => work.into_mut(),
            Entry::Vacant(place) => {
                let readers = setup.readers.get(name).cloned().unwrap_or_default();
                let work = TableWork::open(tick, name, setup.settings.table_options(name), readers);
                place.insert(work.with_context(|| format!("cannot apply the settings of {name}"))?)
            }
        })
    }

    pub fn apply(
        &mut self,
        tick: &mut Tick,
        setup: &Setup,
        delivery: Delivery,
        replayed: Option<&Letters>,
    ) -> Result<()> {
        let Delivery { changes, dead_letters, checkpoint } = delivery;
        let mut stamper =
            replayed.map_or(Stamper::Clock, |group| Stamper::Replay { group, next: 0 });
        let mut waiting = BTreeMap::<String, Interleaving>::new();
        let (placed, unplaced): (Vec<_>, _) =
            dead_letters.into_iter().partition(|l| l.table.is_some());
        for (index, record) in unplaced.into_iter().enumerate() {
            let stamp = stamper.for_letter(tick, &record, index > 0);
            self.letters.push(Letter { source: tick.source.clone(), stamp, record });
            tick.has_letters = true;
        }
        for letter in placed.into_iter().rev() {
            waiting
                .entry(letter.table.clone().unwrap_or_default())
                .or_default()
                .letters
                .push(letter);
            tick.has_letters = true;
        }

        let span = describe(checkpoint.as_ref(), tick.source);
        for Change { table, action } in changes {
            let work = self.table(tick, setup, &table)?;
            let applied = match action {
                Action::Rows { records, origin } => {
                    let rows = records.rows.num_rows();
                    let stamps = match waiting.get_mut(&table) {
                        Some(letters) => letters.deal(tick, work, &mut stamper, rows),
                        None => Interleaving::default().deal(tick, work, &mut stamper, rows),
                    };
                    let (origins, replayed) = (vec![(rows, origin)], replayed.is_some());
                    work.push(
                        tick,
                        Piece { records, stamps, origins, span: span.clone(), replayed },
                    )
                }
                action => work.act(tick, action),
            };
            applied.with_context(|| format!("cannot write to {table}"))?;
        }
        for (table, waiting) in waiting {
            let work = self.table(tick, setup, &table)?;
            for (index, letter) in waiting.letters.into_iter().rev().enumerate() {
                let stamp = stamper.for_letter(tick, &letter, index > 0);
                work.reject(tick, letter, stamp, replayed.is_some());
            }
        }
        self.note(checkpoint.unwrap_or_default());
        Ok(())
    }

    fn note(&mut self, Checkpoint { state, ranges, lagging }: Checkpoint) {
        self.checkpoint.lagging.extend(lagging);
        self.checkpoint.state.extend(state);
        for (name, (start, end)) in ranges {
            self.checkpoint.ranges.entry(name).or_insert((start, String::new())).1 = end;
        }
    }

    /// Takes over a later transaction, which shares no table with this one.
    pub fn absorb(&mut self, later: Self) {
        self.tables.extend(later.tables);
        self.letters.extend(later.letters);
        self.tickets.extend(later.tickets);
        self.note(later.checkpoint);
    }

    pub fn removed_letters(&self) -> IdSet {
        self.removed_letters.iter().copied().collect()
    }
}

impl Interleaving {
    /// Stamps the next `rows` rows, and rejects the letters that come before the last of them.
    fn deal(
        &mut self,
        tick: &mut Tick,
        work: &mut TableWork,
        stamper: &mut Stamper,
        rows: usize,
    ) -> Runs<Stamp> {
        let replayed = matches!(stamper, Stamper::Replay { .. });
        let (mut stamps, mut done, mut follows_letter) = (Vec::new(), 0, false);
        while done < rows {
            let seen = self.rows_seen + done;
            if let Some(letter) = self.letters.pop_if(|letter| letter.rows_before <= seen) {
                let stamp = stamper.for_letter(tick, &letter, follows_letter);
                work.reject(tick, letter, stamp, replayed);
                follows_letter = true;
                continue;
            }
            let until = self.letters.last().map(|letter| letter.rows_before - self.rows_seen);
            let end = until.map_or(rows, |until| until.min(rows));
            extend(&mut stamps, end, stamper.for_rows(tick));
            if !replayed {
                work.memo.guard.saw_good(end - done);
            }
            (done, follows_letter) = (end, false);
        }
        self.rows_seen += rows;
        stamps
    }
}

/// Where a delivery lies in its source.
fn describe(checkpoint: Option<&Checkpoint>, source: &Arc<str>) -> Arc<str> {
    let Some(ranges) = checkpoint.map(|c| &c.ranges).filter(|ranges| !ranges.is_empty()) else {
        return source.clone();
    };
    let spans = ranges.iter().map(|(name, (start, end))| format!("{name} {start}..{end}"));
    spans.collect::<Vec<_>>().join(", ").into()
}
